"""The base class: per-clip scores, and their means as a torchmetrics metric."""

import itertools
import json
import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_vocal.audio import Clip
from lightning_vocal.errors import UsageError
from lightning_vocal.means import WeightedMeans

_STATE_BYTES = 2**14
_CLIPS = "clips"
_SERIAL_NUMBERS = itertools.count()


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
        self.add_state("_totals", _pack(WeightedMeans()), dist_reduce_fx=_merge)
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
            raise UsageError(f"{type(self).__name__}.score gave {len(rows)} results for {len(clips)} clips.")
        totals = _unpack(self._totals)
        totals.add(_CLIPS, 0.0, len(clips))
        for row in rows:
            for name, value in row.items():
                if not math.isnan(value):
                    totals.add(name, float(value))
        self._totals = _pack(totals).to(self._totals.device)

    def compute(self) -> dict[str, Tensor]:
        """Return each score's float64 mean over the clips, on all ranks, for which it is defined."""
        return {
            name: torch.tensor(mean, dtype=torch.float64, device=self.device)
            for name, mean in _unpack(self._totals).means().items()
            if name != _CLIPS
        }

    def counts(self) -> dict[str, int]:
        """Return how many clips each mean is over, and as `"clips"` how many were seen. Call on all ranks."""
        with self.sync_context(self.dist_sync_fn, should_sync=self.sync_on_compute):
            return {_CLIPS: 0} | {name: int(count) for name, (_, count) in _unpack(self._totals).sums.items()}


# torchmetrics gathers tensors of one shape, but a score's name is known only to the ranks that have met it.
# So the state is JSON in a fixed number of bytes, which a model's cast to half precision also leaves alone.
def _pack(totals: WeightedMeans) -> Tensor:
    text = json.dumps(totals.sums).encode()
    if len(text) > _STATE_BYTES:
        raise UsageError(
            f"{len(totals.sums)} score names are too many for one metric. Are they named by clip?"
        )
    return torch.frombuffer(bytearray(text.ljust(_STATE_BYTES)), dtype=torch.uint8).clone()


def _unpack(state: Tensor) -> WeightedMeans:
    return WeightedMeans(json.loads(state.cpu().numpy().tobytes()))


def _merge(states: Tensor) -> Tensor:
    return _pack(WeightedMeans.merged(map(_unpack, states))).to(states.device)
