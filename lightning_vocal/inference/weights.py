"""Finding, reading, checking and saving weights, without running any code that a file holds."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from pickle import UnpicklingError
from typing import NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from lightning_vocal.checkpoints import load_ignoring_objects
from lightning_vocal.errors import UsageError
from lightning_vocal.files import atomic_path
from lightning_vocal.inference.hub import download
from lightning_vocal.inference.onnx import Layer, read_layers

FORMAT_VERSION = 1

_SUFFIXES = (".safetensors", ".onnx", ".bin", ".ckpt", ".pt", ".pth")
_USUAL_NAMES = ("onnx/model.onnx", "pytorch_model.bin", "model.safetensors", "model.onnx")
_UNREADABLE = KeyError, ValueError, RuntimeError, EOFError, UnpicklingError, safetensors.SafetensorError

Tensors = dict[str, Tensor]


class Weights(NamedTuple):
    """A model's float32 tensors on the CPU, under the names that we save them by."""

    model: str
    tensors: Tensors


class Architecture(NamedTuple):
    """What a model's weights are, and how to get them from each publisher's layout."""

    name: str
    shapes: Mapping[str, Sequence[int]]
    from_state_dict: Callable[[Tensors], Tensors]
    from_onnx: Callable[[list[Layer]], Tensors]


def load_weights(source: str | os.PathLike[str], architecture: Architecture) -> Weights:
    path = locate(source)
    try:
        with torch.inference_mode(False):
            tensors = _read(path, architecture)
            for name, shape in architecture.shapes.items():
                if tuple(tensors[name].shape) != tuple(shape):
                    raise UsageError(f"{name} has the shape {tuple(tensors[name].shape)}, not {tuple(shape)}")
                if not tensors[name].isfinite().all():
                    raise UsageError(f"{name} is not finite")
            tensors = {name: tensors[name].float().contiguous() for name in architecture.shapes}
    except _UNREADABLE as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"Cannot read {architecture.name} weights from {path}: {reason}") from error
    return Weights(architecture.name, tensors)


def save_weights(weights: Weights, path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower() != ".safetensors":
        raise UsageError(f"Weights are saved as safetensors, so the name must end in .safetensors: {path}")
    metadata = {"lightning_vocal.model": weights.model, "format_version": str(FORMAT_VERSION)}
    with atomic_path(path) as temporary:
        safetensors.torch.save_file(weights.tensors, temporary, metadata)


def _read(path: Path, architecture: Architecture) -> Tensors:
    suffix = path.suffix.lower()
    if suffix == ".onnx":
        return architecture.from_onnx(read_layers(path))
    if suffix != ".safetensors":
        return architecture.from_state_dict(_read_checkpoint(path))
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
    tensors = safetensors.torch.load(path.read_bytes())  # not mapped: the file may be saved over
    if (model := metadata.get("lightning_vocal.model")) is None:
        return architecture.from_state_dict(tensors)
    if model != architecture.name:
        raise UsageError(f"it holds {model} weights")
    if int(metadata["format_version"]) > FORMAT_VERSION:
        raise UsageError(f"its format, version {metadata['format_version']}, needs a newer lightning_vocal")
    return tensors


def _read_checkpoint(path: Path) -> Tensors:
    """pyannote stores objects that describe the task beside its tensors; only the tensors are built."""
    checkpoint = load_ignoring_objects(path)
    if not isinstance(checkpoint, dict):
        raise UsageError("it is not a state dict")
    return checkpoint.get("state_dict", checkpoint)


def locate(source: str | os.PathLike[str]) -> Path:
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        found = [path / name for name in _USUAL_NAMES if (path / name).is_file()][:1]
        found = found or sorted(file for file in path.glob("[!.]*") if file.suffix.lower() in _SUFFIXES)
        if len(found) != 1:
            names = ", ".join(file.name for file in found) or "none"
            raise UsageError(f"Expected one weights file in {path}, and found {names}. Name the file itself.")
        return found[0]
    is_name = isinstance(source, str) and path.suffix.lower() not in _SUFFIXES
    if is_name and re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(source)):
        return download(str(source), _USUAL_NAMES)
    raise FileNotFoundError(f"No such weights file or folder: {source}")
