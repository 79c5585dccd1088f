"""Weight normalization for the generators' and discriminators' convolutions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FUNCTIONS: dict[type, Callable[..., Tensor]] = {
    nn.Conv1d: F.conv1d,
    nn.Conv2d: F.conv2d,
    nn.ConvTranspose1d: F.conv_transpose1d,
}
_WEIGHTS: ContextVar[dict[tuple[nn.Module, bool], Tensor] | None] = ContextVar("weights", default=None)


class WeightNormed(nn.Module):
    """`convolution`, with its weight split into a length `weight_g` and a direction `weight_v`.

    Published vocoders store these two names. PyTorch's `weight_norm` that used them is deprecated,
    and its successor renames them and cannot be pickled, which `ddp_spawn` needs.
    """

    def __init__(self, convolution: nn.Conv1d | nn.Conv2d | nn.ConvTranspose1d) -> None:
        super().__init__()
        weight = convolution.weight
        self.bias = convolution.bias
        self.weight_g = nn.Parameter(
            torch.linalg.vector_norm(weight.detach(), dim=tuple(range(1, weight.ndim)), keepdim=True)
        )
        self.weight_v = weight
        self.convolve = partial(
            _FUNCTIONS[type(convolution)],
            stride=convolution.stride,
            padding=convolution.padding,
            dilation=convolution.dilation,
            groups=convolution.groups,
        )

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or (weights := _WEIGHTS.get()) is None:
            return self.convolve(x, self.normalized(), self.bias)
        key = self, torch.is_grad_enabled() and (self.weight_v.requires_grad or self.weight_g.requires_grad)
        if key not in weights:
            weights[key] = self.normalized()
        return self.convolve(x, weights[key], self.bias)

    def normalized(self) -> Tensor:
        """The convolution's weight."""
        # One operation forward and one backward, where the formula takes a dozen. It has no public name.
        return torch._weight_norm(self.weight_v, self.weight_g, 0)  # noqa: SLF001


@contextmanager
def shared_weights() -> Iterator[None]:
    """Inside, each `WeightNormed` computes its weight once, however often it is called.

    Wrap the forward passes of one loss in it: no optimizer may step inside, and no backward pass may run.
    """
    token = _WEIGHTS.set({})
    try:
        yield
    finally:
        _WEIGHTS.reset(token)
