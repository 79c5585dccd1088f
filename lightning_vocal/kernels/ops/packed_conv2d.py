"""`conv2d` for x86 processors, with the weight laid out as oneDNN wants it and the rest fused in.

PyTorch's public convolution lays the weight out again at every call, and leaves the residual and the ReLU to
passes of their own. The operators here are those that its compiler emits; they have no public name.
"""

from typing import Any

import torch
from torch import Tensor

_ONEDNN = torch.ops.mkldnn
_CAPABILITY = torch.backends.cpu.get_cpu_capability() if torch.backends.mkldnn.is_available() else None


def can_pack(dtype: torch.dtype) -> bool:
    """Whether this processor has `PackedConv2d` in `dtype`."""
    if dtype == torch.bfloat16:
        return _CAPABILITY == "AVX512" and _ONEDNN._is_mkldnn_bf16_supported()  # noqa: SLF001
    return dtype == torch.float32 and _CAPABILITY in ("AVX2", "AVX512")


class PackedConv2d:
    """`conv2d.reference` for one weight, bias and stride.

    A result's memory is ordered `(batch, width, height, filters)`: the height is time, and oneDNN is faster
    along a long axis. A residual must be such a result, and is overwritten by the new one.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, stride: int = 1) -> None:
        _, height, width, _ = weight.shape
        self._weight, self._bias, self._stride = weight.contiguous(), bias, stride
        self._geometry = [width // 2, height // 2], [stride] * 2, [1, 1], 1  # padding to groups
        self._last: tuple[torch.Size, Tensor] | None = None

    def __call__(self, x: Tensor, residual: Tensor | None = None, *, relu: bool = True) -> Tensor:
        if residual is not None and x.dtype != torch.float32:  # the fused sum wants a rounded bias
            residual += self(x, relu=False)
            return residual.relu_() if relu else residual
        x = x.transpose(1, 3)
        convolution = x, self._packed_for(x.shape), self._bias, *self._geometry
        if residual is None:
            y = _ONEDNN._convolution_pointwise(*convolution, "relu" if relu else "none", [], None)  # noqa: SLF001
        else:
            add_to = _ONEDNN._convolution_pointwise_.binary
            y = add_to(
                residual.transpose(1, 3), *convolution, "add", None, "relu" if relu else None, [], None
            )
        return y.transpose(1, 3)

    def _packed_for(self, shape: torch.Size) -> Tensor:
        """The layout depends on the input's size, and oneDNN is very slow to turn one into another."""
        last = self._last  # read once, as threads share it
        if last is None or last[0] != shape:
            reorder = _ONEDNN._reorder_convolution_weight  # noqa: SLF001
            self._last = last = shape, reorder(self._weight.transpose(1, 3), *self._geometry, shape)
        return last[1]

    def __reduce__(self) -> tuple[Any, ...]:
        """A packed tensor can be neither copied nor pickled."""
        return type(self), (self._weight, self._bias, self._stride)
