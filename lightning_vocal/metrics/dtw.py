"""Dynamic time warping, in memory that grows linearly with length. Being serial, it runs on the CPU."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_EXACT_CELLS = 2**22  # up to this many pairs of frames, every path is searched
_COARSENING = 4
_RADIUS = 128  # frames searched on either side of the coarse path
_BLOCK_ROWS = 64
_STEP_COST = 1e-5  # of equally cheap paths, as through digital silence, take the shortest


def aligned(x: Tensor, y: Tensor, align: str) -> tuple[Tensor, Tensor]:
    """The frames of `x` and `y` in pairs: along their warping path for "dtw", or else as they are."""
    rows, columns = warping_path(x, y) if align == "dtw" else (slice(None),) * 2
    return x[rows], y[columns]


def warping_path(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Pair the frames of `x (n, features)` and `y (m, features)` at the least total Euclidean distance.

    Each step advances in one or in both. Long inputs are searched in a band around the path of their
    coarse copies. Returns the indices into `x` and into `y`, each `(pairs,)`.
    """
    rows, columns = torch.from_numpy(_path(x.double(), y.double()))
    return rows, columns


def _path(x: Tensor, y: Tensor) -> np.ndarray:
    """Return `(2, pairs)`."""
    tables = []
    above = np.full(len(y) + 1, np.inf)  # the least cost of reaching the row above, from column -1
    above[0] = 0
    for top, (left, right) in zip(range(0, len(x), _BLOCK_ROWS), _band(x, y), strict=True):
        cost = torch.cdist(x[top : top + _BLOCK_ROWS], y[left:right]).numpy() + _STEP_COST
        table = _accumulate(cost, above[left : right + 1])
        above[left : right + 1] = table[-1]
        tables.append((top, left, table))

    row, column = len(x) - 1, len(y) - 1
    path = []
    for top, left, table in reversed(tables):
        while row >= top:
            path.append((row, column))
            i, j = row - top, column - left
            diagonal, up, back = table.item(i, j), table.item(i, j + 1), table.item(i + 1, j)
            if diagonal <= min(up, back):
                row, column = row - 1, column - 1
            elif up <= back:
                row -= 1
            else:
                column -= 1
    return np.array(path[::-1]).T


def _accumulate(cost: np.ndarray, above: np.ndarray) -> np.ndarray:
    """The least cost of reaching each cell of `(rows, columns)`, after a leading row and column.

    A cell is reached by entering its row at some column and walking along it. With the row's running sum
    taken out, the best place to enter is a running minimum, so a whole row is solved at once.
    """
    table = np.full((len(cost) + 1, len(above)), np.inf)
    table[0] = above
    through = cost.cumsum(axis=1)
    before = through - cost
    for i in range(len(cost)):
        entry = np.minimum(table[i, :-1], table[i, 1:]) - before[i]
        table[i + 1, 1:] = through[i] + np.minimum.accumulate(entry)
    return table


def _band(x: Tensor, y: Tensor) -> list[tuple[int, int]]:
    """The columns to search in each block of rows. Neither bound ever moves left."""
    tops = np.arange(0, len(x), _BLOCK_ROWS)
    if len(x) * len(y) <= _EXACT_CELLS:
        return [(0, len(y))] * len(tops)
    coarse = (F.avg_pool1d(z.T, _COARSENING, ceil_mode=True).T for z in (x, y))
    rows, columns = _path(*coarse) * _COARSENING
    left = columns[rows.searchsorted(tops - _RADIUS)] - _RADIUS
    right = columns[rows.searchsorted(tops + _BLOCK_ROWS + _RADIUS) - 1] + _RADIUS
    return list(zip(left.clip(min=0).tolist(), right.clip(max=len(y)).tolist(), strict=True))
