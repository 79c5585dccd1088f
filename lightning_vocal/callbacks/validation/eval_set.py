"""One validation loader during one run: what its batches hold, and which of them to sample."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

from torch.utils.data import DataLoader, default_collate

from lightning_vocal.callbacks.validation.batch_plan import (
    BatchPlan,
    ObservedSampler,
    batch_number,
    our_sampler,
)
from lightning_vocal.compat import loader_with
from lightning_vocal.distributed import Ranks
from lightning_vocal.means import count_items


@dataclass(frozen=True)
class Item:
    """One clip to make."""

    loader: int
    position: int  # in the set
    logged: bool


@dataclass(frozen=True)
class Job:
    """One call of `synthesize`. Nothing in it depends on the rank that runs it."""

    items: list[Item]
    load: Callable[[], Any]
    size: int | None  # of the batch, whose first rows are `items`
    singles: list["Job"] = field(default_factory=list)  # the same items one by one, if they can be had so
    may_reorder: bool = False  # its collate function is the user's, which may sort the items


def spread(count: int, total: int) -> list[int]:
    """`count` evenly spaced positions out of `total`; all of them for -1."""
    count = total if count < 0 else min(count, total)
    return [(2 * index + 1) * total // (2 * count) for index in range(count)]


class EvalSet:
    """A loader, and what this rank has seen of it. All ranks must make it together.

    Attributes:
        steps: How many batches each replica will take.
    """

    def __init__(self, index: int, loader: Any, max_steps: float, ranks: Ranks) -> None:
        self.index, self.loader, self.ranks, self.steps = index, loader, ranks, ranks.share(max_steps)
        self._sampler = sampler = our_sampler(loader)
        self.plan = sampler.batch_plan if isinstance(sampler, ObservedSampler) else sampler
        # Whether we may give the ranks unequal numbers of items, where they would have had equal ones.
        self.is_reshared = sampler.is_padded if isinstance(sampler, ObservedSampler) else sampler is not None
        self._keys: dict[int, list[str]] = {}  # by batch number, the dataset's indices as text
        self._sizes: dict[int, int | None] = {}

    def count(self, step: int, batch: Any) -> int | None:
        """Return how many items `batch` has: 0 for a filler, None if there is no telling."""
        number = batch_number(step, self.ranks)
        if self._sampler is not None and self.plan is not None:
            self._keys[number] = keys = list(map(repr, self._sampler.batch(step)))
            if self.plan.collated or not keys:
                return len(keys)
        size = self._sizes[number] = count_items(batch)
        return size

    def shares(self) -> dict[int, float]:
        """By number, how much of each batch is no repeat of another rank's items. All ranks must call it."""
        if not isinstance(self._sampler, ObservedSampler) or self.ranks.replicas == 1:
            return {}
        left, shares = Counter(repr(i) for batch in self._sampler.batch_plan.batches for i in batch), {}
        for number, keys in sorted(pair for part in self.ranks.share(self._keys) for pair in part.items()):
            fresh = 0
            for key in keys:
                fresh += left.setdefault(key, 1) > 0
                left[key] -= 1
            shares[number] = fresh / max(len(keys), 1)
        return shares

    def jobs(self, samples: int, logged: int, batch_size: int | None) -> list[Job]:
        """This rank's part of an audio pass over the batches that the loop has visited. A collective."""
        if self.plan is not None and self.plan.collated:
            return self._jobs_by_item(self.plan, samples, logged, batch_size)
        return self._jobs_by_batch(samples, logged)

    def _items(self, positions: list[int], logged: int) -> list[Item]:
        shown = set(spread(logged, len(positions)))
        return [Item(self.index, position, order in shown) for order, position in enumerate(positions)]

    def _jobs_by_item(self, plan: BatchPlan, samples: int, logged: int, batch_size: int | None) -> list[Job]:
        visited = plan.batches[: int(max(self.steps)) * self.ranks.replicas]
        indices = [index for batch in visited for index in batch]
        items = self._items(spread(samples, len(indices)), logged)
        if size := batch_size or self.loader.batch_size:
            groups = [items[start : start + size] for start in range(0, len(items), size)]
        else:  # the user's batch sampler knows which items fit together
            number = [number for number, batch in enumerate(visited) for _ in batch]
            groups = [list(group) for _, group in groupby(items, lambda item: number[item.position])]

        def job(group: list[Item]) -> Job:
            load = partial(_load, self.loader, batch_sampler=[[indices[item.position] for item in group]])
            singles = [job([item]) for item in group if len(group) > 1]
            return Job(group, load, len(group), singles, self.loader.collate_fn is not default_collate)

        return [job(group) for group in groups[self.ranks.replica :: self.ranks.replicas]]

    def _jobs_by_batch(self, samples: int, logged: int) -> list[Job]:
        """Jobs of whole batches, for a loader whose items cannot be fetched singly."""
        own = self._sizes
        if self.plan is not None:  # number them as the plan does, whichever rank saw them
            places = {repr(index): number for number, (index,) in enumerate(self.plan.batches)}
            own = {places[key]: size for n, size in own.items() if (key := self._keys[n][0]) in places}
        sizes = dict(sorted({n: size for part in self.ranks.share(own) for n, size in part.items()}.items()))
        batches, total = [], 0
        for number, size in sizes.items():
            batches.append((number, range(total, total + (size or 1))))
            total += size or 1
        wanted = total if samples < 0 else min(samples, total)
        rows: list[tuple[int, int]] = []
        count = wanted * len(batches) // max(total, 1)
        while len(rows) < wanted:
            chosen = [batches[index] for index in spread(count, len(batches))]
            rows = [(number, position) for number, positions in chosen for position in positions][:wanted]
            count += 1

        number_at = {position: number for number, position in rows}
        items, reader = self._items(list(number_at), logged), _Reader(self.loader)

        def loading(number: int) -> Callable[[], Any]:
            if self.plan is None:
                return partial(reader.read, number // self.ranks.replicas)
            return partial(_load, self.loader, sampler=self.plan.batches[number])

        return [
            Job(list(group), loading(number), sizes[number])
            for number, group in groupby(items, lambda item: number_at[item.position])
            if number % self.ranks.replicas == self.ranks.replica
        ]


def _load(loader: DataLoader, **sampler: Any) -> Any:
    # Without workers, so that the job's seed also governs the dataset and only one batch is in memory.
    (batch,) = loader_with(loader, **sampler, generator=None, num_workers=0, timeout=0, pin_memory=False)
    return batch


class _Reader:
    """Reads batches at rising steps in one pass over a loader."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader_with(loader, generator=None) if isinstance(loader, DataLoader) else loader
        self._batches: Iterator[tuple[int, Any]] | None = None

    def read(self, step: int) -> Any:
        self._batches = self._batches or enumerate(self._loader)
        for reached, batch in self._batches:
            if reached == step:
                return batch
        raise RuntimeError("The loader gave fewer batches when it was read again for the audio.")
