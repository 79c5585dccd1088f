"""One validation loader during one run: what its batches hold, and which of them to sample."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, groupby
from typing import Any

from torch.utils.data import DataLoader, default_collate

from lightning_vocal.callbacks.validation.batch_plan import ObservedSampler, batch_number, our_sampler
from lightning_vocal.compat import loader_with
from lightning_vocal.distributed import Ranks
from lightning_vocal.means import count_items

Keys = dict[int, list[tuple[str, int]]]  # by batch number, each row's name or index, and its place under that

_GOLDEN = (5**0.5 - 1) / 2  # the fractions of its multiples are evenly spread, however many there are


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
    size: int | None  # of the batch
    singles: list["Job"] = field(default_factory=list)  # the same items one by one, if they can be had so
    may_reorder: bool = False  # its collate function is the user's, which may sort the items
    rows: list[int] | None = None  # those of `items`, in a batch that was kept on the device


def item_names(batch: Any) -> list[str]:
    """A batch's `name`s, WebDataset's keys or the ids of Lhotse's cuts; empty if it has none."""
    for key in ("name", "__key__", "cut", "cuts") if isinstance(batch, Mapping) else ():
        if isinstance(found := batch.get(key, 0), list | tuple) or hasattr(found, "ids"):
            return [each.id for each in found if hasattr(each, "id")] if "cut" in key else [*map(str, found)]
    return []


def spread(count: int, total: int) -> list[int]:
    """`count` evenly spaced positions out of `total`; all of them for -1."""
    count = total if count < 0 else min(count, total)
    return [(2 * index + 1) * total // (2 * count) for index in range(count)]


class EvalSet:
    """A loader, and what this rank has seen of it. All ranks must make it together.

    Attributes:
        steps: How many batches each replica will take.
        by_item: Its items can be fetched singly. Otherwise, the batches to sample are kept as they pass.
    """

    def __init__(self, index: int, loader: Any, max_steps: float, ranks: Ranks, samples: int) -> None:
        self.index, self.loader, self.ranks, self.steps = index, loader, ranks, ranks.share(max_steps)
        self._sampler = sampler = our_sampler(loader)
        self.plan: Any = sampler.batch_plan if isinstance(sampler, ObservedSampler) else sampler
        self.by_item = self.plan is not None and self.plan.collated
        # Whether we may give the ranks unequal numbers of items, where they would have had equal ones.
        self.is_reshared = sampler.is_padded if isinstance(sampler, ObservedSampler) else sampler is not None
        self._samples, self._keys, self._kept = samples, Keys(), dict[int, Any]()

    def count(self, step: int, batch: Any) -> int | None:
        """Note a batch, and return how many items it has: 0 for a filler, None if there is no telling."""
        number = batch_number(step, self.ranks)
        indices = [f"#{number}"] if self._sampler is None else list(map(repr, self._sampler.batch(step)))
        if self.by_item or not indices:
            self._keys[number] = [(index, 0) for index in indices]
            return len(indices)
        size = len(names := item_names(batch)) or count_items(batch)
        if names and self.plan is None:  # Lhotse marks the cuts that it pads with
            self._keys[number] = [(re.sub(r"_dup\d+$", "", name), -1) for name in names]
        else:
            self._keys[number] = [(indices[0], row) for row in range(size or 1)]
        self._kept[number] = batch, size
        self._kept = {
            n: self._kept[n] for n in _choose({n: self._keys[n] for n in self._kept}, self._samples)
        }
        return size

    def shares(self, warn: Callable[[str], None]) -> dict[int, float]:
        """By number, how much of each batch is no repeat of earlier items. All ranks must call it."""
        if self.plan is not None and (self._sampler is self.plan or self.ranks.replicas == 1):
            return {}
        listed = Counter(repr(i) for batch in getattr(self.plan, "batches", ()) for i in batch)
        seen, shares = Counter[tuple[str, int]](), {}
        for number, keys in self._all_keys().items():
            fresh = 0
            for key in keys:
                seen[key] += 1
                fresh += seen[key] <= listed.get(key[0], 1)
            shares[number] = fresh / max(len(keys), 1)
        readers = self.ranks.replicas * max(getattr(self.loader, "num_workers", 1), 1)
        if self.plan is None and readers > 1 and any(row >= 0 for _, row in seen):
            warn("A loader's items have no `name`, so any that two ranks or workers give will count twice.")
        if self.plan is None and max(seen.values(), default=1) > 1:
            warn("A loader gave the same name more than once. It is taken for one item, and counts once.")
        if any(0 < share < 1 for share in shares.values()):
            remedy = " With a `seed`, the batches are shared out exactly." * (self.plan is not None)
            warn(f"A batch mixes new items with repeated ones, so the losses are not exact.{remedy}")
        return shares

    def jobs(self, logged: int, batch_size: int | None) -> list[Job]:
        """This rank's part of an audio pass over the batches that the loop has visited. A collective."""
        return self._jobs_by_item(logged, batch_size) if self.by_item else self._jobs_by_batch(logged)

    def _all_keys(self) -> Keys:
        return dict(sorted(pair for part in self.ranks.share(self._keys) for pair in part.items()))

    def _items(self, positions: list[int], logged: int) -> list[Item]:
        shown = set(spread(logged, len(positions)))
        return [Item(self.index, position, order in shown) for order, position in enumerate(positions)]

    def _jobs_by_item(self, logged: int, batch_size: int | None) -> list[Job]:
        visited = self.plan.batches[: int(min(max(self.steps), len(self.plan))) * self.ranks.replicas]
        indices = [index for batch in visited for index in batch]
        items = self._items(spread(self._samples, len(indices)), logged)
        if size := batch_size or self.loader.batch_size:
            groups = [items[start : start + size] for start in range(0, len(items), size)]
        else:  # the user's batch sampler knows which items fit together
            number = [number for number, batch in enumerate(visited) for _ in batch]
            groups = [list(group) for _, group in groupby(items, lambda item: number[item.position])]

        def job(group: list[Item]) -> Job:
            load = partial(_load, self.loader, [indices[item.position] for item in group])
            singles = [job([item]) for item in group if len(group) > 1]
            return Job(group, load, len(group), singles, self.loader.collate_fn is not default_collate)

        return [job(group) for group in groups[self.ranks.replica :: self.ranks.replicas]]

    def _jobs_by_batch(self, logged: int) -> list[Job]:
        keys, jobs = self._all_keys(), []
        starts = dict(zip(keys, accumulate(map(len, keys.values()), initial=0), strict=False))
        chosen = sorted(_choose(keys, self._samples).items())
        items = iter(self._items([starts[number] + row for number, rows in chosen for row in rows], logged))
        for number, rows in chosen:
            group = [next(items) for _ in rows]
            if number in self._kept:
                batch, size = self._kept[number]
                jobs.append(Job(group, partial(lambda kept: kept, batch), size, rows=rows))
        return jobs


def _choose(keys: Keys, count: int) -> dict[int, list[int]]:
    """The rows of `count` distinct items, or of all for -1, by the numbers of evenly spread batches.

    A batch that is chosen among all is also chosen among any part of them. So a rank can drop the others as
    they pass, without knowing how many will come.
    """
    chosen, seen = dict[int, list[int]](), set[tuple[str, int]]()
    for number in sorted(keys, key=lambda number: number * _GOLDEN % 1):
        for row, key in enumerate(keys[number]):
            if key not in seen and len(seen) != count:
                seen.add(key)
                chosen.setdefault(number, []).append(row)
    return chosen


def _load(loader: DataLoader, indices: list[Any]) -> Any:
    # Without workers, so that the job's seed also governs the dataset and only one batch is in memory.
    alone = {"generator": None, "num_workers": 0, "timeout": 0, "pin_memory": False}
    return next(iter(loader_with(loader, batch_sampler=[indices], **alone)))
