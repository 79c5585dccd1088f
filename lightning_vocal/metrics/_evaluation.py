"""Scoring one set of files against another: pairing, setting aside what cannot be scored, and means."""

import math
import warnings
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, TypedDict

import numpy as np
import torch

from lightning_vocal.audio import Clip, load_audio
from lightning_vocal.audio._io import resample
from lightning_vocal.audio._sources import Recording
from lightning_vocal.metrics._base import ClipMetric
from lightning_vocal.metrics._waveforms import LengthWarning, lengths_differ

MIN_SECONDS = 0.1
SILENCE = 1e-4  # peak to peak; a 16-bit file's dither stays below it
HIGHER_IS_BETTER = frozenset(
    {"pitch_accuracy", "f0_correlation", "semitone_accuracy", "voice_agreement", "singer_similarity"}
)

_BATCH_SECONDS = 60
_RESAMPLES = 2000


class Pair(NamedTuple):
    name: str
    generated: Path
    reference: Path


class Scored(NamedTuple):
    pair: Pair
    scores: dict[str, float]
    sample_rate: int
    lengths_differ: bool  # too much for a frame-wise score


class Skipped(NamedTuple):
    """A name that is not scored. The reason is unpaired, duplicate, unreadable, silent or short."""

    name: str
    reason: str
    detail: str


class Mean(TypedDict):
    """A score's mean over the clips that have it, with a 95% interval if there are at least two."""

    mean: float | None
    count: int
    interval: list[float] | None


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


def score_pairs(
    pairs: Sequence[Pair], metrics: Sequence[ClipMetric], sample_rate: int | None, device: torch.device
) -> Iterator[Scored | Skipped]:
    """Yield one result for each pair, holding about a minute of audio at a time."""
    batch, seconds = {}, 0.0
    for pair in pairs:
        clip = read_pair(pair, sample_rate, device)
        if isinstance(clip, Skipped):
            yield clip
            continue
        assert clip.reference is not None
        batch[pair] = clip
        seconds += max(len(clip.audio), len(clip.reference)) / clip.sample_rate
        if seconds >= _BATCH_SECONDS:
            yield from _score_batch(batch, metrics)
            batch, seconds = {}, 0.0
    yield from _score_batch(batch, metrics)


def _score_batch(batch: dict[Pair, Clip], metrics: Sequence[ClipMetric]) -> Iterator[Scored]:
    with warnings.catch_warnings(action="ignore", category=LengthWarning):  # reported by name instead
        results = [metric.score(list(batch.values())) for metric in metrics]
    for (pair, clip), *rows in zip(batch.items(), *results, strict=True):
        scores = {name: value for row in rows for name, value in row.items() if math.isfinite(value)}
        yield Scored(pair, scores, clip.sample_rate, lengths_differ(clip))


def mean_of(values: Sequence[float]) -> Mean:
    """The mean, and its percentile bootstrap interval. The same values always give the same interval."""
    if len(values) < 2:
        return Mean(mean=values[0] if values else None, count=len(values), interval=None)
    array, random = np.asarray(values), np.random.default_rng(0)
    means = [array[random.integers(len(array), size=len(array))].mean() for _ in range(_RESAMPLES)]
    return Mean(
        mean=float(array.mean()), count=len(array), interval=np.percentile(means, [2.5, 97.5]).tolist()
    )


def worst_first(scores: dict[Pair, dict[str, float]]) -> list[Pair]:
    """Order pairs by the mean, over their scores, of the share of pairs that do better."""
    columns = defaultdict(list)
    for pair, row in scores.items():
        for name, value in row.items():
            columns[name].append((pair, -value if name in HIGHER_IS_BETTER else value))
    shares = defaultdict(list)
    for column in columns.values():
        ranked = sorted(badness for _, badness in column)
        for pair, badness in column:
            shares[pair].append(bisect_left(ranked, badness) / len(ranked))
    return sorted(scores, key=lambda pair: -fmean(shares[pair] or [1.0]))
