"""One allocation that holds every activation of a model, whatever the batch."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

_ALIGNMENT = 512


class Workspace:
    """Named slots in one block of memory, each as large as the largest tensor ever asked of it.

    A tensor that does not fit yet is allocated apart, and `settle` then makes room for it: the first run at
    a new size is the plan for the later ones.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._wanted: dict[str, int] = {}
        self._slots: dict[str, Tensor] = {}

    @property
    def nbytes(self) -> int:
        return sum(len(slot) for slot in self._slots.values())

    @property
    def outgrown(self) -> bool:
        return sum(self._wanted.values()) > self.nbytes

    def take(self, slot: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """An uninitialized tensor at the start of `slot`, valid until the slot is next written."""
        size = prod(shape) * dtype.itemsize
        if slot in self._slots and size <= len(self._slots[slot]):
            return self._slots[slot][:size].view(dtype).view(shape)
        self._wanted[slot] = max(self._wanted.get(slot, 0), size + -size % _ALIGNMENT)
        return torch.empty(shape, dtype=dtype, device=self._device)

    def settle(self) -> None:
        """Replace the block by one that holds all that was asked for."""
        self._slots = {}  # first, so that the two blocks never exist together
        wanted, self._wanted = self._wanted, {}  # and a block too large to allocate is not wanted again
        block = torch.empty(sum(wanted.values()), dtype=torch.uint8, device=self._device)
        self._slots = dict(zip(wanted, block.split(list(wanted.values())), strict=True))
        self._wanted = wanted
