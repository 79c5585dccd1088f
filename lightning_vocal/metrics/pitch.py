"""How well a clip is in tune with its reference, and with its notes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_vocal.audio import Clip, MelSpec, track_pitch
from lightning_vocal.errors import UsageError, require_choice
from lightning_vocal.metrics.base import ClipMetric
from lightning_vocal.metrics.cache import ReferenceCache
from lightning_vocal.metrics.dtw import warping_path
from lightning_vocal.metrics.waveforms import Align, Scores, common_length, in_float32

_TOLERANCE_CENTS = 50
_ENVELOPE_BINS, _ENVELOPE_COEFFICIENTS = 40, 13
_FLOOR_DB = 45  # below the peak; what is quieter is noise that two recordings do not share
_LOUD_DB = 30  # below the peak; the average timbre is of the frames above it, so that silence cannot shift it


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

    tracker: Callable[[Tensor, int], Any] | None

    def __init__(
        self,
        tracker: Callable[[Tensor, int], Any] | None = None,
        hop_seconds: float = 0.01,
        align: Align = "dtw",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not hop_seconds > 0:
            raise UsageError(f"hop_seconds must be positive, not {hop_seconds}.")
        object.__setattr__(self, "tracker", tracker)  # a neural tracker must not become a submodule
        self.hop_seconds = hop_seconds
        require_choice("align", align, ("dtw", "none"))
        self.align = align
        self._references = ReferenceCache()

    @in_float32
    def score(self, clips: Sequence[Clip]) -> Scores:
        return [self._score(clip) for clip in clips]

    def _score(self, clip: Clip) -> dict[str, float]:
        compared = self.align == "dtw" or common_length(clip, "the pitch scores") > 0
        reference = clip.reference if compared else None
        if reference is None and clip.notes is None:
            return {}
        generated = self._analyse(clip.audio, clip.sample_rate)
        ours = theirs = torch.arange(len(generated))
        scores = {}
        if reference is not None:
            target = self._references.get(self._analyse, reference, clip.sample_rate)
            if self.align == "dtw":
                ours, theirs = warping_path(generated[:, 1:], target[:, 1:])
            else:
                ours = theirs = ours[: len(target)]
            scores = _pitch_scores(*(x.cpu() for x in (generated[ours, 0], target[theirs, 0], theirs)))
        if clip.notes is not None:
            scores |= _note_scores(generated[ours, 0].cpu(), theirs.cpu(), clip.notes, self.hop_seconds)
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
            raise UsageError(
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
    mel = 20 / math.log(10) * spec(F.pad(audio, (0, hop))).double()
    mel = (mel - mel.max()).clamp_min(-_FLOOR_DB)
    bins = (torch.arange(_ENVELOPE_BINS).to(mel) + 0.5) * math.pi / _ENVELOPE_BINS
    cepstra = (bins * torch.arange(_ENVELOPE_COEFFICIENTS).to(mel)[:, None]).cos() @ mel
    nearest = (torch.arange(frames).to(mel) * (hop_seconds * sample_rate / hop)).round().long()
    timbre = cepstra[:, mel.amax(0) > -_LOUD_DB].mean(1)
    return (cepstra.T - timbre)[nearest.clamp_max(mel.shape[1] - 1)].float()


def _pitch_scores(f0: Tensor, target: Tensor, frames: Tensor) -> dict[str, float]:
    """Score paired frames. Each argument is `(pairs,)`: two pitches in Hz, and the reference's frame."""
    f0, target, weights = f0.double(), target.double(), _weights(frames)
    voiced, target_voiced = f0 > 0, target > 0
    both = voiced & target_voiced
    cents = 1200 * (f0[both] / target[both]).log2()
    scores = {}
    if target_voiced.any():
        scores["pitch_accuracy"] = (
            weights[both][cents.abs() < _TOLERANCE_CENTS].sum() / weights[target_voiced].sum()
        )
    if both.any():
        scores["f0_rmse_cents"] = cents.square().mean().sqrt()
        scores["log_f0_rmse"] = scores["f0_rmse_cents"] * math.log(2) / 1200
        if all(track[both].max() > track[both].min() for track in (f0, target)):
            scores["f0_correlation"] = torch.stack([f0[both], target[both]]).corrcoef()[0, 1]
    # An unvoiced frame is MIDI note minus infinity, so it matches only another unvoiced frame.
    scores["semitone_accuracy"] = (_midi(f0).round() == _midi(target).round()).double().mean()
    scores["voicing_error"] = (voiced != target_voiced).double().mean()
    return {name: value.item() for name, value in scores.items()}


def _note_scores(f0: Tensor, frames: Tensor, notes: Tensor, hop_seconds: float) -> dict[str, float]:
    """Score `f0 (pairs,)`, sung at the rising `frames (pairs,)` of the notes' own time."""
    notes = notes[(notes[:, 2] > 0) & (notes[:, 1] > notes[:, 0])]  # without the rests
    if not len(notes):
        return {}
    midi, weights = _midi(f0.double()), _weights(frames)
    spans = torch.searchsorted(frames.double() * hop_seconds, notes[:, :2].contiguous()).tolist()
    hits = 0
    for (first, end), pitch in zip(spans, notes[:, 2].tolist(), strict=True):
        during = slice(first, max(end, first + 1))
        voiced = f0[during] > 0
        if voiced.any() and 2 * weights[during][voiced].sum() >= weights[during].sum():
            hits += abs(midi[during][voiced].quantile(0.5).item() - pitch) * 100 < _TOLERANCE_CENTS
    return {"note_accuracy": hits / len(notes)}


def _weights(frames: Tensor) -> Tensor:
    """Make each of the reference's frames count once. Its last may be paired with all of a long silence."""
    return 1 / frames.bincount()[frames].double()


def _midi(f0: Tensor) -> Tensor:
    return 69 + 12 * (f0 / 440).log2()
