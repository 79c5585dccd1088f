"""Finding each clip's recordings, one from every system, and setting aside what cannot be scored."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_vocal.audio import (
    AUDIO_SUFFIXES,
    AudioReader,
    Clip,
    Recording,
    find_recordings,
    load_audio,
    resample,
)
from lightning_vocal.errors import UsageError, explain, is_users_to_mend
from lightning_vocal.evaluation.items import Item, read_items

MIN_SECONDS = 0.1
MAX_MINUTES = 30  # the metrics hold a whole clip, and need about 90 MB for each minute
SILENCE = 1e-4  # peak to peak; a 16-bit file's dither stays below it

Side = str | None  # a system's name, or None for what all systems share: the reference and the items
Sounds = dict[Side, tuple[Tensor, int]]  # waveforms and their rates


@dataclass(frozen=True, eq=False)
class Pair:
    """One name, its recording on every side, and its row of the items."""

    name: str
    recordings: Mapping[Side, Recording]
    item: Item


class Skipped(NamedTuple):
    """A name that is not scored, and the side that is the cause."""

    name: str
    reason: str  # unpaired, duplicate, unreadable, silent, short, long or failed
    detail: str
    side: Side


def pair_sources(sources: Mapping[Side, str], items: Path | None) -> tuple[list[Pair], list[Skipped]]:
    """Pair folders, lists or wav.scp files by name, or single recordings whatever their names."""
    found = {
        side: find_recordings(_recordings_in(path, sources.values()), missing_ok=True, distinct=False)
        for side, path in sources.items()
    }
    first = next(iter(found))
    if all(Path(path).suffix.lower() in AUDIO_SUFFIXES and Path(path).is_file() for path in sources.values()):
        found = {side: [replace(each[0], name=found[first][0].name)] for side, each in found.items()}
    by_name: dict[str, dict[Side, list[Recording]]] = defaultdict(lambda: defaultdict(list))
    for side, recordings in found.items():
        for recording in recordings:
            by_name[recording.name][side].append(recording)
        if not any(first in by_name[recording.name] for recording in recordings):
            raise UsageError(
                f"No name is in both {sources[first]} ({found[first][0].name!r}, ...) and {sources[side]} "
                f"({recordings[0].name!r}, ...). Files are paired by their relative paths without the "
                "extension; to pair other names, give them the same ids in two wav.scp files."
            )
    rows = read_items(items, by_name) if items else {}
    pairs = []
    skipped = [Skipped(name, "unpaired", f"only {items} has it", None) for name in rows.keys() - by_name]
    for name, sides in sorted(by_name.items()):
        if faults := _faults(name, sides, sources):
            skipped += faults
        else:
            pairs.append(Pair(name, {side: sides[side][0] for side in sources}, rows.get(name, Item())))
    return pairs, skipped


def _recordings_in(path: str, all_paths: Iterable[str]) -> str | Path:
    """`path`, or the `wavs` folder of DiffSinger's raw data set, unless every side has such a folder."""
    wavs = Path(path, "wavs").expanduser()
    is_raw = wavs.is_dir() and wavs.with_name("transcriptions.csv").is_file()
    return (
        wavs if is_raw and not all(Path(each, "wavs").expanduser().is_dir() for each in all_paths) else path
    )


def _faults(name: str, found: dict[Side, list[Recording]], sources: Mapping[Side, str]) -> list[Skipped]:
    twice = [
        Skipped(name, "duplicate", f"it could be any of {', '.join(map(str, each))}", side)
        for side, each in found.items()
        if each[1:]
    ]
    example = next(iter(found.values()))[0]
    if None in sources and None not in found:  # then no system is at fault for lacking it
        return twice or [Skipped(name, "unpaired", f"{example} has no reference", None)]
    lacking = [side for side in sources if side not in found]
    return twice + [
        Skipped(name, "unpaired", f"{example} has no generated recording in {sources[side]}", side)
        for side in lacking
    ]


def read_sounds(pair: Pair, seconds: int | None = None) -> Sounds | list[Skipped]:
    """Each side's recording, or its first `seconds`, at its own rate."""
    sounds = {side: _read(recording, side, seconds) for side, recording in pair.recordings.items()}
    faults = [sound for sound in sounds.values() if isinstance(sound, Skipped)]
    return faults or {side: sound for side, sound in sounds.items() if not isinstance(sound, Skipped)}


def as_clips(
    pair: Pair, sounds: Sounds, sample_rate: int | None, device: torch.device | str = "cpu"
) -> dict[str, Clip] | list[Skipped]:
    """Each system's clip at `sample_rate`, or else at the lowest rate, whose band all of the files have."""
    rate, item = sample_rate or min(own for _, own in sounds.values()), pair.item
    audio = {side: resample(waveform, own, rate).to(device) for side, (waveform, own) in sounds.items()}
    try:
        prompt = load_audio(item.prompt, rate)[0].to(device) if item.prompt else None
    except (UsageError, OSError) as error:
        return [Skipped(pair.name, "unreadable", explain(error), None)]
    notes = torch.tensor(item.notes, dtype=torch.float64) if item.notes else None
    return {
        side: Clip(waveform, rate, audio.get(None), pair.name, prompt, notes, item.lyrics, item.language)
        for side, waveform in audio.items()
        if side is not None
    }


def _read(recording: Recording, side: Side, seconds: int | None) -> tuple[Tensor, int] | Skipped:
    def skip(reason: str, detail: str) -> Skipped:
        return Skipped(recording.name, reason, detail, side)

    too_long = f"{recording} lasts more than {MAX_MINUTES} minutes; cut it into phrases"
    try:
        with AudioReader(recording) as reader:
            limit = MAX_MINUTES * 60 * reader.sample_rate
            if (reader.seeks_exactly and reader.samples > limit) or len(
                audio := reader.read(limit + 1)
            ) > limit:
                return skip("long", too_long)
    except Exception as error:
        if not is_users_to_mend(error):
            raise
        return skip("unreadable", explain(error))
    audio = audio[: seconds and seconds * reader.sample_rate]
    if len(audio) < MIN_SECONDS * reader.sample_rate:
        return skip("short", f"{recording} lasts less than {MIN_SECONDS} s")
    if audio.max() - audio.min() < SILENCE:
        return skip("silent", f"{recording} holds only silence")
    return audio, reader.sample_rate
