"""Work on a reference, kept from one validation to the next."""

import hashlib
from collections.abc import Callable, Hashable

from cachetools import LRUCache
from torch import Tensor

_ENTRY_BYTES = 1024  # what an entry costs beside its tensor's data

Sound = tuple[Tensor, int]  # a waveform and its rate
_Key = tuple[bytes, int, Hashable]


class ReferenceCache:
    """Tensors derived from waveforms, found by content, on the CPU. The least recently used go first.

    A pickled or copied cache is empty, so that it never reaches a checkpoint.
    """

    def __init__(self, max_bytes: int = 128 * 2**20) -> None:
        self._entries: LRUCache[_Key, Tensor] = LRUCache(max_bytes, _cost)

    @property
    def bytes(self) -> float:
        return self._entries.currsize

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return type(self), (self._entries.maxsize,)

    def clear(self) -> None:
        self._entries.clear()

    def get(self, function: Callable[[Tensor, int], Tensor], waveform: Tensor, sample_rate: int) -> Tensor:
        """Return `function(waveform, sample_rate)`, calling it only for a waveform not met before."""
        return self.get_many(lambda new: [function(*sound) for sound in new], [(waveform, sample_rate)])[0]

    def get_many(
        self, function: Callable[[list[Sound]], list[Tensor]], sounds: list[Sound], variant: Hashable = None
    ) -> list[Tensor]:
        """Return `function(sounds)`, each on its waveform's device, from one call on those not met before.

        `variant` is whatever else the result depends on.
        """
        keys = [
            (hashlib.sha256(audio.cpu().contiguous().numpy().data).digest(), rate, variant)
            for audio, rate in sounds
        ]
        values = {key: self._entries[key] for key in keys if key in self._entries}
        new = {key: sound for key, sound in zip(keys, sounds, strict=True) if key not in values}
        for key, value in zip(new, function(list(new.values())), strict=True):
            values[key] = value
            if _cost(value) <= self._entries.maxsize:
                self._entries[key] = value.to("cpu", copy=True)  # a view would keep its source alive
        return [values[key].to(audio.device) for key, (audio, _) in zip(keys, sounds, strict=True)]


def forget_references(metric: object) -> None:
    """Empty a metric's caches, when the references in them will not come again."""
    for value in vars(metric).values():
        if isinstance(value, ReferenceCache):
            value.clear()


def _cost(value: Tensor) -> int:
    return value.nbytes + _ENTRY_BYTES
