"""`lightning-vocal demo`: train a small vocoder, and say how well it sings and where to listen."""

import argparse
import json
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_vocal._files import atomic_path
from lightning_vocal.cli._options import add_out

if TYPE_CHECKING:
    from rich.console import Console

FORMAT_VERSION = 1
_MARKER = ".lightning-vocal-demo"  # --overwrite deletes only in a folder that has it
_PRODUCTS = ("summary.json", "vocoder.ckpt", "generated", "reference", "logs", "synthetic")
_ROWS = {
    "val/mel_l1": ("Mel distance", "lower", ".2f"),
    "val/mcd": ("Mel-cepstral distortion, dB", "lower", ".1f"),
    "val/mstft": ("Multi-resolution STFT distance", "lower", ".2f"),
    "val/pitch_accuracy": ("Pitch within 50 cents", "higher", ".1%"),
}


def main(argv: Sequence[str]) -> None:
    args = _parse(argv)
    out = args.out
    earlier = _earlier_run(out, args.overwrite)

    from rich.console import Console

    console = Console(markup=False, highlight=False, soft_wrap=True)
    with console.status("Loading PyTorch"):
        from lightning_vocal.audio._sources import find_recordings
        from lightning_vocal.cli import _demo_training as training

    if args.folder is None:
        console.print("No folder given, so the data is synthetic: singing that this package makes up.")
        _claim(out, earlier)
        with console.status("Singing"):
            training.write_synthetic(out / "synthetic")
        data = training.open_data(out / "synthetic", args.steps, args.seed)
    else:
        recordings = find_recordings(args.folder, missing_ok=True)
        _require_spared([path for _, path in recordings], earlier)
        console.print(f"Found {len(recordings)} recording{'s' * (len(recordings) > 1)} in {args.folder}.")
        data = training.open_data(args.folder, args.steps, args.seed)
        _claim(out, earlier)  # only now that the recordings are known to be good

    first, last = training.train(data, out, args.steps, args.seed, console)
    with atomic_path(out / "summary.json") as temporary:
        summary = {"format_version": FORMAT_VERSION, "first": first, "last": last}
        temporary.write_text(json.dumps(summary, indent=2) + "\n")
    _report(console, first, last, out, synthetic=args.folder is None)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="lightning-vocal demo",
        description="Train a small GAN vocoder for a few minutes, then score it on held-out clips.",
    )
    parser.add_argument(
        "folder",
        metavar="FOLDER",
        nargs="?",
        help="recordings of solo singing, or a list (default: synthetic)",
    )
    add_out(parser, "where to write the run")
    parser.add_argument("--steps", metavar="N", type=int, default=400, help="batches (default: %(default)s)")
    parser.add_argument(
        "--seed", metavar="N", type=int, default=0, help="of the weights and crops (default: 0)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier demo in DIR")
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if not 0 <= args.seed < 2**32:
        parser.error(f"--seed must be from 0 to {2**32 - 1}")
    return args


def _earlier_run(out: Path, overwrite: bool) -> list[Path]:
    """What this run will replace, if it may."""
    earlier = [out / name for name in _PRODUCTS if (out / name).exists()]
    if earlier and not (out / _MARKER).exists():
        raise FileExistsError(f"{earlier[0]} exists and is not from an earlier demo. Choose another --out.")
    if earlier and not overwrite:
        raise FileExistsError(f"{out} holds an earlier run. Choose another --out, or pass --overwrite.")
    return earlier


def _require_spared(recordings: list[Path], earlier: list[Path]) -> None:
    doomed = {path.resolve() for path in earlier}
    for recording in recordings:
        if doomed.intersection(recording.resolve().parents):
            raise ValueError(f"{recording} is an input and would be overwritten. Choose another --out.")


def _claim(out: Path, earlier: list[Path]) -> None:
    out.mkdir(parents=True, exist_ok=True)
    (out / _MARKER).touch()
    for path in earlier:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def _report(
    console: "Console", first: dict[str, float], last: dict[str, float], out: Path, *, synthetic: bool
) -> None:
    from rich import box
    from rich.table import Column, Table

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
