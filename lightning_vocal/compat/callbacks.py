"""The Trainer's list of callbacks, and a hook that comes before all of Lightning's."""

from types import SimpleNamespace
from typing import Any

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint


def callbacks_of(trainer: Any) -> list[Callback]:
    return trainer.callbacks


def put_callback_first(trainer: Any, callback: Callback) -> None:
    """Add a callback unless its class is there. The list is replaced, as a hook may be going through it."""
    if not any(isinstance(each, type(callback)) for each in trainer.callbacks):
        trainer.callbacks = [callback, *trainer.callbacks]


def drop_callback(trainer: Any, callback: Callback) -> None:
    trainer.callbacks = [each for each in trainer.callbacks if each is not callback]


def save_by_the_clock(trainer: Any) -> None:
    """Serve each `ModelCheckpoint(train_time_interval=...)`, which does nothing under manual optimization.

    It is shown a module that optimizes automatically, and then goes by rank 0's clock on all ranks.
    """
    automatic: Any = SimpleNamespace(automatic_optimization=True)
    for saver in trainer.callbacks:
        if isinstance(saver, ModelCheckpoint) and saver._train_time_interval is not None:
            ModelCheckpoint.on_train_batch_end(
                saver, trainer, automatic, None, None, trainer.fit_loop.batch_idx
            )


class EarlyCallback(Callback):
    """A callback that meets the module before the Trainer checks which steps it has.

    It guarantees that a module with `synthesize` and no `validation_step` is validated all the same.
    """

    def _on_attach(self, module: LightningModule) -> None:
        """Called before `setup`, and before every other hook."""

    def __setattr__(self, name: str, value: Any) -> None:
        # No hook runs that early, but the Trainer does lend each callback the module's `log`.
        super().__setattr__(name, value)
        if name == "log" and isinstance(module := getattr(value, "__self__", None), LightningModule):
            self._on_attach(module)
