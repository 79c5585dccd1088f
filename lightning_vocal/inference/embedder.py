"""WeSpeaker's ResNet34: a speaker embedding for each of a window's masks."""

import os
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_vocal.errors import UsageError
from lightning_vocal.inference.embedder_weights import BLOCKS, SIZE, load_embedder
from lightning_vocal.inference.fbank import BINS, FRAME_SIZE, FRAME_STEP, filter_bank, mel_filters
from lightning_vocal.inference.model import Model
from lightning_vocal.inference.precision import float32_precision
from lightning_vocal.inference.runner import plan
from lightning_vocal.inference.threads import spread
from lightning_vocal.inference.windows import MAX_SAMPLES, check_float, check_length, sliding_windows
from lightning_vocal.kernels import PackedConv2d, WinogradConv2d, can_pack, conv2d, stats_pool

EMBEDDER_SOURCE = "pyannote/wespeaker-voxceleb-resnet34-LM"

_MAX_MASKS = 4096  # of a window; it keeps every offset in a kernel within 32 bits
_WINOGRAD_CHANNELS = 128  # with fewer, its transforms cost more than they save
_STEP, _REACH = 8, 112  # in frames: between the last stage's features, and how far each of them sees
_STRIDES = {name: stride for name, _, _, stride in BLOCKS}


class Embedder(Model):
    """Embeddings of 256 numbers, whose cosine says how alike two voices are.

    Make one with `from_pretrained`. Inputs are at 16 kHz, on any device; results are float32 tensors on
    the model's device, and the caller's to keep.
    """

    _MATHS = ("fp32", "tf32", "fp16", "bf16")
    _CLASSES = (1, 2, 4, 8, 16, 32)
    _TIMED_SHAPE = (8, 998, BINS)

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str] = EMBEDDER_SOURCE,
        *,
        device: torch.device | str = "cpu",
        math: str = "fp32",
        backend: str = "auto",
        cuda_graph: bool = True,
    ) -> Self:
        """Load the weights, downloading them if `source` names a model on the Hugging Face hub.

        Args:
            source: A hub name, a folder, or an ONNX, safetensors, pyannote or WeSpeaker checkpoint file.
            math: "fp32", "tf32", "fp16" or "bf16". The filter bank, the pooling and all sums stay in fp32.
                Under "bf16", the first stage is in fp16 on CUDA and in fp32 on the CPU.
            backend: "triton", "torch", or "auto": Triton where it is faster than PyTorch, and agrees.
            cuda_graph: Whether to capture each batch class once and replay it.
        """
        return cls(load_embedder(source), device=device, math=math, backend=backend, cuda_graph=cuda_graph)

    def fbank(self, windows: Tensor) -> Tensor:
        """`(batch, samples)` to `(batch, frames, 80)`: Kaldi's filter bank, less its mean over time."""
        check_float("windows", windows, "batch", "samples")
        check_length(windows.shape[1], FRAME_SIZE, MAX_SAMPLES, "samples")
        frames = (windows.shape[1] - FRAME_SIZE) // FRAME_STEP + 1
        with self._running(), float32_precision(self.device, tf32=False):
            out = torch.empty(len(windows), frames, BINS, dtype=torch.float32, device=self.device)
            for rows, _ in plan(len(windows), self._CLASSES):
                out[rows] = filter_bank(windows[rows].to(self.device, torch.float32), self._layers["mel"])
            return out

    def __call__(self, fbank: Tensor, masks: Tensor | None = None) -> Tensor:
        """`(batch, frames, 80)` to `(batch, speakers, 256)`, or to `(batch, 256)` without masks.

        `masks`, `(batch, speakers, any length)`, weigh the frames from 0 to 1 and are resized by nearest
        neighbour. An empty mask gives a finite embedding that says nothing about a voice.
        """
        check_float("fbank", fbank, "batch", "frames", "80")
        check_length(fbank.shape[1], 1, MAX_SAMPLES // FRAME_STEP, "frames")
        if fbank.shape[2] != BINS:
            raise UsageError(f"fbank must have {BINS} bins, not {fbank.shape[2]}.")
        _check_masks(masks, len(fbank))
        with self._running():
            weights = torch.ones(len(fbank), 1, 1, device=self.device) if masks is None else masks
            if not weights.numel():
                out = torch.empty(*weights.shape[:2], SIZE, device=self.device)
            else:
                weights = F.interpolate(weights.to(self.device, torch.float32), (fbank.shape[1] + 7) // 8)
                out = self._run(fbank, weights)
            return out[:, 0] if masks is None else out

    def slide(self, audio: Tensor, masks: Tensor | None = None, step_seconds: float = 1.0) -> Tensor:
        """Embed the windows of `Segmenter.slide`.

        `(samples,)` and `(windows, speakers, any length)` to `(windows, speakers, 256)`.
        """
        windows = sliding_windows(audio, step_seconds, self.device)
        _check_masks(masks, len(windows))
        batches = (rows for rows, _ in plan(len(windows), self._CLASSES))
        return torch.cat([self(self.fbank(windows[i]), None if masks is None else masks[i]) for i in batches])

    def _run(self, fbank: Tensor, masks: Tensor) -> Tensor:
        if not self._on_threads:
            return self._runner.run(self._forward, fbank, masks)
        if len(fbank) == 1 and torch.get_num_threads() > 1 and fbank.shape[1] > 4 * _REACH:
            return self._pool(self._features_in_halves(fbank.cpu()), masks)
        # A window at a time stays in the cache, and gives the same bits wherever it is in the batch.
        windows = list(zip(fbank.cpu().split(1), masks.split(1), strict=True))
        return torch.cat(spread(lambda window: self._forward(*window), windows))

    def _forward(self, fbank: Tensor, masks: Tensor) -> Tensor:
        return self._pool(self._features(fbank), masks)

    def _features_in_halves(self, fbank: Tensor) -> Tensor:
        """Threads share one convolution so badly that computing the overlap twice is faster."""
        cut = fbank.shape[1] // (2 * _STEP) * _STEP
        end = fbank[:, cut - _REACH :]
        first, second = spread(self._features, [fbank[:, : end.shape[1]], end])  # alike, to share the weights
        return torch.cat([first[:, : cut // _STEP], second[:, _REACH // _STEP :]], 1)

    def _features(self, fbank: Tensor) -> Tensor:
        """Feature maps are `(batch, time, frequency, channels)`. A block's result replaces its shortcut."""
        slot, spare = "even", "odd"
        x = self._conv("conv1", slot, fbank.to(self._dtype_of("conv1"))[..., None].contiguous())
        for name, _, _, stride in BLOCKS:
            inner = self._conv(f"{name}.conv1", "inner", x)
            if stride > 1:
                slot, spare = spare, slot
                x = self._conv(f"{name}.shortcut", slot, x, relu=False)
            x = self._conv(f"{name}.conv2", slot, inner, x)
        return x

    def _pool(self, features: Tensor, masks: Tensor) -> Tensor:
        """The features end in the slot "odd", so the other two are free."""
        statistics = self._op(stats_pool, "inner", features.flatten(2), masks)
        weight, bias = self._layers["linear"]
        return self._op(conv2d, "even", statistics[:, None], weight, bias, slope=1.0, exact=True)[:, 0]

    def _conv(
        self, name: str, slot: str, x: Tensor, residual: Tensor | None = None, relu: bool = True
    ) -> Tensor:
        layer = self._layers[name]
        dtype = self._dtype if name == "layer1.2.conv2" else x.dtype  # where the first stage ends
        if callable(layer):
            return layer(x, residual, relu=relu).to(dtype)
        slope = 0.0 if relu else 1.0
        return self._op(conv2d, slot, x, *layer, residual, stride=_stride_of(name), slope=slope, dtype=dtype)

    def _dtype_of(self, layer: str) -> torch.dtype:
        """The first stage in bf16 would take the cosine with fp32 below 0.999, so it gets more digits."""
        if self.math == "bf16" and layer.startswith(("conv1", "layer1")):
            return torch.float32 if self._on_threads else torch.float16
        return self._dtype

    def _prepare(self) -> dict[str, Any]:
        if self._on_threads:
            # glibc keeps up to twice the largest block that it has freed, if that was under 32 MiB. Without
            # this one, it would give the feature maps back after each window, and fault them in again.
            torch.empty(31 << 20, dtype=torch.uint8, device=self.device)
        w = self._weights.tensors
        # The published layout has frequency before time, and pools channels before frequency.
        linear = w["linear.weight"].view(SIZE, 2, -1, BINS // 8).mT.reshape(SIZE, 1, 1, -1)
        names = [key.removesuffix(".weight") for key, tensor in w.items() if tensor.ndim == 4]
        return {name: self._prepare_conv(name) for name in names} | {
            "mel": mel_filters().to(self.device),
            "linear": self._layer(linear, w["linear.bias"], torch.float32),
        }

    def _prepare_conv(self, name: str) -> PackedConv2d | WinogradConv2d | tuple[Tensor, Tensor]:
        w, dtype = self._weights.tensors, self._dtype_of(name)
        weight, bias = self._layer(w[f"{name}.weight"].permute(0, 3, 2, 1), w[f"{name}.bias"], dtype)
        if not (self._on_threads and can_pack(dtype)):
            return weight, bias
        if dtype == torch.float32 and len(weight) == weight.shape[3] >= _WINOGRAD_CHANNELS:
            return WinogradConv2d(weight, bias)
        return PackedConv2d(weight, bias, _stride_of(name))

    def _probe(self) -> Tensor:
        fbank = torch.randn(1, 100, BINS, generator=torch.Generator().manual_seed(0), device="cpu")
        return self(fbank, torch.linspace(0, 1, 26, device="cpu").view(1, 2, 13))


def _stride_of(layer: str) -> int:
    block, _, part = layer.rpartition(".")
    return 1 if part == "conv2" else _STRIDES.get(block, 1)


def _check_masks(masks: Tensor | None, windows: int) -> None:
    if masks is not None and (masks.ndim != 3 or len(masks) != windows or not masks.shape[2]):
        raise UsageError(
            f"masks must have the shape ({windows}, speakers, length), not {tuple(masks.shape)}."
        )
    if masks is not None and masks.shape[1] > _MAX_MASKS:
        raise UsageError(f"A window takes at most {_MAX_MASKS:,} masks, not {masks.shape[1]:,}.")
