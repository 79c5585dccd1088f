"""The demo's training run: the `light` recipe, with a discriminator near the end and a quiet display."""

import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import yaml
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import move_data_to_device
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from lightning_vocal.audio import MelSpec, save_audio, sing_phrase
from lightning_vocal.callbacks import SVSValidation
from lightning_vocal.distributed import cluster_plugins
from lightning_vocal.errors import UsageError
from lightning_vocal.files import safe_path
from lightning_vocal.metrics import (
    MelCepstralDistortion,
    MelDistance,
    MultiResolutionSTFT,
    Periodicity,
    PitchAccuracy,
)
from lightning_vocal.outputs import Outputs
from lightning_vocal.training.data import SingingData
from lightning_vocal.training.module import SingingVocoder

_MEL_SPEC = MelSpec()
_SYNTHETIC_PHRASES = 20
_ADVERSARIAL_DIVISOR = 5  # the discriminator trains for the last fifth of the steps
_MAX_CLIPS = 8  # validated on, however large the folder

Scores = dict[str, float]


def write_synthetic(outputs: Outputs) -> list[Path]:
    paths = [outputs.folder / f"synthetic/phrase_{seed:02}.wav" for seed in range(_SYNTHETIC_PHRASES)]
    for seed, path in enumerate(paths):
        _write_audio(outputs, path, sing_phrase(seed, _MEL_SPEC.sample_rate)[0])
    return paths


def demo_data(folder: str | Path, steps: int, seed: int, **tracking: Any) -> SingingData:
    """The data, checked and with its pitch tracked."""
    epochs = max(count for count in range(1, 6) if steps % count == 0)  # so that the last step is validated
    changes = {
        "batches_per_epoch": steps // epochs,
        "val_share": 0.2,
        "max_val_recordings": _MAX_CLIPS,
        "max_clip_seconds": 8,
        "pitch_shift_prob": 0,
    }
    data = SingingData(folder, seed=seed, **_recipe("data")["init_args"] | changes | tracking)
    data.setup("fit")
    if not data.val_dataloader():
        raise UsageError(f"{folder} holds too little audio to keep some for validation.")
    return data


def train_demo(
    data: SingingData, outputs: Outputs, steps: int, seed: int, console: Console, **tracking: Any
) -> tuple[Scores, Scores]:
    """Train, write the checkpoint, logs and clips, and return the scores before and after."""
    out = outputs.folder
    torch.manual_seed(seed)
    validation = SVSValidation(
        metrics=[
            MelDistance(_MEL_SPEC),
            MelCepstralDistortion(align="none"),
            MultiResolutionSTFT(),
            PitchAccuracy(align="none", **tracking),
            Periodicity(**tracking),
        ],
        audio_samples=-1,
        logged_samples=2,
        on_error="raise",
    )
    on_gpu = torch.cuda.is_available()
    console.print(
        f"Training a source-filter vocoder on the {'GPU' if on_gpu else 'CPU'}. "
        f"A discriminator joins at step {steps - steps // _ADVERSARIAL_DIVISOR} of {steps}.\n"
    )
    display = _Display(console, steps, data)
    with _quiet_lightning(), _recording_logs(outputs), display.progress:
        vocoder = _vocoder(steps)
        trainer = Trainer(
            accelerator="cuda" if on_gpu else "cpu",
            devices=1,
            plugins=[*cluster_plugins()],
            max_steps=steps,
            limit_val_batches=_MAX_CLIPS,
            num_sanity_val_steps=0,
            log_every_n_steps=max(1, min(10, steps // _ADVERSARIAL_DIVISOR)),
            logger=TensorBoardLogger(out, name="logs", version="", default_hp_metric=False),
            callbacks=[validation, display],
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        trainer.validate(vocoder, data, verbose=False)
        trainer.fit(vocoder, data)
        with outputs.writing(out / "vocoder.ckpt") as temporary:
            trainer.save_checkpoint(temporary)
    _write_clips(vocoder, data, outputs)
    return display.scores[0], display.scores[-1]


def _recipe(part: str, name: str = "light") -> dict[str, Any]:
    return yaml.safe_load((Path(__file__).with_name("recipes") / f"{name}.yaml").read_bytes())[part]


def _vocoder(steps: int) -> SingingVocoder:
    """The recipe's, with its own schedule, no pitch control, and a discriminator near the end."""
    from jsonargparse import ArgumentParser  # here, as training from Python does not need it

    model, start = _recipe("model"), steps - steps // _ADVERSARIAL_DIVISOR - 1
    model["init_args"] |= _recipe("model", "adversarial")["init_args"]
    model["init_args"] |= {"discriminator_start_step": start, "pitch_control_prob": 0}
    model["init_args"]["generator_scheduler"]["init_args"]["T_max"] = steps
    parser = ArgumentParser()
    parser.add_subclass_arguments(SingingVocoder, "model")
    return parser.instantiate(parser.parse_object({"model": model})).model


@contextmanager
def _recording_logs(outputs: Outputs) -> Iterator[None]:
    """Record TensorBoard's new files when the block ends, since they grow until then."""
    logs = outputs.folder / "logs"
    before = set(logs.glob("events.*"))
    logs.mkdir(parents=True, exist_ok=True)
    outputs.note()  # so that the folder is known as a demo's even after a kill
    try:
        yield
    finally:
        for path in set(logs.glob("events.*")) - before:
            outputs.add(path)


@torch.no_grad()
def _write_clips(vocoder: SingingVocoder, data: SingingData, outputs: Outputs) -> None:
    vocoder.eval()
    batches: Iterable[Any] = data.val_dataloader()
    for batch in islice(batches, _MAX_CLIPS):
        for clip in vocoder.synthesize(batch):
            assert clip.name is not None and clip.reference is not None
            for kind, audio in {"generated": clip.audio, "reference": clip.reference}.items():
                _write_audio(outputs, safe_path(outputs.folder / kind, clip.name, ".wav"), audio)


def _write_audio(outputs: Outputs, path: Path, audio: torch.Tensor) -> None:
    outputs.check([path])
    with outputs.writing(path) as temporary:
        save_audio(temporary, audio, _MEL_SPEC.sample_rate)


@torch.no_grad()
def _distance_from_blurred(vocoder: Any, data: SingingData) -> float:
    """`mel_l1` when each mel is averaged over 3 bins and 3 frames, which is where training shows."""
    batches: Iterable[Any] = data.val_dataloader()
    metric = MelDistance(_MEL_SPEC)
    for batch in islice(batches, _MAX_CLIPS):
        blurred = batch | {"mel": F.avg_pool2d(batch["mel"], 3, 1, 1, count_include_pad=False)}
        metric.update(vocoder.synthesize(move_data_to_device(blurred, vocoder.device)))
    return metric.compute()["mel_l1"].item()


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

    def __init__(self, console: Console, steps: int, data: SingingData) -> None:
        self.scores: list[Scores] = []
        self.data = data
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

    def on_train_batch_end(self, trainer: Trainer, *arguments: Any, **keywords: Any) -> None:
        self.progress.update(self.task, completed=trainer.global_step)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        scores = {
            key: float(value) for key, value in trainer.callback_metrics.items() if key.startswith("val/")
        }
        scores["val/blurred_mel_l1"] = _distance_from_blurred(pl_module, self.data)
        self.scores.append(scores)
        line = f"  step {trainer.global_step:>4}   mel distance {scores['val/mel_l1']:.2f}"
        line += f", from a blurred mel {scores['val/blurred_mel_l1']:.2f}"
        if "val/pitch_accuracy" in scores:
            line += f"   in tune {scores['val/pitch_accuracy']:.1%}"
        self.progress.console.print(line)
