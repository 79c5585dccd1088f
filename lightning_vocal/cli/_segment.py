"""`lightning-vocal segment`: the sung phrases of long recordings, as RTTM and as clips."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_vocal._files import atomic_path
from lightning_vocal.cli._options import add_device, add_out, choose_device

if TYPE_CHECKING:
    from lightning_vocal.audio._sources import Recording
    from lightning_vocal.inference._phrases import Phrase

_CLIP_NAME = re.compile(r"\d{8}-\d{8}(-overlap)?\.wav")


def main(argv: Sequence[str]) -> None:
    args = _parse(argv)

    from rich.console import Console
    from rich.progress import track

    from lightning_vocal.audio import load_audio
    from lightning_vocal.audio._names import safe_path
    from lightning_vocal.audio._sources import find_recordings
    from lightning_vocal.inference import Segmenter
    from lightning_vocal.inference._phrases import count_voices, find_phrases
    from lightning_vocal.inference._segmenter import DEFAULT_SOURCE
    from lightning_vocal.inference._windows import SAMPLE_RATE, step_samples

    step_samples(args.step)
    recordings = find_recordings(args.paths)
    _check_out(args.out, recordings, args.overwrite)
    # Short recordings each have a length of their own, so graphs would be captured and never replayed.
    segmenter = Segmenter.from_pretrained(
        args.weights or DEFAULT_SOURCE, device=choose_device(args.device), math=args.math, cuda_graph=False
    )
    limits = {name: getattr(args, name) for name in ("min_seconds", "max_seconds", "min_pause")}
    console, found, failures = Console(stderr=True), [], []
    for name, path in track(
        recordings, "Segmenting", console=console, transient=True, disable=not console.is_terminal
    ):
        try:
            audio, _ = load_audio(path, SAMPLE_RATE)
        except (ValueError, OSError) as error:
            failures.append(str(error))
            continue
        phrases = find_phrases(count_voices(segmenter, audio, args.step), audio, **limits)
        for stale in _clips_in(_clip_folder(args.out, name)):
            stale.unlink()
        if args.clips:
            _write_clips(_clip_folder(args.out, name), path, phrases)
        with atomic_path(safe_path(args.out, name, ".rttm")) as temporary:
            temporary.write_text(_rttm(name, phrases), encoding="utf-8", errors="backslashreplace")
        found += phrases
        if not phrases:
            console.print(f"No phrase in {path}.", markup=False, highlight=False)

    if done := len(recordings) - len(failures):
        print(
            f"Recordings: {done}. Phrases: {len(found)}, {sum(p.end - p.start for p in found):.1f} s in all; "
            f"with two voices: {sum(bool(p.overlaps) for p in found)}. Written to {args.out}."
        )
    if failures:
        raise ValueError("\n  ".join([f"{len(failures)} of {len(recordings)} could not be read:", *failures]))


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="lightning-vocal segment",
        description="Find the sung phrases of recordings, and write them as DIR/<name>.rttm.",
    )
    add = parser.add_argument
    add("paths", metavar="PATH", nargs="+", help="files, folders, file lists or wav.scp")
    add_out(parser)
    add("--clips", action="store_true", help="also cut the phrases into DIR/clips/<name>/")
    for flag, default, meaning in [
        ("--min-seconds", 0.5, "drop shorter phrases"),
        ("--max-seconds", 15.0, "cut longer phrases where they are quietest"),
        ("--min-pause", 0.25, "a shorter pause does not end a phrase"),
        ("--step", 1.0, "between the model's 10 s windows; larger is faster"),
    ]:
        add(flag, metavar="S", type=float, default=default, help=f"{meaning} (default: {default:g} s)")
    add(
        "--weights",
        metavar="SOURCE",
        help="a hub name, file or folder (default: segmentation-3.0 from the hub)",
    )
    add("--math", choices=["fp32", "tf32", "fp16"], default="fp32", help="(default: fp32)")
    add_device(parser)
    add("--overwrite", action="store_true", help="replace earlier output, but never an input")
    args = parser.parse_args(argv)
    if not (args.min_seconds >= 0 and args.min_pause >= 0):
        parser.error("--min-seconds and --min-pause cannot be negative")
    if not max(0.1, 2 * args.min_seconds) <= args.max_seconds <= 86_400:
        parser.error("--max-seconds must be from 0.1 to 86400, and at least twice --min-seconds")
    return args


def _check_out(out: Path, recordings: Sequence["Recording"], overwrite: bool) -> None:
    from lightning_vocal.audio._names import safe_path

    for name, path in recordings:
        if path.resolve().is_relative_to((out / "clips").resolve()):
            raise ValueError(f"{path} is an input, and lies where clips are written. Choose another --out.")
        earlier = [safe_path(out, name, ".rttm"), *_clips_in(_clip_folder(out, name))]
        if not overwrite and (existing := next(filter(Path.exists, earlier), None)):
            raise FileExistsError(f"{existing} exists. Choose another --out, or pass --overwrite.")


def _rttm(name: str, phrases: Sequence["Phrase"]) -> str:
    """Fields are separated by spaces, so the name's become underscores."""
    file = re.sub(r"\s", "_", name)
    return "".join(
        f"SPEAKER {file} 1 {start:.3f} {end - start:.3f} <NA> <NA> {label} <NA> <NA>\n"
        for phrase in phrases
        for label, spans in [("voice", [phrase[:2]]), ("overlap", phrase.overlaps)]
        for start, end in spans
    )


def _clip_folder(out: Path, name: str) -> Path:
    from lightning_vocal.audio._names import safe_path

    return safe_path(out / "clips", f"{name}/clip", "").parent


def _clips_in(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*.wav") if _CLIP_NAME.fullmatch(path.name)]


def _write_clips(folder: Path, recording: Path, phrases: Sequence["Phrase"]) -> None:
    """Mono at the recording's own rate, in one pass, because seeking is not exact in lossy formats."""
    import torch

    from lightning_vocal.audio._io import open_audio, read_mono, save_audio

    with open_audio(recording) as file:
        position, rate = 0, file.samplerate
        for start, end, overlaps in phrases:
            first, last = round(start * rate), round(end * rate)
            for skipped in range(position, first, rate):
                read_mono(file, min(rate, first - skipped))
            name = f"{round(start * 1000):08d}-{round(end * 1000):08d}{'-overlap' if overlaps else ''}.wav"
            save_audio(folder / name, torch.from_numpy(read_mono(file, last - first)), rate)
            position = last
