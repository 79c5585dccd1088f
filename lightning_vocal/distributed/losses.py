"""From what `validation_step` returns to exact means over the whole set."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lightning_vocal.errors import UsageError
from lightning_vocal.means import WeightedMeans


@dataclass
class LossTally:
    """One rank's losses on one loader."""

    sums: WeightedMeans = field(default_factory=WeightedMeans)
    first_non_finite: dict[str, str] = field(default_factory=dict)  # by name, the batch

    def add(self, outputs: Any, batch_size: int | None, batch_name: str) -> None:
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
                self.first_non_finite.setdefault(name, batch_name)
            self.sums.add(name, mean, weight)


def _number(key: str, value: Any) -> float:
    if math.prod(shape := tuple(getattr(value, "shape", ()))) != 1:
        raise UsageError(f"The step must return one number as {key!r}, not a tensor of shape {shape}.")
    return float(value)


def loss_values(
    tallies: Sequence[LossTally], loss_weights: Mapping[str, float], totals: Sequence[str] = ()
) -> dict[str, float]:
    """Each loss over all of `tallies`, and the weighted total, by the key to log it under.

    `totals` names the losses that are sums of others. Without `loss_weights`, the first is the total.
    """
    means = WeightedMeans.merged(tally.sums for tally in tallies).means()
    if totals and totals[0] in means and not loss_weights:
        means["total"] = means[totals[0]]
    elif means:
        factors = {name: loss_weights.get(name, float(name not in totals)) for name in means}
        means["total"] = sum(factors[name] * means[name] for name in means if factors[name])
    return {f"loss/{name}": mean for name, mean in means.items()}


def loss_warnings(tallies: Sequence[LossTally], loss_weights: Mapping[str, float]) -> list[str]:
    sums = WeightedMeans.merged(tally.sums for tally in tallies).sums
    non_finite = {
        name: batch for tally in reversed(tallies) for name, batch in tally.first_non_finite.items()
    }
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
            for name in loss_weights
            if name not in sums
        ),
    ]
