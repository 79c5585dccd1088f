"""Reading a mel spectrogram and a pitch curve from an `.npz` file."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_vocal.errors import UsageError

_MIN_HERTZ = 20
_OTHER_NAMES = {"mel": r"(\w*_|log)?mel(s|_?spec\w*|_\w+)?|spec", "f0": r"\w*f0\w*|pitch", "uv": "uv"}


class StoredFeatures(NamedTuple):
    """What an `.npz` file holds. A tensor is None if the file lacks it."""

    mel: Tensor | None  # finite, with its axes in the file's order
    f0: Tensor | None  # `(frames,)` in Hz
    voiced: Tensor | None  # `(frames,)`
    listing: str  # the names of all its arrays, for a message


def read_npz(path: Path, sample_rate: int) -> StoredFeatures:
    """Read and check the arrays `mel`, `f0` and `uv`, which marks the unvoiced frames of a filled curve."""
    try:
        with np.load(path, allow_pickle=False) as file:
            names = file.files
            mel, f0, unvoiced = (
                torch.from_numpy(file[key].astype(np.float32, copy=False)) if key in names else None
                for key in ("mel", "f0", "uv")
            )
    except (FileNotFoundError, PermissionError, MemoryError):
        raise
    except Exception:  # NumPy and zipfile raise whatever they run into
        raise UsageError(f"{path} is not an .npz file of numeric arrays.") from None
    for key, pattern in _OTHER_NAMES.items():
        if key not in names and (meant := [name for name in names if re.fullmatch(pattern, name.lower())]):
            raise UsageError(f"{path} has the array `{meant[0]}` and no `{key}`. Rename it, or leave it out.")
    return StoredFeatures(
        *checked_features(path, sample_rate, mel, f0, unvoiced), ", ".join(names) or "nothing"
    )


def checked_features(
    path: Path, sample_rate: int, mel: Tensor | None, f0: Tensor | None, unvoiced: Tensor | None = None
) -> tuple[Any, Any, Any]:
    """The mel and f0 of a file without their batch axis, and which frames are voiced. None stays None."""
    voiced = None
    if mel is not None:
        mel = mel[0] if mel.ndim == 3 and len(mel) == 1 else mel
        if mel.numel() and not (mel.amin() + mel.amax()).isfinite():
            raise UsageError(f"{path} has NaN or infinity in its mel.")
    if f0 is not None:
        f0 = f0.where(~f0.isnan(), 0).flatten()  # NaN is librosa's way to say unvoiced
        if len(f0) and (f0.min() < 0 or 0 < f0.max() < _MIN_HERTZ or f0.max() > sample_rate / 2):
            raise UsageError(
                f"{path} has an f0 from {f0.min():g} to {f0.max():g}. It must be in Hz, 0 if unvoiced."
            )
        if unvoiced is not None and unvoiced.numel() != len(f0):
            raise UsageError(f"{path} has {unvoiced.numel()} frames of uv and {len(f0)} of f0.")
        voiced = f0 > 0 if unvoiced is None else (f0 > 0) & (unvoiced.flatten() == 0)
    return mel, f0, voiced
