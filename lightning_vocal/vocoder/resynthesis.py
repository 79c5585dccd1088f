"""A recording, or an `.npz` file of mel and f0, through a generator and into a WAV file."""

import os
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Literal, get_args

import torch
from torch import Tensor

from lightning_vocal.audio import F0_RANGE, PitchTracker, Recording, Tracker, audio_writer
from lightning_vocal.errors import UsageError, require, require_choice
from lightning_vocal.files import require_writable
from lightning_vocal.vocoder.features import MelBase, MelLayout, open_npz, open_recording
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
        source: A recording, or an `.npz` file of `mel` and `f0`.
        target: The WAV file to write or replace. It appears only when it is complete.
        semitones: Transpose up or down.
        f0_range: The lowest and highest pitch to look for in a recording, in Hz.
        tracker: The pitch tracker for a recording, as for `estimate_pitch`.
        mel_layout: The order of an `.npz` mel's axes. By default, its shape tells.
        mel_base: The base of an `.npz` mel's logarithm. By default, the generator's own.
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

    def read_mel(frames: slice) -> Tensor:
        mel, pitch = features.read_mel(frames), features.f0[frames] * features.voiced[frames]
        return (transpose_mel(mel, pitch, ratio, spec) if slides_mel else mel)[None]

    with (
        nullcontext(open_npz(path, generator, mel_layout, mel_base))
        if path.suffix.lower() == ".npz"
        else open_recording(source, generator, pitch_tracker) as features,
        audio_writer(target, spec.sample_rate, features.samples) as write,
        torch.autocast(device.type, torch.bfloat16) if math == "bf16" else nullcontext(),
    ):
        left, peak = features.samples, 0.0
        for chunk in generator.stream(read_mel, features.f0[None] * ratio):
            audio = chunk[0, 0, :left].cpu()
            if not audio.isfinite().all():
                raise UsageError(f"The vocoder gave NaN or infinity for {source}.")
            write(audio)
            left, peak = left - len(audio), max(peak, audio.abs().max().item() if len(audio) else 0)
            if progress is not None:
                progress(len(audio) / features.samples)
    if peak > 1:
        warnings.warn(
            f"Vocoded, {source} peaks at {peak:.2f} times full scale. The file holds that, but it will clip "
            "when it is played or converted, so turn it down.",
            stacklevel=2,
        )
