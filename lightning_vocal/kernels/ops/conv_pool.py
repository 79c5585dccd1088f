"""A 1-D convolution fused with an optional absolute value and a max-pool of three."""

from __future__ import annotations

from math import ceil

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_vocal.kernels.launch import New, Op, jit, launch, precision, tl
from lightning_vocal.kernels.tiles import Tile, choose_tile


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    """The convolution alone: `(batch, steps, channels)` to `(batch, positions, filters)`.

    Each `stride` steps become the channels of one, which libraries convolve much faster than one channel.
    """
    positions = (x.shape[1] - weight.shape[1]) // stride + 1

    def fold(signal: Tensor) -> Tensor:
        if extra := -signal.shape[1] % stride:
            signal = F.pad(signal, (0, 0, 0, extra))
        return signal.reshape(len(signal), 1, -1, stride * signal.shape[2]).permute(0, 3, 1, 2)

    return F.conv2d(fold(x), fold(weight), bias).permute(0, 2, 3, 1)[:, 0, :positions]


def pool(y: Tensor) -> Tensor:
    """`(batch, positions, filters)` to `(batch, positions // 3, filters)`."""
    first, second, third = y[:, : y.shape[1] // 3 * 3].unflatten(1, (-1, 3)).unbind(2)
    return torch.maximum(first, second).clamp_min_(third)


def reference(x: Tensor, weight: Tensor, bias: Tensor, *, stride: int = 1, absolute: bool = False) -> Tensor:
    """`max_pool(conv(x) + bias, 3)`, or that of its absolute value, unpadded and in float32.

    Args:
        x: `(batch, steps, channels)`.
        weight: `(filters, taps, channels)`, of `x`'s type.
        bias: `(filters,)`, float32.
    """
    y = convolve(x, weight, bias.to(x.dtype), stride)
    return pool(y.abs_() if absolute else y).float()


def kernel(
    x: Tensor, weight: Tensor, bias: Tensor, *, stride: int = 1, absolute: bool = False, new: New, tf32: bool
) -> Tensor:
    batch, steps, channels = x.shape
    filters, taps = weight.shape[:2]
    frames = ((steps - taps) // stride + 1) // 3
    out = new((batch, frames, filters), torch.float32)
    tile = choose_tile("conv_pool", weight, tf32, Tile(64, 32, 16, 4, 3))
    launch(
        _conv_pool,
        (ceil(filters / tile.columns), ceil(frames / tile.rows), batch),
        tile,
        *(x, weight, bias, out, steps, frames),
        CHANNELS=channels,
        FILTERS=filters,
        TERMS=taps * channels,
        HOP=stride * channels,
        ABSOLUTE=absolute,
        PRECISION=precision(x.dtype, tf32),
    )
    return out


@jit("steps", "frames")
def _conv_pool(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    steps: int,
    frames: int,
    CHANNELS: tl.constexpr,
    FILTERS: tl.constexpr,
    TERMS: tl.constexpr,
    HOP: tl.constexpr,
    ABSOLUTE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Three matrix products, one for each position in a pool, so that only their maximum is stored."""
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    frame = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    window = tl.program_id(2)
    x += window * steps * CHANNELS + tl.where(frame < frames, frame, 0)[:, None] * (3 * HOP)
    weight += tl.where(column < FILTERS, column, 0)[None, :] * TERMS

    first = tl.zeros((ROWS, COLUMNS), tl.float32)
    second = tl.zeros((ROWS, COLUMNS), tl.float32)
    third = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, TERMS, DEPTH):
        term = start + tl.arange(0, DEPTH)
        w = tl.load(weight + term[:, None], term[:, None] < TERMS, 0.0)
        patch, inside = x + term[None, :], term[None, :] < TERMS
        first = tl.dot(tl.load(patch, inside, 0.0), w, first, input_precision=PRECISION)
        second = tl.dot(tl.load(patch + HOP, inside, 0.0), w, second, input_precision=PRECISION)
        third = tl.dot(tl.load(patch + 2 * HOP, inside, 0.0), w, third, input_precision=PRECISION)

    shift = tl.load(bias + column, column < FILTERS)[None, :]
    first, second, third = first + shift, second + shift, third + shift
    if ABSOLUTE:
        first, second, third = tl.abs(first), tl.abs(second), tl.abs(third)
    largest = tl.maximum(first, second, tl.PropagateNan.ALL)
    largest = tl.maximum(largest, third, tl.PropagateNan.ALL)
    offset = (window * frames + frame[:, None]) * FILTERS + column[None, :]
    tl.store(out + offset, largest, (frame < frames)[:, None] & (column < FILTERS)[None, :])


conv_pool = Op(reference, kernel)
