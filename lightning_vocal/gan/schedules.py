"""What follows an update, an epoch or a validation: the schedulers' steps, and checkpoints by the clock."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_vocal.compat import ValidationLog, save_by_the_clock
from lightning_vocal.distributed import keep_lockstep, was_stopped
from lightning_vocal.errors import UsageError
from lightning_vocal.gan.checks import Checks
from lightning_vocal.gan.optimization import Optimization
from lightning_vocal.gan.progress import ModuleCallback, Progress
from lightning_vocal.gan.trainer_setup import prepare_trainer
from lightning_vocal.gan.update import Updates


class Schedules(ModuleCallback):
    """`updates` is the module's own dict, which `configure_optimizers` fills."""

    def __init__(self, updates: Updates, progress: Progress, checks: Checks, monitor: str | None) -> None:
        self.updates, self.progress, self.checks, self.monitor = updates, progress, checks, monitor

    def setup_fit(self, trainer: Trainer) -> None:
        prepare_trainer(trainer)
        keep_lockstep(trainer)  # so that an epoch ends on all ranks at once

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        has_plateau = any(update.optimization.plateau for update in self.updates.values())
        if has_plateau and not (self.monitor and trainer.enable_validation):
            raise UsageError("ReduceLROnPlateau needs validation, and a scheduler_monitor that it logs.")
        if self.monitor and not has_plateau:
            rank_zero_warn("scheduler_monitor does nothing, as neither scheduler is a ReduceLROnPlateau.")

    def end_update(self, trainer: Trainer) -> None:
        """Called inside `training_step`, so that a checkpoint of this update has all that follows from it."""
        for update in self.updates.values():
            update.optimization.end("update")
        if trainer.is_last_batch:
            self._end_epoch(trainer.current_epoch)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:  # type: ignore[override]
        if self.progress.batches == trainer.fit_loop.total_batch_idx + 1:  # this batch ended an update
            save_by_the_clock(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        progress = self.progress
        updated = progress.batch > 0 and progress.epoch == trainer.current_epoch
        if updated and not progress.epoch_done and not was_stopped(trainer):  # no batch was marked as last
            self._end_epoch(trainer.current_epoch)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        batches = trainer.fit_loop.total_batch_idx + 1
        if trainer.state.fn == "fit" and not trainer.sanity_checking and batches > self.progress.validated_at:
            self.progress.validated_at = batches
            for each in self._started():
                if each.plateau and not ValidationLog.of(trainer).left_out(self.monitor):
                    each.plateau.step(self._monitored(trainer))

    def _end_epoch(self, epoch: int) -> None:
        self.progress.epoch_done = True
        self.checks.end_epoch(epoch)
        for each in self._started():
            each.end("epoch")

    def _started(self) -> list[Optimization]:
        """A schedule waits until its network has had a turn: the discriminator's, for the warm-up."""
        return [
            update.optimization for name, update in self.updates.items() if name in self.progress.finite_at
        ]

    def _monitored(self, trainer: Trainer) -> float:
        monitor, metrics = self.monitor, trainer.callback_metrics
        if monitor not in metrics:
            raise UsageError(f"scheduler_monitor {monitor!r} was not logged. These were: {sorted(metrics)}.")
        return trainer.strategy.broadcast(float(metrics[monitor]))
