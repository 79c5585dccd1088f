"""A user's own mel or f0 for a recording, checked against the recording before it is trained on."""

import math
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor

from lightning_vocal.audio import MelSpec, Recording, load_excerpt, read_npz
from lightning_vocal.errors import UsageError

_FRAME_SLACK = 2  # tools differ in how they frame a recording's end
_COMPARED_FRAMES = 2048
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
    mel, f0, voiced, listing = read_npz(path, spec.sample_rate)
    features, distance = {}, 0.0
    if mel is not None:
        features["mel"], distance = _mel(mel, path, audio, frames, spec)
    if f0 is not None and voiced is not None:
        if not len(f0) or abs(len(f0) - frames) > _FRAME_SLACK:
            raise UsageError(f"{path} has {len(f0)} frames of f0, but {_expected(frames, spec)}.")
        features["f0"] = F.pad(f0 * voiced, (0, frames - len(f0)))
    if not features:
        raise UsageError(f"{path} must hold `mel`, `f0` or both, but holds {listing}.")
    return features, distance


def _mel(mel: Tensor, path: Path, audio: Recording, frames: int, spec: MelSpec) -> tuple[Tensor, float]:
    layouts = [
        F.pad(each[None], (0, frames - each.shape[1]), "replicate")[0]
        for each in ((mel, mel.T) if mel.ndim == 2 and mel.numel() else ())
        if len(each) == spec.n_mels and abs(each.shape[1] - frames) <= _FRAME_SLACK
    ]
    if not layouts:
        raise UsageError(
            f"{path} has a mel of {tuple(mel.shape)}, but {_expected(frames, spec)} and {spec.n_mels} bins."
        )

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
