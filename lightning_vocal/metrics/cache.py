"""Work on a reference, kept from one validation to the next."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cachetools import LRUCache
from torch import Tensor

_ENTRY_BYTES = 1024  # what an entry costs beside its tensor's data


class Sound(NamedTuple):
    """A waveform on the CPU, with all that the work on it depends on."""

    audio: Tensor
    sample_rate: int
    is_reference: bool = False
    language: str | None = None


class ReferenceCache(LRUCache[object, Any]):
    """What was derived from references, found by their content. The least recently used go first.

    A pickled or copied cache is empty, so that it never reaches a checkpoint.
    """

    def __init__(self, max_bytes: float = 128 * 2**20) -> None:
        super().__init__(max_bytes, lambda value: getattr(value, "nbytes", 0) + _ENTRY_BYTES)

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return type(self), (self.maxsize,)

    def analysed(self, function: Callable[[list[Sound]], list[Any]], sounds: Sequence[Sound]) -> list[Any]:
        """Return `function(sounds)`, from one call that leaves out the references met before."""
        keys = [_key(sound) if sound.is_reference else place for place, sound in enumerate(sounds)]
        values = {key: self[key] for key in keys if key in self}
        new = {key: sound for key, sound in zip(keys, sounds, strict=True) if key not in values}
        for key, value in zip(new, function(list(new.values())), strict=True):
            values[key] = value
            if new[key].is_reference and self.getsizeof(value) <= self.maxsize:
                self[key] = value.clone() if isinstance(value, Tensor) else value  # a view keeps its source
        return [values[key] for key in keys]


def forget_references(metric: object) -> None:
    """Empty a metric's cache, when the references in it will not come again."""
    if isinstance(cache := getattr(metric, "_references", None), ReferenceCache):
        cache.clear()


def _key(sound: Sound) -> object:
    return hashlib.sha256(sound.audio.contiguous().numpy().data).digest(), sound[1:]
