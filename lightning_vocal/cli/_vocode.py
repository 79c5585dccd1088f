"""`lightning-vocal vocode`: recordings, or mel and f0, through a vocoder."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_vocal.cli._options import add_device, add_out, choose_device

if TYPE_CHECKING:
    from lightning_vocal.vocoder import Generator

_MAX_SEMITONES = 24


def main(argv: Sequence[str]) -> None:
    args = _parse(argv)

    from rich.console import Console
    from rich.progress import Progress

    from lightning_vocal.vocoder import load_vocoder

    jobs = _plan(args.paths, args.out, args.overwrite)
    generator = load_vocoder(args.model).to(choose_device(args.device))
    generator.stochastic = not args.no_noise
    console, failures = Console(stderr=True), []
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Vocoding", total=len(jobs))
        for source, target in jobs:
            try:
                _vocode(generator, source, target, args, lambda share: bar.advance(task, share))
            except (ValueError, OSError) as error:
                failures.append(str(error))
                bar.advance(task)

    if written := len(jobs) - len(failures):
        print(f"Wrote {written} {'file' if written == 1 else 'files'} to {args.out}.")
    if failures:
        raise ValueError("\n  ".join([f"{len(failures)} of {len(jobs)} failed:", *failures]))


def _vocode(
    generator: "Generator",
    source: Path,
    target: Path,
    args: argparse.Namespace,
    progress: Callable[[float], None],
) -> None:
    import torch

    from lightning_vocal.audio._io import save_audio
    from lightning_vocal.vocoder._features import read_npz, read_recording
    from lightning_vocal.vocoder._transpose import transpose_mel

    if source.suffix.lower() == ".npz":
        mel, f0, samples = read_npz(source, generator, args.mel_layout)
    else:
        mel, f0, samples = read_recording(source, generator)
    ratio = 2 ** (args.semitones / 12)
    if args.semitones and not generator.arguments.get("pitch_controllable"):
        mel = transpose_mel(mel, f0, ratio, generator.mel_spec)
    torch.manual_seed(args.seed)  # for each file, so that it sounds the same alone or among others
    audio = generator.vocode(mel[None], f0[None] * ratio, progress=progress)
    save_audio(target, audio[0, 0, :samples], generator.mel_spec.sample_rate)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="lightning-vocal vocode",
        description="Resynthesize recordings, or .npz files of `mel` and `f0` (Hz), as DIR/<name>.wav.",
    )
    parser.add_argument("model", metavar="MODEL", help="a checkpoint, an export or an openvpi folder")
    parser.add_argument("paths", metavar="PATH", nargs="+", help="files, folders, file lists or wav.scp")
    add_out(parser)
    parser.add_argument("--semitones", metavar="N", type=float, default=0, help="transpose up or down")
    add_device(parser)
    parser.add_argument("--seed", metavar="N", type=int, default=0, help="of the source's noise (default: 0)")
    parser.add_argument("--no-noise", action="store_true", help="zero the source's noise and random phases")
    parser.add_argument(
        "--mel-layout",
        choices=["bins-first", "frames-first"],
        help="the order of an .npz mel's axes (default: told from its shape)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace earlier output, but never an input")
    args = parser.parse_args(argv)
    if not abs(args.semitones) <= _MAX_SEMITONES:
        parser.error(f"--semitones must be from -{_MAX_SEMITONES} to {_MAX_SEMITONES}")
    return args


def _plan(paths: Sequence[str], out: Path, overwrite: bool) -> list[tuple[Path, Path]]:
    """Each input with its output, once it is known that no output would replace what it must not."""
    from lightning_vocal.audio._names import safe_path
    from lightning_vocal.audio._sources import AUDIO_SUFFIXES, find_recordings

    recordings = find_recordings(paths, suffixes=(*AUDIO_SUFFIXES, ".npz"))
    jobs = [(path, safe_path(out, name, ".wav")) for name, path in recordings]
    inputs = {_identity(source) for source, _ in jobs}
    existing = [target for _, target in jobs if target.exists()]
    for target in existing:
        if _identity(target) in inputs:
            raise ValueError(f"{target} is an input and would be overwritten. Choose another --out.")
    if existing and not overwrite:
        raise FileExistsError(f"{existing[0]} exists. Choose another --out, or pass --overwrite.")
    return jobs


def _identity(path: Path) -> tuple[int, int]:
    """The same for one file under any link or, where the file system ignores it, any letter case."""
    status = path.stat()
    return status.st_dev, status.st_ino
