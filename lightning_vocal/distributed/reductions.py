"""Bringing the ranks' results together, through the process group alone."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process among the others. Every method is a collective: all ranks call it, in the same order.

    A replica is a group of ranks that see the same data. It is one rank, unless tensors are parallel.
    """

    rank: int = 0
    world_size: int = 1
    replica: int = 0
    replicas: int = 1
    leaders: tuple[int, ...] = (0,)  # by replica, the rank whose results count

    @classmethod
    def of(cls, trainer: Trainer) -> "Ranks":
        if trainer.world_size == 1:
            return cls()
        replica = (trainer.distributed_sampler_kwargs or {}).get("rank", trainer.global_rank)
        replica_of = _from_all(replica, trainer.world_size)
        leaders = tuple(replica_of.index(each) for each in sorted(set(replica_of)))
        return cls(trainer.global_rank, trainer.world_size, replica, len(leaders), leaders)

    @property
    def is_leader(self) -> bool:
        return self.rank in self.leaders

    def share(self, value: T) -> list[T]:
        """Return each replica's `value`, on every rank."""
        values = _from_all(value, self.world_size)
        return [values[rank] for rank in self.leaders]

    def collect(self, values: list[T]) -> list[T]:
        """Return all replicas' `values` on rank 0, and nothing elsewhere."""
        if self.world_size == 1:
            return values
        parts: list[Any] | None = [None] * self.world_size if self.rank == 0 else None
        dist.gather_object(values if self.is_leader else [], parts, dst=0)
        return [value for part in parts or () for value in part]

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block raises on any rank, raise on all. The block itself must hold no collective."""
        try:
            yield
        except Exception as error:
            _from_all("".join(traceback.format_exception_only(error)).strip(), self.world_size)
            raise
        for rank, failure in enumerate(_from_all("", self.world_size)):
            if failure:
                raise RuntimeError(f"Rank {rank} failed with {failure}")


def _from_all(value: T, world_size: int) -> list[T]:
    values = [value] * world_size
    if world_size > 1:
        dist.all_gather_object(values, value)
    return values


def gather_numbers(
    numbers: Sequence[Tensor | float], device: torch.device, world_size: int
) -> list[list[float]]:
    """Each rank's scalars, on the host, for one wait on the device and one small collective.

    All ranks must give equally many.
    """
    far = {i: x.detach() for i, x in enumerate(numbers) if isinstance(x, Tensor) and x.device.type != "cpu"}
    near = [0.0 if i in far else x.item() if isinstance(x, Tensor) else x for i, x in enumerate(numbers)]
    if world_size == 1:  # with no float64 on the device, as Apple's have none
        copied = dict(zip(far, torch.stack(list(far.values())).tolist(), strict=True)) if far else {}
        return [[copied.get(index, value) for index, value in enumerate(near)]]
    row = torch.tensor(near, dtype=torch.float64).to(device, non_blocking=True)
    if far:
        row = torch.stack([far.get(index, value) for index, value in enumerate(row)])
    table = row.new_empty(world_size * len(row))
    dist.all_gather(list(table.chunk(world_size)), row)
    return table.view(world_size, -1).tolist()
