"""Phrases on disk: as `<name>.rttm`, and as clips cut from the recording in `clips/<name>/`."""

import re
from collections.abc import Sequence
from pathlib import Path

from lightning_vocal.audio import AudioReader, Recording, audio_writer
from lightning_vocal.errors import UsageError
from lightning_vocal.files import safe_path
from lightning_vocal.inference.phrases import Phrase
from lightning_vocal.outputs import Outputs

_CLIP_NAME = re.compile(r"\d{8}-\d{8}(-overlap)?\.wav")
_BLOCK_SAMPLES = 2**20


def check_phrase_files(out: Path, recordings: Sequence[Recording], clips: bool, overwrite: bool) -> Outputs:
    """The folder's record, once it is known that these recordings' files would replace nothing else."""
    inputs = [recording.path for recording in recordings]
    for path in inputs:
        if path.resolve().is_relative_to((out / "clips").resolve()):
            raise UsageError(f"{path} is an input, and lies where clips are written. Choose another --out.")
    outputs = Outputs(out, "segment", overwrite=overwrite, inputs=inputs)
    for recording in recordings:
        earlier = filter(outputs.owns, _clips_of(out, recording)) if clips else ()
        outputs.check([safe_path(out, recording.name, ".rttm"), *earlier])
    return outputs


def write_phrase_files(
    outputs: Outputs, recording: Recording, phrases: Sequence[Phrase], clips: bool
) -> None:
    """Write a recording's RTTM. With `clips`, also write its clips, and then delete its earlier ones."""
    if clips:
        earlier = _clips_of(outputs.folder, recording)
        outputs.remove(set(earlier) - set(_write_clips(outputs, recording, phrases)))
    file = re.sub(r"\s", "_", recording.name)  # fields are separated by spaces
    lines = (
        f"SPEAKER {file} 1 {start:.3f} {end - start:.3f} <NA> <NA> {label} <NA> <NA>\n"
        for phrase in phrases
        for label, spans in [("voice", [phrase[:2]]), ("overlap", phrase.overlaps)]
        for start, end in spans
    )
    outputs.write(safe_path(outputs.folder, recording.name, ".rttm"), "".join(lines))


def _write_clips(outputs: Outputs, recording: Recording, phrases: Sequence[Phrase]) -> list[Path]:
    """Cut mono clips at the recording's rate, in one pass, as seeking is not exact in lossy formats."""
    folder = _clip_folder(outputs.folder, recording)
    paths = [
        folder / f"{round(start * 1000):08d}-{round(end * 1000):08d}{'-overlap' if overlaps else ''}.wav"
        for start, end, overlaps in phrases
    ]
    outputs.check(paths)
    with AudioReader(recording) as reader:
        position, rate = 0, reader.sample_rate
        for path, phrase in zip(paths, phrases, strict=True):
            first, last = round(phrase.start * rate), round(phrase.end * rate)
            reader.skip(first - position)
            with outputs.writing(path) as temporary, audio_writer(temporary, rate, last - first) as write:
                for position in range(first, last, _BLOCK_SAMPLES):
                    write(reader.read(min(_BLOCK_SAMPLES, last - position)))
            position = last
    return paths


def _clip_folder(out: Path, recording: Recording) -> Path:
    return safe_path(out / "clips", f"{recording.name}/clip", "").parent


def _clips_of(out: Path, recording: Recording) -> list[Path]:
    return [path for path in _clip_folder(out, recording).glob("*.wav") if _CLIP_NAME.fullmatch(path.name)]
