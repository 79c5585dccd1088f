"""The recurrence of a bidirectional LSTM layer, persistent: one launch runs every step.

The steps are serial, so what counts is the latency of one. A program therefore keeps the recurrent
weights on its multiprocessor, and takes one direction of a few windows from start to end.
"""

from __future__ import annotations

from math import ceil

import torch
from torch import Tensor

from lightning_vocal.kernels.launch import New, Op, jit, launch, tl
from lightning_vocal.kernels.tiles import Tile, choose_tile


def reference(gates: Tensor, weight: Tensor, *, dtype: torch.dtype) -> Tensor:
    """The hidden states of both directions, `(batch, steps, 2 * hidden)`, from zero states.

    Args:
        gates: The input's share of the gates, with both biases: `(batch, steps, 2, 4, hidden)` in float32,
            by direction and then in the order input, forget, cell, output.
        weight: `(2, 4, hidden, hidden)`: direction, gate, from, to. `hidden` is a power of two. In float16,
            the hidden state is rounded to float16 for the product; the cell state stays in float32.
    """
    batch, steps, _, _, hidden = gates.shape
    out = gates.new_empty(batch, steps, 2, hidden)
    for direction, order in enumerate([range(steps), reversed(range(steps))]):
        h = c = gates.new_zeros(batch, hidden)
        for step in order:
            recurrent = h.to(weight.dtype).to(gates.dtype) @ weight[direction].to(gates.dtype)
            i, f, g, o = gates[:, step, direction].transpose(0, 1) + recurrent
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            out[:, step, direction] = h = o.sigmoid() * c.tanh()
    return out.flatten(2).to(dtype)


def kernel(gates: Tensor, weight: Tensor, *, dtype: torch.dtype, new: New, tf32: bool) -> Tensor:
    batch, steps, _, _, hidden = gates.shape
    out = new((batch, steps, 2 * hidden), dtype)
    if weight.dtype == torch.float32:
        tile = choose_tile("lstm", weight, tf32, Tile(1, 1, 0, 8, 1))
        launch(_lstm_float32, (batch, 2), tile, gates, weight, out, steps, HIDDEN=hidden)
    else:
        tile = choose_tile("lstm", weight, tf32, Tile(1, 8, 0, 8, 3))
        grid = ceil(batch / tile.columns), 2
        launch(_lstm_float16, grid, tile, gates, weight, out, batch, steps, HIDDEN=hidden)
    return out


@jit()
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-x))


@jit()
def _tanh(x: tl.tensor) -> tl.tensor:
    return 2.0 * _sigmoid(2.0 * x) - 1.0  # a ratio of two exponentials would be inf / inf far from zero


@jit()
def _cell(i: tl.tensor, f: tl.tensor, g: tl.tensor, o: tl.tensor, c: tl.tensor) -> tuple[tl.tensor, ...]:
    c = _sigmoid(f) * c + _sigmoid(i) * _tanh(g)
    return _sigmoid(o) * _tanh(c), c


@jit()
def _resident(weight: tl.tensor, HIDDEN: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The four gates' matrices, transposed, to be held in registers through a loop of products.

    Triton leaves a loaded operand in shared memory and reads it again at every step, but keeps the result
    of a product in registers. Hence exact products with the identity, in strips so that nothing spills.
    """
    unit = tl.arange(0, HIDDEN)
    zeros = tl.zeros((HIDDEN, HIDDEN), tl.float16)
    i, f, g, o = zeros, zeros, zeros, zeros
    for start in tl.static_range(0, HIDDEN, 16):
        term = start + tl.arange(0, 16)
        strip = weight + term[None, :] * HIDDEN + unit[:, None]
        identity = (term[:, None] == unit[None, :]).to(tl.float16)
        i = tl.dot(tl.load(strip), identity, i, out_dtype=tl.float16)
        f = tl.dot(tl.load(strip + HIDDEN * HIDDEN), identity, f, out_dtype=tl.float16)
        g = tl.dot(tl.load(strip + 2 * HIDDEN * HIDDEN), identity, g, out_dtype=tl.float16)
        o = tl.dot(tl.load(strip + 3 * HIDDEN * HIDDEN), identity, o, out_dtype=tl.float16)
    return i, f, g, o


@jit("batch", "steps")
def _lstm_float16(
    gates: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    batch: int,
    steps: int,
    HIDDEN: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """`W @ h` on tensor cores, a window a column: only that side of a product may be as narrow as 8."""
    direction = tl.program_id(1)
    unit = tl.arange(0, HIDDEN)[:, None]
    window = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    w_i, w_f, w_g, w_o = _resident(weight + direction * 4 * HIDDEN * HIDDEN, HIDDEN)
    gates += ((tl.minimum(window, batch - 1) * steps * 2 + direction) * 4 * HIDDEN + unit).T
    out += (window * steps * 2 + direction) * HIDDEN + unit

    h = tl.zeros((HIDDEN, COLUMNS), tl.float16)
    c = tl.zeros((COLUMNS, HIDDEN), tl.float32)
    for count in tl.range(steps, num_stages=STAGES):
        step = count + direction * (steps - 1 - 2 * count)
        here = gates + step * 8 * HIDDEN
        i = tl.dot(w_i, h).T + tl.load(here)
        f = tl.dot(w_f, h).T + tl.load(here + HIDDEN)
        g = tl.dot(w_g, h).T + tl.load(here + 2 * HIDDEN)
        o = tl.dot(w_o, h).T + tl.load(here + 3 * HIDDEN)
        state, c = _cell(i, f, g, o, c)
        h = state.to(tl.float16).T
        tl.store(out + step * 2 * HIDDEN, h, window < batch)


@jit("steps")
def _lstm_float32(
    gates: tl.tensor, weight: tl.tensor, out: tl.tensor, steps: int, HIDDEN: tl.constexpr
) -> None:
    """One window a program, without tensor cores. Two gates' weights fit the registers, and two the cache."""
    direction = tl.program_id(1)
    unit = tl.arange(0, HIDDEN)
    weight += direction * 4 * HIDDEN * HIDDEN + unit[:, None] * HIDDEN + unit[None, :]
    w_i = tl.load(weight)
    w_f = tl.load(weight + HIDDEN * HIDDEN)
    gates += (tl.program_id(0) * steps * 2 + direction) * 4 * HIDDEN + unit
    out += (tl.program_id(0) * steps * 2 + direction) * HIDDEN + unit

    h = tl.zeros((HIDDEN,), tl.float32)
    c = tl.zeros((HIDDEN,), tl.float32)
    for count in range(steps):
        step = count + direction * (steps - 1 - 2 * count)
        here = gates + step * 8 * HIDDEN
        i, f = tl.load(here), tl.load(here + HIDDEN)
        g, o = tl.load(here + 2 * HIDDEN), tl.load(here + 3 * HIDDEN)
        i += tl.sum(w_i * h[:, None], 0)
        f += tl.sum(w_f * h[:, None], 0)
        g += tl.sum(tl.load(weight + 2 * HIDDEN * HIDDEN) * h[:, None], 0)
        o += tl.sum(tl.load(weight + 3 * HIDDEN * HIDDEN) * h[:, None], 0)
        h, c = _cell(i, f, g, o, c)
        tl.store(out + step * 2 * HIDDEN, h)


lstm = Op(reference, kernel)
