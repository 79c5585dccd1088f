"""Small projects for `fit` to run."""

import shlex
from pathlib import Path

import torch

from lightning_vocal.cli import main
from tests.vocoder.recordings import write_tones

MINE = "--model my_module.Mean --trainer.accelerator cpu --trainer.enable_progress_bar false"

VOCODER = """\
model:
  class_path: SingingVocoder
  init_args:
    generator:
      class_path: lightning_vocal.vocoder.HarmonicNoise
      init_args:
        channels: 4
        mel_spec: {sample_rate: 16000, n_fft: 512, win_length: 512, hop_length: 128, n_mels: 20, f_max: 8000}
    discriminator:
      class_path: lightning_vocal.vocoder.SingingDiscriminator
      init_args: {periods: [2], period_channels: [4, 4], resolutions: [256], resolution_channels: 4}
    ema_decay: 0.9
data:
  class_path: SingingData
  init_args: {paths: songs, batch_size: 2, crop_frames: 8, batches_per_epoch: 5, gain_prob: 0.5}
trainer:
  accelerator: cpu
  max_steps: 2
  enable_progress_bar: false
  enable_model_summary: false
  callbacks:
    - class_path: lightning_vocal.SVSValidation
      init_args: {audio_samples: 0}
    - class_path: ModelCheckpoint
      init_args: {every_n_train_steps: 1, save_last: true}
"""

USERS_MODULE = """\
import os
from pathlib import Path

import torch
from lightning.pytorch import LightningModule


class Mean(LightningModule):
    def __init__(self, lr: float = 0.1, broken: bool = False, signal: tuple[int, int] = (-1, 0)):
        super().__init__()
        if lr < 0:
            raise ValueError("my own check")
        self.save_hyperparameters()
        self.mean = torch.nn.Parameter(torch.zeros(()))

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(4))

    val_dataloader = test_dataloader = train_dataloader

    def training_step(self, batch):
        if self.hparams.broken:
            raise ValueError("my own mistake")
        if self.global_step == self.hparams.signal[0] and self.global_rank == 0:
            os.kill(os.getpid(), self.hparams.signal[1])
        return (self.mean - batch).square().sum() / 2

    def validation_step(self, batch):
        pass

    def test_step(self, batch):
        Path("tested").write_text(str(self.mean.item()))

    def on_train_end(self):
        Path(f"rank_{self.global_rank}").write_text(str(self.mean.item()))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)
"""


def write_project():
    write_tones("songs", 3, 0.3)
    Path("vocoder.yaml").write_text(VOCODER)
    Path("my_module.py").write_text(USERS_MODULE)


def run(command):
    main(shlex.split(command))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def load(path):
    return torch.load(path, weights_only=True)
