"""Voice prompts: for each item, an excerpt of another segment of its song."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import Dataset

from lightning_vocal.errors import UsageError


class WithPrompts(Dataset[dict[str, Any]]):
    """Adds `"prompt"` to each item of a dataset of dicts: a crop of another segment of the same song.

    The choice and the crop follow from the names and `seed` alone. So they are the same on every run, rank
    and worker, and stay the same when the sets are reordered or other songs come and go. An item whose song
    has no other segment gets a prompt of length 0.

    Args:
        dataset: The items.
        segments: For each item, the names of its song and of itself, as `(song, segment)`.
        pool: Where prompts come from, such as both the training and validation sets; `dataset` by default.
        pool_segments: `segments` for `pool`. A segment that is in both must have the same names in both.
        max_length: The longest prompt, in samples or frames; no limit by default.
        key: The entry of a pool's item to take the prompt from.
        dim: That entry's time axis.
        seed: Another one gives other prompts.
    """

    def __init__(
        self,
        dataset: Any,
        segments: Sequence[tuple[object, object]],
        *,
        pool: Any = None,
        pool_segments: Sequence[tuple[object, object]] | None = None,
        max_length: int | None = None,
        key: str = "audio",
        dim: int = -1,
        seed: int = 0,
    ) -> None:
        if (pool is None) != (pool_segments is None):
            raise UsageError("Give pool and pool_segments together.")
        if max_length is not None and max_length < 1:
            raise UsageError(f"max_length must be at least 1, not {max_length}.")
        self.dataset, self.pool = dataset, dataset if pool is None else pool
        self.max_length, self.key, self.dim, self.seed = max_length, key, dim, seed
        self._names = _as_names("segments", segments, len(dataset))
        pool_names = (
            self._names if pool_segments is None else _as_names("pool_segments", pool_segments, len(pool))
        )
        self._songs: dict[str, dict[str, int]] = defaultdict(dict)
        for index, (song, segment) in enumerate(pool_names):
            self._songs[song].setdefault(segment, index)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int) -> dict[str, Any]:
        item = self.dataset[index]
        song, segment = self._names[index]
        others = self._songs[song].keys() - {segment}
        if not others:
            return {**item, "prompt": self._entry(item).narrow(self.dim, 0, 0).clone()}
        chosen = min(others, key=lambda other: self._draw(song, segment, other))
        source = self._entry(self.pool[self._songs[song][chosen]])
        length = min(source.shape[self.dim], self.max_length or source.shape[self.dim])
        start = self._draw(song, segment) % (source.shape[self.dim] - length + 1)
        return {**item, "prompt": source.narrow(self.dim, start, length).clone()}

    def _entry(self, item: Any) -> torch.Tensor:
        if not isinstance(item, Mapping) or self.key not in item:
            found = f"the keys {list(item)}" if isinstance(item, Mapping) else f"a {type(item).__name__}"
            raise UsageError(
                f"WithPrompts needs items that are dicts with the key {self.key!r}, not {found}."
            )
        return torch.as_tensor(item[self.key])

    def _draw(self, *names: str) -> int:
        return int.from_bytes(hashlib.sha256(repr((self.seed, names)).encode()).digest())


def _as_names(argument: str, segments: Sequence[tuple[object, object]], items: int) -> list[tuple[str, str]]:
    if len(segments) != items:
        raise UsageError(f"{argument} names {len(segments)} items, but there are {items}.")
    if any(isinstance(pair, str) or len(pair) != 2 for pair in segments):
        raise UsageError(f"{argument} must hold pairs of (song, segment).")
    return [(str(song), str(segment)) for song, segment in segments]
