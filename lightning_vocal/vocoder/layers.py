"""Weight normalization for the generators' and discriminators' convolutions."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FUNCTIONS: dict[type, Callable[..., Tensor]] = {
    nn.Conv1d: F.conv1d,
    nn.Conv2d: F.conv2d,
    nn.ConvTranspose1d: F.conv_transpose1d,
}


class WeightNormed(nn.Module):
    """`convolution`, with its weight split into a length `weight_g` and a direction `weight_v`.

    Published vocoders store these two names. PyTorch's `weight_norm` that used them is deprecated,
    and its successor renames them and cannot be pickled, which `ddp_spawn` needs.
    """

    def __init__(self, convolution: nn.Conv1d | nn.Conv2d | nn.ConvTranspose1d) -> None:
        super().__init__()
        self.bias = convolution.bias
        self.weight_g = nn.Parameter(_length(convolution.weight.detach()))
        self.weight_v = convolution.weight
        self.convolve = partial(
            _FUNCTIONS[type(convolution)],
            stride=convolution.stride,
            padding=convolution.padding,
            dilation=convolution.dilation,
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.convolve(x, self.weight_v * (self.weight_g / _length(self.weight_v)), self.bias)


def _length(weight: Tensor) -> Tensor:
    return torch.linalg.vector_norm(weight, dim=tuple(range(1, weight.ndim)), keepdim=True)
