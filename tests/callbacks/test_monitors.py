"""What follows a validation: checkpoints, early stopping, the loggers' step and the progress bar."""

import io
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, RichProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from rich.console import Console
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_vocal import SVSValidation
from lightning_vocal.cli.progress_bar import CompactProgressBar
from lightning_vocal.metrics import ClipMetric
from tests.callbacks.toys import Level, Toy, loader, trainer


class Improving(ClipMetric):
    passes = 0

    def load(self, device):
        self.passes += 1

    def score(self, clips):
        return [{"distance": 1 / self.passes, "a_minor_score": 0} for _ in clips]


def test_checkpoints_and_early_stopping_act_only_on_validations_that_scored():
    saver = ModelCheckpoint("kept", "{epoch}", monitor="val/distance", save_top_k=3)
    validation = SVSValidation(metrics=[Improving()], audio_every_n_runs=5)
    run = trainer(
        validation, saver, EarlyStopping("val/distance", patience=3), max_epochs=13, enable_checkpointing=True
    )
    run.fit(Toy(), loader(2), loader(2))
    assert run.current_epoch == 13
    assert {path.stem for path in Path("kept").iterdir()} == {"epoch=0", "epoch=5", "epoch=10"}


def test_a_pass_at_the_start_and_the_loggers_step_agree_with_the_folders():
    def steps(log):
        return [event.step for event in EventAccumulator(log.log_dir).Reload().Scalars("val/level")]

    validation = SVSValidation(metrics=[Level()], at_start=True, output_dir="clips", logged_samples=0)
    run = trainer(validation, logger=(log := TensorBoardLogger("logs")))
    run.fit(Toy(), loader(4), loader(2))
    assert steps(log) == [0, 2, 4] and sorted(path.name for path in Path("clips").iterdir()) == [
        "step_0",
        "step_2",
        "step_4",
    ]
    run.save_checkpoint("a.ckpt")
    validation = SVSValidation(metrics=[Level()], output_dir="again", logged_samples=0)
    trainer(validation, logger=(log := TensorBoardLogger("logs"))).validate(
        Toy(), loader(2), "a.ckpt", verbose=False
    )
    assert steps(log) == [4] and Path("again/step_4").is_dir()


@pytest.mark.parametrize("limit", [{"max_steps": 5, "max_epochs": -1}, {"max_epochs": 2}])
def test_the_progress_bar_fits_80_columns_and_shows_the_first_score(limit):
    bar = CompactProgressBar(leave=True, console_kwargs={"file": (screen := io.StringIO()), "width": 80})
    trainer(SVSValidation(metrics=[Improving()]), bar, enable_progress_bar=True, **limit).fit(
        Toy(), loader(4), loader(2)
    )
    last = screen.getvalue().strip().splitlines()[-1]
    assert last.startswith("Step 5/5" if "max_steps" in limit else "Epoch 1/1") and "distance: 0." in last


def test_the_progress_bar_starts_under_an_old_lightning_with_a_new_rich(monkeypatch):
    def clear_first(self, trainer, start=RichProgressBar._init_progress):
        Console().clear_live()
        start(self, trainer)

    monkeypatch.setattr(RichProgressBar, "_init_progress", clear_first)
    bar = CompactProgressBar(leave=True, console_kwargs={"file": (screen := io.StringIO())})
    trainer(bar, enable_progress_bar=True, max_epochs=1).fit(Toy(), loader(2), loader(2))
    assert "Epoch 0/0" in screen.getvalue()


def test_early_stopping_does_not_count_a_validation_before_the_first_step():
    validation = SVSValidation(audio_samples=0, at_start=True)
    (
        run := trainer(
            validation,
            EarlyStopping("val/loss/items", patience=2, check_on_train_epoch_end=False),
            max_epochs=9,
        )
    ).fit(Toy(), loader(2), loader(2))
    assert run.current_epoch == 3


def test_a_save_that_fell_due_between_validations_is_made_after_the_next():
    saver = ModelCheckpoint("kept", "{step}", monitor="val/distance", save_top_k=-1, every_n_train_steps=3)
    run = trainer(SVSValidation(metrics=[Improving()]), saver, max_epochs=3, enable_checkpointing=True)
    run.fit(Toy(), loader(4), loader(2))
    assert {path.stem for path in Path("kept").iterdir()} == {"step=4", "step=6"}
