"""The real Fourier transform and its inverse as products of small matrices, for ONNX graphs.

ONNX Runtime 1.23, which OpenUtau uses, refuses the operator that PyTorch exports for `irfft`. Products run
in every version and on every provider. This is one step of Cooley and Tukey's method: a transform of size
`rows * columns` is one of size `rows` down each column, then one with a phase shift along each row.
"""

import math
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def rfft(signal: Tensor) -> Tensor:
    """`torch.fft.rfft` of `(..., size)`."""
    size = signal.shape[-1]
    first, second = map(torch.from_numpy, _factors(size, inverse=False))
    rows = len(second)
    x = first @ signal.reshape(-1, rows, size // rows)
    x = x.reshape(-1, rows, 2 * size // rows).transpose(0, 1) @ second
    x = x.unflatten(-1, (-1, 2)).permute(1, 2, 0, 3).flatten(1, 2)[:, : size // 2 + 1]
    return torch.view_as_complex(x.reshape(*signal.shape[:-1], size // 2 + 1, 2).contiguous())


def irfft(spectrum: Tensor, size: int) -> Tensor:
    """`torch.fft.irfft` of `(..., size // 2 + 1)`: the steps of `rfft`, transposed and in reverse."""
    first, second = map(torch.from_numpy, _factors(size, inverse=True))
    rows, groups = len(second), second.shape[1] // 2
    x = F.pad(torch.view_as_real(spectrum), (0, 0, 0, rows * groups - (size // 2 + 1)))
    x = x.reshape(-1, groups, rows, 2).permute(2, 0, 1, 3).flatten(2) @ second
    x = first @ x.transpose(0, 1).reshape(-1, 2 * rows, size // rows)
    return x.reshape(*spectrum.shape[:-1], size)


@lru_cache(maxsize=8)
def _factors(size: int, inverse: bool) -> tuple[np.ndarray, np.ndarray]:
    """The matrices `(2 * rows, rows)` and `(rows, 2 * columns, 2 * groups)`, or their weighted transposes.

    Sample `n` is in row `n // columns`, and frequency `k` in row `k % rows` and group `k // rows`. Each 2 is
    a real and an imaginary part.
    """
    rows = max(factor for factor in range(1, math.isqrt(size) + 1) if size % factor == 0)
    row, column, group = np.arange(rows), np.arange(size // rows), np.arange(size // 2 // rows + 1)
    down = np.exp(-2j * np.pi * np.outer(row, row) / rows)
    frequency = (row[:, None] + rows * group)[:, None]
    along = np.exp(-2j * np.pi * column[:, None] * frequency / size)
    if inverse:  # all but the two ends stand for their mirror images too
        along *= np.where(2 * frequency % size == 0, 1, 2) / size
    first = np.stack([down.real, down.imag], axis=1).reshape(2 * rows, rows)
    second = np.concatenate([along, 1j * along], axis=1).view(np.float64)
    if inverse:
        first, second = first.T, second.swapaxes(1, 2)
    return np.ascontiguousarray(first, np.float32), np.ascontiguousarray(second, np.float32)
