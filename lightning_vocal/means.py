"""Exact weighted means by name, for training's losses, validation's losses and the metrics."""

from collections.abc import Iterable
from dataclasses import dataclass, field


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
