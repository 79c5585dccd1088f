"""The demo's training run: the parts that `fit` would take from a config, and a quiet display."""

import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from lightning_vocal.audio import MelSpec, save_audio, sing_phrase
from lightning_vocal.callbacks import SVSValidation
from lightning_vocal.errors import UsageError
from lightning_vocal.files import safe_path
from lightning_vocal.metrics import MelCepstralDistortion, MelDistance, MultiResolutionSTFT, PitchAccuracy
from lightning_vocal.training.data import SingingData
from lightning_vocal.training.module import SingingVocoder
from lightning_vocal.vocoder import HarmonicNoise, SingingDiscriminator

_MEL_SPEC = MelSpec()
_SYNTHETIC_PHRASES = 20
_WARM_UP_DIVISOR = 5  # the generator trains alone for this fraction of the steps
_MAX_CLIPS = 8  # validated on, however large the folder

Scores = dict[str, float]


def write_synthetic(folder: Path) -> None:
    for seed in range(_SYNTHETIC_PHRASES):
        audio, _ = sing_phrase(seed, _MEL_SPEC.sample_rate)
        save_audio(folder / f"phrase_{seed:02}.wav", audio, _MEL_SPEC.sample_rate)


def demo_data(folder: str | Path, steps: int, seed: int) -> SingingData:
    """The data, checked and with its pitch tracked."""
    epochs = max(count for count in range(1, 6) if steps % count == 0)  # so that the last step is validated
    data = SingingData(
        folder,
        mel_spec=_MEL_SPEC,
        batch_size=4,
        batches_per_epoch=steps // epochs,
        val_share=0.2,
        max_val_recordings=_MAX_CLIPS,
        max_clip_seconds=8,
        gain_prob=0.5,
        seed=seed,
    )
    data.setup("fit")
    if not data.val_dataloader():
        raise UsageError(f"{folder} holds too little audio to keep some for validation.")
    return data


def train_demo(
    data: SingingData, out: Path, steps: int, seed: int, console: Console
) -> tuple[Scores, Scores]:
    """Train, write the checkpoint, logs and clips into `out`, and return the scores before and after."""
    torch.manual_seed(seed)
    vocoder = _vocoder(steps)
    validation = SVSValidation(
        metrics=[
            MelDistance(_MEL_SPEC),
            MelCepstralDistortion(align="none"),
            MultiResolutionSTFT(),
            PitchAccuracy(align="none"),
        ],
        audio_samples=-1,
        logged_samples=2,
        on_error="raise",
    )
    on_gpu = torch.cuda.is_available()
    console.print(
        f"Training a harmonic-plus-noise vocoder on the {'GPU' if on_gpu else 'CPU'}. "
        f"A discriminator joins at step {steps // _WARM_UP_DIVISOR} of {steps}.\n"
    )
    with _quiet_lightning(), _Display(console, steps) as display:
        trainer = Trainer(
            accelerator="cuda" if on_gpu else "cpu",
            devices=1,
            max_steps=steps,
            limit_val_batches=_MAX_CLIPS,
            num_sanity_val_steps=0,
            log_every_n_steps=min(10, steps),
            logger=TensorBoardLogger(out, name="logs", version="", default_hp_metric=False),
            callbacks=[validation, display],
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        trainer.validate(vocoder, data, verbose=False)
        trainer.fit(vocoder, data)
        trainer.save_checkpoint(out / "vocoder.ckpt")
    _write_clips(vocoder, data, out)
    return display.scores[0], display.scores[-1]


def _vocoder(steps: int) -> SingingVocoder:
    return SingingVocoder(
        HarmonicNoise(_MEL_SPEC),
        SingingDiscriminator(
            periods=(2, 3, 5), period_channels=(8, 16, 32, 32), resolutions=(512, 2048), resolution_channels=8
        ),
        generator_optimizer=partial(torch.optim.AdamW, lr=4e-3, betas=(0.8, 0.99)),
        discriminator_optimizer=partial(torch.optim.AdamW, lr=1e-3, betas=(0.8, 0.99)),
        generator_scheduler=partial(torch.optim.lr_scheduler.CosineAnnealingLR, T_max=steps),
        scheduler_interval="step",
        discriminator_start_step=steps // _WARM_UP_DIVISOR,
    )


@torch.no_grad()
def _write_clips(vocoder: SingingVocoder, data: SingingData, out: Path) -> None:
    vocoder.eval()
    batches: Iterable[Any] = data.val_dataloader()
    for batch in islice(batches, _MAX_CLIPS):
        for clip in vocoder.synthesize(batch):
            assert clip.name is not None and clip.reference is not None
            save_audio(safe_path(out / "generated", clip.name, ".wav"), clip.audio, clip.sample_rate)
            save_audio(safe_path(out / "reference", clip.name, ".wav"), clip.reference, clip.sample_rate)


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Without Lightning's tips and advice, which are about settings that the demo's user cannot change."""
    before = logging.root.manager.disable
    logging.disable(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"lightning\.")
            yield
    finally:
        logging.disable(before)


class _Display(Callback):
    """A progress bar, under a line for each validation. It keeps their `scores`."""

    def __init__(self, console: Console, steps: int) -> None:
        self.scores: list[Scores] = []
        self.progress = Progress(
            TextColumn("  {task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(compact=True),
            console=console,
            transient=True,
            disable=not console.is_terminal,
        )
        self.task = self.progress.add_task("training", total=steps)

    def __enter__(self) -> "_Display":
        self.progress.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.progress.stop()

    def on_train_batch_end(self, trainer: Trainer, *arguments: Any, **keywords: Any) -> None:
        self.progress.update(self.task, completed=trainer.global_step)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        scores = {
            key: float(value) for key, value in trainer.callback_metrics.items() if key.startswith("val/")
        }
        self.scores.append(scores)
        line = f"  step {trainer.global_step:>4}   mel distance {scores['val/mel_l1']:.2f}"
        if "val/pitch_accuracy" in scores:
            line += f"   pitch within 50 cents {scores['val/pitch_accuracy']:.1%}"
        self.progress.console.print(line)
