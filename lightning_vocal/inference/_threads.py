"""Sharing the CPU's threads out among independent jobs.

Both models are chains of small operations, which threads share badly: two threads run one LSTM direction
a quarter faster than one, but two directions twice as fast.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

Job = TypeVar("Job")


def spread(function: Callable[[Job], Tensor], jobs: Sequence[Job]) -> list[Tensor]:
    """`[function(job) for job in jobs]`, on no more threads than `torch.get_num_threads()`. It may nest."""
    threads = torch.get_num_threads()
    workers = min(threads, len(jobs))
    if workers <= 1:
        return [function(job) for job in jobs]

    def prepare() -> None:
        torch.get_num_threads()  # a thread's first call takes on the default, and would undo the next line
        torch.set_num_threads(threads // workers)
        torch.set_grad_enabled(False)

    try:
        with ThreadPoolExecutor(workers, initializer=prepare) as pool:
            return list(pool.map(function, jobs))
    finally:
        torch.set_num_threads(threads)  # the workers also changed the default for threads yet to start
