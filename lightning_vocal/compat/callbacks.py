"""The Trainer's list of callbacks, and the monitors among them."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint


def callbacks_of(trainer: Any) -> list[Callback]:
    return trainer.callbacks


def put_callback_first(trainer: Any, callback: Callback) -> None:
    """Add a callback unless its class is there. The list is replaced, as a hook may be going through it."""
    if not any(isinstance(each, type(callback)) for each in trainer.callbacks):
        trainer.callbacks = [callback, *trainer.callbacks]


def put_callback_last(trainer: Any, callback: Callback) -> bool:
    """The same at the other end. Returns whether it was added."""
    if added := not any(isinstance(each, type(callback)) for each in trainer.callbacks):
        trainer.callbacks = [*trainer.callbacks, callback]
    return added


def sort_callbacks(trainer: Any, key: Callable[[Callback], int]) -> None:
    trainer.callbacks = sorted(trainer.callbacks, key=key)


def drop_callback(trainer: Any, callback: Callback) -> None:
    trainer.callbacks = [each for each in trainer.callbacks if each is not callback]


def save_unless_due(saver: ModelCheckpoint, trainer: Trainer) -> None:
    """Save now, unless the epoch is ending and the callback is about to."""
    each_epoch = saver.every_n_epochs == 1 and saver._should_save_on_train_epoch_end(trainer)
    if not (each_epoch and trainer.is_last_batch):
        candidates = saver._monitor_candidates(trainer)
        saver._save_topk_checkpoint(trainer, candidates)
        saver._save_last_checkpoint(trainer, candidates)
