"""The Trainer's list of callbacks, the monitors among them, and a hook that comes before Lightning's."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint


def callbacks_of(trainer: Any) -> list[Callback]:
    return trainer.callbacks


def put_callback_first(trainer: Any, callback: Callback) -> None:
    """Add a callback unless its class is there. The list is replaced, as a hook may be going through it."""
    if not any(isinstance(each, type(callback)) for each in trainer.callbacks):
        trainer.callbacks = [callback, *trainer.callbacks]


def drop_callback(trainer: Any, callback: Callback) -> None:
    trainer.callbacks = [each for each in trainer.callbacks if each is not callback]


def saves_each_epoch(saver: ModelCheckpoint, trainer: Trainer) -> bool:
    return saver.every_n_epochs == 1 and saver._should_save_on_train_epoch_end(trainer)


def save_now(saver: ModelCheckpoint, trainer: Trainer) -> None:
    candidates = saver._monitor_candidates(trainer)
    saver._save_topk_checkpoint(trainer, candidates)
    saver._save_last_checkpoint(trainer, candidates)


class EarlyCallback(Callback):
    """A callback with a hook that runs before the Trainer checks which steps the module has."""

    def _on_attach(self, module: LightningModule) -> None:
        """Called before `setup`, and before every other hook."""

    def __setattr__(self, name: str, value: Any) -> None:
        # No hook runs that early, but the Trainer does set each callback's `log` to the module's.
        super().__setattr__(name, value)
        if name == "log" and isinstance(module := getattr(value, "__self__", None), LightningModule):
            self._on_attach(module)
