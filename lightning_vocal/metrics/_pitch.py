"""How well a clip is in tune with its reference, and with its notes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_vocal.audio import Clip
from lightning_vocal.audio._mel import MelSpec
from lightning_vocal.audio._pitch import track_pitch
from lightning_vocal.metrics._base import ClipMetric
from lightning_vocal.metrics._cache import ReferenceCache
from lightning_vocal.metrics._dtw import warping_path
from lightning_vocal.metrics._waveforms import Align, Scores, check_align, common_length, in_float32

_TOLERANCE_CENTS = 50
_ENVELOPE_BINS, _ENVELOPE_COEFFICIENTS = 40, 13
_ENVELOPE_RANGE = math.log(1e4)  # 80 dB below the peak


class PitchAccuracy(ClipMetric):
    """Compares the pitch of a clip with its reference's, and with `Clip.notes`.

    The scores are `pitch_accuracy`, `f0_rmse_cents`, `log_f0_rmse`, `f0_correlation`, `semitone_accuracy`,
    `voicing_error` and `note_accuracy`.

    Args:
        tracker: Any `tracker(audio, sample_rate)` that maps `(samples,)` to `(frames,)` in Hz, a tensor or
            an array, with 0 or NaN where unvoiced. By default `track_pitch`.
        hop_seconds: The time between the tracker's frames.
        align: "dtw" pairs frames by how they sound, whatever their pitch; "none" pairs them by time.
    """

    def __init__(
        self,
        tracker: Callable[[Tensor, int], Any] | None = None,
        hop_seconds: float = 0.01,
        align: Align = "dtw",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not hop_seconds > 0:
            raise ValueError(f"hop_seconds must be positive, not {hop_seconds}.")
        object.__setattr__(self, "tracker", tracker)  # a neural tracker must not become a submodule
        self.hop_seconds = hop_seconds
        self.align = check_align(align)
        self._references = ReferenceCache()

    tracker: Callable[[Tensor, int], Any] | None

    @in_float32
    def score(self, clips: Sequence[Clip]) -> Scores:
        return [self._score(clip) for clip in clips]

    def _score(self, clip: Clip) -> dict[str, float]:
        compared = self.align == "dtw" or common_length(clip, "the pitch scores") > 0
        reference = clip.reference if compared else None
        if reference is None and clip.notes is None:
            return {}
        generated = self._analyse(clip.audio, clip.sample_rate)
        f0, frames, scores = generated[:, 0], torch.arange(len(generated)), {}
        if reference is not None:
            target = self._references.get(self._analyse, reference, clip.sample_rate)
            if self.align == "dtw":
                ours, frames = warping_path(generated[:, 1:], target[:, 1:])
            else:
                ours = frames = torch.arange(min(len(generated), len(target)))
            f0 = f0[ours]
            scores = pitch_scores(f0.cpu().double(), target[frames, 0].cpu().double())
        if clip.notes is not None:
            scores |= note_scores(f0.cpu().double(), frames.cpu().double() * self.hop_seconds, clip.notes)
        return scores

    def _analyse(self, audio: Tensor, sample_rate: int) -> Tensor:
        """Return `(frames, features)`: the f0, then what frames are aligned by."""
        f0 = self._track(audio, sample_rate)[:, None]
        if self.align == "none":
            return f0
        return torch.cat([f0, _envelope(audio, sample_rate, len(f0), self.hop_seconds)], dim=1)

    def _track(self, audio: Tensor, sample_rate: int) -> Tensor:
        if self.tracker is None:
            return track_pitch(audio, sample_rate, self.hop_seconds)
        f0 = torch.as_tensor(self.tracker(audio, sample_rate)).to(audio)
        seconds = len(audio) / sample_rate
        if f0.ndim != 1 or not len(f0) or abs(len(f0) * self.hop_seconds - seconds) > 0.1 + self.hop_seconds:
            raise ValueError(
                f"The tracker gave shape {tuple(f0.shape)} for {seconds:.2f} s. It must give (frames,), "
                f"one every hop_seconds ({self.hop_seconds})."
            )
        return f0.nan_to_num(0, 0, 0).clamp_min(0)


def _envelope(audio: Tensor, sample_rate: int, frames: int, hop_seconds: float) -> Tensor:
    """Cepstra `(frames, coefficients)` too smooth to show harmonics, with gain and timbre averaged out.

    Aligning on pitch itself would pair frames so as to hide the errors that are being counted.
    """
    width = round(0.04 * sample_rate)
    hop = max(1, min(width, round(hop_seconds * sample_rate)))
    n_fft = 2 ** math.ceil(math.log2(width))
    f_max = min(8000.0, sample_rate / 2)
    spec = MelSpec(sample_rate, n_fft, width, hop, _ENVELOPE_BINS, 0.0, f_max, floor=1e-10, padding="center")
    mel = spec(torch.nn.functional.pad(audio, (0, hop)))
    mel = mel.clamp_min(mel.max() - _ENVELOPE_RANGE).double()
    bins = (torch.arange(_ENVELOPE_BINS).to(mel) + 0.5) * math.pi / _ENVELOPE_BINS
    cepstra = (bins * torch.arange(_ENVELOPE_COEFFICIENTS).to(mel)[:, None]).cos() @ mel
    nearest = (torch.arange(frames).to(mel) * (hop_seconds * sample_rate / hop)).round().long()
    return (cepstra - cepstra.mean(1, keepdim=True)).T[nearest.clamp_max(mel.shape[1] - 1)].float()


def pitch_scores(f0: Tensor, target: Tensor) -> dict[str, float]:
    """Score paired frames, each `(pairs,)` in Hz with 0 for unvoiced."""
    voiced, target_voiced = f0 > 0, target > 0
    both = voiced & target_voiced
    cents = 1200 * (f0[both] / target[both]).log2()
    scores = {}
    if target_voiced.any():
        scores["pitch_accuracy"] = (cents.abs() < _TOLERANCE_CENTS).sum().double() / target_voiced.sum()
    if both.any():
        scores["f0_rmse_cents"] = cents.square().mean().sqrt()
        scores["log_f0_rmse"] = scores["f0_rmse_cents"] * math.log(2) / 1200
        if all(track[both].max() > track[both].min() for track in (f0, target)):
            scores["f0_correlation"] = torch.stack([f0[both], target[both]]).corrcoef()[0, 1]
    # An unvoiced frame is MIDI note minus infinity, so it matches only another unvoiced frame.
    scores["semitone_accuracy"] = (_midi(f0).round() == _midi(target).round()).double().mean()
    scores["voicing_error"] = (voiced != target_voiced).double().mean()
    return {name: value.item() for name, value in scores.items()}


def note_scores(f0: Tensor, times: Tensor, notes: Tensor) -> dict[str, float]:
    """Score `f0 (frames,)`, sung at the rising `times` of the score, against `notes (notes, 3)`."""
    notes = notes[(notes[:, 2] > 0) & (notes[:, 1] > notes[:, 0])]  # without the rests
    if not len(notes):
        return {}
    midi = _midi(f0)
    spans = torch.searchsorted(times, notes[:, :2].contiguous()).tolist()
    hits = 0
    for (first, end), pitch in zip(spans, notes[:, 2].tolist(), strict=True):
        during = midi[first : max(end, first + 1)]
        sung = during[during.isfinite()]
        if len(sung) and 2 * len(sung) >= len(during):
            hits += abs(sung.quantile(0.5).item() - pitch) * 100 < _TOLERANCE_CENTS
    return {"note_accuracy": hits / len(notes)}


def _midi(f0: Tensor) -> Tensor:
    return 69 + 12 * (f0 / 440).log2()
