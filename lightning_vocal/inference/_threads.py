"""Sharing the CPU's threads out among independent jobs.

Both models are chains of small operations, which threads share badly: two threads run one LSTM direction
a quarter faster than one, but two directions twice as fast.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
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
    with _pool(1, share) as pool:
        torch.set_num_threads(share)
        token = _partner.set(pool)
        try:
            yield
        finally:
            _partner.reset(token)


def has_partner() -> bool:
    return _partner.get() is not None


def both(first: Callable[[], Tensor], second: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
    """The two results: computed at once inside `paired`, else in turn."""
    if partner := _partner.get():
        second = partner.submit(second).result
    return first(), second()


@contextmanager
def _pool(workers: int, share: int) -> Iterator[ThreadPoolExecutor]:
    def prepare() -> None:
        torch.get_num_threads()  # a thread's first call takes on the default, and would undo the next line
        torch.set_num_threads(share)
        torch.set_grad_enabled(False)

    threads = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(workers, initializer=prepare) as pool:
            yield pool
    finally:
        torch.set_num_threads(threads)  # the workers also changed the default for threads yet to start
