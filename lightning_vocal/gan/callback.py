"""What a GANModule does between its training steps, as one callback."""

import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.rank_zero import WarningCache

from lightning_vocal import compat
from lightning_vocal.distributed import Ranks, SaveOnSignal, keep_lockstep
from lightning_vocal.errors import UsageError
from lightning_vocal.gan.average import MovingAverage
from lightning_vocal.gan.losses import TOTALS, weight_warnings
from lightning_vocal.gan.optimization import Optimization
from lightning_vocal.gan.options import Options, prepare_strategy
from lightning_vocal.gan.resume import ResumeState
from lightning_vocal.gan.update import Report, Updates
from lightning_vocal.means import count_items
from lightning_vocal.validation import LossTally, ValidationLog

_PATIENCE = 100  # updates between checks, as an epoch may be far too long to wait for


class DivergedError(UsageError, RuntimeError):
    """No step of a whole epoch was finite."""


class GANCallback(Callback):
    """Holds a run's state, steps the schedulers, logs validation's losses and warns of a run that goes wrong.

    This work is kept out of the module's hooks, so that a subclass can override those without `super()`.
    Lightning calls it after the user's callbacks and before ModelCheckpoint.
    """

    def __init__(self, options: Options) -> None:
        self.updates, self.average = Updates(), MovingAverage(options.ema_decay)
        self.resume = ResumeState(accumulates=options.accumulate_batches > 1)
        self._monitor, self._first_step, self._warnings = options.scheduler_monitor, 0, WarningCache()
        self._evaluation = ExitStack()
        self._losses: LossTally | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_evaluation": ExitStack()}

    @property
    def optimizations(self) -> list[Optimization]:
        return [update.optimization for update in self.updates.values()]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not any(value is self for value in vars(pl_module).values()):
            compat.drop_callback(trainer, self)  # the Trainer has gone on to another module
            return
        ValidationLog.of(trainer).uses_global_step = True
        if stage == "fit":
            prepare_strategy(trainer)
            keep_lockstep(trainer)  # so that an epoch ends on all ranks at once
            if compat.put_callback_last(trainer, signals := SaveOnSignal()):
                signals.setup(trainer, pl_module, stage)
            self.updates.clear()
            self.resume.begin_fit(trainer)
            # It asks for the weights from before the update; resuming needs those from after it.
            warnings.filterwarnings(
                "ignore", "Using ModelCheckpoint with manual optimization and every_n_train"
            )

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.resume.settle_optimizers(trainer, self.optimizations, pl_module.resume_settings)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._first_step, self._warnings = trainer.global_step, WarningCache()
        self.average.start(pl_module.generator)
        self._check_settings(trainer, pl_module)
        self.resume.begin_training(trainer)

    def end_turn(self, turn: str, report: Report, epoch: int) -> int:
        """Record a network's turn, and return how many of its steps have been skipped so far."""
        progress = self.resume.progress
        progress.skipped_steps[turn] = progress.skipped_steps.get(turn, 0) + (not report.stepped)
        if report.healthy:
            progress.finite_at[turn] = epoch
        if report.stepped and turn == "generator":
            self.average.update()
        return progress.skipped_steps[turn]

    def end_update(self, trainer: Trainer) -> None:
        """Count an update and step its schedules, inside `training_step` so that a checkpoint has both."""
        compat.count_update(trainer)
        self.resume.record_update(trainer)
        for each in self.optimizations:
            each.end("update")
        if trainer.is_last_batch:
            self._end_epoch(trainer.current_epoch)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        for name, update in self.updates.items():
            if update.failures == _PATIENCE:
                self._warnings.warn(
                    f"The {name}'s last {_PATIENCE} steps were all skipped. Not finite: {update.not_finite}."
                )
        if (trainer.global_step - self._first_step) % _PATIENCE == 0:
            self._check_loss_weights(pl_module)
        if self.resume.progress.batches == trainer.fit_loop.total_batch_idx + 1:  # this batch ended an update
            compat.save_by_the_clock(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check_loss_weights(pl_module)
        progress = self.resume.progress
        updated = progress.batch > 0 and progress.epoch == trainer.current_epoch
        if updated and not progress.epoch_done and not compat.was_stopped(trainer):  # no batch was the last
            self._end_epoch(trainer.current_epoch)
        if compat.missed_validation(trainer) and progress.validated_at < progress.batches:
            self.resume.hold_random_state(pl_module.device)
            compat.validate_now(trainer)

    def on_predict_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._evaluation.enter_context(pl_module.ema_weights())

    def on_validation_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._evaluation.enter_context(pl_module.ema_weights())
        taken = any(getattr(each, "reduces_losses", False) for each in compat.callbacks_of(trainer))
        self._losses = None if taken or trainer.sanity_checking else LossTally({}, TOTALS)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Count the batch as Lightning shared it out, so on many ranks a few items may count twice."""
        # A subclass may have a step of its own, which returns anything.
        if self._losses and isinstance(outputs, Mapping) and f"loss/{TOTALS[0]}" in outputs:
            self._losses.add(outputs, count_items(batch), dataloader_idx, batch_idx)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._losses:
            loaders = len(compat.eval_loaders(trainer)) if compat.is_sequential(trainer) else 1
            self._losses.record(ValidationLog.of(trainer), None, Ranks.of(trainer), [{}] * loaders)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evaluation.close()
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._step_plateaus(trainer)
            self.resume.restore_random_state(pl_module.device)

    def on_test_end(self, *_: Any) -> None:
        self._evaluation.close()

    on_test_start = on_validation_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end
    on_predict_end = on_exception = on_test_end  # type: ignore[assignment]

    def _end_epoch(self, epoch: int) -> None:
        self.resume.progress.epoch_done = True
        self._check_finite(epoch)
        for each in self._started():
            each.end("epoch")

    def _step_plateaus(self, trainer: Trainer) -> None:
        """Step each ReduceLROnPlateau, once for each validation that gave a new score."""
        progress, batches = self.resume.progress, trainer.fit_loop.total_batch_idx + 1
        if batches <= progress.validated_at:
            return
        progress.validated_at, monitor, metrics = batches, self._monitor, trainer.callback_metrics
        for each in self._started():
            if each.plateau and not ValidationLog.of(trainer).left_out(monitor):
                if monitor not in metrics:
                    raise UsageError(
                        f"scheduler_monitor {monitor!r} was not logged. These were: {sorted(metrics)}."
                    )
                each.plateau.step(trainer.strategy.broadcast(float(metrics[monitor])))

    def _started(self) -> list[Optimization]:
        """Those whose network has had a turn. The discriminator's schedule waits for its start."""
        return [each for each in self.optimizations if each.name in self.resume.progress.finite_at]

    def _check_settings(self, trainer: Trainer, module: LightningModule) -> None:
        if compat.weight_averagers(trainer) and self.average.decay is not None:
            rank_zero_warn(
                "Validation uses WeightAveraging's weights, and not ema_decay's. Keep one of the two."
            )
        trained = {parameter for update in self.updates.values() for parameter in update.parameters}
        if stray := [name for name, p in module.named_parameters() if p.requires_grad and p not in trained]:
            rank_zero_warn(
                f"{stray[0]} will not be trained, as it is in neither the generator nor the discriminator. "
                "Move its module into one of them, or freeze it with requires_grad_(False)."
            )
        has_plateau = any(each.plateau for each in self.optimizations)
        if has_plateau and not (self._monitor and trainer.enable_validation):
            raise UsageError("ReduceLROnPlateau needs validation, and a scheduler_monitor that it logs.")
        if self._monitor and not has_plateau:
            rank_zero_warn("scheduler_monitor does nothing, as neither scheduler is a ReduceLROnPlateau.")

    def _check_loss_weights(self, module: Any) -> None:
        """Warn of keys that match no loss. One update is too soon, as some losses are not in every one."""
        names = {name: update.loss_names for name, update in self.updates.items()}
        if all(names.values()):
            for message in weight_warnings(module.loss_weights, names):
                self._warnings.warn(message)

    def _check_finite(self, epoch: int) -> None:
        finite_at = self.resume.progress.finite_at
        failing = {
            name: update.not_finite
            for name, update in self.updates.items()
            if update.failures and finite_at.get(name) != epoch
        }
        if epoch not in finite_at.values():
            raise DivergedError(
                f"Training stopped: no loss and gradient were finite in epoch {epoch}, so every step was "
                f"skipped. Not finite: {failing}. Look for NaN in the data, and for too high a learning rate."
            )
        for name, what in failing.items():
            rank_zero_warn(
                f"The {name}'s loss or gradient was never finite in epoch {epoch}, so it did not learn. "
                f"Not finite: {what}."
            )
