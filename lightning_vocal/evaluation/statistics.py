"""Means with their intervals, and the order of clips from worst to best."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import TypedDict

import numpy as np

from lightning_vocal.evaluation.pairing import Pair

HIGHER_IS_BETTER = frozenset(
    {"pitch_accuracy", "f0_correlation", "semitone_accuracy", "voice_agreement", "singer_similarity"}
)

_RESAMPLES = 2000


class Mean(TypedDict):
    """A score's mean over the clips that have it, with a 95% interval if there are at least two."""

    mean: float | None
    count: int
    interval: list[float] | None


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
