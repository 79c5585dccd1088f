"""Keeping buffers, such as BatchNorm's statistics, finite, equal across ranks, and updated once a batch."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn

from lightning_vocal.compat import broadcast_from_rank_zero, ddp_options
from lightning_vocal.distributed import forked_randomness, random_state, set_random_state


class Buffers:
    """Owners are remembered rather than tensors, since a forward may assign a new tensor to a buffer."""

    def __init__(self, module: nn.Module) -> None:
        self._places = [
            (owner, name) for owner in module.modules() for name, _ in owner.named_buffers(recurse=False)
        ]
        self._saved: list[Tensor] = []

    def save(self) -> None:
        self._saved = [buffer.clone() for buffer in self._current()]

    def repair(self) -> None:
        """Undo what a skipped batch did to running statistics, which would otherwise stay NaN for ever."""
        for buffer, saved in zip(self._current(), self._saved, strict=False):
            if buffer.shape == saved.shape and not buffer.isfinite().all():
                buffer.copy_(saved)

    def synchronize(self, trainer: Trainer) -> None:
        """Take rank 0's. Only between updates: a backward that is still to come may need the old values."""
        strategy = trainer.strategy
        options = ddp_options(strategy) if isinstance(strategy, DDPStrategy) else {}
        wanted = options.get("forward_sync_buffers", options.get("broadcast_buffers"))  # its older name
        if wanted is not False and trainer.world_size > 1:
            broadcast_from_rank_zero(self._current())

    @contextmanager
    def lending_saved(self) -> Iterator[None]:
        """Inside, the saved copies stand in for the buffers, which a waiting backward may need untouched."""
        own = [(owner, name, b) for owner, name in self._places if (b := getattr(owner, name)) is not None]
        for (owner, name, _), saved in zip(own, self._saved, strict=True):
            setattr(owner, name, saved)
        try:
            yield
        finally:
            for owner, name, buffer in own:
                setattr(owner, name, buffer)

    def _current(self) -> list[Tensor]:
        buffers = (getattr(owner, name) for owner, name in self._places)
        return [buffer.detach() for buffer in buffers if buffer is not None]


class Replay:
    """The moment before a forward. A second one from there gives the same output and leaves no trace."""

    def __init__(self, network: nn.Module, device: torch.device) -> None:
        self._buffers, self._device, self._random = Buffers(network), device, random_state(device)
        self._buffers.save()

    @contextmanager
    def rewound(self) -> Iterator[None]:
        with forked_randomness(self._device), self._buffers.lending_saved():
            set_random_state(self._random, self._device)
            yield
