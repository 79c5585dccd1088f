"""The tile that each kernel runs with.

A tile sets the order of a sum, so it is looked up and never timed at run time: results repeat bit for
bit. It does not depend on the batch either, so neither does a window's result.
"""

from typing import NamedTuple

import torch


class Tile(NamedTuple):
    """A program computes `rows` × `columns` outputs, `depth` terms of their sums at a time."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


Key = tuple[str, str, tuple[int, ...]]
"""An operation, its arithmetic ("16-bit", "tf32" or "fp32"), and the shape of its weight."""

# For the table that `python -m benchmarks.tiles` prints on an H100. None has been measured.
_HOPPER: dict[Key, tuple[int, int, int, int, int]] = {}


def choose_tile(op: str, weight: torch.Tensor, tf32: bool, portable: Tile) -> Tile:
    """The measured tile on compute capability 9.0; else `portable`, which fits 99 KiB of shared memory."""
    key = tile_key(op, weight, tf32)
    return Tile(*_HOPPER[key]) if key in _HOPPER and _capability(weight.device) == (9, 0) else portable


def tile_key(op: str, weight: torch.Tensor, tf32: bool) -> Key:
    arithmetic = "16-bit" if weight.element_size() == 2 else "tf32" if tf32 else "fp32"
    return op, arithmetic, tuple(weight.shape)


def _capability(device: torch.device) -> tuple[int, int] | None:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None
