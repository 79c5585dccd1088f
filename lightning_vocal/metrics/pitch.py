"""How well a clip is in tune with its reference, and with its notes."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_vocal.audio import F0_RANGE, Clip, MelSpec, PitchTracker, Tracker
from lightning_vocal.errors import require, require_choice
from lightning_vocal.metrics.base import ScoreInfo
from lightning_vocal.metrics.dtw import warping_path
from lightning_vocal.metrics.waveforms import Align, FeatureMetric, Pending, paired

TOLERANCE_CENTS = 50
_GROSS = 0.2  # of the reference's frequency
_ENVELOPE_BINS, _ENVELOPE_COEFFICIENTS = 40, 13
_FLOOR_DB = 45  # below the peak; what is quieter is noise that two recordings do not share
_LOUD_DB = 30  # below the peak; the average timbre is of the frames above it, so that silence cannot shift it


class PitchMetric(FeatureMetric):
    """A metric that tracks pitch, and whose target may be transposed."""

    def __init__(self, tracker: PitchTracker, hop_seconds: float, semitones: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require("hop_seconds", hop_seconds, hop_seconds > 0, "positive")
        require("semitones", semitones, abs(semitones) <= 48, "between -48 and 48")
        self._tracker, self.hop_seconds, self.semitones = tracker, hop_seconds, semitones

    def _analyse(self, audio: Tensor, sample_rate: int) -> Tensor:
        return self._tracker(audio, sample_rate, self.hop_seconds, self._where)

    def _target_notes(self, clip: Clip) -> Tensor:
        """Its notes without their rests, transposed by `semitones`."""
        notes = torch.zeros(0, 3) if clip.notes is None else clip.notes
        notes = notes[(notes[:, 2] > 0) & (notes[:, 1] > notes[:, 0])]
        return notes + notes.new_tensor([0, 0, self.semitones])


def drawing_options(metrics: Iterable[object]) -> dict[str, Any]:
    """The arguments with which `draw` shows the pitch and the target that these metrics score."""
    for metric in metrics:
        if isinstance(metric, PitchMetric):
            tracker = metric._tracker  # noqa: SLF001
            return {"tracker": tracker, "hop_seconds": metric.hop_seconds, "semitones": metric.semitones}
    return {}


class PitchAccuracy(PitchMetric):
    """Compares the pitch of a clip with its reference's, and with `Clip.notes`.

    The scores are `pitch_accuracy`, `chroma_accuracy`, `f0_rmse_cents`, `log_f0_rmse`, `f0_correlation`,
    `semitone_accuracy`, `voicing_error`, `gross_pitch_error`, `f0_frame_error` and `note_accuracy`.

    Args:
        tracker: "builtin" (the default), "swift-f0", or any `tracker(audio, sample_rate)` that maps
            `(samples,)` to `(frames,)` in Hz, a tensor or an array, with 0 or NaN where unvoiced.
        hop_seconds: The time between the tracker's frames.
        align: "dtw" pairs frames by how they sound, whatever their pitch; "none" pairs them by time.
        f0_range: The lowest and highest pitch that a named tracker looks for, in Hz.
        semitones: How far above the reference and the notes the clip was meant to be sung.

    Examples:
        >>> a3, a4 = (torch.sin(2 * torch.pi * hertz * torch.arange(16000) / 16000) for hertz in (220, 440))
        >>> (scores,) = PitchAccuracy().score([Clip(a4, 16000, reference=a3)])
        >>> round(scores["pitch_accuracy"]), round(scores["chroma_accuracy"])
        (0, 1)
    """

    score_info: ClassVar = {
        "pitch_accuracy": ScoreInfo("Pitch accuracy", True),
        "f0_rmse_cents": ScoreInfo("F0 RMSE", False, "cents", 1),
        "log_f0_rmse": ScoreInfo("Log-F0 RMSE", False),
        "f0_correlation": ScoreInfo("F0 corr.", True),
        "semitone_accuracy": ScoreInfo("Semitone accuracy", True),
        "voicing_error": ScoreInfo("V/UV error", False),
        "chroma_accuracy": ScoreInfo("Chroma accuracy", True),
        "gross_pitch_error": ScoreInfo("GPE", False),
        "f0_frame_error": ScoreInfo("FFE", False),
        "note_accuracy": ScoreInfo("Note accuracy", True),
    }

    def __init__(
        self,
        tracker: Tracker = None,
        hop_seconds: float = 0.01,
        align: Align = "dtw",
        *,
        f0_range: tuple[float, float] = F0_RANGE,
        semitones: float = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(PitchTracker(tracker, f0_range), hop_seconds, semitones, **kwargs)
        require_choice("align", align, ("dtw", "none"))
        self.align = align

    def _choose(self, clip: Clip) -> list[Tensor]:
        return paired(clip, "the pitch scores", self.align) or ([] if clip.notes is None else [clip.audio])

    def _analyse(self, audio: Tensor, sample_rate: int) -> Tensor:
        """Return `(frames, features)`: the f0, then what frames are aligned by."""
        f0 = super()._analyse(audio, sample_rate)[:, None]
        if self.align == "none":
            return f0
        return torch.cat([f0, _envelope(self._sent(audio), sample_rate, len(f0), self.hop_seconds)], dim=1)

    def _score(self, clip: Clip, generated: Tensor, reference: Tensor | None = None) -> Pending:
        f0, scores = generated[:, 0].double(), {}
        ours = theirs = torch.arange(len(f0))
        if reference is None:
            self._tracker.warn_at_range_edge(f0, clip.name or "a clip")
        else:
            target = reference[:, 0].double() * 2 ** (self.semitones / 12)
            # The target, as it is the same at every step, where an untrained model's pitch is anywhere.
            self._tracker.warn_at_range_edge(target, f"the reference of {clip.name or 'a clip'}")
            if self.align == "dtw":
                ours, theirs = warping_path(generated[:, 1:], reference[:, 1:])
            else:
                ours = theirs = ours[: len(target)]
            scores = _pitch_scores(f0[ours], target[theirs], theirs)
        return scores | _note_scores(f0[ours], theirs, self._target_notes(clip), self.hop_seconds)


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
    steps = partial(torch.arange, dtype=torch.float64, device=audio.device)
    bins = (steps(_ENVELOPE_BINS) + 0.5) * math.pi / _ENVELOPE_BINS
    cepstra = (bins * steps(_ENVELOPE_COEFFICIENTS)[:, None]).cos() @ mel
    nearest = (steps(frames) * (hop_seconds * sample_rate / hop)).round().long()
    timbre = cepstra.where(mel.amax(0) > -_LOUD_DB, math.nan).nanmean(1)
    return (cepstra.T - timbre)[nearest.clamp_max(mel.shape[1] - 1)].float()


def _pitch_scores(f0: Tensor, target: Tensor, frames: Tensor) -> dict[str, Any]:
    """Score paired frames. Each argument is `(pairs,)`: two pitches in Hz, and the reference's frame."""
    voiced, target_voiced, weights = f0 > 0, target > 0, _weights(frames)
    both = voiced & target_voiced
    cents = 1200 * (f0[both] / target[both]).log2()
    gross = both & ((f0 - target).abs() > _GROSS * target)
    scores = {}  # each is NaN, and so undefined, where it has no frames
    for name, error in (("pitch_accuracy", cents), ("chroma_accuracy", (cents + 600) % 1200 - 600)):
        scores[name] = weights[both][error.abs() < TOLERANCE_CENTS].sum() / weights[target_voiced].sum()
    scores["f0_rmse_cents"] = cents.square().mean().sqrt()
    scores["log_f0_rmse"] = scores["f0_rmse_cents"] * math.log(2) / 1200
    scores["gross_pitch_error"] = gross[both].double().mean()
    if all(track[both].diff().any() for track in (f0, target)):
        scores["f0_correlation"] = torch.stack([f0[both], target[both]]).corrcoef()[0, 1]
    # An unvoiced frame is MIDI note minus infinity, so it matches only another unvoiced frame.
    scores["semitone_accuracy"] = (to_midi(f0).round() == to_midi(target).round()).double().mean()
    scores["voicing_error"] = (voiced != target_voiced).double().mean()
    scores["f0_frame_error"] = (gross | (voiced != target_voiced)).double().mean()
    return scores


def _note_scores(f0: Tensor, frames: Tensor, notes: Tensor, hop_seconds: float) -> dict[str, float]:
    """Score `f0 (pairs,)`, sung at the rising `frames (pairs,)` of the notes' own time."""
    if not len(notes):
        return {}
    midi, weights = to_midi(f0), _weights(frames)
    spans = torch.searchsorted(frames.double() * hop_seconds, notes[:, :2].contiguous()).tolist()
    hits = 0
    for (first, end), pitch in zip(spans, notes[:, 2].tolist(), strict=True):
        during = slice(first, max(end, first + 1))
        voiced = f0[during] > 0
        if voiced.any() and 2 * weights[during][voiced].sum() >= weights[during].sum():
            hits += abs(midi[during][voiced].quantile(0.5).item() - pitch) * 100 < TOLERANCE_CENTS
    return {"note_accuracy": hits / len(notes)}


def _weights(frames: Tensor) -> Tensor:
    """Weights that make each reference frame count once, however many frames it was paired with."""
    return 1 / frames.bincount()[frames].double()


def to_midi(f0: Tensor) -> Tensor:
    return 69 + 12 * (f0 / 440).log2()
