"""ResNet34's weights, from pyannote's or WeSpeaker's checkpoint or an ONNX export, with the norms folded."""

import os

import torch

from lightning_vocal.errors import UsageError
from lightning_vocal.inference.onnx import Layer, of_kind
from lightning_vocal.inference.weights import Architecture, Tensors, Weights, load_weights

SIZE = 256

# A residual block's name, its channels in and out, and its stride.
BLOCKS = [
    (f"layer{stage + 1}.{block}", (32 << stage) // stride, 32 << stage, stride)
    for stage, blocks in enumerate([3, 4, 6, 3])
    for block in range(blocks)
    for stride in [2 if stage and not block else 1]
]


def _convolutions() -> dict[str, tuple[int, ...]]:
    """Each one's shape, in the order in which they run."""
    shapes: dict[str, tuple[int, ...]] = {"conv1": (32, 1, 3, 3)}
    for name, before, after, stride in BLOCKS:
        shapes |= {f"{name}.conv1": (after, before, 3, 3), f"{name}.conv2": (after, after, 3, 3)}
        if stride > 1:
            shapes[f"{name}.shortcut"] = (after, before, 1, 1)
    return shapes


SHAPES = {
    f"{name}.{part}": shape if part == "weight" else shape[:1]
    for name, shape in (_convolutions() | {"linear": (SIZE, 5120)}).items()
    for part in ("weight", "bias")
}


def load_embedder(source: str | os.PathLike[str]) -> Weights:
    return load_weights(source, Architecture("embedding", SHAPES, _from_state_dict, _from_onnx))


def _from_state_dict(state: Tensors) -> Tensors:
    state = {name.removeprefix("resnet."): tensor for name, tensor in state.items()}
    if "seg_2.weight" in state:
        raise UsageError("it has two embedding layers, and only ResNet34 with one is supported")
    tensors = {"linear.weight": state["seg_1.weight"], "linear.bias": state["seg_1.bias"]}
    for name in _convolutions():
        conv, norm = (
            (f"{name}.0", f"{name}.1") if name.endswith("shortcut") else (name, name.replace("conv", "bn"))
        )
        gain, shift, mean, variance = (
            state[f"{norm}.{part}"].double() for part in ("weight", "bias", "running_mean", "running_var")
        )
        scale = gain * torch.rsqrt(variance + 1e-5)
        tensors[f"{name}.weight"] = state[f"{conv}.weight"] * scale[:, None, None, None]
        tensors[f"{name}.bias"] = shift - mean * scale
    return tensors


def _from_onnx(layers: list[Layer]) -> Tensors:
    if any(layer.kind == "BatchNormalization" for layer in layers):
        raise UsageError("its norms are not folded: export it in eval mode, with constant folding")
    shapes = _convolutions()
    convolutions = of_kind(layers, "Conv", len(shapes))
    # A shortcut may be listed before or after the branch beside it; the order within each kind is fixed.
    names = sorted(shapes, key=lambda name: shapes[name][-1])
    convolutions.sort(key=lambda weights: weights[0].shape[-1])
    tensors: Tensors = {}
    for name, (weight, bias) in zip(
        [*names, "linear"], convolutions + of_kind(layers, "Linear", 1), strict=True
    ):
        tensors |= {f"{name}.weight": weight, f"{name}.bias": bias}
    return tensors
