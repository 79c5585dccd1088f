"""pyannote's segmentation-3.0: which of up to three voices sound, every 17 ms."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from math import ceil
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_vocal.audio import F0_RANGE, PitchTracker, Tracker, reading
from lightning_vocal.errors import UsageError, require_choice
from lightning_vocal.inference.library_lstm import library_lstm
from lightning_vocal.inference.model import Model
from lightning_vocal.inference.runner import plan
from lightning_vocal.inference.segmenter_weights import load_segmenter
from lightning_vocal.inference.threads import in_halves, paired, spread
from lightning_vocal.inference.voice import Activity, detect, gather_evidence
from lightning_vocal.inference.weights import Weights
from lightning_vocal.inference.windows import (
    FRAME_SIZE,
    FRAME_STEP,
    MAX_SAMPLES,
    SAMPLE_RATE,
    WINDOW_SAMPLES,
    check_float,
    check_length,
    check_recording,
    sliding_windows,
    step_samples,
    window_starts,
)
from lightning_vocal.kernels import EPSILON, conv2d, conv_pool, convolve, instance_norm, pool
from lightning_vocal.kernels import lstm as recurrence

SEGMENTER_SOURCE = "onnx-community/pyannote-segmentation-3.0"

_SINC_STRIDE = 10
_SLOPE = 0.01
_CHANNELS, _PADDED = 60, 64  # four channels of zeros align every row in memory
_WINDOWS_A_THREAD = 16
_ONE_VOICE, _TWO_VOICES = 1, 4  # the first class with so many

_Keep = Callable[[str, Tensor], object]


def _discard(name: str, output: Tensor) -> None:
    pass


class Segmenter(Model):
    """Log-probabilities of seven classes a frame: nobody, speaker 1, 2 or 3, and 1+2, 1+3 or 2+3.

    Make one with `from_pretrained`. Inputs are at 16 kHz, on any device; results are float32 tensors on
    the model's device, and the caller's to keep.
    """

    _MATHS = ("fp32", "tf32", "fp16")
    _CLASSES = (1, 8, 32, 64, 128, 256)
    _TIMED_SHAPE = (32, WINDOW_SAMPLES)

    def __init__(self, weights: Weights, *, lstm: str = "auto", **options: Any) -> None:
        require_choice("lstm", lstm, ("auto", "standard", "persistent"))
        self._lstm = lstm
        super().__init__(weights, **options)
        fell_back = options["backend"] == "auto" and self.device.type == "cuda"
        if lstm == "persistent" and self.backend == "torch" and not fell_back:
            raise UsageError("lstm='persistent' is a Triton kernel, and the backend is PyTorch.")

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str] = SEGMENTER_SOURCE,
        *,
        device: torch.device | str = "cpu",
        math: str = "fp32",
        backend: str = "auto",
        lstm: str = "auto",
        cuda_graph: bool = True,
    ) -> Self:
        """Load the weights, downloading them if `source` names a model on the Hugging Face hub.

        Args:
            source: A hub name, a folder, or an ONNX, safetensors or pyannote checkpoint file.
            math: "fp32", "tf32" or "fp16". The sinc filters and all sums stay in fp32.
            backend: "triton", "torch", or "auto": Triton where it is faster than PyTorch, and agrees.
            lstm: "persistent" (ours), "standard" (PyTorch's), or "auto", which `backend` decides.
            cuda_graph: Whether to capture each batch class once and replay it.
        """
        weights = load_segmenter(source)
        return cls(weights, device=device, math=math, backend=backend, lstm=lstm, cuda_graph=cuda_graph)

    @staticmethod
    def num_frames(samples: int) -> int:
        """How many frames a window of `samples` gives."""
        return max(0, (samples - FRAME_SIZE) // FRAME_STEP + 1)

    def __call__(self, windows: Tensor) -> Tensor:
        """`(batch, samples)` to `(batch, frames, 7)`."""
        _check_windows(windows)
        with self._running():
            if not len(windows):
                return torch.empty(0, self.num_frames(windows.shape[1]), 7, device=self.device)
            if self._on_threads:
                return self._spread(len(windows), lambda rows: map(self._sinc, windows[rows].cpu().split(1)))
            return self._runner.run(lambda x: self._decode(self._encode(self._sinc(x))), windows)

    def activity(
        self,
        audio: Tensor,
        step_seconds: float = 1.0,
        *,
        tracker: Tracker = None,
        f0_range: tuple[float, float] = F0_RANGE,
    ) -> Activity:
        """Where someone sings in a whole recording, from this model, the pitch and the level together.

        Args:
            audio: `(samples,)` at 16 kHz, of any length.
            step_seconds: The time between the model's 10 s windows, none of which is padded.
            tracker: As for `estimate_pitch`. A function must give a value every 270 samples.
            f0_range: The lowest and highest pitch to look for, in Hz.

        Returns:
            `voice` and `overlap`, each `(frames,)` of booleans on the CPU, with a frame every 270 samples.
        """
        check_recording(audio)
        count = partial(self.count_voices, step_seconds=step_seconds)
        return detect(
            gather_evidence(reading(audio.detach().float()), count, PitchTracker(tracker, f0_range))
        )

    def count_voices(self, audio: Tensor, step_seconds: float = 1.0) -> Tensor:
        """The model alone: `(samples,)` to the voices in each 270 samples, averaged over its windows."""
        *starts, last = window_starts(len(audio), step_samples(step_seconds))
        outputs = [self.slide(audio[: starts[-1] + WINDOW_SAMPLES], step_seconds)] if starts else []
        outputs += [self(audio[None, last:])] if len(audio) >= FRAME_SIZE else []
        windows = [classes for log_probs in outputs for classes in log_probs.argmax(-1).cpu()]
        votes, weights = torch.zeros(2, ceil(len(audio) / FRAME_STEP))
        for start, classes in zip([*starts, last], windows, strict=False):
            voices = (classes >= _ONE_VOICE).float() + (classes >= _TWO_VOICES)
            # A frame stands for its middle, one step in. The outermost also speak for what lies beyond.
            voices, first = F.pad(voices[None], (1, 3), mode="replicate")[0], round(start / FRAME_STEP)
            weight = torch.hamming_window(len(voices), periodic=False)[: len(votes) - first]
            votes[first : first + len(weight)] += weight * voices[: len(weight)]
            weights[first : first + len(weight)] += weight
        return votes / weights.clamp_min(1e-3)

    def slide(self, audio: Tensor, step_seconds: float = 1.0) -> Tensor:
        """`(samples,)` to `(windows, 589, 7)`, a 10 s window every step, as pyannote computes them.

        The last is padded with zeros, among which the model misses a voice. To find singing, use `activity`.
        """
        windows = sliding_windows(audio, step_seconds, self.device)
        if not self._on_threads:
            return self(windows)
        with self._running():
            return self._spread(len(windows), lambda rows: self._shared_sinc(windows[rows]))

    def intermediates(self, windows: Tensor) -> dict[str, Tensor]:
        """Every stage's output, `(batch, steps, channels)`, in order and for a few windows.

        The stages are "sinc", "conv.1" and "conv.2" (pooled), "norm.0" to "norm.2" and "linear.0" and
        "linear.1" (activated), "lstm.0" to "lstm.3", and "log_probs".
        """
        _check_windows(windows)
        if not 1 <= len(windows) <= self._CLASSES[-1]:
            raise UsageError(f"intermediates takes 1 to {self._CLASSES[-1]} windows, not {len(windows)}.")
        stages = {}

        def keep(name: str, output: Tensor) -> None:
            unpadded = output[..., :_CHANNELS] if output.shape[-1] == _PADDED else output
            stages[name] = unpadded.to(torch.float32, copy=True)

        with self._running():
            x = self._sinc(windows.to(self.device).contiguous())
            keep("log_probs", self._decode(self._encode(x, keep), keep))
        return stages

    def _sinc(self, windows: Tensor) -> Tensor:
        x = windows.float()[..., None]
        x = self._op(instance_norm, "narrow", x, *self._layers["unit"], slope=1.0, dtype=torch.float32)
        return self._conv_pool("sinc", x, stride=_SINC_STRIDE, absolute=True, exact=True)

    def _conv_pool(self, name: str, x: Tensor, stride: int = 1, **options: bool) -> Tensor:
        weight, bias = self._layers[name]
        return in_halves(
            lambda part: self._op(conv_pool, "wide", part, weight, bias, stride=stride, **options),
            x,
            size=weight.shape[1] + 2 * stride,
            hop=3 * stride,
        )

    def _shared_sinc(self, windows: Tensor) -> Iterator[Tensor]:
        """`_sinc` of each window from one convolution: a window's norm only scales and shifts its part."""
        (weight, bias), step = self._layers["sinc"], windows.stride(0)
        audio = windows.as_strided([(len(windows) - 1) * step + WINDOW_SAMPLES], [1])
        filtered, gain = convolve(audio[None, :, None], weight, None, _SINC_STRIDE), weight.sum((1, 2))
        positions = (WINDOW_SAMPLES - weight.shape[1]) // _SINC_STRIDE + 1
        for index, window in enumerate(audio.unfold(0, WINDOW_SAMPLES, step)):
            mean = window.mean()
            scale = torch.rsqrt((window - mean).square().mean() + EPSILON)
            part = filtered.narrow(1, index * step // _SINC_STRIDE, positions)
            yield pool(torch.add(bias - mean * scale * gain, part, alpha=scale.item()).abs_())

    def _encode(self, x: Tensor, keep: _Keep = _discard) -> Tensor:
        keep("sinc", x)
        for i in range(3):
            if i:
                x = self._conv_pool(f"conv.{i}", x)
                keep(f"conv.{i}", x)
            x = self._op(
                instance_norm, "narrow", x, *self._layers[f"norm.{i}"], slope=_SLOPE, dtype=self._dtype
            )
            keep(f"norm.{i}", x)
        return x

    def _decode(self, x: Tensor, keep: _Keep = _discard) -> Tensor:
        for i in range(4):
            layer = self._layers[f"lstm.{i}"]
            x = self._persistent_lstm(x, *layer) if self._persistent else layer(x)
            keep(f"lstm.{i}", x)
        return in_halves(lambda part: self._head(part.contiguous(), keep), x)

    def _head(self, x: Tensor, keep: _Keep) -> Tensor:
        for i, (slot, dtype) in enumerate([("wide", self._dtype), ("narrow", torch.float32)]):
            weight, bias = self._layers[f"linear.{i}"]
            x = self._op(conv2d, slot, x[:, None], weight, bias, slope=_SLOPE, dtype=dtype)[:, 0]
            keep(f"linear.{i}", x)
        weight, bias = self._layers["classifier"]
        logits = self._op(conv2d, "wide", x[:, None], weight[:, None, None], bias, slope=1.0, exact=True)
        return logits[:, 0].log_softmax(-1)

    def _persistent_lstm(
        self, x: Tensor, input_weight: Tensor, bias: Tensor, hidden_weight: Tensor
    ) -> Tensor:
        gates = self._op(conv2d, "wide", x[:, None], input_weight, bias, slope=1.0, dtype=torch.float32)
        return self._op(
            recurrence, "narrow", gates.view(*x.shape[:2], 2, 4, -1), hidden_weight, dtype=self._dtype
        )

    def _spread(self, count: int, sinc: Callable[[slice], Iterator[Tensor]]) -> Tensor:
        """Give each thread its own windows: convolved singly, to stay in its cache, then decoded together."""
        threads = torch.get_num_threads()
        rounds = ceil(count / (threads * _WINDOWS_A_THREAD))
        batches = [rows for rows, _ in plan(count, [ceil(count / (threads * rounds))])]

        def run(rows: slice) -> Tensor:
            with paired():
                return self._decode(torch.cat([*map(self._encode, sinc(rows))]))

        return torch.cat(spread(run, batches))

    def _paths(self) -> list[str]:
        if self._lstm == "persistent":
            return ["triton"]
        return ["torch", "triton, standard LSTM", *["triton"] * (self._lstm == "auto")]

    @property
    def _persistent(self) -> bool:
        return self._path == "triton" and self._lstm != "standard"

    def _prepare(self) -> dict[str, Any]:
        w = {name: _pad_channels(tensor) for name, tensor in self._weights.tensors.items()}
        exact = partial(self._layer, dtype=torch.float32)
        # The waveform norm's small gain and large shift go into the filters: applied first, as published,
        # they would bury the signal in the low bits of a constant.
        sinc = w["sinc.weight"].double().mT
        layers: dict[str, Any] = {
            "unit": exact(torch.ones(1), torch.zeros(1)),
            "sinc": exact(sinc * w["wave_norm.weight"], sinc.sum((1, 2)) * w["wave_norm.bias"]),
            "classifier": exact(w["classifier.weight"], w["classifier.bias"]),
        }
        for i in range(3):
            layers[f"norm.{i}"] = exact(w[f"norm.{i}.weight"], w[f"norm.{i}.bias"])
        for i in range(2):
            layers[f"conv.{i + 1}"] = self._layer(w[f"conv.{i + 1}.weight"].mT, w[f"conv.{i + 1}.bias"])
            layers[f"linear.{i}"] = self._layer(w[f"linear.{i}.weight"][:, None, None], w[f"linear.{i}.bias"])
        for i in range(4):
            layers[f"lstm.{i}"] = self._prepare_lstm(
                *(w[f"lstm.{i}.{part}"] for part in ("input", "hidden", "bias"))
            )
        return layers

    def _prepare_lstm(self, input_weight: Tensor, hidden_weight: Tensor, bias: Tensor) -> Any:
        if not self._persistent:
            return library_lstm(
                *(x.to(self.device, self._dtype) for x in (input_weight, hidden_weight, bias))
            )
        # float16 has all of TF32's digits, and only in float16 do the weights fit one multiprocessor.
        dtype = torch.float16 if self._tf32 else self._dtype
        hidden_weight = hidden_weight.unflatten(1, (4, -1)).mT.to(self.device, dtype).contiguous()
        return *self._layer(input_weight.flatten(0, 1)[:, None, None], bias.flatten()), hidden_weight

    def _probe(self) -> Tensor:
        time = torch.arange(2 * SAMPLE_RATE, device=self.device) / SAMPLE_RATE
        sawtooth = (220 * time + torch.sin(30 * time)) % 1 - 0.5
        return self((sawtooth * torch.sin(4 * time).relu())[None])


def _check_windows(windows: Tensor) -> None:
    check_float("windows", windows, "batch", "samples")
    check_length(windows.shape[1], FRAME_SIZE, MAX_SAMPLES, "samples")


def _pad_channels(tensor: Tensor) -> Tensor:
    extra = [_PADDED - _CHANNELS if size == _CHANNELS else 0 for size in reversed(tensor.shape)]
    return F.pad(tensor, [amount for after in extra for amount in (0, after)])
