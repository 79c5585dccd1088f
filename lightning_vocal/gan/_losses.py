"""One batch's losses in one turn, and their means over batches and ranks."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_vocal.distributed._reduce import WeightedMeans

_LOGGED_BESIDE_LOSSES = {
    "total", "grad_norm", "lr", "skipped_steps", "forward_seconds", "backward_seconds", "step_seconds",
}  # fmt: skip


@dataclass
class Losses:
    """`total` is minimized and `named` is logged; all are scalar means over `weight` things."""

    total: Tensor
    named: dict[str, Tensor]
    weight: float


def weigh(named: object, loss_weights: Mapping[str, float], weight: float, hook: str) -> Losses:
    """Check what a loss hook returned, and sum it."""
    if not isinstance(named, Mapping) or not named:
        got = "an empty one" if isinstance(named, Mapping) else f"a {type(named).__name__}"
        raise TypeError(f'{hook} must return a dict of losses, such as {{"mel": loss}}, not {got}.')
    for name, loss in named.items():
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"type {type(loss).__name__}"
            raise ValueError(f"{hook} must return scalar tensors, but {name!r} has {got}.")
        if name in _LOGGED_BESIDE_LOSSES:
            raise ValueError(f"{hook} cannot call a loss {name!r}: GANModule logs that name itself.")
    # In float32 at least: a 16-bit loss overflows when it is weighted or scaled.
    scalars = {
        name: x.reshape(()).to(torch.promote_types(x.dtype, torch.float32)) for name, x in named.items()
    }
    terms = [loss * loss_weights[name] if name in loss_weights else loss for name, loss in scalars.items()]
    return Losses(sum(terms[1:], terms[0]), scalars, weight)


def detach(nest: Any) -> Any:
    """A copy of a nest of dicts, lists, tuples, dataclasses and namespaces, with its tensors detached."""
    if isinstance(nest, Tensor):
        return nest.detach()
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type | Mapping):
        nest = copy.copy(nest)
        for field in dataclasses.fields(nest):
            object.__setattr__(nest, field.name, detach(getattr(nest, field.name)))  # it may be frozen
    elif isinstance(nest, SimpleNamespace):
        nest = copy.copy(nest)
        vars(nest).update(detach(vars(nest)))
    elif isinstance(nest, dict | UserDict):
        nest = copy.copy(nest)
        for key in list(nest):
            nest[key] = detach(nest[key])
    elif isinstance(nest, list | tuple):
        items = map(detach, nest)
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    return nest


class Means:
    """Weighted means over batches and ranks, in one collective. Ranks may have different names."""

    def __init__(self) -> None:
        self._names: list[str] = []

    def __call__(self, batches: list[Losses], world_size: int) -> dict[str, tuple[float, float]]:
        """Return (mean, weight) for "total" and each name that any rank has."""
        device = batches[0].total.device
        own = WeightedMeans()
        for losses in batches:
            named = {**losses.named, "total": losses.total}
            values = torch.stack([value.detach().to(device) for value in named.values()]).tolist()
            for name, value in zip(named, values, strict=True):
                own.add(name, value, losses.weight)
        sums = self._add_ranks(own.sums, world_size, device) if world_size > 1 else own.sums
        return {name: (total / weight, weight) for name, (total, weight) in sums.items() if weight > 0}

    def _add_ranks(
        self, sums: dict[str, tuple[float, float]], world_size: int, device: torch.device
    ) -> dict[str, tuple[float, float]]:
        unheard_of = len(sums.keys() - self._names)
        rows = [(unheard_of, 0.0), *(sums.get(name, (0.0, 0.0)) for name in self._names)]
        table = torch.tensor(rows, dtype=torch.float64, device=device)
        dist.all_reduce(table)
        (unheard_of, _), *rows = table.tolist()
        if not unheard_of:
            return dict(zip(self._names, rows, strict=True))
        names: list[Any] = [None] * world_size
        dist.all_gather_object(names, list(sums))
        self._names = sorted(set(self._names).union(*names))
        return self._add_ranks(sums, world_size, device)
