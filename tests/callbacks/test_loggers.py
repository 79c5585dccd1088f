import csv
import io
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_vocal import Clip, SVSValidation
from lightning_vocal.audio import load_audio
from tests.callbacks import toys
from tests.callbacks.toys import RATE, Level, Toy, loader

TONE = torch.sin(2 * torch.pi * 220 * torch.arange(RATE // 2) / RATE)


class Loud(Toy):
    def synthesize(self, batch):
        return [
            Clip(4 * TONE, RATE, TONE / 4, prompt=TONE[:900] / 2, notes=[[0, 0.5, 57]]) for _ in batch["x"]
        ]


@pytest.fixture
def offline_wandb(tmp_path, monkeypatch):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    import wandb

    yield WandbLogger(offline=True, save_dir=tmp_path)
    wandb.teardown()


def test_tensorboard_wandb_and_csv_at_once(offline_wandb):
    loggers = [CSVLogger("csv"), TensorBoardLogger("board"), offline_wandb]
    callback = SVSValidation(metrics=[Level()], logged_samples=1, output_dir="out", on_error="raise")
    toys.trainer(callback, logger=loggers).fit(Loud(), loader(4), loader(3))
    level = 4 * TONE.abs().mean().item()

    events = EventAccumulator(loggers[1].log_dir).Reload()
    steps = [event.step for event in events.Scalars("val/level")]
    assert [event.value for event in events.Scalars("val/level")] == pytest.approx([level, level])
    assert events.Tags()["images"] == ["val/clip1/figure"]
    assert [event.step for event in events.Images("val/clip1/figure")] == steps
    expected = {
        "generated": (TONE, steps),
        "reference": (TONE / 4, steps[:1]),
        "prompt": (TONE[:900] / 2, steps[:1]),
    }
    for role, (waveform, logged_at) in expected.items():
        logged = events.Audio(f"val/clip1/{role}")
        assert [event.step for event in logged] == logged_at
        samples, rate = soundfile.read(io.BytesIO(logged[0].encoded_audio_string))
        assert rate == RATE
        np.testing.assert_allclose(samples, waveform, atol=1e-4)
    assert torch.equal(load_audio("out/step_2/clip1.wav")[0], 4 * TONE)  # only the logged copy is scaled

    rows = list(csv.DictReader(Path(loggers[0].log_dir, "metrics.csv").read_text().splitlines()))
    assert [float(row["val/level"]) for row in rows] == pytest.approx([level, level])

    summary = offline_wandb.experiment.summary
    assert summary["val/level"] == pytest.approx(level)
    media = Path(offline_wandb.experiment.dir, "media")
    peaks = {path.name.split("_")[0]: abs(soundfile.read(path)[0]).max() for path in media.rglob("*.wav")}
    assert peaks == pytest.approx({"generated": 1, "reference": 0.25, "prompt": 0.5}, abs=1e-3)
    assert len(list(media.rglob("figure*.png"))) == 2


def test_a_failing_logger_does_not_cost_the_scores():
    logger = TensorBoardLogger("board")
    logger.experiment.add_audio = lambda *_: 1 / 0
    with pytest.warns(UserWarning, match="could not log clip0: ZeroDivisionError"):
        assert "val/level" in toys.validate(SVSValidation(metrics=[Level()]), loader(1), logger=logger)
