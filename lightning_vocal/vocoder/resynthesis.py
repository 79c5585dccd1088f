"""A recording, or an `.npz` file of mel and f0, through a generator and into a WAV file."""

from collections.abc import Callable
from pathlib import Path

from lightning_vocal.audio import save_audio
from lightning_vocal.vocoder.features import read_npz, read_recording
from lightning_vocal.vocoder.generators.base import Generator
from lightning_vocal.vocoder.transpose import transpose_mel


def vocode_file(
    generator: Generator,
    source: Path,
    target: Path,
    semitones: float = 0,
    mel_layout: str | None = None,
    progress: Callable[[float], None] | None = None,
) -> None:
    if source.suffix.lower() == ".npz":
        mel, f0, samples = read_npz(source, generator, mel_layout)
    else:
        mel, f0, samples = read_recording(source, generator)
    ratio = 2 ** (semitones / 12)
    if semitones and not generator.arguments.get("pitch_controllable"):
        mel = transpose_mel(mel, f0, ratio, generator.mel_spec)
    audio = generator.vocode(mel[None], f0[None] * ratio, progress=progress)
    save_audio(target, audio[0, 0, :samples], generator.mel_spec.sample_rate)
