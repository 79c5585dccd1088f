"""Instance normalization over time, fused with its affine map and a leaky ReLU."""

from __future__ import annotations

from math import ceil

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_vocal.kernels.launch import New, Op, jit, launch, tl
from lightning_vocal.kernels.tiles import Tile

EPSILON = 1e-5


def reference(x: Tensor, weight: Tensor, bias: Tensor, *, slope: float, dtype: torch.dtype) -> Tensor:
    """`leaky_relu(instance_norm(x) * weight + bias, slope)` for `(batch, steps, channels)` in float32."""
    centred = x - x.mean(1, keepdim=True)
    scale = weight * torch.rsqrt(centred.square().mean(1, keepdim=True) + EPSILON)
    return F.leaky_relu_(centred.mul_(scale).add_(bias), slope).to(dtype)


def kernel(
    x: Tensor, weight: Tensor, bias: Tensor, *, slope: float, dtype: torch.dtype, new: New, tf32: bool
) -> Tensor:
    batch, steps, channels = x.shape
    out = new(x.shape, dtype)
    tile = Tile(8192, 1, 0, 16, 1) if channels == 1 else Tile(512, 16, 0, 8, 1)
    grid = ceil(channels / tile.columns), batch
    launch(_instance_norm, grid, tile, x, weight, bias, out, steps, slope, EPSILON, CHANNELS=channels)
    return out


@jit("steps")
def _instance_norm(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    steps: int,
    slope: float,
    epsilon: float,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One pass for the moments, by Welford's update in every lane, and one to apply them."""
    channel = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row = tl.arange(0, ROWS)[:, None]
    offset = (tl.program_id(1) * steps + row) * CHANNELS + channel
    real = channel < CHANNELS

    means = tl.zeros((ROWS, COLUMNS), tl.float32)
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, steps, ROWS):
        valid = real & (start + row < steps)
        delta = tl.where(valid, tl.load(x + offset + start * CHANNELS, valid) - means, 0.0)
        share = 1.0 / (start // ROWS + 1)
        means += delta * share
        squares += delta * delta * (1.0 - share)
    counts = (steps - row + ROWS - 1) // ROWS
    mean = tl.sum(means * counts, 0, keep_dims=True) / steps
    variance = tl.sum(squares + (means - mean) * (means - mean) * counts, 0, keep_dims=True) / steps

    scale = tl.load(weight + channel, real) / tl.sqrt(variance + epsilon)
    shift = tl.load(bias + channel, real)
    for start in range(0, steps, ROWS):
        valid = real & (start + row < steps)
        y = (tl.load(x + offset + start * CHANNELS, valid) - mean) * scale + shift
        tl.store(out + offset + start * CHANNELS, tl.where(y < 0, y * slope, y), valid)


instance_norm = Op(reference, kernel)
