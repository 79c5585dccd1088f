"""What the bundled metrics do to a clip before they compare it."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps
from typing import Literal, TypeVar

import torch

from lightning_vocal.audio import Clip
from lightning_vocal.errors import UsageError

Align = Literal["dtw", "none"]
Scores = list[dict[str, float]]
_Self = TypeVar("_Self")

MAX_TRIM_SECONDS = 0.1


class LengthWarning(UserWarning):
    """A clip and its reference differ too much in length to be compared frame by frame."""


def in_float32(score: Callable[[_Self, Sequence[Clip]], Scores]) -> Callable[[_Self, Sequence[Clip]], Scores]:
    """Run a `score` method without gradients or autocast, on finite float32 clips each on one device."""

    @wraps(score)
    def wrapped(self: _Self, clips: Sequence[Clip]) -> Scores:
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            return score(self, [_prepared(clip) for clip in clips])

    return wrapped


def _prepared(clip: Clip) -> Clip:
    device = torch.device("cpu") if clip.audio.is_mps else clip.audio.device  # MPS has no float64
    waveforms = {}
    for field in ("audio", "reference", "prompt"):
        if (waveform := getattr(clip, field)) is not None:
            if not waveform.isfinite().all():
                raise UsageError(f"The {field} of {clip.name or 'a clip'} holds NaN or infinity.")
            waveforms[field] = waveform.detach().to(device, torch.float32)
    return replace(clip, **waveforms)


def lengths_differ(clip: Clip) -> bool:
    """Whether trimming the longer of clip and reference would cut more than a model's framing explains."""
    limit = MAX_TRIM_SECONDS * clip.sample_rate
    return clip.reference is not None and abs(len(clip.audio) - len(clip.reference)) > limit


def common_length(clip: Clip, scores: str) -> int:
    """How many samples can be compared frame by frame: 0 without a reference, or with a warning."""
    if clip.reference is None:
        return 0
    if lengths_differ(clip):
        # The text names no clip, so that Python shows it once and not for every clip of a set.
        warnings.warn(
            f"A clip whose length is more than {MAX_TRIM_SECONDS} s from its reference's cannot be compared "
            f"frame by frame, and is left out of {scores}.",
            LengthWarning,
            stacklevel=2,
        )
        return 0
    return min(len(clip.audio), len(clip.reference))
