"""Tying a validation's results to the step at which it ran, for the loggers and for what monitors them."""

from collections import Counter
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lightning_vocal.compat.callbacks import callbacks_of, drop_callback, put_callback_first
from lightning_vocal.compat.evaluation import overriding
from lightning_vocal.compat.updates import logger_step, set_logger_step

_HOOK = "lightning_vocal"  # Lightning files a value by its hook, and refuses two of one name there


class ValidationLog(Callback):
    """Logs validation's results, with two guarantees that Lightning does not give.

    The loggers get them at the step that names a checkpoint of the same weights. And Lightning keeps
    a key's last value for ever, but ModelCheckpoint and EarlyStopping never take an old one for a new score.
    """

    def __init__(self, trainer: Any) -> None:
        self.step = 0  # of the weights being evaluated
        self._trainer, self._loaded_step = trainer, None
        self.latest_keys: list[str] = []  # of the last validation
        self._logged_at: dict[str, int] = {}
        self._times_logged: Counter[str] = Counter()
        self._patches, self._validation = ExitStack(), ExitStack()
        connector = trainer._checkpoint_connector
        resume_end = connector.resume_end

        def note_step() -> None:  # only `fit` restores the step, and a callback is not shown every checkpoint
            self._loaded_step = connector._loaded_checkpoint.get("global_step")
            resume_end()

        self._patches.enter_context(overriding(connector, "resume_end", note_step))

    @classmethod
    def of(cls, trainer: Trainer) -> "ValidationLog":
        """The one for this run. Call it first in `setup`."""
        if not any(isinstance(each, cls) for each in callbacks_of(trainer)):
            put_callback_first(trainer, cls(trainer))
        return next(each for each in callbacks_of(trainer) if isinstance(each, cls))

    def record(self, pooled: dict[str, float], per_loader: list[dict[str, float]]) -> None:
        """Log, in float64 and under `val/` or `test/`, values that all ranks already agree on.

        `self.log` would either advise `sync_dist=True` or, given it, run a collective whenever the value is
        first read, which hangs a hook that reads `callback_metrics` on rank 0 alone.
        """
        trainer, values = self._trainer, dict(pooled)
        for index, own in enumerate(per_loader if len(per_loader) > 1 else ()):
            values |= {f"{key}/dataloader_idx_{index}": value for key, value in own.items()}
        for name, value in values.items():
            key, tensor = f"{self.prefix}/{name}", torch.tensor(value, dtype=torch.float64, device="cpu")
            trainer._results.log(_HOOK, key, tensor, batch_size=1, add_dataloader_idx=False, sync_dist=True)
            self.latest_keys.append(key)
            self._logged_at[key] = trainer.global_step
            self._times_logged[key] += 1

    @property
    def prefix(self) -> str:
        return "test" if self._trainer.testing else "val"

    def left_out(self, key: str | None) -> bool:
        """Whether an earlier validation recorded `key`, and the last one did not."""
        return key in self._logged_at and key not in self.latest_keys

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for callback in callbacks_of(trainer):
            if isinstance(callback, ModelCheckpoint) and callback.monitor:
                self._guard_checkpoints(callback)
            elif isinstance(callback, EarlyStopping):
                self._guard_stopping(callback)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loaded = None if trainer.state.fn == "fit" else self._loaded_step
        self.step, self.latest_keys = pl_module.global_step if loaded is None else loaded, []
        self._validation.callback(set_logger_step, trainer, logger_step(trainer))
        set_logger_step(trainer, self.step)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validation.close()

    def teardown(self, trainer: Trainer, *_: Any, **__: Any) -> None:  # type: ignore[override]
        self._validation.close()
        self._patches.close()
        drop_callback(trainer, self)

    on_test_start, on_test_end = on_validation_start, on_validation_end
    on_exception = teardown  # type: ignore[assignment]

    def _guard_stopping(self, stopper: EarlyStopping) -> None:
        check, seen = stopper._run_early_stopping_check, 0

        def check_if_new(trainer: Trainer) -> None:
            nonlocal seen
            times = self._times_logged[stopper.monitor]
            is_new, seen = not times or times > seen, times
            if is_new and trainer.global_step:  # as ModelCheckpoint, it ignores a validation before any step
                check(trainer)

        self._patches.enter_context(overriding(stopper, "_run_early_stopping_check", check_if_new))

    def _guard_checkpoints(self, saver: Any) -> None:
        """A save that falls due with no score for the weights waits for a validation that gives one."""
        save, on_validation_end, waiting = saver._save_topk_checkpoint, saver.on_validation_end, False

        def save_if_scored(trainer: Trainer, candidates: dict[str, Any]) -> None:
            nonlocal waiting
            waiting = self._logged_at.get(saver.monitor, trainer.global_step) != trainer.global_step
            if not waiting:
                save(trainer, candidates)

        def catch_up(trainer: Trainer, pl_module: LightningModule) -> None:
            on_validation_end(trainer, pl_module)
            each_epoch = saver.every_n_epochs == 1 and saver._should_save_on_train_epoch_end(trainer)
            if waiting and saver.monitor in self.latest_keys and not (each_epoch and trainer.is_last_batch):
                save_if_scored(trainer, candidates := saver._monitor_candidates(trainer))
                saver._save_last_checkpoint(trainer, candidates)

        self._patches.enter_context(overriding(saver, "_save_topk_checkpoint", save_if_scored))
        self._patches.enter_context(overriding(saver, "on_validation_end", catch_up))
