"""A user's own mel or f0 for a recording, checked against the recording before it is trained on."""

import math
import zipfile
import zlib
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_vocal.audio import MelSpec, Recording, load_excerpt
from lightning_vocal.errors import UsageError

_FRAME_SLACK = 2  # tools differ in how they frame a recording's end
_COMPARED_FRAMES = 2048
_MIN_HERTZ = 20
_SCALES = {
    "a natural logarithm": 1.0,
    "a logarithm of base 10": math.log(10),
    "in decibels": math.log(10) / 20,
}


def read_features(
    path: Path, audio: Recording, frames: int, spec: MelSpec
) -> tuple[dict[str, Tensor], float]:
    """Read an .npz file that goes with `audio`.

    Returns:
        Whichever it has of `mel` `(frames, bins)` and `f0` `(frames,)`, and the mel's mean distance from that
        of the audio, in natural-log units.
    """
    try:
        with np.load(path, allow_pickle=False) as file:
            names = file.files
            arrays = {key: file[key].astype(np.float32) for key in ("mel", "f0", "uv") if key in names}
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error):
        raise UsageError(f"{path} is not an .npz file of numeric arrays.") from None
    given = {key: torch.from_numpy(array) for key, array in arrays.items()}
    features, distance = {}, 0.0
    if "mel" in given:
        features["mel"], distance = _mel(given["mel"], path, audio, frames, spec)
    if "f0" in given:
        features["f0"] = _f0(given["f0"].flatten(), given.get("uv"), path, frames, spec)
    if not features:
        raise UsageError(f"{path} must hold `mel`, `f0` or both, but holds {', '.join(names) or 'nothing'}.")
    return features, distance


def _f0(f0: Tensor, unvoiced: Tensor | None, path: Path, frames: int, spec: MelSpec) -> Tensor:
    if not len(f0) or abs(len(f0) - frames) > _FRAME_SLACK:
        raise UsageError(f"{path} has {len(f0)} frames of f0, but {_expected(frames, spec)}.")
    f0 = f0.where(~f0.isnan(), 0)  # librosa's way to say unvoiced
    if f0.min() < 0 or 0 < f0.max() < _MIN_HERTZ or f0.max() > spec.sample_rate / 2:
        raise UsageError(
            f"{path} has an f0 from {f0.min():g} to {f0.max():g}. It must be in Hz, 0 if unvoiced."
        )
    if unvoiced is not None:  # openvpi's files fill the curve, and mark those frames apart
        if unvoiced.numel() != len(f0):
            raise UsageError(f"{path} has {unvoiced.numel()} frames of uv and {len(f0)} of f0.")
        f0 = f0.where(unvoiced.flatten() == 0, 0)
    return F.pad(f0, (0, frames - len(f0)))


def _mel(mel: Tensor, path: Path, audio: Recording, frames: int, spec: MelSpec) -> tuple[Tensor, float]:
    mel = mel[0] if mel.ndim == 3 and len(mel) == 1 else mel
    layouts = [
        F.pad(each[None], (0, frames - each.shape[1]), "replicate")[0]
        for each in ((mel, mel.T) if mel.ndim == 2 and mel.numel() else ())
        if len(each) == spec.n_mels and abs(each.shape[1] - frames) <= _FRAME_SLACK
    ]
    if not layouts:
        raise UsageError(
            f"{path} has a mel of {tuple(mel.shape)}, but {_expected(frames, spec)} and {spec.n_mels} bins."
        )
    if not mel.isfinite().all():
        raise UsageError(f"{path} has NaN or infinity in its mel.")

    count = min(frames, _COMPARED_FRAMES)
    start, unit = (frames - count) // 2, 1.0 if spec.log_base == "e" else math.log(10)
    ours = unit * spec(
        load_excerpt(audio, spec.sample_rate, start * spec.hop_length, count * spec.hop_length)
    )

    def distance(given: Tensor, scale: float) -> float:
        return float(
            (given[:, start : start + count] * scale).clamp(min=math.log(spec.floor)).sub(ours).abs().mean()
        )

    mel = min(layouts, key=lambda each: min(distance(each, scale) for scale in _SCALES.values()))
    for kind, scale in _SCALES.items():
        if distance(mel, scale) < distance(mel, unit) / 4:
            raise UsageError(
                f"{path} has a mel that is {kind}, but mel_spec.log_base is {spec.log_base!r}. "
                f"Multiply it by {scale / unit:.6g}."
            )
    return mel.T.contiguous(), distance(mel, unit)


def _expected(frames: int, spec: MelSpec) -> str:
    return f"at {spec.sample_rate} Hz with a hop of {spec.hop_length}, its recording has {frames} frames"
