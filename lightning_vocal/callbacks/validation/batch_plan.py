"""The batch plan: each rank gets whole validation batches, the same ones that one device would form."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, TypeVar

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


def batch_number(step: int, ranks: Ranks) -> int:
    """Where the batch of this replica's `step` stands in the whole set."""
    return step * ranks.replicas + ranks.replica


def plan_of(loader: object) -> BatchPlan | None:
    samplers = getattr(loader, "batch_sampler", None), getattr(loader, "sampler", None)
    return next((sampler for sampler in samplers if isinstance(sampler, BatchPlan)), None)


def planned(loader: object, ranks: Ranks, split: bool) -> DataLoader | None:
    """A copy of `loader` that gives this rank its share, or None if the set cannot be listed. A collective.

    Args:
        split: The Trainer would split the loader, so all ranks hold the same dataset.
    """
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    if plan_of(loader) is not None:  # a CombinedLoader keeps what an earlier run made of its loaders
        return loader
    collated = loader.batch_sampler is not None
    sampler: Any = loader.batch_sampler if collated else loader.sampler
    if _length(sampler) is None:  # it may never end
        return None
    own = [list(indices) if collated else [indices] for indices in sampler]
    lengths, shards = zip(*ranks.share((_length(loader.dataset), [b for b in own if b])), strict=True)

    split = split or isinstance(getattr(sampler, "sampler", sampler), DistributedSampler)
    # Ranks that have each been given their own dataset all read 0, 1, 2, ... and mean other items by them.
    same_indices = (
        len({frozenset(repr(index) for batch in shard for index in batch) for shard in shards}) == 1
    )
    if ranks.replicas > 1 and (len(set(lengths)) > 1 or (same_indices and not split)):
        return None
    plan = BatchPlan(
        _whole_set(shards, sampler.batch_size if type(sampler) is BatchSampler else None), ranks, collated
    )
    # The user's generator may be the training loader's too.
    return loader_with(loader, generator=None, **{"batch_sampler" if collated else "sampler": plan})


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
