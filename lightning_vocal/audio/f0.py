"""Pitch curves from any tracker, and as vocoders take them: one value for each mel frame."""

import functools
import hashlib
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_vocal.audio.mel import MelSpec
from lightning_vocal.audio.pitch import F0_RANGE, TRACKER_VERSION, count_frames, track_pitch
from lightning_vocal.audio.synthetic import sing_phrase
from lightning_vocal.errors import UsageError, import_extra, require, require_choice

Tracker = Literal["builtin", "swift-f0"] | Callable[[Tensor, int], Any] | None

_EDGE_RATIO = 2 ** (1 / 12)
_EDGE_SHARE, _EDGE_FRAMES = 0.05, 10  # of the voiced frames; fewer are a slip of the tracker


def estimate_pitch(
    audio: Tensor,
    sample_rate: int,
    hop_seconds: float = 0.01,
    *,
    tracker: Tracker = None,
    f0_range: tuple[float, float] = F0_RANGE,
) -> Tensor:
    """Track pitch with a tracker of your choice.

    Args:
        audio: `(..., samples)`, on any device.
        sample_rate: The rate of `audio`.
        hop_seconds: Frame `i` is centred at `i * hop_seconds`.
        tracker: None or "builtin" for `track_pitch`; "swift-f0", which needs the `pitch` extra; or any
            `tracker(audio, sample_rate)` that maps `(samples,)` to one value in Hz every `hop_seconds`,
            as a tensor or an array, with 0 or NaN where unvoiced.
        f0_range: The lowest and highest pitch that a named tracker looks for, in Hz.

    Returns:
        `(..., frames)` in Hz on the device of `audio`, with 0 where the sound is unvoiced. A named tracker
        gives `1 + samples // hop` frames, and a function as many as it chooses, within 0.1 s of that.

    Examples:
        >>> tone = torch.sin(2 * torch.pi * 220 * torch.arange(16000) / 16000)
        >>> round(estimate_pitch(tone, 16000)[50].item())
        220
    """
    return PitchTracker(tracker, f0_range)(audio, sample_rate, hop_seconds)


@dataclass(frozen=True)
class PitchTracker:
    """A tracker and its range, as `estimate_pitch` takes them. Making one checks both."""

    method: Tracker = None
    f0_range: tuple[float, float] = F0_RANGE

    def __post_init__(self) -> None:
        tracker, f0_range = self.method, self.f0_range
        ordered = len(f0_range) == 2 and 10 <= f0_range[0] < f0_range[1] <= 8000
        require("f0_range", f0_range, ordered, "a lower and a higher pitch, between 10 and 8000 Hz")
        if callable(tracker):
            if tuple(f0_range) != F0_RANGE:
                raise UsageError(
                    "f0_range cannot reach a tracker that is a function. Set the range inside it."
                )
        elif tracker is not None:
            require_choice("tracker", tracker, ("builtin", "swift-f0"))
        if tracker == "swift-f0":
            swift = import_extra("swift_f0", "pitch")
            overlaps = max(f0_range[0], swift.FMIN) * _EDGE_RATIO <= min(f0_range[1], swift.FMAX)
            require("f0_range", f0_range, overlaps, "at least a semitone of swift-f0's 47 to 2,093 Hz")

    def __call__(
        self, audio: Tensor, sample_rate: int, hop_seconds: float, device: torch.device | None = None
    ) -> Tensor:
        low, high = self.f0_range[0], min(self.f0_range[1], sample_rate / 2)
        if self.method in (None, "builtin"):
            return track_pitch(audio, sample_rate, hop_seconds, f_min=low, f_max=high, device=device)
        rows = audio.reshape(math.prod(audio.shape[:-1]), audio.shape[-1])
        if callable(self.method):
            curves = [_call(self.method, row, sample_rate, hop_seconds) for row in rows.to(device)]
        else:
            curves = [_swift_f0(row, sample_rate, hop_seconds, low, high) for row in rows]
        return torch.stack(curves).reshape(*audio.shape[:-1], -1).to(device or audio.device)

    @property
    def is_function(self) -> bool:
        """Whether it is the user's own, which has its own hop and range."""
        return callable(self.method)

    def identity(self, sample_rate: int) -> str:
        """A string for cache keys, which changes when the method's results may have.

        A function is known by its name and by its result on a made-up phrase, which shows most changes to
        its code, settings or weights.
        """
        if (tracker := self.method) is None or tracker == "builtin":
            return f"builtin {TRACKER_VERSION}"
        if not callable(tracker):
            return f"{tracker} {version(tracker)}"
        named = tracker if hasattr(tracker, "__qualname__") else type(tracker)
        heard = torch.as_tensor(tracker(sing_phrase(0, sample_rate, 2.0)[0], sample_rate)).detach().cpu()
        digest = hashlib.sha256(heard.float().nan_to_num(0, 0, 0).numpy().round(1).tobytes()).hexdigest()
        return f"{named.__module__}.{named.__qualname__} {digest[:16]}"

    def warn_at_range_edge(self, f0: Tensor, subject: str) -> None:
        """Warn if many voiced frames of `f0` lie within a semitone of an end of the range."""
        if self.is_function:
            return
        f0, (low, high) = f0.cpu(), self.f0_range
        voiced = f0[f0 > 0]
        edges = {"lowest": (low, voiced < low * _EDGE_RATIO), "highest": (high, voiced > high / _EDGE_RATIO)}
        for edge, (hertz, near) in edges.items():
            if (count := int(near.sum())) >= max(_EDGE_FRAMES, _EDGE_SHARE * len(voiced)):
                warnings.warn(
                    f"{count / len(voiced):.0%} of the voiced frames of {subject} lie within a semitone of "
                    f"{hertz:g} Hz, the {edge} pitch looked for. Notes beyond it are lost or read in the "
                    "wrong octave. Widen f0_range (--f0-range).",
                    stacklevel=2,
                )


def frame_pitch(audio: Tensor, mel_spec: MelSpec) -> Tensor:
    """The f0 that goes with `mel_spec(audio)`: `(..., samples)` to `(..., frames)`, 0 where unvoiced."""
    rate, hop = mel_spec.sample_rate, mel_spec.hop_length
    f0 = estimate_pitch(audio, rate, hop / rate)
    return F.pad(f0, (0, audio.shape[-1] // hop - f0.shape[-1]))


def fill_unvoiced(f0: Tensor) -> Tensor:
    """Carry the pitch `(batch, frames)` through its zeros, along straight lines in log frequency.

    DiffSinger and the community's vocoders work with such curves. A row with no pitch becomes A3.

    Examples:
        >>> fill_unvoiced(torch.tensor([[0.0, 100, 0, 400]]))
        tensor([[100., 100., 200., 400.]])
    """
    frames = f0.shape[-1]
    position = torch.arange(frames, device=f0.device).expand_as(f0)
    before = position.where(f0 > 0, -1).cummax(-1).values
    after = position.where(f0 > 0, frames).flip(-1).cummin(-1).values.flip(-1)
    before, after = before.where(before >= 0, after), after.where(after < frames, before)
    left, right = (f0.gather(-1, index.clamp(0, frames - 1)) for index in (before, after))
    share = (position - before) / (after - before).clamp(min=1)
    return (left * (right / left) ** share).where(left > 0, 220.0)


def _call(tracker: Callable[[Tensor, int], Any], audio: Tensor, rate: int, hop_seconds: float) -> Tensor:
    f0 = torch.as_tensor(tracker(audio, rate)).detach().float()
    seconds = len(audio) / rate
    if f0.ndim != 1 or not len(f0) or abs(len(f0) * hop_seconds - seconds) > 0.1 + hop_seconds:
        raise UsageError(
            f"The tracker gave shape {tuple(f0.shape)} for {seconds:.2f} s. It must give (frames,), "
            f"one every hop_seconds ({hop_seconds:g})."
        )
    return f0.nan_to_num(0, 0, 0).clamp_min(0)


@functools.cache
def _swift_detector() -> Any:
    return import_extra("swift_f0", "pitch").SwiftF0(threads=torch.get_num_threads(), spin=False)


def _swift_f0(audio: Tensor, sample_rate: int, hop_seconds: float, low: float, high: float) -> Tensor:
    """Run swift-f0 on `(samples,)`, and move its frames of 16 ms onto ours."""
    times = np.arange(count_frames(audio, sample_rate, hop_seconds)) * hop_seconds
    samples = F.pad(audio.detach().float().cpu(), (0, sample_rate // 50))  # it drops a last part of a frame
    found = _swift_detector().detect(samples.numpy(), sample_rate, low, high)
    voiced = found.confidence >= 0.5
    weight = np.interp(times, found.timestamps, voiced)
    octaves = np.interp(times, found.timestamps, voiced * np.log2(found.pitch_hz))
    return torch.from_numpy(np.where(weight >= 0.5, 2 ** (octaves / weight.clip(0.5)), 0)).float()
