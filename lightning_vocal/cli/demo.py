"""`lightning-vocal demo`: train a small vocoder, and say how well it sings and where to listen."""

import json
import os
import shlex
import subprocess
from pathlib import Path
from typing import Literal

from rich import box
from rich.console import Console
from rich.table import Column, Table

from lightning_vocal.cli.arguments import check_flag, check_folder, pitch_options
from lightning_vocal.errors import UsageError
from lightning_vocal.outputs import Outputs

FORMAT_VERSION = 1
_PRODUCTS = ("summary.json", "vocoder.ckpt", "generated", "reference", "logs", "synthetic")
_ROWS = {
    "val/blurred_mel_l1": ("Mel distance, from a blurred mel", "lower", ".2f"),
    "val/mel_l1": ("Mel distance", "lower", ".2f"),
    "val/mcd": ("Mel-cepstral distortion, dB", "lower", ".1f"),
    "val/mstft": ("Multi-resolution STFT distance", "lower", ".2f"),
    "val/unvoiced_buzz": ("Buzz in consonants and breaths", "lower", ".2f"),
    "val/pitch_accuracy": ("Pitch within 50 cents", "higher", ".1%"),
}


def demo(
    folder: str | None = None,
    *,
    out: Path,
    steps: int = 400,
    seed: int = 0,
    f0_range: tuple[float, float] | None = None,
    tracker: Literal["builtin", "swift-f0"] = "builtin",
    overwrite: bool = False,
) -> None:
    """Train a small GAN vocoder for a few minutes, then score it on held-out clips.

    Args:
        folder: Recordings of solo singing, or a list of them. By default, synthetic singing.
        out: The folder to write the run to.
        steps: How many batches to train on.
        seed: The seed of the weights and the crops.
        f0_range: The lowest and highest pitch to look for, in Hz. Default: 50 2200.
        tracker: The pitch tracker; swift-f0 needs the `pitch` extra.
        overwrite: Replace an earlier demo in that folder.
    """
    check_folder(out)
    check_flag(steps >= 1, "--steps must be at least 1")
    check_flag(0 <= seed < 2**32, f"--seed must be from 0 to {2**32 - 1}")
    console = Console(markup=False, highlight=False, soft_wrap=True)
    with console.status("Loading PyTorch"):
        from lightning_vocal.audio import find_recordings
        from lightning_vocal.training import demo_data, train_demo, write_synthetic

    tracking = pitch_options(tracker, f0_range)
    inputs = [] if folder is None else [each.path for each in find_recordings(folder, missing_ok=True)]
    outputs = Outputs(out, "demo", overwrite=overwrite, inputs=inputs)
    if not outputs.lines and (present := [out / name for name in _PRODUCTS if (out / name).exists()]):
        raise UsageError(
            f"{present[0]} is not from an earlier demo of this release. Move it, or choose another --out."
        )
    earlier = outputs.earlier()
    outputs.check([*earlier, out / "summary.json", out / "vocoder.ckpt"])
    if folder is None:
        console.print("No folder given, so the data is synthetic: singing that this package makes up.")
        with console.status("Singing"):
            earlier = list(set(earlier) - set(write_synthetic(outputs)))
    else:
        console.print(f"Found {len(inputs)} recording{'s' * (len(inputs) > 1)} in {folder}.")
    data = demo_data(folder or out / "synthetic", steps, seed, **tracking)

    outputs.remove(earlier)  # only now that the recordings are known to be good
    first, last = train_demo(data, outputs, steps, seed, console, **tracking)
    summary = {"format_version": FORMAT_VERSION, "first": first, "last": last}
    outputs.write(out / "summary.json", json.dumps(summary, indent=2) + "\n")
    _report(console, first, last, out, synthetic=folder is None)


def _report(
    console: Console, first: dict[str, float], last: dict[str, float], out: Path, *, synthetic: bool
) -> None:
    count = int(last["val/audio/clips"])
    table = Table(
        f"On {count} held-out {'synthetic ' * synthetic}clip{'s' * (count > 1)}",
        Column("before", justify="right"),
        Column("after", justify="right", style="bold"),
        Column("better", style="dim"),
        box=box.SIMPLE_HEAD,
    )
    for key, (label, better, form) in _ROWS.items():
        table.add_row(
            label, *(format(run[key], form) if key in run else "n/a" for run in (first, last)), better
        )
    console.print(table)
    console.print(
        "  It matches a true mel untrained. Training is for consonants and for blurred mels.\n",
        style="dim",
    )

    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    generated, reference, logs, checkpoint, report = (
        join([str(out / name)]) for name in ("generated", "reference", "logs", "vocoder.ckpt", "report")
    )
    for label, text in {
        "Listen": f"{generated}, against the originals in {reference}",
        "Watch it learn": f"tensorboard --logdir {logs}",
        "Score it fully": f"lightning-vocal evaluate {generated} {reference} --out {report}",
        "Sing through it": f"lightning-vocal vocode {checkpoint} SONG.wav --out sung --semitones 3",
    }.items():
        console.print(f"{label:<17}", style="bold", end="")
        console.print(text)
