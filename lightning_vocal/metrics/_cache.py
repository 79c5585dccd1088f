"""Work on a reference, kept from one validation to the next."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor

_ENTRY_BYTES = 1024  # what an entry costs beside its tensor's data

_Key = tuple[bytes, int]


class ReferenceCache:
    """Tensors derived from waveforms, found by content, on the CPU. The least recently used go first.

    A pickled or copied cache is empty, so that it never reaches a checkpoint.
    """

    def __init__(self, max_bytes: int = 128 * 2**20) -> None:
        self.max_bytes = max_bytes
        self.bytes = 0
        self._entries: OrderedDict[_Key, Tensor] = OrderedDict()

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return type(self), (self.max_bytes,)

    def get(self, function: Callable[[Tensor, int], Tensor], waveform: Tensor, sample_rate: int) -> Tensor:
        """Return `function(waveform, sample_rate)`, calling it only for a waveform not met before."""
        key = self.key(waveform, sample_rate)
        value = self.find(key)
        if value is None:
            value = function(waveform, sample_rate)
            self.store(key, value)
        return value.to(waveform.device)

    @staticmethod
    def key(waveform: Tensor, sample_rate: int) -> _Key:
        return hashlib.sha256(waveform.cpu().contiguous().numpy().data).digest(), sample_rate

    def find(self, key: _Key) -> Tensor | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def store(self, key: _Key, value: Tensor) -> None:
        if key in self._entries or value.nbytes + _ENTRY_BYTES > self.max_bytes:
            return
        # A copy, because a view would keep alive all that it was cut from.
        self._entries[key] = value.to(torch.device("cpu"), copy=True)
        self.bytes += value.nbytes + _ENTRY_BYTES
        while self.bytes > self.max_bytes:
            self.bytes -= self._entries.popitem(last=False)[1].nbytes + _ENTRY_BYTES
