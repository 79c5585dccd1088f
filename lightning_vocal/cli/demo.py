"""`lightning-vocal demo`: train a small vocoder, and say how well it sings and where to listen."""

import json
import shlex
import shutil
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table

from lightning_vocal.cli.arguments import check_flag, check_folder
from lightning_vocal.errors import UsageError
from lightning_vocal.files import write_text

FORMAT_VERSION = 1
_MARKER = ".lightning-vocal-demo"  # --overwrite deletes only in a folder that has it
_PRODUCTS = ("summary.json", "vocoder.ckpt", "generated", "reference", "logs", "synthetic")
_ROWS = {
    "val/mel_l1": ("Mel distance", "lower", ".2f"),
    "val/mcd": ("Mel-cepstral distortion, dB", "lower", ".1f"),
    "val/mstft": ("Multi-resolution STFT distance", "lower", ".2f"),
    "val/pitch_accuracy": ("Pitch within 50 cents", "higher", ".1%"),
}


def demo(
    folder: str | None = None, *, out: Path, steps: int = 400, seed: int = 0, overwrite: bool = False
) -> None:
    """Train a small GAN vocoder for a few minutes, then score it on held-out clips.

    Args:
        folder: Recordings of solo singing, or a list of them. By default, synthetic singing.
        out: The folder to write the run to.
        steps: How many batches to train on.
        seed: The seed of the weights and the crops.
        overwrite: Replace an earlier demo in that folder.
    """
    check_folder(out)
    check_flag(steps >= 1, "--steps must be at least 1")
    check_flag(0 <= seed < 2**32, f"--seed must be from 0 to {2**32 - 1}")
    earlier = _earlier_run(out, overwrite)
    console = Console(markup=False, highlight=False, soft_wrap=True)
    with console.status("Loading PyTorch"):
        from lightning_vocal.audio import find_recordings
        from lightning_vocal.training import demo_data, train_demo, write_synthetic

    if folder is None:
        console.print("No folder given, so the data is synthetic: singing that this package makes up.")
        _claim(out, earlier)
        with console.status("Singing"):
            write_synthetic(out / "synthetic")
        data = demo_data(out / "synthetic", steps, seed)
    else:
        recordings = find_recordings(folder, missing_ok=True)
        _require_spared([path for _, path in recordings], earlier)
        console.print(f"Found {len(recordings)} recording{'s' * (len(recordings) > 1)} in {folder}.")
        data = demo_data(folder, steps, seed)
        _claim(out, earlier)  # only now that the recordings are known to be good

    first, last = train_demo(data, out, steps, seed, console)
    summary = {"format_version": FORMAT_VERSION, "first": first, "last": last}
    write_text(out / "summary.json", json.dumps(summary, indent=2) + "\n")
    _report(console, first, last, out, synthetic=folder is None)


def _earlier_run(out: Path, overwrite: bool) -> list[Path]:
    """What this run will replace, if it may."""
    earlier = [out / name for name in _PRODUCTS if (out / name).exists()]
    if earlier and not (out / _MARKER).exists():
        raise UsageError(f"{earlier[0]} exists and is not from an earlier demo. Choose another --out.")
    if earlier and not overwrite:
        raise UsageError(f"{out} holds an earlier run. Choose another --out, or pass --overwrite.")
    return earlier


def _require_spared(recordings: list[Path], earlier: list[Path]) -> None:
    doomed = {path.resolve() for path in earlier}
    for recording in recordings:
        if doomed.intersection(recording.resolve().parents):
            raise UsageError(f"{recording} is an input and would be overwritten. Choose another --out.")


def _claim(out: Path, earlier: list[Path]) -> None:
    out.mkdir(parents=True, exist_ok=True)
    (out / _MARKER).touch()
    for path in earlier:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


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
        "  This generator is given the pitch: training finds the voice, and must not lose the tune.\n",
        style="dim",
    )

    generated, reference, logs, checkpoint, report = (
        shlex.quote(str(out / name)) for name in ("generated", "reference", "logs", "vocoder.ckpt", "report")
    )
    for label, text in {
        "Listen": f"{generated}, against the originals in {reference}",
        "Watch it learn": f"tensorboard --logdir {logs}",
        "Score it fully": f"lightning-vocal evaluate {generated} {reference} --out {report}",
        "Sing through it": f"lightning-vocal vocode {checkpoint} SONG.wav --out sung --semitones 3",
    }.items():
        console.print(f"{label:<17}", style="bold", end="")
        console.print(text)
