"""Running a network over any number of windows, in a few batch classes and replayed CUDA graphs."""

import gc
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_vocal.inference.workspace import Workspace

MAX_GRAPHS = 16


def plan(count: int, classes: Sequence[int]) -> list[tuple[slice, int]]:
    """Cut `count` windows into batches, each with the smallest of the ascending `classes` that holds it."""
    batches = [slice(start, min(start + classes[-1], count)) for start in range(0, count, classes[-1])]
    return [(rows, next(size for size in classes if size >= rows.stop - rows.start)) for rows in batches]


class _Graph(NamedTuple):
    graph: "torch.cuda.CUDAGraph"
    inputs: list[Tensor]
    output: Tensor


class Runner:
    """Owns a model's activations and graphs.

    The networks that it is given treat windows independently, and do not call cuBLAS: a graph would keep the
    address of the stream's cuBLAS workspace, which PyTorch frees when any graph of that stream is dropped.
    """

    def __init__(self, device: torch.device, classes: Sequence[int], cuda_graph: bool) -> None:
        self.workspace = Workspace(device)
        self._device = device
        self._classes = classes
        self._use_graphs = cuda_graph and device.type == "cuda"
        self._graphs: OrderedDict[tuple[tuple[int, ...], ...], _Graph] = OrderedDict()

    @property
    def retained_bytes(self) -> int:
        """The workspace, and the pool in which PyTorch's own operations allocate under the graphs."""
        pool = self._pool()
        segments = torch.cuda.memory_snapshot() if pool else []
        return self.workspace.nbytes + sum(s["total_size"] for s in segments if s["segment_pool_id"] == pool)

    def run(self, network: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """`network(*inputs)` in memory of its own. The inputs may be views, and on any device."""
        step = self._replay if self._use_graphs else self._call
        batches = plan(len(inputs[0]), self._classes)
        return torch.cat([step(network, [x[rows] for x in inputs], size) for rows, size in batches])

    def _call(self, network: Callable[..., Tensor], inputs: list[Tensor], size: int) -> Tensor:
        result = network(*self._stage(inputs, len(inputs[0]))).clone()
        self._make_room()
        return result

    def _replay(self, network: Callable[..., Tensor], inputs: list[Tensor], size: int) -> Tensor:
        key = tuple((size, *x.shape[1:]) for x in inputs)
        if key not in self._graphs:
            captured = self._capture(network, inputs, size)
            self._graphs[key] = captured
            if len(self._graphs) > MAX_GRAPHS:
                self._graphs.popitem(last=False)
        self._graphs.move_to_end(key)
        graph, static, output = self._graphs[key]
        _fill(static, inputs)
        graph.replay()
        return output[: len(inputs[0])].clone()

    def _capture(self, network: Callable[..., Tensor], inputs: list[Tensor], size: int) -> _Graph:
        network(*self._stage(inputs, size))  # compiles the kernels, and sizes the workspace
        self._make_room()
        static = self._stage(inputs, size)
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which empties the allocator's cache under the training that surrounds us.
        # "thread_local" lets a data loader's thread go on pinning memory meanwhile.
        with torch.cuda.stream(_capture_stream(self._device)), _no_collection():
            graph.capture_begin(self._pool(), capture_error_mode="thread_local")
            try:
                output = network(*static)
            finally:
                graph.capture_end()
        return _Graph(graph, static, output)

    def _stage(self, inputs: list[Tensor], size: int) -> list[Tensor]:
        static = [
            self.workspace.take(f"input {i}", (size, *x.shape[1:]), torch.float32)
            for i, x in enumerate(inputs)
        ]
        _fill(static, inputs)
        return static

    def _make_room(self) -> None:
        if self.workspace.outgrown:
            self._graphs.clear()  # they point into the old block
            self.workspace.settle()

    def _pool(self) -> "torch.cuda._POOL_HANDLE | None":
        return next((entry.graph.pool() for entry in self._graphs.values()), None)


def _fill(static: list[Tensor], inputs: list[Tensor]) -> None:
    for buffer, x in zip(static, inputs, strict=True):
        buffer[: len(x)] = x
        buffer[len(x) :] = 0


@cache
def _capture_stream(device: torch.device) -> "torch.cuda.Stream":
    """Always the same, because a pool's free blocks serve only the stream that they were made on."""
    return torch.cuda.Stream(device)


@contextmanager
def _no_collection() -> Iterator[None]:
    """Collecting an abandoned model destroys its graphs, which invalidates a capture that is under way."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
