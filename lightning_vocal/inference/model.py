"""What the Segmenter and the Embedder share: their options, the choice of backend, and their life cycle."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from lightning_vocal.errors import UsageError, require_choice
from lightning_vocal.inference.precision import DTYPES, float32_precision, own_math
from lightning_vocal.inference.runner import Runner
from lightning_vocal.inference.weights import Weights, save_weights
from lightning_vocal.kernels import INSTALLED, INTERPRETED, Op

# The relative error, against PyTorch in fp32, past which "auto" distrusts the kernels.
_PROBE_TOLERANCE = {"fp32": 1e-3, "tf32": 2e-2, "fp16": 2e-2, "bf16": 1e-1}


class Model:
    """A network with fixed weights on one device. One thread and one CUDA stream may use it at a time."""

    _MATHS: ClassVar[Sequence[str]]
    _CLASSES: ClassVar[Sequence[int]]

    backend: str
    """"triton" or "torch": what was chosen."""

    def __init__(
        self, weights: Weights, *, device: torch.device | str, math: str, backend: str, cuda_graph: bool
    ) -> None:
        require_choice("math", math, self._MATHS)
        require_choice("backend", backend, ("auto", "triton", "torch"))
        self.device = torch.empty(0, device=device).device  # "cuda" becomes the current one, for good
        self.math = math
        self._weights = weights
        self._dtype = DTYPES[math]
        self._tf32 = math == "tf32"
        self._cuda_graph = cuda_graph
        self._closed = False
        if backend == "auto" and self.device.type == "cuda":
            self._try_triton()
        else:
            self._start("torch" if backend == "auto" else backend)

    @property
    def retained_bytes(self) -> int:
        """The memory kept between calls for activations and graphs; the weights are not counted."""
        return self._runner.retained_bytes

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights as safetensors, which `from_pretrained` reads without the `pretrained` extra."""
        save_weights(self._weights, path)

    def close(self) -> None:
        """Return the device's memory to PyTorch's allocator. The model cannot run afterwards."""
        self._closed = True
        self._reset()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _prepare(self) -> dict[str, Any]:
        """The layers, by name, as this device and backend want them."""
        raise NotImplementedError

    def _probe(self) -> Tensor:
        """The result for a small, fixed input."""
        raise NotImplementedError

    def _reset(self) -> None:
        self._layers: dict[str, Any] = {}
        self._runner = Runner(self.device, self._CLASSES, self._cuda_graph)

    def _start(self, backend: str) -> None:
        if backend == "triton":
            _require_triton(self.device, self.math)
        self.backend = backend
        self._reset()
        with self._running():
            self._layers = self._prepare()

    def _try_triton(self) -> None:
        with type(self)(
            self._weights, device=self.device, math="fp32", backend="torch", cuda_graph=False
        ) as plain:
            expected = plain._probe()  # noqa: SLF001
        try:
            self._start("triton")
            error = ((self._probe() - expected).norm() / expected.norm()).item()
            if error <= _PROBE_TOLERANCE[self.math]:
                return
            reason = f"they differ from PyTorch by {error:.1e}, relatively"
        except Exception as failure:  # a compiler, a driver or a launcher can fail in any way
            reason = f"{type(failure).__name__}: {failure}"
        warnings.warn(f"{type(self).__name__} uses PyTorch, not its Triton kernels: {reason}", stacklevel=2)
        self._start("torch")

    @contextmanager
    def _running(self) -> Iterator[None]:
        if self._closed:
            raise RuntimeError(f"This {type(self).__name__} is closed.")
        with own_math(self.device, self._tf32):
            yield

    @property
    def _on_threads(self) -> bool:
        return self.device.type == "cpu" and self.backend == "torch"

    def _op(self, op: Op, slot: str, *args: Any, exact: bool = False, **options: Any) -> Tensor:
        """Run `op`. A kernel's result goes to the workspace's `slot`. `exact` forbids TF32."""
        tf32 = self._tf32 and not exact
        if self.backend == "triton":
            return op.kernel(*args, **options, new=partial(self._runner.workspace.take, slot), tf32=tf32)
        with float32_precision(self.device, tf32):
            return op.reference(*args, **options)

    def _layer(self, weight: Tensor, bias: Tensor, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
        """A weight in the model's type, or in `dtype`, and its bias in float32, both on the device."""
        weight = weight.to(self.device, dtype or self._dtype).contiguous()
        if self._tf32 and self.backend == "triton" and weight.ndim == 4:
            # For `conv2d`: rounded to TF32 here, since Triton's products truncate, which shrinks every layer.
            weight = ((weight.view(torch.int32) + 4096) & -8192).view(torch.float32)
        return weight, bias.to(self.device, torch.float32)


def _require_triton(device: torch.device, math: str) -> None:
    if not INSTALLED:
        raise ImportError("backend='triton' needs Triton, which comes with the CUDA builds of torch.")
    if device.type != "cuda" and not INTERPRETED:
        raise UsageError(
            "backend='triton' needs a CUDA device, or TRITON_INTERPRET=1 from the program's start."
        )
    if math == "bf16" and INTERPRETED:
        raise UsageError("Triton's interpreter cannot multiply in bf16.")
