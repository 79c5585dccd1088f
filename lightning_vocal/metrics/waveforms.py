"""What the bundled metrics do to a clip before they compare it."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal

import torch

from lightning_vocal.audio import Clip
from lightning_vocal.errors import UsageError
from lightning_vocal.metrics.base import ClipMetric, Row, has_float64

Align = Literal["dtw", "none"]

MAX_TRIM_SECONDS = 0.1
_MAX_OFFSET = 1e-4  # -80 dBFS
_HALF_PERIOD = 0.003  # the area under half a period of a sine at about 100 Hz, in seconds


class LengthWarning(UserWarning):
    """A clip and its reference differ too much in length to be compared frame by frame."""


class OffsetWarning(UserWarning):
    """A clip and its reference differ by a constant, which nobody hears but a spectral score counts."""


class Float32Metric(ClipMetric):
    """Scores without gradients or autocast, on finite float32 clips, each on one device that has float64.

    A subclass writes `_score` for one clip, or `_score_batch` if it gains by taking them together.
    """

    def score(self, clips: Sequence[Clip]) -> Sequence[Row]:
        with in_full_precision(clips) as prepared:
            return self._score_batch(prepared)

    def _score_batch(self, clips: Sequence[Clip]) -> Sequence[Row]:
        return [self._score(clip) for clip in clips]

    def _score(self, clip: Clip) -> Row:
        raise NotImplementedError


@contextmanager
def in_full_precision(clips: Sequence[Clip]) -> Iterator[list[Clip]]:
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield [_prepared(clip) for clip in clips]


def _prepared(clip: Clip) -> Clip:
    device = clip.audio.device if has_float64(clip.audio.device) else torch.device("cpu")
    waveforms = {}
    for field in ("audio", "reference", "prompt"):
        if (waveform := getattr(clip, field)) is not None:
            if not waveform.isfinite().all():
                raise UsageError(f"The {field} of {clip.name or 'a clip'} holds NaN or infinity.")
            waveforms[field] = waveform.detach().to(device, torch.float32)
    return replace(clip, **waveforms)


def offsets_differ(clip: Clip) -> bool:
    """Whether the means of clip and reference are further apart than unfinished periods explain."""
    if clip.reference is None:
        return False
    pair = clip.audio, clip.reference
    unfinished = max(_HALF_PERIOD * clip.sample_rate * each.abs().max().item() / len(each) for each in pair)
    return abs(clip.audio.mean().item() - clip.reference.mean().item()) > _MAX_OFFSET + unfinished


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
