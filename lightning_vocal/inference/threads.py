"""Sharing the CPU's threads out among independent jobs.

Both models are chains of small operations, which threads share badly: two threads run one LSTM direction
a quarter faster than one, but two directions twice as fast.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import TypeVar

import torch
from torch import Tensor

Job = TypeVar("Job")

_partner: ContextVar[ThreadPoolExecutor | None] = ContextVar("partner", default=None)


def spread(function: Callable[[Job], Tensor], jobs: Sequence[Job]) -> list[Tensor]:
    """`[function(job) for job in jobs]`, on no more threads than `torch.get_num_threads()`."""
    workers = min(torch.get_num_threads(), len(jobs))
    if workers <= 1:
        return [function(job) for job in jobs]
    with _pool(workers, torch.get_num_threads() // workers) as pool:
        return list(pool.map(function, jobs))


@contextmanager
def paired() -> Iterator[None]:
    """Give half of this thread's share to a partner, which runs the second job of each `both`.

    It lasts for the whole block because, after any operation that they share, PyTorch's own threads spin
    for milliseconds on the core that the partner needs.
    """
    if not (share := torch.get_num_threads() // 2):
        yield
        return
    with _pool(os.cpu_count() or 1, share) as pool:  # each of `spread`'s workers may want one
        torch.set_num_threads(share)
        token = _partner.set(pool)
        try:
            yield
        finally:
            _partner.reset(token)


def both(first: Callable[[], Tensor], second: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
    """The two results: computed at once inside `paired`, else in turn."""
    if partner := _partner.get():
        second = partner.submit(second).result
    return first(), second()


def in_halves(function: Callable[[Tensor], Tensor], x: Tensor, size: int = 1, hop: int = 1) -> Tensor:
    """`function(x)`, for one that makes a step of output from `size` steps of `x`, every `hop`, on axis 1."""
    half = ((x.shape[1] - size) // hop + 1) // 2
    if not (_partner.get() and half):
        return function(x)
    first, second = x[:, : (half - 1) * hop + size], x[:, half * hop :]
    return torch.cat(both(lambda: function(first), lambda: function(second)), 1)


@contextmanager
def _pool(workers: int, share: int) -> Iterator[ThreadPoolExecutor]:
    threads = torch.get_num_threads()
    try:
        yield _executor(workers, share, os.getpid())
    finally:
        torch.set_num_threads(threads)  # a new worker also changes the default for threads yet to start


@lru_cache(maxsize=8)
def _executor(workers: int, share: int, process: int) -> ThreadPoolExecutor:
    """Kept, since oneDNN plans its operations anew in each thread; by process, since a fork has none."""

    def prepare() -> None:
        torch.get_num_threads()  # a thread's first call takes on the default, and would undo the next line
        torch.set_num_threads(share)
        torch.set_grad_enabled(False)

    return ThreadPoolExecutor(workers, "lightning_vocal", prepare)
