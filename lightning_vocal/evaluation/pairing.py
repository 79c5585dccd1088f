"""Pairing generated recordings with their references, and setting aside what cannot be scored."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch

from lightning_vocal.audio import AUDIO_SUFFIXES, Clip, Recording, find_recordings, load_audio, resample
from lightning_vocal.errors import UsageError

MIN_SECONDS = 0.1
SILENCE = 1e-4  # peak to peak; a 16-bit file's dither stays below it


class Pair(NamedTuple):
    name: str
    generated: Path
    reference: Path


class Skipped(NamedTuple):
    """A name that is not scored. The reason is unpaired, duplicate, unreadable, silent or short."""

    name: str
    reason: str
    detail: str


def pair_sources(generated: str, reference: str) -> tuple[list[Pair], list[Skipped]]:
    """Pair two folders, lists or wav.scp files by name, or two recordings whatever their names."""
    sources = generated, reference
    ours, theirs = (find_recordings(source, missing_ok=True, distinct=False) for source in sources)
    if all(Path(source).suffix.lower() in AUDIO_SUFFIXES and Path(source).is_file() for source in sources):
        return [Pair(ours[0].name, ours[0].path, theirs[0].path)], []
    if {name for name, _ in ours}.isdisjoint(name for name, _ in theirs):
        raise UsageError(
            f"No name is in both {generated} ({ours[0].name!r}, ...) and {reference} "
            f"({theirs[0].name!r}, ...). Files are paired by their relative paths without the extension; "
            "to pair other names, give them the same ids in two wav.scp files."
        )
    return pair_by_name(ours, theirs)


def pair_by_name(generated: list[Recording], reference: list[Recording]) -> tuple[list[Pair], list[Skipped]]:
    """Pair the names that each side has exactly once."""
    paths: dict[str, tuple[list[Path], list[Path]]] = defaultdict(lambda: ([], []))
    for side, recordings in enumerate((generated, reference)):
        for name, path in recordings:
            paths[name][side].append(path)
    pairs, skipped = [], []
    for name, (ours, theirs) in sorted(paths.items()):
        if clashing := [str(path) for side in (ours, theirs) if len(side) > 1 for path in side]:
            skipped.append(Skipped(name, "duplicate", f"it could be any of {', '.join(clashing)}"))
        elif not theirs:
            skipped.append(Skipped(name, "unpaired", f"{ours[0]} has no reference"))
        elif not ours:
            skipped.append(Skipped(name, "unpaired", f"{theirs[0]} has no generated recording"))
        else:
            pairs.append(Pair(name, ours[0], theirs[0]))
    return pairs, skipped


def read_pair(pair: Pair, sample_rate: int | None, device: torch.device | str = "cpu") -> Clip | Skipped:
    """Read both files at `sample_rate`, or else at the lower of their rates, whose band both of them have."""
    sounds = []
    for path in (pair.generated, pair.reference):
        try:
            audio, rate = load_audio(path)
        except (ValueError, OSError) as error:
            return Skipped(pair.name, "unreadable", str(error))
        if len(audio) < MIN_SECONDS * rate:
            return Skipped(pair.name, "short", f"{path} lasts less than {MIN_SECONDS} s")
        if audio.max() - audio.min() < SILENCE:
            return Skipped(pair.name, "silent", f"{path} holds only silence")
        sounds.append((audio, rate))
    sample_rate = sample_rate or min(rate for _, rate in sounds)
    generated, reference = (resample(audio, rate, sample_rate).to(device) for audio, rate in sounds)
    return Clip(generated, sample_rate, reference, pair.name)
