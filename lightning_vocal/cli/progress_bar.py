"""The commands' progress bar: Lightning's own, cut down to 80 columns and made to count steps."""

import math
from datetime import timedelta
from typing import Any
from unittest import mock

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import RichProgressBar
from lightning.pytorch.callbacks.progress.rich_progress import CustomBarColumn
from rich.console import Console
from rich.progress import ProgressColumn, Task
from rich.table import Column
from rich.text import Text

from lightning_vocal.compat import callbacks_of

_SHORT_NAMES = {"train/generator/total": "G", "train/discriminator/total": "D"}


class CompactProgressBar(RichProgressBar):
    """`Step 1200/100000 ━━━━━━ 2.31/s 11:52:50 G: 41.2 D: 0.498 mstft: 0.912`, with the time that is left."""

    _score: tuple[tuple[str, float], ...] = ()

    def _init_progress(self, trainer: Trainer) -> None:
        """Older Lightning, such as 2.3, clears the console that it has just made. From 14.1, Rich raises."""
        with mock.patch.object(Console, "clear_live"):
            super()._init_progress(trainer)

    def configure_columns(self, trainer: Trainer) -> list:
        assert self._metric_component is not None
        # The numbers keep their width, so that the bar is what gives way.
        ProgressColumn.__init__(self._metric_component, Column(no_wrap=True))
        theme = self.theme
        bar = CustomBarColumn(
            bar_width=24,
            complete_style=theme.progress_bar,
            finished_style=theme.progress_bar_finished,
            pulse_style=theme.progress_bar_pulse,
        )
        return [_CountColumn(Column(no_wrap=True)), bar, _PaceColumn(Column(no_wrap=True, style=theme.time))]

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        metrics = super().get_metrics(trainer, pl_module)
        ours = {short: metrics.pop(key) for key, short in _SHORT_NAMES.items() if key in metrics}
        metrics.pop("v_num", None)
        return {name: f"{value:.3g}" for name, value in (ours | dict(self._score)).items()} | metrics

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Show the score that is monitored, or else the first, or else the total loss."""
        metrics = trainer.callback_metrics
        monitored = [str(getattr(callback, "monitor", "")) for callback in callbacks_of(trainer)]
        recorded = [key for each in callbacks_of(trainer) for key in getattr(each, "latest_keys", ())]
        scores = [key for key in (*recorded, *metrics) if not key.startswith(("val/loss/", "val/audio/"))]
        for key in (*monitored, *scores, "val/loss/total"):
            if key.startswith("val/") and key in metrics and key not in trainer.progress_bar_metrics:
                name = key.rpartition("/")[2]
                self._score = (("val" if name == "total" else name, float(metrics[key])),)
                break
        super().on_validation_end(trainer, pl_module)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._counts_steps():
            super().on_train_epoch_start(trainer, pl_module)
        else:
            self._add_step_bar()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._counts_steps():
            self._add_step_bar()  # a run that resumes inside an epoch may not have seen it start
            batch_idx = trainer.global_step - 1
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)

    def _add_step_bar(self) -> None:
        if self.is_enabled and self.train_progress_bar_id is None and self.progress is not None:
            total, done = self.trainer.max_steps, self.trainer.global_step
            self.train_progress_bar_id = self.progress.add_task("Step", total=total, completed=done)

    def _get_train_description(self, current_epoch: int) -> str:
        last = (self.trainer.max_epochs or 0) - 1
        return f"Epoch {current_epoch}" + (f"/{last}" if last >= 0 else "")

    def _counts_steps(self) -> bool:
        trainer = self.trainer
        epochs = math.inf if trainer.max_epochs in (None, -1) else trainer.max_epochs or 0
        return 0 < trainer.max_steps <= epochs * trainer.num_training_batches


class _CountColumn(ProgressColumn):
    def render(self, task: Task) -> Text:
        total = "" if task.total in (None, math.inf) else f"/{task.total:.0f}"
        return Text.from_markup(f"{task.description} {task.completed:.0f}{total}")


class _PaceColumn(ProgressColumn):
    max_refresh = 0.5

    def render(self, task: Task) -> Text:
        if not (speed := task.finished_speed or task.speed):
            return Text()
        left = timedelta(seconds=round(task.time_remaining or 0))
        shown = f"{left.days}d {left.seconds // 3600}h" if left.days else str(left) if left else ""
        return Text(f"{speed:.3g}/s {shown}".strip())
