"""Logging a validation's results, for the loggers and for what monitors them."""

import pickle
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities.rank_zero import WarningCache

from lightning_vocal import compat
from lightning_vocal.outputs import main_file


class ValidationLog(Callback):
    """Logs validation's results, and keeps ModelCheckpoint and EarlyStopping from acting on old ones.

    Attributes:
        step: The `global_step` of the weights being evaluated.
        uses_global_step: Log at that step even if the module has curves of its own. A GANModule sets it.
        before_training: True during a validation that precedes the first step, which EarlyStopping ignores.
        latest_keys: What the last validation recorded.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.step, self.latest_keys = 0, list[str]()
        self.uses_global_step = self.before_training = False
        self._trainer, self._patches, self._warnings = trainer, compat.Patches(), WarningCache()
        self._loaded_step: int | None = None
        self._while_validating = compat.Patches()
        self._logged_at: dict[str, int] = {}
        self._times_logged: Counter[str] = Counter()
        self._times_checked: Counter[EarlyStopping] = Counter()
        self._waiting: dict[ModelCheckpoint, bool] = {}  # whether its last save fell due with no score

    @classmethod
    def of(cls, trainer: Trainer) -> "ValidationLog":
        """The Trainer's log, which the first call adds to its callbacks. Make that call in `setup`."""
        compat.put_callback_first(trainer, cls(trainer))
        return next(each for each in compat.callbacks_of(trainer) if isinstance(each, cls))

    def record(
        self, prefix: str | None, pooled: dict[str, float], per_loader: list[dict[str, float]]
    ) -> None:
        """Log, in float64, values that all ranks already agree on. The module's own keys stay its own."""
        values, theirs = dict(pooled), compat.logged_by_others(self._trainer)
        for own, names in zip(per_loader, self._loader_names(len(per_loader)), strict=True):
            values |= {f"{key}/{name}": value for name in names for key, value in own.items()}
        for name, value in values.items():
            if (key := self.key(prefix, name)) in theirs:
                self._warnings.warn(
                    f"The module logs {key} itself, so SVSValidation does not. Give it a prefix."
                )
                continue
            compat.log_agreed(self._trainer, key, torch.tensor(value, dtype=torch.float64, device="cpu"))
            self.latest_keys.append(key)
            self._logged_at[key] = self._trainer.global_step
            self._times_logged[key] += 1

    def key(self, prefix: str | None, name: str) -> str:
        return f"{prefix or ('test' if self._trainer.testing else 'val')}/{name}"

    def logger_step(self) -> int:
        """Lightning's count of batches if the module's curves are on it, and otherwise `step`."""
        follows_module = compat.has_curves(self._trainer) and not self.uses_global_step
        return compat.logger_step(self._trainer) if follows_module else self.step

    def left_out(self, key: str | None) -> bool:
        """Whether an earlier validation recorded `key`, and the last one did not."""
        return key in self._logged_at and key not in self.latest_keys

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: Any) -> None:
        self._loaded_step = checkpoint.get("global_step")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._patches.apply("stop on new scores", trainer, self._may_check)
        self._patches.apply("save scored weights", trainer, self._may_save)
        self._patches.apply("save once scored", trainer, self._save_if_waiting)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.step, self.latest_keys = pl_module.global_step, []
        if trainer.state.fn != "fit" and trainer.ckpt_path:  # Lightning restores the step only to fit
            self.step = self._checkpoints_step(main_file(Path(trainer.ckpt_path)))
        self._while_validating.apply("log at the right step", trainer, self._at_logger_step)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._while_validating.undo()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self.on_validation_end(trainer, pl_module)
        self._patches.undo()
        compat.drop_callback(trainer, self)

    on_test_start, on_test_end = on_validation_start, on_validation_end
    on_exception = teardown

    @contextmanager
    def _at_logger_step(self) -> Iterator[None]:
        before = compat.logger_step(self._trainer)
        compat.set_logger_step(self._trainer, self.logger_step())
        yield
        compat.set_logger_step(self._trainer, before)

    def _loader_names(self, count: int) -> list[list[str]]:
        """What each loader's own keys end in: its index if there are several, and its name in a dict."""
        given = self._trainer.test_dataloaders if self._trainer.testing else self._trainer.val_dataloaders
        names = [[f"dataloader_idx_{index}"] if count > 1 else [] for index in range(count)]
        if isinstance(given, Mapping) and len(given) == count:
            return [[*own, str(name)] for own, name in zip(names, given, strict=True)]
        return names

    def _checkpoints_step(self, file: Path) -> int:
        if self._loaded_step is None:  # callbacks are not shown a checkpoint that holds only weights
            with suppress(OSError, RuntimeError, pickle.UnpicklingError):
                return torch.load(file, "cpu", mmap=True, weights_only=True).get("global_step", self.step)
        return self.step if self._loaded_step is None else self._loaded_step

    def _may_check(self, stopper: EarlyStopping) -> bool:
        """Not twice on one score of ours, and not before the first step."""
        times, checked = self._times_logged[stopper.monitor], self._times_checked[stopper]
        self._times_checked[stopper] = times
        return (not times or times > checked) and not self.before_training

    def _may_save(self, saver: ModelCheckpoint) -> bool:
        step = self._trainer.global_step
        self._waiting[saver] = self._logged_at.get(str(saver.monitor), step) != step
        return not self._waiting[saver]

    def _save_if_waiting(self, saver: ModelCheckpoint) -> None:
        if self._waiting.get(saver) and saver.monitor in self.latest_keys:
            compat.save_unless_due(saver, self._trainer)
