"""Phrases on disk: as RTTM, and as clips cut from the recording."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch

from lightning_vocal.audio import open_audio, read_mono, save_audio
from lightning_vocal.inference.phrases import Phrase

_CLIP_NAME = re.compile(r"\d{8}-\d{8}(-overlap)?\.wav")


def rttm_text(name: str, phrases: Sequence[Phrase]) -> str:
    """Fields are separated by spaces, so the name's become underscores."""
    file = re.sub(r"\s", "_", name)
    return "".join(
        f"SPEAKER {file} 1 {start:.3f} {end - start:.3f} <NA> <NA> {label} <NA> <NA>\n"
        for phrase in phrases
        for label, spans in [("voice", [phrase[:2]]), ("overlap", phrase.overlaps)]
        for start, end in spans
    )


def clips_in(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*.wav") if _CLIP_NAME.fullmatch(path.name)]


def write_clips(folder: Path, recording: Path, phrases: Sequence[Phrase]) -> None:
    """Mono at the recording's own rate, in one pass, because seeking is not exact in lossy formats."""
    with open_audio(recording) as file:
        position, rate = 0, file.samplerate
        for start, end, overlaps in phrases:
            first, last = round(start * rate), round(end * rate)
            for skipped in range(position, first, rate):
                read_mono(file, min(rate, first - skipped))
            name = f"{round(start * 1000):08d}-{round(end * 1000):08d}{'-overlap' if overlaps else ''}.wav"
            save_audio(folder / name, torch.from_numpy(read_mono(file, last - first)), rate)
            position = last
