"""A generator's input, from a recording or from an `.npz` file."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_vocal.audio import fill_unvoiced, frame_pitch, load_audio
from lightning_vocal.errors import UsageError
from lightning_vocal.vocoder.generators.base import Generator

_MIN_HERTZ = 20


def read_recording(path: Path, generator: Generator) -> tuple[Tensor, Tensor, int]:
    """The mel `(bins, frames)` and f0 `(frames,)` that cover a recording, and its length in samples."""
    spec = generator.mel_spec
    audio, _ = load_audio(path, spec.sample_rate)
    samples = len(audio)
    audio = F.pad(audio, (0, spec.hop_length - samples % spec.hop_length))
    f0 = frame_pitch(audio, spec)
    return spec(audio), fill_unvoiced(f0) if generator.continuous_f0 else f0, samples


def read_npz(path: Path, generator: Generator, layout: str | None = None) -> tuple[Tensor, Tensor, int]:
    """The `mel` `(bins, frames)` and `f0` `(frames,)` in a file, and the samples that they stand for.

    `layout` is "bins-first" or "frames-first"; by default the mel's shape tells.
    """
    try:
        with np.load(path, allow_pickle=False) as file:
            names = file.files
            arrays = {key: file[key].astype(np.float32) for key in ("mel", "f0", "uv") if key in names}
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error):
        raise UsageError(f"{path} is not an .npz file of numeric arrays.") from None
    if "mel" not in arrays or "f0" not in arrays:
        raise UsageError(f"{path} must hold `mel` and `f0`, but holds {', '.join(names) or 'nothing'}.")
    spec, f0 = generator.mel_spec, torch.from_numpy(arrays["f0"]).flatten()
    mel = torch.from_numpy(arrays["mel"])
    mel = mel[0] if mel.ndim == 3 and len(mel) == 1 else mel

    shapes = {"bins-first": (spec.n_mels, len(f0)), "frames-first": (len(f0), spec.n_mels)}
    allowed = {name: shape for name, shape in shapes.items() if layout in (None, name)}
    fitting = [name for name, shape in allowed.items() if mel.shape == shape]
    if not fitting or not len(f0):
        raise UsageError(
            f"{path} has a mel of {tuple(mel.shape)}. With this vocoder's {spec.n_mels} bins and the file's "
            f"{len(f0)} frames of f0, it must be {' or '.join(map(str, allowed.values()))} and not empty."
        )
    if len(fitting) > 1:
        raise UsageError(f"{path} has as many frames as bins. Say which come first with --mel-layout.")
    if not mel.isfinite().all():
        raise UsageError(f"{path} has NaN or infinity in its mel.")

    f0 = f0.where(~f0.isnan(), 0)  # librosa's way to say unvoiced
    if f0.min() < 0 or 0 < f0.max() < _MIN_HERTZ or f0.max() > spec.sample_rate / 2:
        raise UsageError(
            f"{path} has an f0 from {f0.min():g} to {f0.max():g}. It must be in Hz, 0 if unvoiced."
        )
    if "uv" in arrays and arrays["uv"].size == len(f0) and not generator.continuous_f0:
        f0 = f0.where(torch.from_numpy(arrays["uv"]).flatten() == 0, 0)  # openvpi's files mark it apart
    return mel if fitting == ["bins-first"] else mel.T, f0, len(f0) * spec.hop_length
