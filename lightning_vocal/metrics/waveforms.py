"""What the bundled metrics do to a clip before they compare it."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from lightning_vocal.audio import Clip
from lightning_vocal.errors import UsageError
from lightning_vocal.metrics.base import ClipMetric, Row, defined, has_float64
from lightning_vocal.metrics.cache import ReferenceCache, Sound

Align = Literal["dtw", "none"]
Pending = Mapping[str, float | str | Tensor]  # a row whose tensors may still be on the device, or NaN

MAX_TRIM_SECONDS = 0.1
_MAX_OFFSET = 1e-4  # -80 dBFS
_HALF_PERIOD = 0.003  # the area under half a period of a sine at about 100 Hz, in seconds


class LengthWarning(UserWarning):
    """A clip and its reference differ too much in length to be compared frame by frame."""


class OffsetWarning(UserWarning):
    """A clip and its reference differ by a constant, which nobody hears but a spectral score counts."""


class Float32Metric(ClipMetric):
    """Scores finite float32 clips, without gradients or autocast, and seldom waits for their device.

    A batch's waveforms come to the host in one copy. There they are checked, trimmed, resampled and looked up
    in the cache. `_sent` returns one to the device without a wait, and the results come back in one copy.

    A subclass writes `_score(clip)`, or `_score_batch` if it gains by taking the clips together.
    """

    _score: Callable[..., Pending]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._references, self._where = ReferenceCache(), torch.device("cpu")

    def score(self, clips: Sequence[Clip]) -> Sequence[Row]:
        with self._scoring(clips) as prepared:
            return [defined(row) for row in on_host(self._score_batch(prepared))] if clips else []

    def _score_batch(self, clips: Sequence[Clip]) -> Sequence[Pending]:
        return [self._score(clip) for clip in clips]

    @contextmanager
    def _scoring(self, clips: Sequence[Clip]) -> Iterator[list[Clip]]:
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            prepared = [*map(_checked, clips, on_host([waveforms_of(clip) for clip in clips]))]
            if clips:
                device = clips[0].audio.device
                self._move(device if has_float64(device) else torch.device("cpu"))
            yield prepared

    def _move(self, device: torch.device) -> None:
        self._where = device

    def _sent(self, audio: Tensor) -> Tensor:
        return audio.to(self._where, non_blocking=True)


class FeatureMetric(Float32Metric):
    """Analyses a batch's waveforms on the device, each reference only once, and compares them on the host.

    In a subclass, `_analyse(audio, sample_rate)` maps each waveform that `_choose` lists to a tensor, and
    `_score(clip, *those)` gives the row.
    """

    _analyse: Callable[..., Tensor]

    def _score_batch(self, clips: Sequence[Clip]) -> Sequence[Pending]:
        chosen = [(clip, self._choose(clip)) for clip in clips]
        sounds = [Sound(each, clip.sample_rate, i > 0) for clip, own in chosen for i, each in enumerate(own)]
        found = iter(self._references.analysed(lambda new: on_host(self._analyse_batch(new)), sounds))
        return [self._score(clip, *(next(found) for _ in own)) if own else {} for clip, own in chosen]

    def _choose(self, clip: Clip) -> list[Tensor]:
        """The clip's audio and then perhaps its reference, or nothing if the clip has no score."""
        return [audio for audio in (clip.audio, clip.reference) if audio is not None]

    def _analyse_batch(self, sounds: list[Sound]) -> list[Tensor]:
        return [self._analyse(sound.audio, sound.sample_rate) for sound in sounds]


def on_host(nest: Any) -> Any:
    """Lists and dicts with their tensors on the CPU, from one copy for each device and type."""
    kinds: dict[object, list[Tensor]] = defaultdict(list)
    apply_to_collection(nest, Tensor, lambda x: None if x.is_cpu else kinds[x.device, x.dtype].append(x))
    copies: dict[int, Tensor] = {}
    for tensors in kinds.values():
        parts = torch.cat([x.flatten() for x in tensors]).cpu().split([x.numel() for x in tensors])
        copies |= {id(x): part.view(x.shape) for x, part in zip(tensors, parts, strict=True)}
    return apply_to_collection(nest, Tensor, lambda x: copies.get(id(x), x))


def waveforms_of(clip: Clip) -> dict[str, Tensor]:
    """Those that the clip has, in float32, by the name of their field."""
    fields = {"audio": clip.audio, "reference": clip.reference, "prompt": clip.prompt}
    return {field: waveform.detach().float() for field, waveform in fields.items() if waveform is not None}


def _checked(clip: Clip, waveforms: dict[str, Any]) -> Clip:
    for field, waveform in waveforms.items():
        if not np.isfinite(waveform.numpy()).all():  # several times as fast as PyTorch's
            raise UsageError(f"The {field} of {clip.name or 'a clip'} holds NaN or infinity.")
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


def paired(clip: Clip, scores: str, align: Align = "none") -> list[Tensor]:
    """The clip and its reference, cut to one length unless they will be warped; or nothing to compare."""
    if clip.reference is None:
        return []
    if align == "dtw":
        return [clip.audio, clip.reference]
    if lengths_differ(clip):
        # The text names no clip, so that Python shows it once and not for every clip of a set.
        warnings.warn(
            f"A clip whose length is more than {MAX_TRIM_SECONDS} s from its reference's cannot be compared "
            f"frame by frame, and is left out of {scores}.",
            LengthWarning,
            stacklevel=2,
        )
        return []
    samples = min(len(clip.audio), len(clip.reference))
    return [clip.audio[:samples], clip.reference[:samples]] if samples else []
