"""One batch's losses in one turn, and their weights."""

import copy
import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from types import SimpleNamespace
from typing import Any, Protocol, SupportsFloat, TypeVar, runtime_checkable

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from lightning_vocal.errors import UsageError

T = TypeVar("T")
LossWeights = Mapping[str, float | Callable[[int], float]]

TOTALS = ("generator/total", "discriminator/total")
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


def weights_at(loss_weights: LossWeights, step: int) -> dict[str, float]:
    """Each weight as a number: a function of the step is called."""
    weights = {key: weight(step) if callable(weight) else weight for key, weight in loss_weights.items()}
    for key, weight in weights.items():
        if not (isinstance(weight, SupportsFloat) and math.isfinite(weight)):
            expected = "finite numbers, or functions of the step that give one"
            raise UsageError(f"loss_weights must be {expected}, not { ({key: weight})!r}.")
    return weights


def weigh(named: object, weights: Mapping[str, float], network: str) -> tuple[Tensor, dict[str, Tensor]]:
    """Check what a network's loss hook returned. Return the weighted sum, and the losses as scalars."""
    hook = f"{network}_loss"
    if not isinstance(named, Mapping) or not named:
        got = "an empty one" if isinstance(named, Mapping) else f"a {type(named).__name__}"
        raise UsageError(f'{hook} must return a dict of losses, such as {{"mel": loss}}, not {got}.')
    scalars, terms = {}, []
    for name, loss in named.items():
        weight = weights.get(f"{network}/{name}", weights.get(name, 1))
        if weight == 0 and isinstance(loss, Real):
            loss = torch.tensor(float(loss))
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"type {type(loss).__name__}"
            raise UsageError(f"{hook} must return scalar tensors, but {name!r} has {got}.")
        if name in _LOGGED_BESIDE_LOSSES:
            raise UsageError(f"{hook} cannot call a loss {name!r}: GANModule logs that name itself.")
        # In float32 at least: a 16-bit loss overflows when it is weighted or scaled.
        scalars[name] = loss = loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32))
        if weight != 0:
            terms.append(loss if weight == 1 else loss * weight)
    # With no term, the backward pass reaches no parameter, and the optimizer leaves them all alone.
    return sum(terms[1:], terms[0]) if terms else loss.new_zeros((), requires_grad=True), scalars


def weight_warnings(loss_weights: LossWeights, names: Mapping[str, Collection[str]]) -> Iterator[str]:
    """Warnings of keys that match no loss, or a loss of both networks. `names` has each one's losses."""
    full = [f"{network}/{name}" for network, own in names.items() for name in own if name != "total"]
    matches = {key: [each for each in full if key in (each, each.partition("/")[2])] for key in loss_weights}
    if unmatched := sorted(key for key, found in matches.items() if not found):
        yield f"loss_weights has {unmatched}, but no loss has had such a name. There are {sorted(full)}."
    for key, found in matches.items():
        if len(found) > 1 and not any(each in loss_weights for each in found):
            yield (
                f"loss_weights has {key!r}, and both networks have a loss of that name, so it weights both. "
                f"Write {found[0]!r}, {found[1]!r}, or both."
            )


def without_gradients_if_possible(run: Callable[[Any], T], batch: Any) -> T:
    """Call `run(batch)` without gradients, and again with them if a loss, such as R1, needs them."""
    try:
        with torch.no_grad():
            return run(batch)
    except RuntimeError as error:
        if "require grad" not in str(error):
            raise
    with torch.inference_mode(False), torch.enable_grad():
        return run(map_tensors(batch, lambda tensor: tensor.detach().clone()))  # none made in inference mode


@runtime_checkable
class _Dataclass(Protocol):
    __dataclass_fields__: dict[str, Any]


def detach(nest: Any) -> Any:
    return map_tensors(nest, Tensor.detach)


def map_tensors(nest: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """A copy of a nest of dicts, lists, tuples, dataclasses and namespaces, with each tensor mapped."""
    return apply_to_collection(nest, (Tensor, SimpleNamespace, _Dataclass), _map_one, function)


def _map_one(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Map a tensor, a namespace or a dataclass. Lightning's own walk fails on the last two."""
    if isinstance(value, Tensor | type):
        return function(value) if isinstance(value, Tensor) else value
    if isinstance(value, Mapping):  # a dataclass that is a dict too, as the outputs of transformers are
        return type(value)(**map_tensors(dict(value), function))
    names = vars(value) if isinstance(value, SimpleNamespace) else [f.name for f in dataclasses.fields(value)]
    value = copy.copy(value)
    for name in names:
        object.__setattr__(value, name, map_tensors(getattr(value, name), function))
    return value
