"""A recording, or an `.npz` file of mel and f0, through a generator and into a WAV file."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Literal, get_args

import torch
from torch import Tensor

from lightning_vocal.audio import F0_RANGE, AudioReader, Recording, Tracker, audio_writer, check_tracker
from lightning_vocal.errors import UsageError, require, require_choice
from lightning_vocal.files import require_writable
from lightning_vocal.vocoder.features import MelBase, MelLayout, open_recording, read_npz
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
    check_tracker(tracker, f0_range)
    require_choice("math", math, ("fp32", "bf16"))
    require_choice("mel_layout", mel_layout, (None, *get_args(MelLayout)))
    require_choice("mel_base", mel_base, (None, *get_args(MelBase)))
    source, target = source if isinstance(source, Recording) else Path(source), Path(target)
    path = source.path if isinstance(source, Recording) else source
    require(
        "target", str(target), not (target.exists() and target.samefile(path)), "another file than source"
    )
    require_writable(target.parent)
    spec, ratio, device = generator.mel_spec, 2 ** (semitones / 12), next(generator.parameters()).device
    slides_mel = semitones and not generator.arguments.get("pitch_controllable")

    def read_mel(frames: slice) -> Tensor:
        mel, pitch = features.read_mel(frames), features.f0[frames] * features.voiced[frames]
        return (transpose_mel(mel, pitch, ratio, spec) if slides_mel else mel)[None]

    with (
        nullcontext(read_npz(path, generator, mel_layout, mel_base))
        if path.suffix.lower() == ".npz"
        else open_recording(source, generator, f0_range, tracker) as features,
        audio_writer(target, spec.sample_rate, features.samples) as write,
        torch.autocast(device.type, torch.bfloat16) if math == "bf16" else nullcontext(),
    ):
        left = features.samples
        for chunk in generator.stream(read_mel, features.f0[None] * ratio):
            audio = chunk[0, 0, :left].cpu()
            if not audio.isfinite().all():
                raise UsageError(f"The vocoder gave NaN or infinity for {source}.")
            write(audio)
            left -= len(audio)
            if progress is not None:
                progress(len(audio) / features.samples)


def is_first_release_output(target: Path, source: Recording, generator: Generator) -> bool:
    """Whether `target` is as release 0.1.0, which kept no record of its files, wrote it for `source`.

    That is libsndfile's mono float WAV with no tags, at the generator's rate and of just the right length.
    """
    import soundfile

    rate = generator.mel_spec.sample_rate
    try:
        info = soundfile.info(target)
        if source.path.suffix.lower() == ".npz":
            samples = read_npz(source.path, generator, base="e").samples
        else:
            with AudioReader(source, rate) as reader:
                samples = reader.samples
    except (soundfile.LibsndfileError, UsageError):
        return False
    layout = info.format, info.subtype, info.channels, info.samplerate, info.frames, target.stat().st_size
    return layout == ("WAV", "FLOAT", 1, rate, samples, 80 + 4 * samples)
