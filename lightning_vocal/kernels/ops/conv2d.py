"""A channels-last convolution with its bias, residual and activation; with a 1×1 filter, a linear layer."""

from __future__ import annotations

from math import ceil

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_vocal.kernels.launch import New, Op, jit, launch, precision, tl
from lightning_vocal.kernels.tiles import Tile, choose_tile


def reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None = None,
    *,
    stride: int = 1,
    slope: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`leaky_relu(conv(x) + bias + residual, slope)`, zero-padded by half the filter.

    Args:
        x: `(batch, height, width, channels)`.
        weight: `(filters, size, size, channels)`, of `x`'s type; `size` is odd.
        bias: `(filters,)`, float32.
        residual: Shaped like the result. The kernel may be given the same memory for its result.
        slope: 0 is a ReLU and 1 no activation.
        dtype: Of the result; by default `x`'s.
    """
    y = _convolve(x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2), bias, stride).permute(0, 2, 3, 1)
    if residual is not None:
        y += residual
    if slope != 1:
        F.leaky_relu_(y, slope)
    return y.to(dtype or x.dtype)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor, stride: int) -> Tensor:
    padding = weight.shape[-1] // 2
    if x.dtype != torch.bfloat16:
        return F.conv2d(x, weight, bias.to(x.dtype), stride, padding)
    # A bias rounded to bf16 is wrong alike in every frame, so no pooling averages its error away.
    return F.conv2d(x, weight, None, stride, padding).add_(bias[:, None, None])


def kernel(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None = None,
    *,
    stride: int = 1,
    slope: float = 0.0,
    dtype: torch.dtype | None = None,
    new: New,
    tf32: bool,
) -> Tensor:
    batch, height, width, channels = x.shape
    filters, size = weight.shape[:2]
    out_height, out_width = ceil(height / stride), ceil(width / stride)
    out = new((batch, out_height, out_width, filters), dtype or x.dtype)
    pixels = batch * out_height * out_width
    portable = Tile(
        128, 32 if filters <= 32 else 64, 32 if channels > 1 else 16, 4 if x.itemsize == 2 else 8, 3
    )
    tile = choose_tile("conv2d", weight, tf32, portable)
    launch(
        _conv2d,
        (ceil(pixels / tile.rows) * ceil(filters / tile.columns),),
        tile,
        *(x, weight, bias, out if residual is None else residual, out),
        *(pixels, height, width, out_height, out_width, stride, int(residual is not None), filters, slope),
        CHANNELS=channels,
        SIZE=size,
        PRECISION=precision(x.dtype, tf32),
    )
    return out


@jit("pixels", "height", "width", "out_height", "out_width", "stride", "has_residual")
def _conv2d(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    pixels: int,
    height: int,
    width: int,
    out_height: int,
    out_width: int,
    stride: int,
    has_residual: int,
    filters: int,
    slope: float,
    CHANNELS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A matrix product whose rows are output pixels and whose terms are (tap, channel) pairs."""
    TERMS: tl.constexpr = SIZE * SIZE * CHANNELS
    # Neighbouring programs read the same pixels, while these are still in the cache.
    column_blocks = tl.cdiv(filters, COLUMNS)
    pixel = tl.program_id(0) // column_blocks * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) % column_blocks * COLUMNS + tl.arange(0, COLUMNS)
    # Rows and columns past the end repeat the first ones, which spares the loop two masks.
    source = tl.where(pixel < pixels, pixel, 0)
    left = (source % out_width * stride - SIZE // 2)[:, None]
    top = (source // out_width % out_height * stride - SIZE // 2)[:, None]
    image = (source // (out_width * out_height))[:, None]
    corner = x + ((image * height + top) * width + left) * CHANNELS
    weight += tl.where(column < filters, column, 0)[None, :] * TERMS

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, TERMS, DEPTH):
        term = start + tl.arange(0, DEPTH)
        if CHANNELS % DEPTH == 0:
            tap = start // CHANNELS
            w = tl.load(weight + term[:, None])
        else:
            tap = term[None, :] // CHANNELS
            w = tl.load(weight + term[:, None], term[:, None] < TERMS, 0.0)
        down, right = tap // SIZE, tap % SIZE
        inside = (top + down >= 0) & (top + down < height) & (left + right >= 0) & (left + right < width)
        if TERMS % DEPTH != 0:
            inside &= term[None, :] < TERMS
        # The taps of one filter row are adjacent in memory.
        patch = tl.load(corner + down * (width - SIZE) * CHANNELS + term[None, :], inside, 0.0)
        total = tl.dot(patch, w, total, input_precision=PRECISION)

    offset = pixel[:, None] * filters + column[None, :]
    valid = (pixel < pixels)[:, None] & (column < filters)[None, :]
    total += tl.load(bias + column, column < filters)[None, :]
    if has_residual:
        total += tl.load(residual + offset, valid).to(tl.float32)
    total = tl.where(total < 0, total * slope, total)
    if PRECISION == "tf32" and x.dtype.element_ty == tl.float32 and SIZE > 1:
        # The next product would truncate it, and a deep stack adds that bias up. A NaN's bits would overflow.
        rounded = (total.to(tl.int32, bitcast=True) + 4096) & -8192
        total = tl.where(total == total, rounded.to(tl.float32, bitcast=True), total)
    tl.store(out + offset, total, valid)


conv2d = Op(reference, kernel)
