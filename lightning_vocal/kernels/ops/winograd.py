"""A 3×3 convolution for the CPU in 7/15 of the multiplications: Winograd's F(5, 3) along the width.

Five adjacent outputs are a product of polynomials, which are evaluated at seven points, multiplied there and
interpolated back. Along the height each point is an ordinary convolution, which oneDNN runs at full speed.
The relative error in float32 is below 1e-5.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_vocal.kernels.ops.packed_conv2d import PackedConv2d

_POINTS = (0, 1, -1, 2, -2, 0.5)  # and infinity


def _powers(count: int) -> Tensor:
    """`(7, count)`: evaluates a polynomial at the points."""
    points = torch.tensor(_POINTS, dtype=torch.float64, device="cpu")
    at_infinity = points.new_tensor([[0] * (count - 1) + [1]])
    return torch.cat([torch.vander(points, count, increasing=True), at_infinity])


_INTO = _powers(7).inverse().T.float().contiguous()
_BACK = _powers(5).T.float().contiguous()


class WinogradConv2d:
    """`PackedConv2d` for a 3×3 weight in float32, a stride of 1, one image, and a width that 5 divides."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        at_points = torch.einsum("pw,fhwc->pfhc", _powers(3), weight.double()).float()
        # What is added at the point 1 reaches all five outputs unchanged.
        biases = [bias if point == 1 else None for point in (*_POINTS, None)]
        self._convolutions = list(map(PackedConv2d, at_points[:, :, :, None], biases))

    def __call__(self, x: Tensor, residual: Tensor | None = None, *, relu: bool = True) -> Tensor:
        _, height, width, channels = x.shape
        count = width // 5
        blocks = F.pad(_columns(x), (0, 0, 1, 1)).unfold(0, 7, 5).mT
        points = x.new_empty(7, count, height * channels)
        torch.bmm(_INTO.expand(count, 7, 7), blocks, out=points.transpose(0, 1))
        products = [
            _columns(convolve(_image(point, height), relu=False))
            for convolve, point in zip(self._convolutions, points, strict=True)
        ]
        factors = _BACK.expand(count, 5, 7), torch.stack(products, 1)
        y = (
            torch.bmm(*factors)
            if residual is None
            else _columns(residual).view(count, 5, -1).baddbmm_(*factors)
        )
        return _image((y.relu_() if relu else y).flatten(0, 1), height)


def _columns(image: Tensor) -> Tensor:
    """`(1, height, width, channels)` to `(width, height * channels)`."""
    return image[0].transpose(0, 1).flatten(1)


def _image(columns: Tensor, height: int) -> Tensor:
    return columns.view(1, len(columns), height, -1).transpose(1, 2)
