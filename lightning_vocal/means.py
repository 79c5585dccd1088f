"""Exact weighted means by name, for losses and scores, and the default weight of a batch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any


@dataclass
class WeightedMeans:
    """Float64 means by name. Merging goes by name too, so each rank may know other names, or none."""

    sums: dict[str, tuple[float, float]] = field(default_factory=dict)  # Σ mean × weight, Σ weight

    def add(self, name: str, mean: float, weight: float = 1) -> None:
        self._add(name, mean * weight if weight else 0.0, weight)  # a mean over nothing is usually NaN

    @classmethod
    def merged(cls, parts: Iterable["WeightedMeans"]) -> "WeightedMeans":
        whole = cls()
        for part in parts:
            for name, (total, weight) in part.sums.items():
                whole._add(name, total, weight)
        return whole

    def means(self) -> dict[str, float]:
        """The names that have any weight, sorted, with their means."""
        return {name: total / weight for name, (total, weight) in sorted(self.sums.items()) if weight}

    def _add(self, name: str, total: float, weight: float) -> None:
        before = self.sums.get(name, (0.0, 0))
        self.sums[name] = before[0] + total, before[1] + weight


def count_items(batch: Any) -> int | None:
    """The length of the first tensor, array, or list of names or dicts in `batch`.

    Lightning's `extract_batch_size` counts a scalar tensor as a batch of 1, and does not count names.
    """
    if hasattr(batch, "shape"):
        return batch.shape[0] if len(batch.shape) else None
    if isinstance(batch, list) and set(map(type, batch)) in ({str}, {dict}):
        return len(batch)
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    elif is_dataclass(batch):
        batch = [getattr(batch, field.name) for field in fields(batch)]
    elif not isinstance(batch, list | tuple):
        return None
    return next((count for count in map(count_items, batch) if count is not None), None)
