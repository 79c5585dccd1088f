"""The base class: per-clip scores, and their means as a torchmetrics metric."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_vocal.audio import Clip
from lightning_vocal.errors import HookError, UsageError, require
from lightning_vocal.means import WeightedMeans

Row = Mapping[str, float | str]

_STATE_BYTES = 2**15
_COUNT = "\t"  # before a name in the state: the number of its clips, where the name alone has their weight
_CLIPS = _COUNT + "clips"
_SERIAL_NUMBERS = itertools.count()


class Weighted(float):
    """A clip's score that counts `weight` times in the mean, as an error rate does by its number of words."""

    weight: float

    def __new__(cls, value: float, weight: float = 1) -> "Weighted":
        require("weight", weight, 0 < weight < math.inf, "positive")
        self = super().__new__(cls, value)
        self.weight = float(weight)
        return self


class ScoreInfo(NamedTuple):
    """How a table of results shows a score.

    Attributes:
        heading: Its column's heading.
        higher_is_better: Which way it is ranked; None for neither.
        unit: Such as "dB".
        digits: How many follow the decimal point.
    """

    heading: str
    higher_is_better: bool | None = None
    unit: str = ""
    digits: int = 3


class ClipMetric(Metric):
    """Scores clips one by one, and as a `torchmetrics.Metric` averages the scores.

    A subclass writes `score`. For a score of the whole set it writes `update` and `compute` as well or
    instead, and keeps what they share in states that `add_state` has registered. If it needs a model it
    builds it in `load` and drops it in `unload`, which `SVSValidation` calls around each audio pass.

    Attributes:
        score_info: A `ScoreInfo` for each score's name. One without is ranked by `higher_is_better`.

    Examples:
        >>> class Peak(ClipMetric):
        ...     def score(self, clips):
        ...         return [{"peak": clip.audio.abs().max()} for clip in clips]
        >>> Peak()([Clip(torch.ones(9), 8000), Clip(torch.zeros(9), 8000)])["peak"].item()
        0.5
    """

    score_info: ClassVar[Mapping[str, ScoreInfo]] = {}
    is_differentiable = False
    full_state_update = False
    _totals: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if type(self).score is ClipMetric.score and type(self).update is ClipMetric.update:
            raise UsageError(f"{type(self).__name__} must define score, or else update and compute.")
        self.add_state("_totals", _pack(WeightedMeans()), dist_reduce_fx=_merge)
        # MetricCollection updates only one of any metrics whose states are equal after its first batch,
        # as ours would all be if that batch had no reference.
        self.add_state("_serial_number", torch.tensor(next(_SERIAL_NUMBERS)), dist_reduce_fx="max")

    def score(self, clips: Sequence[Clip]) -> Sequence[Row]:
        """Return each clip's scores by name, leaving out any that is undefined for it.

        A value is a number, a `Weighted` number, or a string, which goes to `scores.csv` and into no mean.
        """
        return [{} for _ in clips]

    def load(self, device: torch.device | str) -> None:
        """Build on `device` whatever model `score` needs."""

    def unload(self) -> None:
        """Free what `load` built."""

    def update(self, clips: Sequence[Clip]) -> None:
        """Add the scores of `clips` to the running means."""
        totals = _unpack(self._totals)
        totals.add(_CLIPS, 0.0, len(clips))
        for row in scored(self, clips):
            for name, value, weight in numbers(row):
                totals.add(name, value, weight)
                totals.add(_COUNT + name, 0.0)
        self._totals = _pack(totals).to(self._totals.device)

    def compute(self) -> dict[str, Tensor]:
        """Return each score's mean over the clips, on all ranks, for which it is defined.

        It is summed in float64, and has that type on every device that has it.
        """
        means = _unpack(self._totals).means()
        return self._as_tensors({name: mean for name, mean in means.items() if not name.startswith(_COUNT)})

    def counts(self) -> dict[str, int]:
        """Return how many clips each mean is over, and as `"clips"` how many were seen. Call on all ranks."""
        with self.sync_context(self.dist_sync_fn, should_sync=self.sync_on_compute):
            sums = _unpack(self._totals).sums
        counts = {name[1:]: int(count) for name, (_, count) in sums.items() if name.startswith(_COUNT)}
        return {"clips": 0} | counts

    def _as_tensors(self, values: Mapping[str, float]) -> dict[str, Tensor]:
        dtype = torch.float64 if has_float64(self.device) else torch.float32
        return {name: torch.tensor(value, dtype=dtype, device=self.device) for name, value in values.items()}


def scored(metric: ClipMetric, clips: Sequence[Clip]) -> list[dict[str, float | str]]:
    """`metric.score(clips)`, checked, as plain numbers and text."""
    rows = metric.score(clips)
    if len(rows) != len(clips):
        raise HookError(f"{type(metric).__name__}.score gave {len(rows)} results for {len(clips)} clips.")
    return [defined(row) for row in rows]


def defined(row: Mapping[str, Any]) -> dict[str, float | str]:
    """The row with floats in place of tensors, and without NaN."""
    plain = {key: value if isinstance(value, str | Weighted) else float(value) for key, value in row.items()}
    return {key: value for key, value in plain.items() if isinstance(value, str) or not math.isnan(value)}


def numbers(row: Row) -> Iterator[tuple[str, float, float]]:
    """The name, value and weight of each score that is not text."""
    for name, value in row.items():
        if not isinstance(value, str):
            yield name, float(value), value.weight if isinstance(value, Weighted) else 1


def has_float64(device: torch.device) -> bool:
    """Whether the device has float64, which Apple's GPUs do not."""
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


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
