"""`lightning-vocal segment`: the sung phrases of long recordings, as RTTM and as clips."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from rich.console import Console
from rich.progress import track

from lightning_vocal.cli.arguments import check_flag, check_folder, choose_device
from lightning_vocal.errors import UsageError
from lightning_vocal.files import safe_path, write_text


def segment(
    paths: Sequence[str],
    *,
    out: Path,
    clips: bool = False,
    min_seconds: float = 0.5,
    max_seconds: float = 15.0,
    min_pause: float = 0.25,
    step: float = 1.0,
    weights: str | None = None,
    math: Literal["fp32", "tf32", "fp16"] = "fp32",
    device: str | None = None,
    overwrite: bool = False,
) -> None:
    """Find the sung phrases of recordings, and write them as OUT/<name>.rttm.

    Args:
        paths: Files, folders, file lists or wav.scp.
        out: The folder to write to.
        clips: Also cut the phrases into OUT/clips/<name>/.
        min_seconds: Drop shorter phrases.
        max_seconds: Cut longer phrases where they are quietest.
        min_pause: A pause of fewer seconds does not end a phrase.
        step: Seconds between the model's 10 s windows; larger is faster.
        weights: A hub name, file or folder. By default, segmentation-3.0 from the hub.
        math: The precision of the model's arithmetic.
        device: Such as cpu or cuda:1. By default, a CUDA device if there is one.
        overwrite: Replace earlier output, but never an input.
    """
    check_folder(out)
    check_flag(min_seconds >= 0 and min_pause >= 0, "--min-seconds and --min-pause cannot be negative")
    check_flag(
        max(0.1, 2 * min_seconds) <= max_seconds <= 86_400,
        "--max-seconds must be from 0.1 to 86400, and at least twice --min-seconds",
    )

    from lightning_vocal.audio import find_recordings, load_audio
    from lightning_vocal.inference import (
        SAMPLE_RATE,
        SEGMENTER_SOURCE,
        Segmenter,
        clips_in,
        count_voices,
        find_phrases,
        rttm_text,
        step_samples,
        write_clips,
    )

    step_samples(step)
    recordings = find_recordings(paths)
    for name, path in recordings:
        if path.resolve().is_relative_to((out / "clips").resolve()):
            raise UsageError(f"{path} is an input, and lies where clips are written. Choose another --out.")
        earlier = [safe_path(out, name, ".rttm"), *clips_in(_clip_folder(out, name))]
        if not overwrite and (existing := next(filter(Path.exists, earlier), None)):
            raise UsageError(f"{existing} exists. Choose another --out, or pass --overwrite.")
    # Short recordings each have a length of their own, so graphs would be captured and never replayed.
    segmenter = Segmenter.from_pretrained(
        weights or SEGMENTER_SOURCE, device=choose_device(device), math=math, cuda_graph=False
    )
    limits = {"min_seconds": min_seconds, "max_seconds": max_seconds, "min_pause": min_pause}
    console, found, failures = Console(stderr=True), [], []
    for name, path in track(
        recordings, "Segmenting", console=console, transient=True, disable=not console.is_terminal
    ):
        try:
            audio, _ = load_audio(path, SAMPLE_RATE)
        except (UsageError, OSError) as error:
            failures.append(str(error))
            continue
        phrases = find_phrases(count_voices(segmenter, audio, step), audio, **limits)
        for stale in clips_in(_clip_folder(out, name)):
            stale.unlink()
        if clips:
            write_clips(_clip_folder(out, name), path, phrases)
        write_text(safe_path(out, name, ".rttm"), rttm_text(name, phrases))
        found += phrases
        if not phrases:
            console.print(f"No phrase in {path}.", markup=False, highlight=False)

    if done := len(recordings) - len(failures):
        print(
            f"Recordings: {done}. Phrases: {len(found)}, {sum(p.end - p.start for p in found):.1f} s in all; "
            f"with two voices: {sum(bool(p.overlaps) for p in found)}. Written to {out}."
        )
    if failures:
        raise UsageError("\n  ".join([f"{len(failures)} of {len(recordings)} could not be read:", *failures]))


def _clip_folder(out: Path, name: str) -> Path:
    return safe_path(out / "clips", f"{name}/clip", "").parent
