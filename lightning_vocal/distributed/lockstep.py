"""Making all ranks validate together, and end an epoch when the one with the fewest batches does."""

import math
from collections.abc import Sized
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.utils.data import DataLoader, IterableDataset

from lightning_vocal.compat import Patches, put_callback_first, train_loaders, was_stopped

_NO_BATCH, _LAST_BATCH, _MORE_BATCHES = range(3)


def keep_lockstep(trainer: Trainer) -> None:
    """Keep the ranks in step for this fit. Call it before training starts; a second call does nothing."""
    if trainer.world_size > 1:
        put_callback_first(trainer, _Lockstep())


class _Lockstep(Callback):
    def __init__(self) -> None:
        self._patches = Patches()
        self._settled_epoch: int | None = None  # one whose length the ranks agree on, and need not ask again

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._settled_epoch = None
        self._patches.apply("validate together", trainer)

    def on_train_end(self, *_: Any) -> None:
        self._patches.undo()

    on_exception = on_train_end  # type: ignore[assignment]

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        progress = trainer.fit_loop.epoch_loop.batch_progress
        supply = _LAST_BATCH if trainer.is_last_batch else _MORE_BATCHES
        if self._settled_epoch != trainer.current_epoch:
            supply, exact = _least(trainer, supply)
            self._settled_epoch = trainer.current_epoch if exact else None
        if supply != _MORE_BATCHES or trainer.fit_loop.batch_idx + 1 >= trainer.fit_loop.max_batches:
            progress.is_last_batch = True
        if supply == _NO_BATCH:
            progress.total.ready -= 1  # the batch was fetched, and will not be run
            progress.current.ready -= 1
            if trainer.fit_loop.batch_idx < 0:
                raise RuntimeError("The training loader is empty on another rank, so no rank can train.")
            raise StopIteration  # what Lightning's epoch loop gets from a loader that has run out

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A loader that is empty, or shorter than its length or `limit_train_batches`, has no last batch.
        if not trainer.is_last_batch and not was_stopped(trainer):
            _least(trainer, _NO_BATCH)


def _least(trainer: Trainer, supply: int) -> tuple[int, bool]:
    """Cut the epoch's length and its validation interval to the shortest rank's.

    Return the least supply, and whether every rank's loaders are as long as they say.
    """
    loop = trainer.fit_loop
    mine = [
        supply,
        all(map(_has_exact_length, train_loaders(trainer))),
        loop.max_batches,
        trainer.val_check_batch or math.inf,
    ]
    least = torch.tensor(mine, dtype=torch.float64, device=trainer.strategy.root_device)
    dist.all_reduce(least, dist.ReduceOp.MIN)
    supply, exact, batches, interval = least.tolist()
    if math.isfinite(batches):
        loop.max_batches = int(batches)
    if math.isfinite(interval):
        trainer.val_check_batch = int(interval)
    return int(supply), bool(exact)


def _has_exact_length(loader: object) -> bool:
    """Whether `len(loader)` can be trusted. Many samplers that fill batches by size only estimate it."""
    parts = [loader]
    if isinstance(loader, DataLoader):
        if isinstance(loader.dataset, IterableDataset):
            return False
        sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        parts += [sampler, getattr(sampler, "sampler", sampler)]
    packages = {type(part).__module__.partition(".")[0] for part in parts}
    return isinstance(loader, Sized) and packages <= {"torch", "lightning_vocal"}
