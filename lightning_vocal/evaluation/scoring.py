"""Scoring pairs of files, a batch at a time."""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from lightning_vocal.audio import Clip
from lightning_vocal.evaluation.pairing import Pair, Skipped, read_pair
from lightning_vocal.metrics import ClipMetric, LengthWarning, lengths_differ

_BATCH_SECONDS = 60


class Scored(NamedTuple):
    pair: Pair
    scores: dict[str, float]
    sample_rate: int
    lengths_differ: bool  # too much for a frame-wise score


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
