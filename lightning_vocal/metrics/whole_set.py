"""Running a metric's own `update` and `compute` on several sets of clips, with one instance and one model.

The caller holds each set's state. So a failed batch changes nothing, and the states of ranks, of loaders or
of systems can be kept apart or joined.
"""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torchmetrics.utilities.data import dim_zero_cat

from lightning_vocal.audio import Clip
from lightning_vocal.metrics.base import ClipMetric, defined

State = dict[str, Any]  # as `add_state` registers it: tensors and lists


def scores_whole_set(metric: ClipMetric) -> bool:
    """Whether the metric has an `update` or a `compute` of its own."""
    return type(metric).update is not ClipMetric.update or type(metric).compute is not ClipMetric.compute


def updated(metric: ClipMetric, state: State | None, clips: Sequence[Clip]) -> State:
    """The state, on the CPU, after `update(clips)`. None is the state of no clips."""
    with _holding(metric, state), torch.no_grad():
        metric.update(clips)
        return {name: _copied(value, "cpu") for name, value in metric.metric_state.items()}


def computed(metric: ClipMetric, states: Sequence[State]) -> dict[str, float]:
    """What `compute` gives for the clips of all these states together. It is no collective."""
    if not states:
        return {}
    reductions = metric._reductions  # noqa: SLF001 (`merge_state` is public, but gets "mean" wrong here)
    merged = {name: _merged([state[name] for state in states], how) for name, how in reductions.items()}
    with _holding(metric, merged):
        values: Any = type(metric).compute(metric)  # the instance's is wrapped in a sync of all ranks
    if not isinstance(values, Mapping):
        values = {re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(metric).__name__).lower(): values}
    return {name: value for name, value in defined(values).items() if not isinstance(value, str)}


@contextmanager
def _holding(metric: ClipMetric, state: State | None) -> Iterator[None]:
    """Inside the block, the metric holds a copy of `state` in place of its own."""
    own = metric.metric_state
    try:
        for name, value in own.items():
            setattr(metric, name, copy.copy(value))  # `reset` empties a list in place
        metric.reset()
        for name, value in (state or {}).items():
            setattr(metric, name, _copied(value, metric.device))
        yield
    finally:
        for name, value in own.items():
            setattr(metric, name, value)


def _copied(value: Any, device: torch.device | str) -> Any:
    """Copy a state's value. A list's tensors can be shared, since `update` only appends to a list."""
    if isinstance(value, Tensor):
        return value.to(device, copy=True)
    return [each.to(device) if isinstance(each, Tensor) else each for each in value]


def _merged(parts: list[Any], reduction: Any) -> Any:
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], list):
        return [each for part in parts for each in part]
    if reduction is dim_zero_cat:
        return dim_zero_cat(parts)
    return torch.stack(parts) if reduction is None else reduction(torch.stack(parts))
