"""From what `validation_step` returns to exact means over the whole set."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_vocal.distributed import Ranks
from lightning_vocal.errors import UsageError
from lightning_vocal.means import WeightedMeans
from lightning_vocal.validation.log import ValidationLog


class LossTally:
    """Adds up the losses of one validation run, and logs their means over all ranks.

    Args:
        loss_weights: Each loss's factor in `loss/total`.
        totals: The losses that are sums of others. Without `loss_weights`, the first is the total.
    """

    def __init__(self, loss_weights: Mapping[str, float], totals: Sequence[str] = ()) -> None:
        self._loss_weights, self._totals = loss_weights, totals
        self._sums: dict[int, WeightedMeans] = defaultdict(WeightedMeans)  # by loader
        self._first_non_finite: dict[str, str] = {}  # by a loss's name, the batch

    def add(self, outputs: Any, batch_size: int | None, loader: int, batch_number: int) -> None:
        """Count what the step returned for one batch."""
        entries = outputs if isinstance(outputs, Mapping) else {}
        for key, value in entries.items():
            kind, _, name = str(key).partition("/")
            if kind == "weight" and name and f"loss/{name}" not in entries:
                raise UsageError(f"The step returned {key!r} but no 'loss/{name}'.")
            if kind != "loss" or not name or value is None:
                continue
            if name == "total":
                raise UsageError("The step may not return 'loss/total': SVSValidation adds up the total.")
            weight = entries.get(f"weight/{name}", batch_size)
            if weight is None:
                raise UsageError(
                    f"The size of the batch is unknown, so the step must return 'weight/{name}'."
                )
            mean, weight = _number(key, value), _number(f"weight/{name}", weight)
            if weight < 0:
                raise UsageError(f"The step returned a negative 'weight/{name}': {weight}.")
            if weight and not math.isfinite(mean * weight):
                self._first_non_finite.setdefault(name, f"batch {batch_number} of loader {loader}")
            self._sums[loader].add(name, mean, weight)

    def record(self, log: ValidationLog, ranks: Ranks, loaders: int) -> list[str]:
        """Log each loader's means and those of all, and return any warnings. All ranks must call it."""
        sums, faults = zip(*ranks.share((self._sums, self._first_non_finite)), strict=True)
        by_loader = [[own[loader] for own in sums] for loader in range(loaders)]
        pooled = WeightedMeans.merged(part for parts in by_loader for part in parts)
        log.record(self._values(pooled), [self._values(WeightedMeans.merged(parts)) for parts in by_loader])
        return self._warnings(pooled.sums, {name: at for own in reversed(faults) for name, at in own.items()})

    def _values(self, sums: WeightedMeans) -> dict[str, float]:
        means, totals = sums.means(), self._totals
        if totals and totals[0] in means and not self._loss_weights:
            means["total"] = means[totals[0]]
        elif means:
            factors = {name: self._loss_weights.get(name, float(name not in totals)) for name in means}
            means["total"] = sum(factors[name] * means[name] for name in means if factors[name])
        return {f"loss/{name}": mean for name, mean in means.items()}

    def _warnings(self, sums: Mapping[str, tuple[float, float]], non_finite: Mapping[str, str]) -> list[str]:
        if not sums:
            return ["The step returned no 'loss/<name>' key. If that is meant, pass losses=False."]
        return [
            *(f"loss/{name} is not finite, for one in {batch}." for name, batch in non_finite.items()),
            *(
                f"loss/{name} has no weight in the whole set, so it is not logged."
                for name in sums
                if not sums[name][1]
            ),
            *(
                f"loss_weights has {name!r}, which the step has not returned so far; it gave {sorted(sums)}."
                for name in self._loss_weights
                if name not in sums
            ),
        ]


def _number(key: str, value: Any) -> float:
    if math.prod(shape := tuple(getattr(value, "shape", ()))) != 1:
        raise UsageError(f"The step must return one number as {key!r}, not a tensor of shape {shape}.")
    return float(value)
