"""A linear layer onto a few classes, fused with log-softmax."""

from __future__ import annotations

from math import ceil

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_vocal.kernels.launch import New, Op, jit, launch, precision, tl
from lightning_vocal.kernels.tiles import Tile


def reference(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`(..., features)` to `(..., classes)` log-probabilities in float32, for at most 16 classes."""
    if x.is_cuda:  # through cuDNN, because cuBLAS is unsafe in a graph that outlives another
        y = F.conv2d(x.reshape(1, 1, -1, x.shape[-1]).permute(0, 3, 1, 2), weight[..., None, None], bias)
        return y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1).log_softmax(-1)
    return F.linear(x, weight, bias).log_softmax(-1)


def kernel(x: Tensor, weight: Tensor, bias: Tensor, *, new: New, tf32: bool) -> Tensor:
    classes, features = weight.shape
    out = new((*x.shape[:-1], classes), torch.float32)
    frames = x.numel() // features
    tile = Tile(64, 16, 32, 4, 2)
    launch(
        _classify,
        (ceil(frames / tile.rows),),
        tile,
        *(x, weight, bias, out, frames),
        FEATURES=features,
        CLASSES=classes,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        PRECISION=precision(x.dtype, tf32),
    )
    return out


@jit("frames")
def _classify(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    frames: int,
    FEATURES: tl.constexpr,
    CLASSES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    frame = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    logits = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, FEATURES, DEPTH):
        term = start + tl.arange(0, DEPTH)
        features = tl.load(
            x + frame * FEATURES + term[None, :], (frame < frames) & (term[None, :] < FEATURES), 0.0
        )
        w = tl.load(
            weight + column * FEATURES + term[:, None], (column < CLASSES) & (term[:, None] < FEATURES), 0.0
        )
        logits = tl.dot(features, w, logits, input_precision=PRECISION)
    logits += tl.load(bias + column, column < CLASSES, -float("inf"))
    logits -= tl.max(logits, 1, keep_dims=True)
    logits -= tl.log(tl.sum(tl.exp(logits), 1, keep_dims=True))
    tl.store(out + frame * CLASSES + column, logits, (frame < frames) & (column < CLASSES))


classify = Op(reference, kernel)
