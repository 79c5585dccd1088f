"""`lightning-vocal segment`: the sung phrases of long recordings, as RTTM and as clips."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from rich.console import Console
from rich.progress import track

from lightning_vocal.cli.arguments import check_flag, check_folder, choose_device, pitch_options
from lightning_vocal.cli.messages import Failures


def segment(
    paths: Sequence[str],
    *,
    out: Path,
    clips: bool = False,
    min_seconds: float = 0.5,
    max_seconds: float = 15.0,
    min_pause: float = 0.25,
    step: float = 1.0,
    f0_range: tuple[float, float] | None = None,
    tracker: Literal["builtin", "swift-f0"] = "builtin",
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
        f0_range: The lowest and highest pitch to look for, in Hz. Default: 50 2200.
        tracker: The pitch tracker; swift-f0 needs the `pitch` extra.
        weights: A hub name, file or folder. By default, segmentation-3.0 from the hub.
        math: The precision of the model's arithmetic.
        device: Such as cpu or cuda:1. By default, a CUDA device if there is one.
        overwrite: Replace this command's earlier output, but never an input or any other file.
    """
    check_folder(out)
    check_flag(min_seconds >= 0 and min_pause >= 0, "--min-seconds and --min-pause cannot be negative")
    check_flag(
        max(0.1, 2 * min_seconds) <= max_seconds <= 86_400,
        "--max-seconds must be from 0.1 to 86400, and at least twice --min-seconds",
    )

    from lightning_vocal.audio import find_recordings
    from lightning_vocal.inference import (
        SEGMENTER_SOURCE,
        Phrase,
        Segmenter,
        check_phrase_files,
        find_phrases,
        step_samples,
        write_phrase_files,
    )

    step_samples(step)
    tracking = pitch_options(tracker, f0_range)
    recordings = find_recordings(paths)
    outputs = check_phrase_files(out, recordings, clips, overwrite)
    # Short recordings each have a length of their own, so graphs would be captured and never replayed.
    segmenter = Segmenter.from_pretrained(
        weights or SEGMENTER_SOURCE, device=choose_device(device), math=math, cuda_graph=False
    )
    limits: dict[str, Any] = {"min_seconds": min_seconds, "max_seconds": max_seconds, "min_pause": min_pause}
    console, failures, found = Console(stderr=True), Failures(), list[Phrase]()
    for recording in track(
        recordings, "Segmenting", console=console, transient=True, disable=not console.is_terminal
    ):
        with failures.of(recording):
            phrases = find_phrases(recording, segmenter=segmenter, step_seconds=step, **limits, **tracking)
            write_phrase_files(outputs, recording, phrases, clips)
            found += phrases
            if not phrases:
                console.print(f"No phrase in {recording}.", markup=False, highlight=False)

    if done := len(recordings) - len(failures):
        print(
            f"Recordings: {done}. Phrases: {len(found)}, {sum(p.end - p.start for p in found):.1f} s in all; "
            f"with two voices: {sum(bool(p.overlaps) for p in found)}. Written to {out}."
        )
    failures.report(len(recordings))
