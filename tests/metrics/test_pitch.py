import math

import numpy as np
import pytest
import torch

from lightning_vocal.audio import Clip, load_audio
from lightning_vocal.audio.io import resample
from lightning_vocal.metrics import PitchAccuracy
from tests.metrics.sounds import hertz, sing


def score_tracks(f0, target, notes=None):
    """Score two given tracks, passed off as waveforms at 100 Hz to a tracker that returns its input."""
    metric = PitchAccuracy(tracker=lambda audio, rate: audio.numpy(), align="none")
    reference = None if target is None else torch.tensor(target, dtype=torch.float32)
    return metric.score([Clip(torch.tensor(f0, dtype=torch.float32), 100, reference, notes=notes)])[0]


@pytest.mark.parametrize("seed", range(5))
def test_the_scores_equal_mir_evals_and_numpys(seed):
    import librosa
    from mir_eval.melody import evaluate

    random = np.random.default_rng(seed)
    midi = random.uniform(45, 80, 500)
    target = np.float32(hertz(midi) * (random.random(500) < 0.7)).astype(float)
    sung = midi + random.normal(0, 0.6, 500) + random.choice([0, 0, 12, -24], 500)
    f0 = np.float32(hertz(sung) * (random.random(500) < 0.8)).astype(float)
    times, voiced, both = np.arange(500) / 100, (target > 0).mean(), (f0 > 0) & (target > 0)
    oracle = evaluate(times, target, times, f0)
    names = [[librosa.hz_to_note(hz) if hz else "rest" for hz in track] for track in (f0, target)]
    log_error = np.log(f0[both] / target[both])
    gross = sum(not 0.8 <= a / b <= 1.2 for a, b in zip(f0, target, strict=True) if a and b)
    assert score_tracks(f0, target) == pytest.approx(
        {
            "pitch_accuracy": oracle["Raw Pitch Accuracy"],
            "chroma_accuracy": oracle["Raw Chroma Accuracy"],
            "voicing_error": (1 - oracle["Voicing Recall"]) * voiced
            + oracle["Voicing False Alarm"] * (1 - voiced),
            "f0_rmse_cents": np.sqrt(np.mean((1200 * log_error / np.log(2)) ** 2)),
            "log_f0_rmse": np.sqrt(np.mean(log_error**2)),
            "f0_correlation": np.corrcoef(f0[both], target[both])[0, 1],
            "semitone_accuracy": np.mean(np.equal(*names)),
            "gross_pitch_error": gross / both.sum(),
            "f0_frame_error": (gross + sum(bool(a) != bool(b) for a, b in zip(f0, target, strict=True)))
            / 500,
        },
        rel=1e-9,
    )


def test_a_gross_error_is_more_than_a_fifth_of_the_references_frequency():
    scores = score_tracks([119, 121, 81, 79, 0, 100], [100, 100, 100, 100, 100, 0])
    assert (scores["gross_pitch_error"], scores["f0_frame_error"]) == pytest.approx((2 / 4, 4 / 6))


def test_undefined_scores_are_left_out():
    assert score_tracks([220, 0], [0, 0]) == {
        "semitone_accuracy": 0.5,
        "voicing_error": 0.5,
        "f0_frame_error": 0.5,
    }
    assert score_tracks([0, 0], [220, 0]) == {
        "pitch_accuracy": 0,
        "chroma_accuracy": 0,
        "semitone_accuracy": 0.5,
        "voicing_error": 0.5,
        "f0_frame_error": 0.5,
    }
    assert "f0_correlation" not in score_tracks([220, 220], [220, 221])
    assert score_tracks([220], None, notes=[(0, 1, 0)]) == score_tracks([220], None, notes=[]) == {}


def test_a_note_is_right_when_mostly_voiced_with_its_median_in_tune():
    wide_vibrato = hertz(57 + np.sin(np.arange(20) * np.pi / 5))
    flat, mostly_silent = [hertz(56.4)] * 20, [220] * 9 + [0] * 11
    f0 = [*wide_vibrato, *flat, *mostly_silent, *[220] * 20]
    notes = [(0, 0.2, 57), (0.2, 0.4, 57), (0.4, 0.6, 57), (0.6, 0.8, 57), (0.8, 1, 57), (1, 2, 0)]
    assert [score_tracks(f0, None, [note])["note_accuracy"] for note in notes[:5]] == [1, 0, 0, 1, 0]
    assert score_tracks(f0, None, notes) == {"note_accuracy": 0.4}


@pytest.mark.parametrize("name", ["vocadito_1", "vocadito_14", "singing-female", "vignesh"])
def test_singing_resampled_up_a_semitone_reads_100_cents(data, name):
    audio, rate = load_audio(data / f"singing/{name}.wav")
    (scores,) = PitchAccuracy().score([Clip(resample(audio, rate * 2 ** (1 / 12), rate), rate, audio)])
    assert scores["f0_rmse_cents"] == pytest.approx(100, abs=10)
    assert scores["pitch_accuracy"] < 0.1
    assert scores["f0_correlation"] > 0.97


@pytest.mark.parametrize("annotation", ["A1", "A2"])
def test_real_singing_hits_its_own_notes_and_not_transposed_ones(data, annotation):
    audio, rate = load_audio(data / "singing/vocadito_1.wav")
    start, f0, seconds = np.loadtxt(data / f"annotations/vocadito_1_notes{annotation}.csv", delimiter=",").T
    notes = np.stack([start, start + seconds, 69 + 12 * np.log2(f0 / 440)], axis=1)
    clips = [Clip(audio, rate, notes=notes + np.array([0, 0, semitones])) for semitones in (0, 1, -2, 12)]
    own, *transposed = (row["note_accuracy"] for row in PitchAccuracy().score(clips))
    assert own >= 0.9
    assert max(transposed) <= 0.05


def test_slow_singing_is_aligned_and_its_wrong_note_is_not_hidden():
    melody = [60, 64, 67, 62]
    reference = sing(melody, 0.4)
    notes = [(0.4 * index, 0.4 * (index + 1), pitch) for index, pitch in enumerate(melody)]
    right, wrong = PitchAccuracy().score(
        [
            Clip(sing(sung, 0.7, vibrato=0), 16000, reference, notes=notes)
            for sung in (melody, [60, 67, 67, 62])
        ]
    )
    assert right["pitch_accuracy"] > 0.95
    assert wrong["pitch_accuracy"] == pytest.approx(0.75, abs=0.05)
    assert (right["note_accuracy"], wrong["note_accuracy"]) == (1, 0.75)


def test_another_tracker_may_have_its_own_hop_and_mark_unvoiced_with_nan():
    def tracker(audio, rate):
        return np.where(audio.unfold(0, 512, 512).std(1).numpy() > 0.01, 220.0, math.nan)

    clips = [Clip(sing([60, None], 0.64), 16000, sing([60, None], 0.96))]
    (scores,) = PitchAccuracy(tracker, hop_seconds=512 / 16000).score(clips)
    assert scores["pitch_accuracy"] > 0.95
    assert scores["voicing_error"] < 0.05
    with pytest.raises(ValueError, match=r"shape \(40,\) for 1.28 s.*hop_seconds \(0.01\)"):
        PitchAccuracy(tracker).score(clips)


@pytest.mark.parametrize("noise", [0, 0.02])
def test_silence_around_the_singing_does_not_put_it_out_of_tune(data, noise):
    audio, rate = load_audio(data / "singing/vignesh.wav")  # voiced to its last frame
    padded = torch.nn.functional.pad(audio, (rate // 2, 2 * len(audio)))
    padded += noise * audio.std() * torch.randn_like(padded)
    (scores,) = PitchAccuracy().score([Clip(padded, rate, audio, notes=[(2.9, 3.1, 52.3)])])
    assert scores["pitch_accuracy"] > 0.98
    assert scores["f0_rmse_cents"] < 10
    assert scores["note_accuracy"] == 1
