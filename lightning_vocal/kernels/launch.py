"""What the operations share: Triton itself, which may be absent, and the way to start a kernel."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_vocal.kernels.tiles import Tile

try:
    import triton
    import triton.language as tl
except ImportError:  # the references must work without it
    triton = tl = None

__all__ = ["INSTALLED", "INTERPRETED", "New", "Op", "jit", "launch", "precision", "tl"]

INSTALLED = triton is not None
INTERPRETED = INSTALLED and bool(triton.knobs.runtime.interpret)

New = Callable[[Sequence[int], torch.dtype], Tensor]
"""Gives a kernel the memory for its result."""


class Op(NamedTuple):
    """Two ways to one result. `kernel` takes the arguments of `reference`, and `new` and `tf32`."""

    reference: Callable[..., Tensor]
    kernel: Callable[..., Tensor]


def jit(*sizes: str) -> Callable[[Callable[..., Any]], Any]:
    """`triton.jit`, compiling once for all values of the arguments named in `sizes`."""
    return triton.jit(do_not_specialize=sizes) if INSTALLED else lambda function: function


def precision(dtype: torch.dtype, tf32: bool) -> str:
    """How `tl.dot` multiplies. Three TF32 products make one of float32 accuracy, still on tensor cores."""
    return "tf32x3" if dtype == torch.float32 and not tf32 else "tf32"


def launch(kernel: Any, grid: tuple[int, ...], tile: Tile, *args: Any, **constants: Any) -> None:
    """Start `kernel`. It gets those of the tile's sizes that it has a parameter for, such as `ROWS`."""
    sizes = {name.upper(): size for name, size in tile._asdict().items()}
    constants |= {name: sizes[name] for name in kernel.arg_names if name in sizes}
    # Fused multiply-adds are asked for, because Triton 3.9 warns that they will cease to be its default.
    kernel[grid](*args, **constants, num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=True)
