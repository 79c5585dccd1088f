"""The base class: per-clip scores, and their means as a torchmetrics metric."""

import itertools
import json
import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_vocal.audio import Clip

_STATE_BYTES = 2**14
_CLIPS = "clips"
_SERIAL_NUMBERS = itertools.count()

_Totals = dict[str, tuple[float, int]]  # by score: its sum, and the number of clips that have it


class ClipMetric(Metric):
    """Scores clips one by one, and as a `torchmetrics.Metric` averages the scores.

    A subclass writes `score`. If it needs a model it builds it in `load` and drops it in `unload`, which
    `SVSValidation` calls around each audio pass.
    """

    is_differentiable = False
    full_state_update = False
    _totals: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("_totals", _pack({}), dist_reduce_fx=_merge)
        # MetricCollection updates only one of any metrics whose states are equal after its first batch,
        # as ours would all be if that batch had no reference.
        self.add_state("_serial_number", torch.tensor(next(_SERIAL_NUMBERS)), dist_reduce_fx="max")

    @abstractmethod
    def score(self, clips: Sequence[Clip]) -> list[dict[str, float]]:
        """Return each clip's scores by name, leaving out any that is undefined for it."""

    def load(self, device: torch.device | str) -> None:
        """Build on `device` whatever model `score` needs."""

    def unload(self) -> None:
        """Free what `load` built."""

    def update(self, clips: Sequence[Clip]) -> None:
        """Add the scores of `clips` to the running means."""
        rows = self.score(clips)
        if len(rows) != len(clips):
            raise ValueError(f"{type(self).__name__}.score gave {len(rows)} results for {len(clips)} clips.")
        added = [{name: (float(v), 1) for name, v in row.items() if not math.isnan(v)} for row in rows]
        totals = _add([_unpack(self._totals), {_CLIPS: (0.0, len(clips))}, *added])
        self._totals = _pack(totals).to(self._totals.device)

    def compute(self) -> dict[str, Tensor]:
        """Return each score's float64 mean over the clips, on all ranks, for which it is defined."""
        return {
            name: torch.tensor(total / count, dtype=torch.float64, device=self.device)
            for name, (total, count) in _unpack(self._totals).items()
            if name != _CLIPS
        }

    def counts(self) -> dict[str, int]:
        """Return how many clips each mean is over, and as `"clips"` how many were seen. Call on all ranks."""
        with self.sync_context(self.dist_sync_fn, should_sync=self.sync_on_compute):
            return {_CLIPS: 0} | {name: count for name, (_, count) in _unpack(self._totals).items()}


# torchmetrics gathers tensors of one shape, but a score's name is known only to the ranks that have met it.
# So the state is JSON in a fixed number of bytes, which a model's cast to half precision also leaves alone.
def _pack(totals: _Totals) -> Tensor:
    text = json.dumps(totals).encode()
    if len(text) > _STATE_BYTES:
        raise ValueError(f"{len(totals)} score names are too many for one metric. Are they named by clip?")
    return torch.frombuffer(bytearray(text.ljust(_STATE_BYTES)), dtype=torch.uint8).clone()


def _unpack(state: Tensor) -> _Totals:
    return json.loads(state.cpu().numpy().tobytes())


def _merge(states: Tensor) -> Tensor:
    return _pack(_add(map(_unpack, states))).to(states.device)


def _add(parts: Iterable[_Totals]) -> _Totals:
    totals: _Totals = {}
    for part in parts:
        for name, (total, count) in part.items():
            before = totals.get(name, (0.0, 0))
            totals[name] = before[0] + total, before[1] + count
    return totals
