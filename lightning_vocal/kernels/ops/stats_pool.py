"""The weighted mean and unbiased deviation over time, under several masks at once."""

from __future__ import annotations

from math import ceil

import torch
from torch import Tensor

from lightning_vocal.kernels.launch import New, Op, jit, launch, tl
from lightning_vocal.kernels.tiles import Tile

_TINY = 1e-8  # an empty mask gives zeros


def reference(x: Tensor, masks: Tensor) -> Tensor:
    """`(batch, steps, features)` and `(batch, masks, steps)` to `(batch, masks, 2 * features)` in float32."""
    x, weights = x.float()[:, None], masks[..., None]
    total = weights.sum(2).clamp_min(_TINY)
    mean = (x * weights).sum(2) / total
    squares = ((x - mean[:, :, None]).square() * weights).sum(2)
    freedom = (total - weights.square().sum(2) / total).clamp_min(_TINY)
    return torch.cat([mean, (squares / freedom).sqrt()], -1)


def kernel(x: Tensor, masks: Tensor, *, new: New, tf32: bool) -> Tensor:
    batch, steps, features = x.shape
    count = masks.shape[1]
    out = new((batch, count, 2 * features), torch.float32)
    tile = Tile(4, 128, 8, 4, 1)
    grid = ceil(count / tile.rows), ceil(features / tile.columns), batch
    launch(_stats_pool, grid, tile, x, masks, out, steps, count, features, _TINY)
    return out


@jit("steps", "count")
def _stats_pool(
    x: tl.tensor,
    masks: tl.tensor,
    out: tl.tensor,
    steps: int,
    count: int,
    features: int,
    tiny: float,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Reads `x` once, merging each block's moments into the running ones. Axes: (mask, step, feature)."""
    mask = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None, None]
    feature = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
    window = tl.program_id(2)

    total = tl.zeros((ROWS, 1, 1), tl.float32)
    total_squared = tl.zeros((ROWS, 1, 1), tl.float32)
    mean = tl.zeros((ROWS, 1, COLUMNS), tl.float32)
    squares = tl.zeros((ROWS, 1, COLUMNS), tl.float32)
    for start in range(0, steps, DEPTH):
        step = start + tl.arange(0, DEPTH)[None, :, None]
        w = tl.load(masks + (window * count + mask) * steps + step, (mask < count) & (step < steps), 0.0)
        values = tl.load(
            x + (window * steps + step) * features + feature, (step < steps) & (feature < features), 0.0
        )
        values = values.to(tl.float32)
        merged = total + tl.sum(w, 1, keep_dims=True)
        shift = tl.sum(w * (values - mean), 1, keep_dims=True) / tl.maximum(merged, tiny)
        mean += shift
        squares += total * shift * shift + tl.sum(w * (values - mean) * (values - mean), 1, keep_dims=True)
        total = merged
        total_squared += tl.sum(w * w, 1, keep_dims=True)

    total = tl.maximum(total, tiny)
    freedom = tl.maximum(total - total_squared / total, tiny)
    out += (window * count + mask) * 2 * features + feature
    valid = (mask < count) & (feature < features)
    tl.store(out, mean, valid)
    tl.store(out + features, tl.sqrt(squares / freedom), valid)


stats_pool = Op(reference, kernel)
