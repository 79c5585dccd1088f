import itertools
import math

import numpy as np
import pytest
import torch

from benchmarks import hearing_takes as takes
from lightning_vocal.audio import estimate_pitch, load_audio, track_pitch
from lightning_vocal.audio.f0 import PitchTracker
from lightning_vocal.audio.pitch import _cheapest_path
from tests.metrics.sounds import sing


def tone(f0, rate, harmonics=1, seconds=0.5):
    phase = 2 * math.pi * f0 * torch.arange(round(rate * seconds), dtype=torch.float64) / rate
    return sum((k * phase).sin() / k for k in range(1, harmonics + 1) if k * f0 < rate / 2).float() / 2


@pytest.mark.parametrize("hop", [0.01, 512 / 44100])
def test_follows_real_singing_as_it_was_annotated(data, hop):
    from mir_eval.melody import evaluate

    audio, rate = load_audio(data / "singing/vocadito_1.wav")
    times, annotated = np.loadtxt(data / "annotations/vocadito_1_f0.csv", delimiter=",").T
    f0 = track_pitch(audio, rate, hop).numpy()
    scores = evaluate(times, annotated, np.arange(len(f0)) * hop, f0)
    assert scores["Raw Pitch Accuracy"] >= 0.975
    assert scores["Overall Accuracy"] >= 0.95


@pytest.mark.parametrize("rate", [16000, 22050, 44100, 48000])
@pytest.mark.parametrize("f0", [65.406, 220.0, 1046.502])
@pytest.mark.parametrize("harmonics", [1, 60])
def test_follows_a_tone_from_c2_to_c6(rate, f0, harmonics):
    found = track_pitch(tone(f0, rate, harmonics), rate)[3:-3]
    assert (1200 * (found / f0).log2()).abs().max() < 2


def test_a_missing_fundamental_is_still_the_pitch():
    audio = tone(200, 16000, 10) - tone(200, 16000)
    assert track_pitch(audio, 16000)[3:-3].tolist() == pytest.approx([200] * 45, rel=1e-3)


def test_frames_stay_centred_when_the_hop_is_not_a_whole_number_of_samples():
    rate = 22050  # 10 ms is 220.5 samples
    time = torch.arange(10 * rate, dtype=torch.float64) / rate
    phase = 2 * math.pi * 300 * time - 30 * (2 * math.pi * time).cos()
    expected = 300 + 30 * (2 * math.pi * torch.arange(1001) / 100).sin()
    assert (track_pitch(phase.sin(), rate) - expected)[3:-3].abs().max() < 0.3  # a frame late would be 1.9


@pytest.mark.parametrize(("samples", "frames"), [(0, 1), (1, 1), (511, 1), (512, 2), (512 * 49, 50)])
def test_the_number_of_frames(samples, frames):
    assert track_pitch(torch.zeros(2, 3, samples), 44100, 512 / 44100).shape == (2, 3, frames)


def test_silence_noise_and_an_offset_are_unvoiced():
    audio = torch.stack([torch.zeros(16000), torch.randn(16000), torch.full((16000,), 0.3)])
    assert not track_pitch(audio, 16000).any()


def test_a_row_is_tracked_alike_whatever_its_batch_gain_dtype_or_padding():
    audio = sing([57, None, 64, 60, None])
    alone = track_pitch(audio, 16000)
    assert 0.5 < (alone > 0).float().mean() < 0.7
    batch = torch.stack([audio * 1e-3, torch.randn_like(audio), audio * 32768]).double()
    with torch.autocast("cpu"):
        together = track_pitch(torch.nn.functional.pad(batch, (0, 5000)), 16000)
    assert together.dtype == torch.float32
    torch.testing.assert_close(together[[0, 2], : len(alone)], alone.expand(2, -1), rtol=1e-4, atol=0)


def test_the_range_can_be_widened():
    assert track_pitch(tone(41.2, 16000, 20), 16000, f_min=35)[25].item() == pytest.approx(41.2, rel=1e-3)
    assert track_pitch(tone(2093, 16000), 16000, f_max=2500)[25].item() == pytest.approx(2093, rel=1e-3)


@pytest.mark.parametrize("frames", range(1, 8))
def test_the_path_is_the_cheapest_of_all(frames):
    start, step = torch.rand(2, 3), torch.rand(2, frames - 1, 3, 3)
    for row, found in enumerate(_cheapest_path(start, step).tolist()):
        costs = {
            path: start[row, path[0]] + sum(step[row, t, path[t], path[t + 1]] for t in range(frames - 1))
            for path in itertools.product(range(3), repeat=frames)
        }
        assert tuple(found) == min(costs, key=costs.get)


@pytest.mark.parametrize(
    ("audio", "options", "message"),
    [
        (torch.tensor([0.0, math.nan]), {}, "NaN"),
        (torch.zeros(9), {"hop_seconds": 0}, "hop_seconds"),
        (torch.zeros(9), {"f_min": 500, "f_max": 400}, "f_min < f_max"),
        (torch.zeros(9), {"f_max": 9000}, "sample_rate / 2"),
    ],
)
def test_bad_input_is_named(audio, options, message):
    with pytest.raises(ValueError, match=message):
        track_pitch(audio, 16000, **options)


def share_right(take, tracker=None):
    f0 = estimate_pitch(torch.from_numpy(take.audio).float(), take.rate, tracker=tracker).numpy()
    sung = take.f0 > 0
    assert (f0[take.f0 == 0] > 0).sum() <= 0.05 * (take.f0 == 0).sum()
    return np.mean(np.abs(1200 * np.log2(f0[sung].clip(1) / take.f0[sung])) < take.cents)


@pytest.mark.parametrize("hertz", [55, 62, 1568, 2093])
def test_vowels_from_a_low_bass_to_a_whistle(hertz):
    assert share_right(takes.vowel(hertz)) >= 0.9


def test_a_knock_a_quiet_verse_and_noise_cost_little(data):
    song = takes.labelled_song(data)
    clean = share_right(song)
    assert clean > 0.83
    assert min(map(share_right, (takes.knock(song), takes.quiet_half(song, 0)))) > clean - 0.03
    assert min(map(share_right, (takes.noise(song, 0), takes.noise(song, 5, 1)))) > clean - 0.08


def test_a_frame_does_not_depend_on_sound_far_away():
    audio = torch.cat([0.01 * sing([60, 64] * 12), sing([70])])
    assert torch.equal(track_pitch(audio, 16000)[:200] > 0, track_pitch(audio[:-4800], 16000)[:200] > 0)
    torch.testing.assert_close(track_pitch(audio, 16000)[:200], track_pitch(audio[:-4800], 16000)[:200])


def test_swift_f0_goes_by_name_and_pitch_at_the_edge_of_the_range_is_named():
    assert share_right(takes.vowel(220), "swift-f0") > 0.9
    with pytest.warns(UserWarning, match="within a semitone of 270 Hz, the highest"):
        (tracker := PitchTracker(None, (100, 270))).warn_at_range_edge(
            tracker(sing([60]), 16000, 0.01), "the song"
        )


@pytest.mark.parametrize("mains", [50, 60])
def test_hum_in_the_rests_is_unvoiced(mains):
    hum = 0.03 * tone(mains, 16000, 8, seconds=3) + 1e-4 * torch.randn(48000)
    f0 = track_pitch(hum + torch.nn.functional.pad(sing([57], 1), (16000, 16000)), 16000)
    assert not f0[:90].any() and not f0[210:].any() and f0[110:190].all()


@pytest.mark.parametrize("semitones", [3, 4, 7, -5, -7])
def test_the_lead_is_followed_over_a_backing_voice_12_db_down(semitones):
    lead = tone(440, 16000, 2) + tone(440, 16000)
    backing = tone(440 * 2 ** (semitones / 12), 16000, 2)
    found = track_pitch(lead + backing * lead.std() / backing.std() / 4, 16000)[5:-5]
    assert (1200 * (found / 440).log2()).abs().max() < 50


def test_a_real_lead_is_followed_over_a_fifth(data):
    song = takes.labelled_song(data)
    assert share_right(takes.backing(song, 7)) > share_right(song) - 0.05


def test_a_whistle_in_a_breath_is_no_note_but_a_brief_note_and_a_high_one_are():
    def heard(hertz, seconds):
        parts = (
            tone(200, 16000, 5),
            torch.zeros(2400),
            0.3 * tone(hertz, 16000, 1, seconds),
            torch.zeros(2400),
        )
        return track_pitch(torch.cat(parts), 16000)[58:].max().item()

    assert heard(1800, 0.05) == 0
    assert [heard(400, 0.05), heard(1800, 0.2)] == pytest.approx([400, 1800], rel=0.02)
