"""A recording, or a file of mel and f0, through a generator and into a WAV file."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Literal, get_args

import torch
from torch import Tensor

from lightning_vocal.audio import F0_RANGE, PitchTracker, Recording, Tracker, audio_writer
from lightning_vocal.errors import UsageError, require, require_choice
from lightning_vocal.files import require_writable
from lightning_vocal.vocoder.features import (
    SEGMENTS_SUFFIX,
    Features,
    MelBase,
    MelLayout,
    open_npz,
    open_recording,
    open_segments,
)
from lightning_vocal.vocoder.generators.base import Generator
from lightning_vocal.vocoder.transpose import transpose_mel


def vocode_file(
    generator: Generator,
    source: str | os.PathLike[str] | Recording,
    target: str | os.PathLike[str],
    *,
    semitones: float = 0.0,
    f0_range: tuple[float, float] = F0_RANGE,
    tracker: Tracker = None,
    mel_layout: MelLayout | None = None,
    mel_base: MelBase | None = None,
    math: Literal["fp32", "bf16"] = "fp32",
    progress: Callable[[float], None] | None = None,
) -> None:
    """Vocode one file from disk to disk, as `lightning-vocal vocode` does.

    Args:
        generator: It runs on the device that it is on.
        source: A recording, an `.npz` file of `mel` and `f0`, or DiffSinger's `.mel.pt`.
        target: The WAV file to write or replace. It appears only when it is complete.
        semitones: Transpose up or down.
        f0_range: The lowest and highest pitch to look for in a recording, in Hz.
        tracker: The pitch tracker for a recording, as for `estimate_pitch`.
        mel_layout: The order of an `.npz` mel's axes. By default, its shape tells.
        mel_base: The base of a stored mel's logarithm. By default, the generator's own.
        math: "bf16" runs the network's hidden layers in bfloat16.
        progress: Called after each chunk with that chunk's share of the whole.
    """
    pitch_tracker = PitchTracker(tracker, f0_range)
    require_choice("math", math, ("fp32", "bf16"))
    require_choice("mel_layout", mel_layout, (None, *get_args(MelLayout)))
    require_choice("mel_base", mel_base, (None, *get_args(MelBase)))
    source, target = source if isinstance(source, Recording) else Path(source), Path(target)
    path = source.path if isinstance(source, Recording) else source
    require(
        "target", str(target), not (target.exists() and target.samefile(path)), "another file than source"
    )
    require_writable(target.parent)
    spec, ratio = generator.mel_spec, 2 ** (semitones / 12)
    device = next(generator.parameters(), torch.empty(0)).device
    slides_mel = semitones and not generator.arguments.get("pitch_controllable")

    def sing(features: Features) -> Iterator[Tensor]:
        def read_mel(frames: slice) -> Tensor:
            mel, pitch = features.read_mel(frames), features.f0[frames] * features.voiced[frames]
            return (transpose_mel(mel, pitch, ratio, spec) if slides_mel else mel)[None]

        left = features.samples
        for chunk in generator.stream(read_mel, features.f0[None] * ratio):
            yield (audio := chunk[0, 0, :left].cpu())
            left -= len(audio)

    with ExitStack() as stack:
        if path.name.lower().endswith(SEGMENTS_SUFFIX):
            segments = open_segments(path, generator, mel_base)
        elif path.suffix.lower() == ".npz":
            segments = [open_npz(path, generator, mel_layout, mel_base)]
        else:
            segments = [stack.enter_context(open_recording(source, generator, pitch_tracker))]
        samples, peak = segments[-1].start + segments[-1].samples, 0.0
        write = stack.enter_context(audio_writer(target, spec.sample_rate, samples))
        stack.enter_context(torch.autocast(device.type, torch.bfloat16) if math == "bf16" else nullcontext())
        for audio in _placed(segments, sing) if segments[1:] or segments[0].start else sing(segments[0]):
            if not audio.isfinite().all():
                raise UsageError(f"The vocoder gave NaN or infinity for {source}.")
            write(audio)
            peak = max(peak, audio.abs().max().item() if len(audio) else 0)
            if progress is not None:
                progress(len(audio) / max(samples, 1))
    if peak > 1:
        warnings.warn(
            f"Vocoded, {source} peaks at {peak:.2f} times full scale. The file holds that, but it will clip "
            "when it is played or converted, so turn it down.",
            stacklevel=2,
        )


def _placed(segments: list[Features], sing: Callable[[Features], Iterator[Tensor]]) -> Iterator[Tensor]:
    """Each segment at its start, with silence in the gaps and a linear fade over each overlap."""
    held, held_from = torch.zeros(0), 0
    for segment in segments:
        start = max(segment.start, 0)
        audio, passed = torch.cat(list(sing(segment)))[start - segment.start :], start - held_from
        yield held[:passed]
        yield from torch.zeros(1).expand(max(passed - len(held), 0)).split(2**20)
        shared = len(held[passed:])
        audio[:shared] = torch.lerp(held[passed:], audio[:shared], torch.linspace(0, 1, shared))
        held, held_from = audio, start
    yield held
