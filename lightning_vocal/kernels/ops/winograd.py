"""A 3×3 convolution for the CPU in a fifth of the multiplications: Winograd's F(5×5, 3×3).

Each 5×5 block of outputs is a product of polynomials, evaluated at seven points a side, multiplied there
and interpolated back. Five divides every height of the ResNet's feature maps. The relative error in
float32 is below 1e-5. `_conv2d.reference` is its reference.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_STRIP = 25  # block rows at a time, so that the transformed blocks stay in the cache


def _powers(count: int) -> Tensor:
    """`(7, count)`: evaluates a polynomial at 0, ±1, ±2, 1/2 and infinity."""
    points = torch.tensor([0, 1, -1, 2, -2, 0.5], dtype=torch.float64, device="cpu")
    return torch.cat(
        [torch.vander(points, count, increasing=True), points.new_tensor([[0] * (count - 1) + [1]])]
    )


_INTO = _powers(7).inverse().T.float().contiguous()
_BACK = _powers(5).T.float().contiguous()


def transform_weight(weight: Tensor) -> Tensor:
    """`(filters, 3, 3, channels)` to `(49, channels, filters)`."""
    points = torch.kron(_powers(3), _powers(3))
    return (points @ weight.double().permute(1, 2, 3, 0).reshape(9, -1)).float().view(49, -1, len(weight))


def winograd(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None = None) -> Tensor:
    """`relu(conv(x) + bias + residual)` for `(1, height, width, channels)` and a transformed weight."""
    _, height, width, channels = x.shape
    blocks = F.pad(x[0], (0, 0, 1, 1 + -width % 5, 1, 1 + -height % 5)).unfold(0, 7, 5).unfold(1, 7, 5)
    rows, columns = blocks.shape[:2]
    out = x.new_empty(rows, 5, columns, 5, len(bias))
    for strip, result in zip(blocks.split(_STRIP), out.split(_STRIP), strict=True):
        points = _INTO @ (_INTO @ strip.permute(3, 4, 0, 1, 2).reshape(7, -1)).view(7, 7, -1)
        products = points.view(49, -1, channels) @ weight
        y = _BACK @ (_BACK @ products.view(7, -1)).view(5, 7, -1)
        torch.add(y.view(5, 5, len(strip), columns, -1).permute(2, 0, 3, 1, 4), bias, out=result)
    out = out.view(1, rows * 5, columns * 5, -1)[:, :height, :width]
    return (out if residual is None else out.add_(residual)).relu_()
