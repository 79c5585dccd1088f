"""Running a network over any number of windows, in a few batch classes and replayed CUDA graphs."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from math import prod

import torch
from torch import Tensor

MAX_GRAPHS = 16

_Graph = tuple["torch.cuda.CUDAGraph", Tensor]  # and its output


def plan(count: int, classes: Sequence[int]) -> list[tuple[slice, int]]:
    """Cut `count` windows into batches, each with the smallest of the ascending `classes` that holds it."""
    batches = [slice(start, min(start + classes[-1], count)) for start in range(0, count, classes[-1])]
    return [(rows, next(size for size in classes if size >= rows.stop - rows.start)) for rows in batches]


class Runner:
    """Owns a model's activations and graphs.

    The networks that it is given treat windows independently, and do not call cuBLAS: a graph would keep the
    address of the stream's cuBLAS workspace, which PyTorch frees when any graph of that stream is dropped.
    """

    def __init__(self, device: torch.device, classes: Sequence[int], cuda_graph: bool) -> None:
        self._device = device
        self._classes = classes
        self._use_graphs = cuda_graph and device.type == "cuda"
        self._graphs: dict[tuple[torch.Size, ...], _Graph] = {}
        self._slots: dict[str, Tensor] = {}

    @property
    def retained_bytes(self) -> int:
        """The slots, and the pool in which PyTorch's own operations allocate under the graphs."""
        pool = self._pool()
        segments = torch.cuda.memory_snapshot() if pool else []
        pooled = sum(segment["total_size"] for segment in segments if segment["segment_pool_id"] == pool)
        return pooled + sum(map(len, self._slots.values()))

    def take(self, slot: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """An uninitialized tensor in `slot`, valid until that is next written.

        Each slot is as large as the largest tensor ever asked of it, so all batches share the same memory.
        """
        size = prod(shape) * dtype.itemsize
        if slot not in self._slots or size > len(self._slots[slot]):
            self._graphs.clear()  # they point into the old memory
            self._slots.pop(slot, None)  # first, so that the two need not exist together
            self._slots[slot] = torch.empty(size, dtype=torch.uint8, device=self._device)
        return self._slots[slot][:size].view(dtype).view(shape)

    def run(self, network: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """`network(*inputs)` in memory of its own. The inputs may be views, and on any device."""
        results = []
        for rows, size in plan(len(inputs[0]), self._classes):
            count, static = rows.stop - rows.start, []
            for i, x in enumerate(inputs):
                shape = size if self._use_graphs else count, *x.shape[1:]
                static.append(self.take(f"input {i}", shape, torch.float32))
                static[i][:count], static[i][count:] = x[rows], 0
            output = self._replay(network, static) if self._use_graphs else network(*static)
            results.append(output[:count].clone())
        return torch.cat(results)

    def _replay(self, network: Callable[..., Tensor], static: list[Tensor]) -> Tensor:
        key = tuple(x.shape for x in static)
        entry = self._graphs.pop(key) if key in self._graphs else self._capture(network, static)
        graph, output = self._graphs[key] = entry
        if len(self._graphs) > MAX_GRAPHS:
            del self._graphs[next(iter(self._graphs))]  # the least recently used
        graph.replay()
        return output

    def _capture(self, network: Callable[..., Tensor], static: list[Tensor]) -> _Graph:
        network(*static)  # compiles the kernels, and sizes the slots
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which empties the allocator's cache under the training that surrounds us.
        # "thread_local" lets a data loader's thread go on pinning memory meanwhile.
        with torch.cuda.stream(_capture_stream(self._device)), _no_collection():
            graph.capture_begin(self._pool(), capture_error_mode="thread_local")
            try:
                return graph, network(*static)
            finally:
                graph.capture_end()

    def _pool(self) -> "torch.cuda._POOL_HANDLE | None":
        return next((graph.pool() for graph, _ in self._graphs.values()), None)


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
