"""Saying when a run is not doing what its settings ask."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_vocal.errors import UsageError
from lightning_vocal.gan.losses import weight_warnings
from lightning_vocal.gan.progress import ModuleCallback, Progress
from lightning_vocal.gan.update import Updates

_PATIENCE = 100  # updates; an epoch may be far too long to wait for


class DivergedError(UsageError, RuntimeError):
    """No step of a whole epoch was finite."""


class Checks(ModuleCallback):
    def __init__(self, updates: Updates, progress: Progress) -> None:
        self.updates, self.progress = updates, progress
        self._first_step = 0
        self._warned: set[str] = set()

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._first_step, self._warned = trainer.global_step, set()
        trained = {parameter for update in self.updates.values() for parameter in update.parameters}
        if stray := [
            name for name, p in pl_module.named_parameters() if p.requires_grad and p not in trained
        ]:
            rank_zero_warn(
                f"{stray[0]} will not be trained, as it is in neither the generator nor the discriminator. "
                "Move its module into one of them, or freeze it with requires_grad_(False)."
            )

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:  # type: ignore[override]
        for name, update in self.updates.items():
            if update.failures == _PATIENCE:
                self._warn_once(
                    f"The {name}'s last {_PATIENCE} steps were all skipped. Not finite: {update.not_finite}."
                )
        if (trainer.global_step - self._first_step) % _PATIENCE == 0:
            self.on_train_epoch_end(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        """Not after the first update, as a lazily computed loss may not have shown its name by then."""
        names = {name: update.loss_names for name, update in self.updates.items()}
        if all(names.values()):
            for message in weight_warnings(pl_module.loss_weights, names):
                self._warn_once(message)

    def end_epoch(self, epoch: int) -> None:
        failing = {
            name: update.not_finite
            for name, update in self.updates.items()
            if update.failures and self.progress.finite_at.get(name) != epoch
        }
        if epoch not in self.progress.finite_at.values():
            raise DivergedError(
                f"Training stopped: no loss and gradient were finite in epoch {epoch}, so every step was "
                f"skipped. Not finite: {failing}. Look for NaN in the data, and for too high a learning rate."
            )
        for name, what in failing.items():
            rank_zero_warn(
                f"The {name}'s loss or gradient was never finite in epoch {epoch}, so it did not learn. "
                f"Not finite: {what}."
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            rank_zero_warn(message)
