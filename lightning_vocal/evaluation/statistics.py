"""One score on clips that all systems have: means, intervals and paired tests."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import combinations
from statistics import fmean
from typing import NamedTuple, TypedDict

import numpy as np

LEVEL = 0.05

_RESAMPLES = 2000
_ROUNDING = 1e-6  # a model's arithmetic moves a score by this share, which is no difference between systems


class Mean(TypedDict):
    """A score's mean, with a 95% interval if there are at least two groups to resample."""

    mean: float | None
    count: int
    interval: list[float] | None


class Difference(NamedTuple):
    """The mean of `a` minus that of `b`. `p` is corrected for the number of pairs."""

    a: str
    b: str
    difference: float
    interval: list[float] | None
    p: float | None


def estimate(
    values: Mapping[str, Sequence[float]], groups: Sequence[Hashable]
) -> tuple[dict[str, Mean], list[Difference]]:
    """Each system's mean of its `values`, which may be `Weighted`, and each pair's difference.

    Intervals are percentile bootstraps that draw whole groups, the same ones for every system, from a fixed
    seed. `p` is that of a paired t-test on the groups' totals, corrected by Holm's method.
    """
    names, count = list(values), len(groups)
    if not count:
        return {name: Mean(mean=None, count=0, interval=None) for name in names}, []
    totals, weights = _group_sums(list(values.values()), groups)
    means, resampled = totals.sum(1) / weights.sum(1), _bootstrap(totals, weights)
    pairs = list(combinations(range(len(names)), 2))
    shares = totals / weights.sum(1, keepdims=True)
    tested: Sequence[float | None] = [None] * len(pairs)
    if resampled.size:
        tested = holm([_paired_p(shares[a], shares[b]) for a, b in pairs])
    summary = {
        name: Mean(mean=float(mean), count=count, interval=_interval(draws))
        for name, mean, draws in zip(names, means, resampled, strict=True)
    }
    return summary, [
        Difference(names[a], names[b], float(means[a] - means[b]), _interval(resampled[a] - resampled[b]), p)
        for (a, b), p in zip(pairs, tested, strict=True)
    ]


def holm(p_values: Sequence[float]) -> list[float]:
    """The p-values, raised so that the chance of any false finding among them is at most the level."""
    order, corrected = np.argsort(p_values), np.empty(len(p_values))
    corrected[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return corrected.clip(max=1).tolist()


def worst_first(rows: Mapping[str, Mapping[str, object]], higher: Mapping[str, bool | None]) -> list[str]:
    """Order names by the mean, over their ranked scores, of the share of names that do better."""
    columns = defaultdict(list)
    for name, row in rows.items():
        for key, value in row.items():
            if isinstance(value, int | float) and higher.get(key) is not None:
                columns[key].append((name, -value if higher[key] else value))
    shares = defaultdict(list)
    for column in columns.values():
        ranked = sorted(badness for _, badness in column)
        for name, badness in column:
            shares[name].append(bisect_left(ranked, badness) / len(ranked))
    return sorted(rows, key=lambda name: -fmean(shares[name] or [1.0]))


def _group_sums(values: list[Sequence[float]], groups: Sequence[Hashable]) -> tuple[np.ndarray, np.ndarray]:
    """Σ weight × value and Σ weight, each `(systems, groups)`."""
    numbers: dict[Hashable, int] = {}
    index = [numbers.setdefault(group, len(numbers)) for group in groups]
    weights = np.array([[getattr(value, "weight", 1.0) for value in row] for row in values])
    totals = np.stack([np.bincount(index, row) for row in weights * np.array(values)])
    return totals, np.stack([np.bincount(index, row) for row in weights])


def _bootstrap(totals: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Resampled means, `(systems, resamples)`. There are none of a single group."""
    count, random = totals.shape[1], np.random.default_rng(0)
    if count < 2:
        return totals[:, :0]
    draws = (np.bincount(random.integers(count, size=count), minlength=count) for _ in range(_RESAMPLES))
    return np.stack([(totals @ times) / (weights @ times) for times in draws], axis=1)


def _interval(resampled: np.ndarray) -> list[float] | None:
    return np.percentile(resampled, [2.5, 97.5]).tolist() if resampled.size else None


def _paired_p(a: np.ndarray, b: np.ndarray) -> float:
    from scipy.stats import t

    if np.allclose(a, b, rtol=_ROUNDING, atol=0):
        return 1.0
    error = np.std(a - b, ddof=1) / np.sqrt(len(a))
    return float(2 * t.sf(abs(np.mean(a - b)) / error, len(a) - 1)) if error else 0.0
