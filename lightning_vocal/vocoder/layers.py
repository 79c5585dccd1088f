"""Weight-normalized convolutions, for training and, with their weights folded, for vocoding on a CPU."""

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
_FOLDED: ContextVar[dict[tuple[nn.Module, torch.dtype], Tensor] | None] = ContextVar("folded", default=None)
_TILE_VALUES, _MIN_TILE = 2**19, 4096  # a tile of float32 takes 2 MB, about a level-2 cache


class WeightNormed(nn.Module):
    """`convolution`, with its weight split into a length `weight_g` and a direction `weight_v`.

    Published vocoders store these two names. PyTorch's `weight_norm` that used them is deprecated,
    and its successor renames them and cannot be pickled, which `ddp_spawn` needs.
    """

    def __init__(self, convolution: nn.Conv1d | nn.Conv2d | nn.ConvTranspose1d) -> None:
        super().__init__()
        weight = convolution.weight
        self.bias = convolution.bias
        lengths = torch.linalg.vector_norm(weight.detach(), dim=tuple(range(1, weight.ndim)), keepdim=True)
        self.weight_g = nn.Parameter(lengths)
        self.weight_v = weight
        self.convolve = partial(
            _FUNCTIONS[type(convolution)],
            stride=convolution.stride,
            padding=convolution.padding,
            dilation=convolution.dilation,
            groups=convolution.groups,
        )

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 3 and is_folded():
            return self._convolve_channels_last(x)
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

    def _convolve_channels_last(self, x: Tensor) -> Tensor:
        """A 1-D convolution as a 2-D one, since only that can skip reordering its input and output."""
        folded, options = _FOLDED.get(), self.convolve.keywords
        assert folded is not None
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else self.weight_v.dtype
        if (self, dtype) not in folded:
            folded[self, dtype] = self.normalized()[:, :, None].to(dtype, memory_format=torch.channels_last)
        return (F.conv2d if self.convolve.func is F.conv1d else F.conv_transpose2d)(
            x[:, :, None].contiguous(memory_format=torch.channels_last),
            folded[self, dtype],
            self.bias,
            stride=(1, *options["stride"]),
            padding=(0, *options["padding"]),
            dilation=(1, *options["dilation"]),
            groups=options["groups"],
        )[:, :, 0]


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


@contextmanager
def folded_weights(weights: dict | None) -> Iterator[None]:
    """Inside, layers take their fast path for a CPU without gradients. None turns it off.

    `weights` starts empty. Pass it again for as long as the parameters stay the same.
    """
    token = _FOLDED.set(weights)
    try:
        yield
    finally:
        _FOLDED.reset(token)


def is_folded() -> bool:
    return not torch.compiler.is_compiling() and _FOLDED.get() is not None


def in_tiles(layers: Callable[[Tensor], Tensor], x: Tensor, reach: int) -> Tensor:
    """`layers(x)`, for layers that keep the shape `(batch, channels, samples)` and see `reach` to each side.

    On the fast path, each stretch of samples goes through all of the layers while it is in the cache.
    """
    if not is_folded():
        return layers(x)
    result, size = torch.empty_like(x), max(_TILE_VALUES // (len(x) * x.shape[1]), _MIN_TILE)
    for start in range(0, x.shape[-1], size):
        first = max(start - reach, 0)
        tile = layers(x[..., first : start + size + reach])
        result[..., start : start + size] = tile[..., start - first : start - first + size]
    return result
