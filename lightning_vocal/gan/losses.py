"""One batch's losses in one turn."""

import copy
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Protocol, runtime_checkable

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from lightning_vocal.errors import UsageError

_LOGGED_BESIDE_LOSSES = {
    "total", "grad_norm", "lr", "skipped_steps", "forward_seconds", "backward_seconds", "step_seconds",
}  # fmt: skip


@dataclass
class TurnLosses:
    """What `GANModule.turn_losses` returns. Every loss is a scalar mean.

    Attributes:
        total: What is minimized.
        named: What is logged, by name.
        fake: What the generator made, for the batch's other turn to use.
        weight: What the losses are means over, if that is not `batch_weight(batch)`.
    """

    total: Tensor
    named: dict[str, Tensor]
    fake: Any = None
    weight: float | None = None


def weigh(named: object, loss_weights: Mapping[str, float], hook: str) -> tuple[Tensor, dict[str, Tensor]]:
    """Check what a loss hook returned. Return the weighted sum, and the losses as scalars."""
    if not isinstance(named, Mapping) or not named:
        got = "an empty one" if isinstance(named, Mapping) else f"a {type(named).__name__}"
        raise UsageError(f'{hook} must return a dict of losses, such as {{"mel": loss}}, not {got}.')
    for name, loss in named.items():
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"type {type(loss).__name__}"
            raise UsageError(f"{hook} must return scalar tensors, but {name!r} has {got}.")
        if name in _LOGGED_BESIDE_LOSSES:
            raise UsageError(f"{hook} cannot call a loss {name!r}: GANModule logs that name itself.")
    # In float32 at least: a 16-bit loss overflows when it is weighted or scaled.
    scalars = {
        name: x.reshape(()).to(torch.promote_types(x.dtype, torch.float32)) for name, x in named.items()
    }
    terms = [loss * loss_weights[name] if name in loss_weights else loss for name, loss in scalars.items()]
    return sum(terms[1:], terms[0]), scalars


@runtime_checkable
class _Dataclass(Protocol):
    __dataclass_fields__: dict[str, Any]


def detach(nest: Any) -> Any:
    """A copy of a nest of dicts, lists, tuples, dataclasses and namespaces, with its tensors detached."""
    return apply_to_collection(nest, (Tensor, SimpleNamespace, _Dataclass), _detach_one)


def _detach_one(value: Any) -> Any:
    """Lightning's walk does not enter a namespace, and cannot write to a frozen dataclass."""
    if isinstance(value, Tensor | type):
        return value.detach() if isinstance(value, Tensor) else value
    if isinstance(value, Mapping):  # a dataclass that is a dict too, as the outputs of transformers are
        return type(value)(**detach(dict(value)))
    names = vars(value) if isinstance(value, SimpleNamespace) else [f.name for f in dataclasses.fields(value)]
    value = copy.copy(value)
    for name in names:
        object.__setattr__(value, name, detach(getattr(value, name)))
    return value
