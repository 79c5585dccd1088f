"""Metrics that hold a model: the base class, and adapters for other people's."""

import inspect
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_vocal.audio import Clip, resample
from lightning_vocal.errors import UsageError
from lightning_vocal.metrics.base import ClipMetric
from lightning_vocal.metrics.cache import ReferenceCache
from lightning_vocal.metrics.waveforms import Scores, common_length, in_float32


class ModelMetric(ClipMetric):
    """A metric whose model is no submodule, so it is never trained, sharded, cast, saved or pickled."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._loaded: tuple[Any, torch.device] | None = None

    @abstractmethod
    def _build(self, device: torch.device) -> Any: ...

    def load(self, device: torch.device | str) -> None:
        self.unload()
        # A model that is built with random weights and then filled must not move the caller's generator.
        with torch.random.fork_rng(devices=[]):
            self._loaded = self._build(torch.device(device)), torch.device(device)

    def unload(self) -> None:
        self._loaded = None

    def _model(self, waveform: Tensor) -> tuple[Any, torch.device]:
        """The model and its device. If `load` was not called, it is built where `waveform` is."""
        if self._loaded is None:
            self.load(waveform.device)
        assert self._loaded is not None
        return self._loaded

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_loaded": None}


class NoReference(ModelMetric):
    """A learned quality predictor's score, `<name>`, and the reference's as a baseline, `<name>_reference`.

    Args:
        factory: Called with no arguments when the metric loads. It returns a callable that maps a
            `(1, samples)` tensor to one number. A `Module` is moved to the device and put in eval mode.
        sample_rate: The rate that the predictor takes; clips are resampled to it.
        name: Names the scores.
    """

    def __init__(self, factory: Callable[[], Any], sample_rate: int, name: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if isinstance(factory, torch.nn.Module) or not callable(factory):
            raise UsageError(
                f"factory must be a function that builds the model, not {type(factory).__name__}."
            )
        self.factory, self.sample_rate, self.name = factory, sample_rate, name
        self._references = ReferenceCache()

    def _build(self, device: torch.device) -> Any:
        predictor = self.factory()
        return predictor.to(device).eval() if isinstance(predictor, torch.nn.Module) else predictor

    @in_float32
    def score(self, clips: Sequence[Clip]) -> Scores:
        return [self._score(clip) for clip in clips]

    def _score(self, clip: Clip) -> dict[str, float]:
        scores = {}
        if len(clip.audio):
            scores[self.name] = self._predict(clip.audio, clip.sample_rate)
        if clip.reference is not None and len(clip.reference):
            scores[f"{self.name}_reference"] = self._references.get(
                self._predict, clip.reference, clip.sample_rate
            )
        return _defined(scores)

    def _predict(self, audio: Tensor, sample_rate: int) -> Tensor:
        predictor, device = self._model(audio)
        audio = resample(audio, sample_rate, self.sample_rate).to(device, copy=True)  # it may work in place
        value = torch.as_tensor(predictor(audio[None]), dtype=torch.float64)
        if value.numel() != 1:
            raise UsageError(
                f"The {self.name} predictor must give one number, not shape {tuple(value.shape)}."
            )
        return value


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
        self._compares = len(inspect.signature(metric.update).parameters) > 1

    def _build(self, device: torch.device) -> Metric:
        metric = self.metric.clone().to(device).eval()
        metric.dist_sync_on_step = False  # ranks score different numbers of clips
        return metric

    @in_float32
    def score(self, clips: Sequence[Clip]) -> Scores:
        return [self._score(clip) for clip in clips]

    def _score(self, clip: Clip) -> dict[str, float]:
        samples = common_length(clip, self.name) if self._compares else len(clip.audio)
        if samples == 0:
            return {}
        waveforms = (
            [clip.audio, clip.reference] if self._compares and clip.reference is not None else [clip.audio]
        )
        metric, device = self._model(clip.audio)
        metric.reset()
        value = metric(
            *(resample(w[:samples], clip.sample_rate, self.sample_rate).to(device) for w in waveforms)
        )
        if not isinstance(value, Mapping):
            values = torch.as_tensor(value).flatten()
            if len(values) == 1:
                return _defined({self.name: values})
            value = dict(enumerate(values))
        return _defined({f"{self.name}_{key}": part for key, part in value.items()})


def _defined(scores: Mapping[str, Tensor]) -> dict[str, float]:
    return {name: value.item() for name, value in scores.items() if not math.isnan(value.item())}
