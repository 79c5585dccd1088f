"""segmentation-3.0's weights, from pyannote's checkpoint or from an ONNX export of it."""

import os

import torch
from torch import Tensor

from lightning_vocal.inference.onnx import Layer, of_kind
from lightning_vocal.inference.weights import Architecture, Tensors, Weights, load_weights
from lightning_vocal.inference.windows import SAMPLE_RATE

# A layer's name here, its name in pyannote, and the shape of its weight; each has a bias too.
_NORMS = [
    ("wave_norm", "sincnet.wav_norm1d", (1,)),
    ("norm.0", "sincnet.norm1d.0", (80,)),
    ("norm.1", "sincnet.norm1d.1", (60,)),
    ("norm.2", "sincnet.norm1d.2", (60,)),
]
_CONVOLUTIONS = [("conv.1", "sincnet.conv1d.1", (60, 80, 5)), ("conv.2", "sincnet.conv1d.2", (60, 60, 5))]
_LINEARS = [
    ("linear.0", "linear.0", (128, 256)),
    ("linear.1", "linear.1", (128, 128)),
    ("classifier", "classifier", (7, 128)),
]
_AFFINE = _NORMS + _CONVOLUTIONS + _LINEARS
_TAPS = 251
SHAPES: dict[str, tuple[int, ...]] = {
    "sinc.weight": (80, 1, _TAPS),
    **{f"{name}.weight": shape for name, _, shape in _AFFINE},
    **{f"{name}.bias": shape[:1] for name, _, shape in _AFFINE},
    # By direction, with the gates in PyTorch's order.
    **{f"lstm.{i}.input": (2, 512, features) for i, features in enumerate([60, 256, 256, 256])},
    **{f"lstm.{i}.hidden": (2, 512, 128) for i in range(4)},
    **{f"lstm.{i}.bias": (2, 512) for i in range(4)},
}


def load_segmenter(source: str | os.PathLike[str]) -> Weights:
    return load_weights(source, Architecture("segmentation", SHAPES, _from_state_dict, _from_onnx))


def _from_state_dict(state: Tensors) -> Tensors:
    bank = "sincnet.conv1d.0.filterbank"
    tensors = {"sinc.weight": _sinc_filters(state[f"{bank}.low_hz_"], state[f"{bank}.band_hz_"])}
    for name, theirs, _ in _AFFINE:
        tensors |= {f"{name}.{part}": state[f"{theirs}.{part}"] for part in ("weight", "bias")}
    for i in range(4):
        w_ih, w_hh, b_ih, b_hh = (
            torch.stack([state[f"lstm.{part}_l{i}"], state[f"lstm.{part}_l{i}_reverse"]]).float()
            for part in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        )
        tensors |= {f"lstm.{i}.input": w_ih, f"lstm.{i}.hidden": w_hh, f"lstm.{i}.bias": b_ih + b_hh}
    return tensors


def _sinc_filters(low_hz: Tensor, band_hz: Tensor) -> Tensor:
    """`(80, 1, 251)` from 40 learnt bands: Hamming-windowed band-passes, the even ones and then the odd."""
    low = 50 + low_hz.double().abs()
    high = (low + 50 + band_hz.double().abs()).clamp_max(SAMPLE_RATE / 2)
    time = (torch.arange(_TAPS, dtype=torch.float64) - _TAPS // 2) / SAMPLE_RATE
    envelope = torch.sinc((high - low) * time) * torch.hamming_window(
        _TAPS, periodic=False, dtype=torch.float64
    )
    phase = torch.pi * (high + low) * time
    return torch.cat([envelope * phase.cos(), envelope * phase.sin()])[:, None]


def _from_onnx(layers: list[Layer]) -> Tensors:
    sinc, *convolutions = of_kind(layers, "Conv", 3)
    affine = of_kind(layers, "InstanceNormalization", 4) + convolutions + of_kind(layers, "Linear", 3)
    tensors = {"sinc.weight": sinc[0]}
    for (name, _, _), (weight, bias) in zip(_AFFINE, affine, strict=True):
        tensors |= {f"{name}.weight": weight, f"{name}.bias": bias}
    for i, (w_ih, w_hh, biases, *_) in enumerate(of_kind(layers, "LSTM", 4)):
        parts = {"input": w_ih, "hidden": w_hh, "bias": biases.float().view(2, 2, -1).sum(1)}
        for part, tensor in parts.items():  # ONNX orders the gates i, o, f, c
            tensors[f"lstm.{i}.{part}"] = tensor.unflatten(1, (4, -1))[:, [0, 2, 3, 1]].flatten(1, 2)
    return tensors
