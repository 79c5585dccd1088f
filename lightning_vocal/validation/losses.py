"""From what `validation_step` returns to exact means over the whole set."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from torch import Tensor

from lightning_vocal.distributed import Ranks
from lightning_vocal.errors import UsageError
from lightning_vocal.means import WeightedMeans
from lightning_vocal.validation.log import ValidationLog

Losses = dict[str, tuple[float, float]]  # by name, a batch's mean and its weight


class _Batch(NamedTuple):
    loader: int
    number: int
    is_plain: bool  # its step named no `loss/` key
    losses: Losses


class LossTally:
    """Adds up the losses of one validation run, and logs their means over all ranks.

    Args:
        loss_weights: Each loss's factor in `loss/total`.
        totals: The losses that are sums of others. Without `loss_weights`, the first is the total.
    """

    def __init__(self, loss_weights: Mapping[str, float], totals: Sequence[str] = ()) -> None:
        self._loss_weights, self._totals, self._batches = loss_weights, totals, list[_Batch]()

    def add(self, outputs: Any, batch_size: int | None, loader: int, batch_number: int) -> None:
        """Count what the step returned for one batch."""
        entries = outputs if isinstance(outputs, Mapping) else {"total": outputs}
        is_plain = not names_losses(entries)
        losses = _plain_losses(entries, batch_size) if is_plain else _named_losses(entries, batch_size)
        self._batches.append(_Batch(loader, batch_number, is_plain, losses))

    def record(
        self, log: ValidationLog, prefix: str | None, ranks: Ranks, shares: Sequence[Mapping[int, float]]
    ) -> list[str]:
        """Log each loader's means and those of all, and return any warnings. All ranks must call it.

        `shares` has, for each loader and by batch number, the share that counts of any batch with repeats.
        """
        is_plain = all(ranks.share(all(batch.is_plain for batch in self._batches)))
        own: dict[int, WeightedMeans] = defaultdict(WeightedMeans)
        non_finite: dict[str, str] = {}
        for loader, number, batch_is_plain, losses in self._batches:
            share = shares[loader].get(number, 1)
            for name, (mean, weight) in losses.items() if share and batch_is_plain == is_plain else ():
                own[loader].add(name, mean, weight * share)
                if weight and not math.isfinite(mean * weight):
                    non_finite.setdefault(name, f"batch {number} of loader {loader}")
        sums, faults = zip(*ranks.share((own, non_finite)), strict=True)
        by_loader = [WeightedMeans.merged(each[loader] for each in sums) for loader in range(len(shares))]
        pooled = WeightedMeans.merged(each[loader] for loader in range(len(shares)) for each in sums)
        log.record(
            prefix, self._values(pooled, is_plain), [self._values(each, is_plain) for each in by_loader]
        )
        return self._warnings(
            pooled.sums, {name: at for each in reversed(faults) for name, at in each.items()}
        )

    def _values(self, sums: WeightedMeans, is_plain: bool) -> dict[str, float]:
        """A plain dict may hold an accuracy or a total, so only its keys in `loss_weights` are added up."""
        means, totals, weights = sums.means(), self._totals, self._loss_weights
        if totals and totals[0] in means and not weights:
            means["total"] = means[totals[0]]
        elif means and (weights or not is_plain):
            factors = {name: weights.get(name, float(not is_plain and name not in totals)) for name in means}
            means["total"] = sum(factors[name] * means[name] for name in means if factors[name])
        return {f"loss/{name}": mean for name, mean in means.items()}

    def _warnings(self, sums: Mapping[str, tuple[float, float]], non_finite: Mapping[str, str]) -> list[str]:
        if not sums:
            return ["The step returned no loss. If that is meant, pass losses=False."]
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


def names_losses(outputs: Any) -> bool:
    """Whether a step's result has `loss/` or `weight/` keys."""
    return isinstance(outputs, Mapping) and any(str(key).startswith(("loss/", "weight/")) for key in outputs)


def _plain_losses(entries: Mapping[Any, Any], batch_size: int | None) -> Losses:
    """Every scalar. Anything else, such as a batch of predictions, is for the module's own hooks."""
    return {
        str(key): (float(value), batch_size or 1)
        for key, value in entries.items()
        if isinstance(value, Real) or (isinstance(value, Tensor) and value.ndim == 0)
    }


def _named_losses(entries: Mapping[Any, Any], batch_size: int | None) -> Losses:
    losses = {}
    for key, value in entries.items():
        kind, _, name = str(key).partition("/")
        if kind == "weight" and name and f"loss/{name}" not in entries:
            raise UsageError(f"The step returned {key!r} but no 'loss/{name}'.")
        if kind != "loss" or not name or value is None:
            continue
        if name == "total":
            raise UsageError("The step may not return 'loss/total': SVSValidation adds up the total.")
        if (weight := entries.get(f"weight/{name}", batch_size)) is None:
            raise UsageError(f"The size of the batch is unknown, so the step must return 'weight/{name}'.")
        mean, weight = _number(key, value), _number(f"weight/{name}", weight)
        if weight < 0:
            raise UsageError(f"The step returned a negative 'weight/{name}': {weight}.")
        losses[name] = mean, weight
    return losses


def _number(key: str, value: Any) -> float:
    if math.prod(shape := tuple(getattr(value, "shape", ()))) != 1:
        raise UsageError(f"The step must return one number as {key!r}, not a tensor of shape {shape}.")
    return float(value)
