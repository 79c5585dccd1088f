"""How well a clip follows its written score, in whatever timing it chose."""

from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from lightning_vocal.audio import F0_RANGE, Clip, PitchTracker, Tracker
from lightning_vocal.metrics.base import Row, ScoreInfo
from lightning_vocal.metrics.note_alignment import align_notes
from lightning_vocal.metrics.pitch import TOLERANCE_CENTS, PitchMetric, to_midi


class ScoreAccuracy(PitchMetric):
    """Aligns `Clip.notes` to the audio, and scores the pitch and the rhythm. It needs no reference.

    `score_pitch` is the share of notes that are at least half voiced, with a median pitch within 50 cents.
    `score_rhythm` is the mean intersection over union of the notes' sung and written times, once the clip's
    start and tempo are taken out. `key_offset` is the median of sung minus written pitch, in semitones.
    A real singer gets less than 1, so a reference is scored too, as `score_pitch_reference` and
    `score_rhythm_reference`.

    Args:
        any_key: Take `key_offset` out before counting `score_pitch`, for a model that may choose its key.
        semitones: How far above the notes the clip was meant to be sung.
        tracker: As for `PitchAccuracy`.
        hop_seconds: The time between the tracker's frames.
        f0_range: The lowest and highest pitch that a named tracker looks for, in Hz.
    """

    score_info: ClassVar = {
        "score_pitch": ScoreInfo("Score pitch", True),
        "score_rhythm": ScoreInfo("Score rhythm", True),
        "key_offset": ScoreInfo("Key offset", None, "semitones", 2),
    }

    def __init__(
        self,
        *,
        any_key: bool = False,
        semitones: float = 0,
        tracker: Tracker = None,
        hop_seconds: float = 0.01,
        f0_range: tuple[float, float] = F0_RANGE,
        **kwargs: Any,
    ) -> None:
        super().__init__(PitchTracker(tracker, f0_range), hop_seconds, semitones, **kwargs)
        self.any_key = any_key

    def _choose(self, clip: Clip) -> list[Tensor]:
        return super()._choose(clip) if len(self._target_notes(clip)) else []

    def _score(self, clip: Clip, f0: Tensor, reference: Tensor | None = None) -> Row:
        notes = self._target_notes(clip)
        self._tracker.warn_at_range_edge(f0, clip.name or "a clip")
        scores = self._against(f0.double(), notes)
        if reference is not None:
            real = self._against(reference.double() * 2 ** (self.semitones / 12), notes)
            scores |= {f"{key}_reference": real[key] for key in ("score_pitch", "score_rhythm")}
        return scores

    def _against(self, f0: Tensor, notes: Tensor) -> dict[str, float]:
        midi = to_midi(f0.where(f0 > 0, np.nan)).numpy()
        written = notes[notes[:, 0].argsort(stable=True)].numpy()
        spans = align_notes(midi, written, self.hop_seconds)
        errors = np.array([_sung_pitch(midi[first:end]) for first, end in spans]) - written[:, 2]
        sung = ~np.isnan(errors)
        if not sung.any():
            return {"score_pitch": 0.0, "score_rhythm": 0.0}
        key = float(np.median(errors[sung]))
        hits = np.abs(errors - key * self.any_key) * 100 < TOLERANCE_CENTS
        overlaps = _overlaps(written[sung, :2], spans[sung] * self.hop_seconds)
        return {
            "score_pitch": float(hits.mean()),
            "score_rhythm": float(overlaps.sum() / len(written)),
            "key_offset": key,
        }


def _sung_pitch(midi: np.ndarray) -> float:
    voiced = midi[~np.isnan(midi)]
    return float(np.median(voiced)) if len(voiced) and 2 * len(voiced) >= len(midi) else np.nan


def _overlaps(written: np.ndarray, sung: np.ndarray) -> np.ndarray:
    """The intersection over union of `(notes, 2)` times, with the written ones fitted by a straight line.

    The line goes through medians, so that a few misplaced notes do not cost the others.
    """
    x, y = np.sort(written, axis=None), sung.flatten()
    half = len(written)
    tempo = np.median((y[half:] - y[:half]) / (x[half:] - x[:half]).clip(1e-6))
    expected = written * tempo + np.median(y - x * tempo)
    inner = np.minimum(expected[:, 1], sung[:, 1]) - np.maximum(expected[:, 0], sung[:, 0])
    outer = np.maximum(expected[:, 1], sung[:, 1]) - np.minimum(expected[:, 0], sung[:, 0])
    return inner.clip(0) / outer
