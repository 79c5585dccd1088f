"""Which items a validation loader holds, and which of them each rank's batches have.

A `BatchPlan` lists the batches that one device would form, and the audio is always sampled from it. For the
losses, a loader either follows the plan, or keeps its own batches and has them noted by an `ObservedSampler`.
"""

import copy
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from lightning_vocal.compat import loader_with
from lightning_vocal.distributed import Ranks

T = TypeVar("T")


@dataclass(frozen=True)
class BatchPlan:
    """A sampler of one replica's share of `batches`.

    All replicas take the same number of steps, as FSDP2 and `sync_dist=True` need. One that is a batch short
    runs a filler, which is not counted.
    """

    batches: list[list[Any]]  # the dataset's indices
    ranks: Ranks
    collated: bool  # false under `batch_size=None`, where one index stands for a whole batch
    leaves_a_rank_empty: bool = False  # as the user's own sampler shares the set out

    def __len__(self) -> int:
        return -(-len(self.batches) // self.ranks.replicas)

    def __iter__(self) -> Iterator[Any]:
        for step in range(len(self)):
            indices = self.batch(step) or self.batches[0][:1]
            yield indices if self.collated else indices[0]

    def batch(self, step: int) -> list[Any]:
        """The indices that count at this replica's `step`: none for a filler."""
        number = batch_number(step, self.ranks)
        return self.batches[number] if number < len(self.batches) else []


class ObservedSampler:
    """Stands in for a loader's own sampler, and notes the batches that it gives.

    It changes one thing, while `may_trim()` is true: it takes a `DistributedSampler`'s padding out of a batch
    that also has real items.
    """

    def __init__(self, sampler: Any, plan: BatchPlan, may_trim: Callable[[], bool]) -> None:
        self._wrapped, self.batch_plan, self._may_trim = sampler, plan, may_trim
        self._given: list[list[Any]] = []
        split: Any = sampler.sampler if type(sampler) is BatchSampler else None
        is_split = type(split).__name__ in ("DistributedSampler", "DistributedSamplerWrapper")
        self.is_padded = is_split and len(split.dataset) < split.total_size

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_wrapped"), name)

    def __len__(self) -> int:
        return len(self._wrapped)

    def __iter__(self) -> Iterator[Any]:
        self._given = []
        return map(self._note, self._wrapped)

    def batch(self, step: int) -> list[Any]:
        return self._given[step]

    def _note(self, batch: Any) -> Any:
        if not self.batch_plan.collated:
            self._given.append([batch])
            return batch
        if self.is_padded and self._may_trim():
            split = self._wrapped.sampler
            real = len(range(split.rank, len(split.dataset), split.num_replicas))
            batch = batch[: max(0, real - len(self._given) * self._wrapped.batch_size)] or batch
        self._given.append(list(batch))
        return batch


def batch_number(step: int, ranks: Ranks) -> int:
    """Where the batch of this replica's `step` stands in the whole set."""
    return step * ranks.replicas + ranks.replica


def our_sampler(loader: object) -> BatchPlan | ObservedSampler | None:
    samplers = getattr(loader, "batch_sampler", None), getattr(loader, "sampler", None)
    return next((each for each in samplers if isinstance(each, BatchPlan | ObservedSampler)), None)


def following(loader: Any, plan: BatchPlan) -> DataLoader:
    """A copy of `loader` that gives this rank its share of the plan."""
    # The user's generator may be the training loader's too.
    return loader_with(loader, generator=None, **{"batch_sampler" if plan.collated else "sampler": plan})


def observed(loader: Any, plan: BatchPlan, may_trim: Callable[[], bool]) -> DataLoader:
    """A copy of `loader` that gives the same batches, and notes them."""
    name = "batch_sampler" if plan.collated else "sampler"
    return loader_with(loader, **{name: ObservedSampler(getattr(loader, name), plan, may_trim)})


def make_plan(loader: object, ranks: Ranks, split: bool) -> BatchPlan | None:
    """The plan of the user's loader, or None if its set cannot be listed. All ranks must call it.

    Args:
        split: The Trainer would split the loader, so all ranks hold the same dataset.
    """
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    collated = loader.batch_sampler is not None
    sampler: Any = loader.batch_sampler if collated else loader.sampler
    size, own = _length(loader.dataset), None
    if _length(sampler) is not None:
        own = list(_twin(sampler))
    elif size is not None and not isinstance(sampler, Iterator):
        own = list(islice(_twin(sampler), size + 1))
        own = own if len(own) <= size else None  # with more batches than items, it may never end
    listed = own and [batch for each in own if (batch := list(each) if collated else [each])]
    lengths, shards, steps = zip(*ranks.share((size, listed, len(own or ()))), strict=True)
    if None in shards:
        return None

    split = split or isinstance(getattr(sampler, "sampler", sampler), DistributedSampler)
    # Ranks that have each been given their own dataset all read 0, 1, 2, ... and mean other items by them.
    same_indices = (
        len({frozenset(repr(index) for batch in shard for index in batch) for shard in shards}) == 1
    )
    if ranks.replicas > 1 and (len(set(lengths)) > 1 or (same_indices and not split)):
        return None
    batches = _whole_set(shards, sampler.batch_size if type(sampler) is BatchSampler else None)
    return BatchPlan(batches, ranks, collated, not all(steps))  # an empty batch is still a step


def _twin(sampler: Any) -> Any:
    """A copy that can be iterated without moving the sampler's counters, lists or random generators."""
    twin = copy.copy(sampler)
    for name, value in getattr(twin, "__dict__", {}).items():
        if isinstance(value, torch.Generator | random.Random | np.random.Generator | np.random.RandomState):
            vars(twin)[name] = copy.deepcopy(value)
        elif name == "sampler" or isinstance(value, list):
            vars(twin)[name] = _twin(value)
    return twin


def _whole_set(shards: Sequence[list[list[Any]]], batch_size: int | None) -> list[list[Any]]:
    """Undo a split that the user's sampler has made, without the repeats that it padded with."""
    if len({repr(shard) for shard in shards}) == 1:
        return shards[0]
    if batch_size is not None:
        indices = _interleave([[index for batch in shard for index in batch] for shard in shards])
        indices = list({repr(index): index for index in indices}.values())
        return [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]
    batches = []
    seen: set[str] = set()
    for batch in _interleave(shards):
        if fresh := {repr(index): index for index in batch if repr(index) not in seen}:
            batches.append(list(fresh.values()))
            seen.update(fresh)
    return batches


def _interleave(shards: Sequence[Sequence[T]]) -> list[T]:
    return [each for row in zip_longest(*shards) for each in row if each is not None]


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None
