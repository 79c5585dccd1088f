"""Metrics that hold a model: the base class, and adapters for other people's."""

import inspect
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_vocal.audio import Clip, resample
from lightning_vocal.errors import HookError, UsageError
from lightning_vocal.metrics.base import Row
from lightning_vocal.metrics.waveforms import FeatureMetric, Float32Metric, paired

_MAX_VALUES = 16


class ModelMetric(Float32Metric):
    """A metric whose model is no submodule, so it is never trained, sharded, cast, saved or pickled."""

    _loaded: Any = None

    @abstractmethod
    def _build(self, device: torch.device) -> Any: ...

    def load(self, device: torch.device | str) -> None:
        self.unload()
        # A model that is built with random weights and then filled must not move the caller's generator.
        with torch.random.fork_rng(devices=[]):
            self._where = torch.device(device)
            vars(self)["_loaded"] = self._build(self._where)  # past Module, which would make it a submodule

    def unload(self) -> None:
        self._loaded = None

    def _move(self, device: torch.device) -> None:
        """The model stays where it is. If `load` was not called, it is built on the clips' device."""
        if self._loaded is None:
            self.load(device)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_loaded": None}


class NoReference(ModelMetric, FeatureMetric):
    """A learned quality predictor's score, `<name>`, and the reference's as a baseline, `<name>_reference`.

    Args:
        factory: Called with no arguments when the metric loads. It returns a callable that maps a
            `(1, samples)` tensor to one number, or to several in a dict, a tuple or a tensor. A `Module` is
            moved to the device and put in eval mode.
        sample_rate: The rate that the predictor takes; clips are resampled to it.
        name: Names the scores. Several are named `<name>_<key>`, or `<name>_0`, `<name>_1` and so on.
        higher_is_better: Which way a table of results ranks them; None for neither.
    """

    def __init__(
        self,
        factory: Callable[[], Any],
        sample_rate: int,
        name: str,
        *,
        higher_is_better: bool | None = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if isinstance(factory, torch.nn.Module) or not callable(factory):
            raise UsageError(
                f"factory must be a function that builds the model, not {type(factory).__name__}."
            )
        self.factory, self.sample_rate, self.name = factory, sample_rate, name
        vars(self)["higher_is_better"] = higher_is_better  # Metric lets only a class set it
        self._names: dict[str, None] = {}  # in the order of the values that `_analyse` returns

    def _build(self, device: torch.device) -> Any:
        predictor = self.factory()
        return predictor.to(device).eval() if isinstance(predictor, torch.nn.Module) else predictor

    def _score(self, clip: Clip, *found: Tensor) -> Row:
        return {
            name + suffix: value
            for suffix, values in zip(("", "_reference"), found, strict=False)
            for name, value in zip(self._names, values.tolist(), strict=False)
        }

    def _analyse(self, audio: Tensor, sample_rate: int) -> Tensor:
        audio = self._sent(resample(audio, sample_rate, self.sample_rate).clone())  # it may work in place
        values = _named(self.name, self._loaded(audio[None])) if len(audio) else {}
        self._names |= dict.fromkeys(values)
        return torch.tensor([values.get(name, math.nan) for name in self._names], dtype=torch.float64)


class FromTorchMetrics(ModelMetric):
    """Any torchmetrics audio metric, run on one clip at a time.

    Args:
        metric: One whose `update` takes `(preds, target)`, which are compared frame by frame, or `(preds)`.
        sample_rate: The rate that it takes; clips are resampled to it.
        name: Names the score. Several values are named `<name>_<key>`, or `<name>_0`, `<name>_1` and so on.
    """

    metric: Metric

    def __init__(self, metric: Metric, sample_rate: int, name: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(metric, Metric):
            raise UsageError(f"metric must be an instance of torchmetrics.Metric, not {metric!r}.")
        object.__setattr__(self, "metric", metric)  # past Module, which would make it a submodule
        self.sample_rate, self.name = sample_rate, name
        vars(self)["higher_is_better"] = metric.higher_is_better
        self._compares = len(inspect.signature(metric.update).parameters) > 1

    def _build(self, device: torch.device) -> Metric:
        metric = self.metric.clone().to(device).eval()
        metric.dist_sync_on_step = False  # ranks score different numbers of clips
        return metric

    def _score(self, clip: Clip) -> Row:
        waveforms = paired(clip, self.name) if self._compares else [clip.audio]
        if not waveforms or not len(clip.audio):
            return {}
        self._loaded.reset()
        inputs = (self._sent(resample(audio, clip.sample_rate, self.sample_rate)) for audio in waveforms)
        return _named(self.name, self._loaded(*inputs))


def _named(name: str, output: Any) -> dict[str, float]:
    """A model's one number or several, each under a name."""
    if isinstance(output, tuple) and hasattr(output, "_asdict"):
        output = output._asdict()
    if isinstance(output, Mapping):
        parts = dict(output)
    elif isinstance(output, list | tuple):
        parts = dict(enumerate(output))
    elif isinstance(output, Tensor | np.ndarray):
        parts = dict(enumerate(output.flatten().tolist()))
    else:
        return {name: float(output)}
    if len(parts) > _MAX_VALUES:
        raise HookError(f"{name} gave {len(parts)} values for one clip. Pool them over the frames.")
    if len(parts) == 1 and not isinstance(output, Mapping):
        return _named(name, parts[0])
    return {
        full: value for key, part in parts.items() for full, value in _named(f"{name}_{key}", part).items()
    }
