import numpy as np
import pytest
import torch

from lightning_vocal.audio import Clip, load_audio, load_notes, track_pitch
from lightning_vocal.metrics import PitchAccuracy, ScoreAccuracy
from lightning_vocal.metrics.score import _sung_pitch
from tests.metrics.sounds import hertz, sing


def test_real_singing_keeps_its_score_in_other_timing_and_loses_it_for_wrong_notes(data):
    audio, rate = load_audio(data / "singing/vocadito_1.wav")
    notes, f0 = load_notes(data / "annotations/vocadito_1_notesA1.csv"), track_pitch(audio, rate)
    metric = ScoreAccuracy(tracker=lambda *_: f0)

    def score(notes):
        return metric.score([Clip(audio, rate, notes=notes)])[0]

    for scale, shift in (1, 0), (1, -0.5), (1.1, 0), (0.9, 0):
        row = score(torch.cat([notes[:, :2] * scale + shift, notes[:, 2:]], 1))
        assert row["score_pitch"] > 0.9 and row["score_rhythm"] > 0.7 and abs(row["key_offset"]) < 0.1
    notes[::3, 2] += 2
    assert score(notes)["score_pitch"] == pytest.approx(2 / 3, abs=0.07)


def test_another_key_or_octave_is_an_error_unless_it_was_meant():
    clip = Clip(sing([72, 76, 74]), 16000, sing([60, 64, 62]), notes=[(0, 1, 60), (1, 2, 64), (2, 3, 62)])
    ((plain,), (free,)) = (ScoreAccuracy(any_key=any_key).score([clip]) for any_key in (False, True))
    assert (plain["score_pitch"], free["score_pitch"]) == (0, 1)
    assert plain["key_offset"] == pytest.approx(12, abs=0.2)
    ((plain,), (meant,)) = (PitchAccuracy(align="none", semitones=up).score([clip]) for up in (0, 12))
    assert plain["pitch_accuracy"] < 0.1 and min(plain["chroma_accuracy"], meant["pitch_accuracy"]) > 0.9


def score_of_curve(notes, *spans):
    """The scores of a pitch curve that is given as (frames of 10 ms, MIDI pitch or None)."""
    f0 = torch.cat([torch.full((frames,), hertz(pitch) if pitch else 0.0) for frames, pitch in spans])
    return ScoreAccuracy(tracker=lambda *_: f0).score([Clip(torch.zeros(160 * len(f0)), 16000, notes=notes)])[
        0
    ]


SCALE = [(0.5 * index, 0.5 * index + 0.5, 60 + 2 * index) for index in range(8)]


def test_rhythm_is_the_overlap_of_sung_and_written_times():
    even = [(50, pitch) for _, _, pitch in SCALE]
    assert score_of_curve(SCALE, *even)["score_rhythm"] == pytest.approx(1)
    dotted = [*even[:3], (75, 66), (25, 68), *even[5:]]  # these two overlap their places by 2/3 and 1/2
    # The alignment keeps notes near their written lengths, so it finds only part of that error.
    assert (6 + 2 / 3 + 1 / 2) / 8 <= score_of_curve(SCALE, *dotted)["score_rhythm"] < 0.96
    assert score_of_curve(SCALE, *even[:3], (50, None), *even[4:])["score_rhythm"] == pytest.approx(7 / 8)


def test_one_wrong_note_moves_no_key_and_a_note_that_is_not_sung_is_a_miss():
    even = [(50, pitch) for _, _, pitch in SCALE]
    wrong = score_of_curve(SCALE, *even[:7], (50, 79))
    assert (wrong["key_offset"], wrong["score_pitch"]) == pytest.approx((0, 7 / 8), abs=1e-4)
    assert score_of_curve(SCALE, *even[:3], (50, None), *even[4:])["score_pitch"] == 7 / 8


def test_a_note_counts_as_sung_if_half_of_it_is_voiced():
    assert _sung_pitch(np.array([60, 62, np.nan, np.nan])) == 61
    assert np.isnan(_sung_pitch(np.array([60, np.nan, np.nan])))


def test_the_reference_is_scored_too_in_the_written_key():
    clip = Clip(sing([62, 66]), 16000, sing([60, 65]), notes=[(0, 0.3, 60), (0.3, 0.6, 64)])
    (row,) = ScoreAccuracy(semitones=2).score([clip])
    (real,) = ScoreAccuracy().score([Clip(clip.reference, 16000, notes=clip.notes)])
    assert (row["score_pitch"], row["score_pitch_reference"]) == (1, 0.5)
    assert row["score_rhythm_reference"] == real["score_rhythm"] and "score_pitch_reference" not in real
