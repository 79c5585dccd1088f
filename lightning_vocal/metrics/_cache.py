"""Work on a reference, kept from one validation to the next."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor

_ENTRY_BYTES = 1024  # what an entry costs beside its tensor's data

Sound = tuple[Tensor, int]  # a waveform and its rate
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
        return self.get_many(lambda new: [function(*sound) for sound in new], [(waveform, sample_rate)])[0]

    def get_many(self, function: Callable[[list[Sound]], list[Tensor]], sounds: list[Sound]) -> list[Tensor]:
        """Return `function(sounds)`, each on its waveform's device, from one call on those not met before."""
        keys = [
            (hashlib.sha256(audio.cpu().contiguous().numpy().data).digest(), rate) for audio, rate in sounds
        ]
        values = {key: self._entries[key] for key in keys if key in self._entries}
        new = {key: sound for key, sound in zip(keys, sounds, strict=True) if key not in values}
        values |= zip(new, function(list(new.values())), strict=True)
        for key, value in values.items():
            self._keep(key, value)
        return [values[key].to(audio.device) for key, (audio, _) in zip(keys, sounds, strict=True)]

    def _keep(self, key: _Key, value: Tensor) -> None:
        if key in self._entries:
            self._entries.move_to_end(key)
        elif value.nbytes + _ENTRY_BYTES <= self.max_bytes:
            self._entries[key] = value.to(torch.device("cpu"), copy=True)  # a view keeps its source alive
            self.bytes += value.nbytes + _ENTRY_BYTES
            while self.bytes > self.max_bytes:
                self.bytes -= self._entries.popitem(last=False)[1].nbytes + _ENTRY_BYTES
