"""Bringing the ranks' results together, through the process group alone."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer

from lightning_vocal.means import WeightedMeans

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
    leaders: tuple[int, ...] = (0,)  # by replica, the rank that speaks for it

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


def add_ranks(own: WeightedMeans, names: list[str], device: torch.device) -> WeightedMeans:
    """Merge all ranks' means in one small collective, which is cheap enough for every training step.

    `names` lists the names that the ranks have agreed on. Start with an empty list and pass it every time:
    it grows, in a second round, when any rank brings a new name.
    """
    rows = [(len(own.sums.keys() - names), 0.0), *(own.sums.get(name, (0.0, 0.0)) for name in names)]
    table = torch.tensor(rows, dtype=torch.float64, device=device)
    dist.all_reduce(table)
    (new_names, _), *rows = table.tolist()
    if not new_names:
        return WeightedMeans(dict(zip(names, rows, strict=True)))
    names[:] = sorted(set(names).union(*_from_all(list(own.sums), dist.get_world_size())))
    return add_ranks(own, names, device)
