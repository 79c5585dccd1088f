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
from lightning_vocal.inference.backends import Times, milliseconds, remembered_path, why_not_triton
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
    _TIMED_SHAPE: ClassVar[tuple[int, ...]]  # "auto" times a batch of this shape, and its first window alone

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
        if backend == "auto":
            self._choose()
        else:
            self._start(backend)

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

    def __call__(self, batch: Tensor, /) -> Tensor:
        raise NotImplementedError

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

    def _paths(self) -> Sequence[str]:
        """What "auto" chooses among: "torch", and one or more ways of using the kernels."""
        return "torch", "triton"

    def _reset(self) -> None:
        self._layers: dict[str, Any] = {}
        self._runner = Runner(self.device, self._CLASSES, self._cuda_graph)

    def _start(self, path: str) -> None:
        self._path = path
        self.backend = "torch" if path == "torch" else "triton"
        if self.backend == "triton":
            _require_triton(self.device, self.math)
        self._reset()
        with self._running():
            self._layers = self._prepare()

    def _choose(self) -> None:
        """Take the kernels if they are faster here and give PyTorch's values."""
        try:
            if (path := self._fastest_path()) != "torch":
                self._start(path)
                self._require_agreement()
                return
        except Exception as failure:  # a compiler, a driver or a launcher can fail in any way
            reason = f"{type(failure).__name__}: {failure}"
            warnings.warn(
                f"{type(self).__name__} uses PyTorch, not its Triton kernels: {reason}", stacklevel=2
            )
        self._start("torch")

    def _fastest_path(self) -> str:
        paths, obstacle = self._paths(), why_not_triton(self.device)
        if "torch" not in paths and obstacle and self.device.type == "cuda":
            raise RuntimeError(obstacle)  # a kernel was asked for by name, so say why it is not used
        if obstacle or len(paths) == 1:
            return "torch" if obstacle else paths[0]
        settings = {"model": self._weights.model, "math": self.math, "cuda_graph": self._cuda_graph}
        return remembered_path(settings | {"paths": paths}, self.device, self._time_paths)

    def _time_paths(self) -> Times:
        noise = torch.randn(self._TIMED_SHAPE, generator=torch.Generator().manual_seed(0), device="cpu")
        batch, times = noise.to(self.device), {}
        for path in self._paths():
            self._start(path)
            times[path] = [milliseconds(partial(self, x), self.device) for x in (batch, batch[:1])]
        return times

    def _require_agreement(self) -> None:
        options = {"device": self.device, "math": "fp32", "backend": "torch", "cuda_graph": False}
        with type(self)(self._weights, **options) as plain:  # type: ignore[arg-type]
            expected = plain._probe()  # noqa: SLF001
        error = ((self._probe() - expected).norm() / expected.norm()).item()
        if not error <= _PROBE_TOLERANCE[self.math]:
            raise ArithmeticError(f"they differ from PyTorch by {error:.1e}, relatively")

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
        """Run `op`. A kernel's result goes to the runner's `slot`. `exact` forbids TF32."""
        tf32 = self._tf32 and not exact
        if self.backend == "triton":
            return op.kernel(*args, **options, new=partial(self._runner.take, slot), tf32=tf32)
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
    if device.type == "cuda" and (obstacle := why_not_triton(device)):
        warnings.warn(f"backend='triton' was asked for, but {obstacle}.", stacklevel=2)
