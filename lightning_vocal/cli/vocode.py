"""`lightning-vocal vocode`: recordings, or mel and f0, through a vocoder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from rich.console import Console
from rich.progress import Progress

from lightning_vocal.cli.arguments import check_flag, check_folder, choose_device
from lightning_vocal.errors import UsageError

_MAX_SEMITONES = 24


def vocode(
    model: str,
    paths: Sequence[str],
    *,
    out: Path,
    semitones: float = 0.0,
    device: str | None = None,
    seed: int = 0,
    no_noise: bool = False,
    mel_layout: Literal["bins-first", "frames-first"] | None = None,
    overwrite: bool = False,
) -> None:
    """Resynthesize recordings, or .npz files of `mel` and `f0` (Hz), as OUT/<name>.wav.

    Args:
        model: A checkpoint, an export or an openvpi folder.
        paths: Files, folders, file lists or wav.scp.
        out: The folder to write to.
        semitones: Transpose up or down.
        device: Such as cpu or cuda:1. By default, a CUDA device if there is one.
        seed: The seed of the source's noise.
        no_noise: Zero the source's noise and random phases.
        mel_layout: The order of an .npz mel's axes. By default, its shape tells.
        overwrite: Replace earlier output, but never an input.
    """
    check_folder(out)
    check_flag(
        abs(semitones) <= _MAX_SEMITONES, f"--semitones must be from -{_MAX_SEMITONES} to {_MAX_SEMITONES}"
    )

    import torch

    from lightning_vocal.vocoder import load_vocoder, vocode_file

    jobs = _plan(paths, out, overwrite)
    generator = load_vocoder(model).to(choose_device(device))
    generator.stochastic = not no_noise
    console, failures = Console(stderr=True), []
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Vocoding", total=len(jobs))
        for source, target in jobs:
            torch.manual_seed(seed)  # for each file, so that it sounds the same alone or among others
            try:
                vocode_file(
                    generator, source, target, semitones, mel_layout, lambda share: bar.advance(task, share)
                )
            except (UsageError, OSError) as error:
                failures.append(str(error))
                bar.advance(task)

    if written := len(jobs) - len(failures):
        print(f"Wrote {written} {'file' if written == 1 else 'files'} to {out}.")
    if failures:
        raise UsageError("\n  ".join([f"{len(failures)} of {len(jobs)} failed:", *failures]))


def _plan(paths: Sequence[str], out: Path, overwrite: bool) -> list[tuple[Path, Path]]:
    """Each input with its output, once it is known that no output would replace what it must not."""
    from lightning_vocal.audio import AUDIO_SUFFIXES, find_recordings
    from lightning_vocal.files import safe_path

    recordings = find_recordings(paths, suffixes=(*AUDIO_SUFFIXES, ".npz"))
    jobs = [(path, safe_path(out, name, ".wav")) for name, path in recordings]
    inputs = {_identity(source) for source, _ in jobs}
    existing = [target for _, target in jobs if target.exists()]
    for target in existing:
        if _identity(target) in inputs:
            raise UsageError(f"{target} is an input and would be overwritten. Choose another --out.")
    if existing and not overwrite:
        raise FileExistsError(f"{existing[0]} exists. Choose another --out, or pass --overwrite.")
    return jobs


def _identity(path: Path) -> tuple[int, int]:
    """The same for one file under any link or, where the file system ignores it, any letter case."""
    status = path.stat()
    return status.st_dev, status.st_ino
