"""What follows an epoch or a validation: the schedulers' steps, and the check that training still works."""

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_vocal.distributed import keep_lockstep, was_stopped
from lightning_vocal.errors import UsageError
from lightning_vocal.gan.progress import ModuleCallback, Progress
from lightning_vocal.gan.trainer_setup import prepare_trainer
from lightning_vocal.gan.update import NetworkUpdate


class Schedules(ModuleCallback):
    """`updates` is the module's own dict, which `configure_optimizers` fills."""

    def __init__(self, updates: dict[str, NetworkUpdate], progress: Progress, monitor: str | None) -> None:
        self.updates, self.progress, self.monitor = updates, progress, monitor

    def setup_fit(self, trainer: Trainer) -> None:
        prepare_trainer(trainer)
        keep_lockstep(trainer)  # so that an epoch ends on all ranks at once

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        has_plateau = any(update.plateau for update in self.updates.values())
        if has_plateau and not (self.monitor and trainer.enable_validation):
            raise UsageError("ReduceLROnPlateau needs validation, and a scheduler_monitor that it logs.")

    def end_epoch(self, epoch: int) -> None:
        """Called inside the last `training_step`, so that its checkpoint has all that follows from it."""
        self.progress.epoch_done, finite_at = True, self.progress.finite_at
        if epoch not in finite_at.values():
            raise RuntimeError(
                f"Training stopped: no loss and gradient were finite in epoch {epoch}, so every step was "
                "skipped. Look for NaN in the data, and for a learning rate that is too high."
            )
        if finite_at.get("generator") != epoch:
            rank_zero_warn(f"The generator's loss or gradient was never finite in epoch {epoch}.")
        for update in self._started():
            update.step_scheduler("epoch")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        progress = self.progress
        updated = progress.batch > 0 and progress.epoch == trainer.current_epoch
        if updated and not progress.epoch_done and not was_stopped(trainer):  # no batch was marked as last
            self.end_epoch(trainer.current_epoch)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        batches = trainer.fit_loop.total_batch_idx + 1
        if trainer.state.fn == "fit" and not trainer.sanity_checking and batches > self.progress.validated_at:
            self.progress.validated_at = batches
            for update in self._started():
                if update.plateau:
                    update.plateau.step(self._monitored(trainer))

    def _started(self) -> list[NetworkUpdate]:
        """A schedule waits until its network has had a turn: the discriminator's, for the warm-up."""
        return [update for name, update in self.updates.items() if name in self.progress.finite_at]

    def _monitored(self, trainer: Trainer) -> float:
        monitor, metrics = self.monitor, trainer.callback_metrics
        if monitor not in metrics:
            raise UsageError(f"scheduler_monitor {monitor!r} was not logged. These were: {sorted(metrics)}.")
        return trainer.strategy.broadcast(float(metrics[monitor]))
