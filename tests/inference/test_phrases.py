from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_vocal.audio import load_audio
from lightning_vocal.inference import Activity, Segmenter, find_phrases
from lightning_vocal.inference.phrases import join_phrases
from lightning_vocal.inference.voice import Evidence, detect
from tests.metrics.sounds import sing

RATE = 16_000
CELL = 270 / RATE


@pytest.fixture(scope="module")
def segmenter(segmentation_onnx):
    with Segmenter.from_pretrained(segmentation_onnx) as model:
        yield model


def hear_the_amplitude(self, windows):
    """As many voices as the sample in the middle of a frame says."""
    middles = windows[:, 495::270][:, : Segmenter.num_frames(windows.shape[1])]
    return torch.eye(7)[torch.tensor([0, 2, 5])[middles.long()]].log()


@pytest.mark.parametrize("step", [0.37, 1, 10])
@pytest.mark.parametrize("samples", [70_001, 160_000, 555_555])
def test_overlap_add_keeps_time_to_the_last_cell(segmenter, monkeypatch, samples, step):
    monkeypatch.setattr(Segmenter, "__call__", hear_the_amplitude)
    monkeypatch.setattr(
        Segmenter, "slide", lambda self, x, seconds: self(x.unfold(0, 160_000, round(seconds * RATE)))
    )
    audio = (torch.arange(samples) // 27_000 + 1) % 3.0
    wrong = (segmenter.count_voices(audio, step).round() != audio[::270]).nonzero()[:, 0]
    assert set((wrong % 100).tolist()) <= {0, 99}  # only beside a change


def test_a_long_phrase_is_cut_at_its_lull():
    overlap, level = torch.zeros(1000, dtype=torch.bool), torch.zeros(1000)
    overlap[590:620], level[598:603] = True, -20
    first, second = join_phrases(Activity(torch.ones_like(overlap), overlap), level, 1000 * CELL, 1, 12, 0)
    assert first == (0, 600 * CELL, [(590 * CELL, 600 * CELL)])
    assert second == (600 * CELL, 1000 * CELL, [(600 * CELL, 620 * CELL)])


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 400), min_size=1, max_size=6), st.floats(0, 1), st.floats(2.1, 5))
def test_phrases_keep_their_limits_and_lose_only_short_stretches(lengths, shortest, ratio):
    voice = torch.cat([torch.full((n,), i % 2 == 0) for i, n in enumerate(lengths)])
    longest, activity = 0.1 + shortest * ratio, Activity(voice, torch.zeros_like(voice))
    phrases = join_phrases(activity, torch.randn(len(voice)), len(voice) * CELL, shortest, longest, 0)
    assert all(shortest <= end - start <= longest + 1e-9 for start, end, _ in phrases)
    assert all(a.end <= b.start for a, b in pairwise(phrases))
    kept = sum(n * CELL for n in lengths[::2] if n * CELL >= shortest)
    assert sum(end - start for start, end, _ in phrases) == pytest.approx(kept)


@pytest.mark.parametrize("hum", [0, 50, 60])
def test_a_held_vowel_is_one_phrase_and_hum_and_room_tone_are_none(segmenter, hum):
    audio = F.pad(sing([57], 5), (3 * RATE, 3 * RATE))
    angle = 2 * torch.pi * hum * torch.arange(len(audio)) / RATE
    audio += 1e-3 * torch.randn_like(audio) + 0.01 * sum((k * angle).sin() / k for k in (1, 2, 3))
    (phrase,) = find_phrases(audio, RATE, segmenter=segmenter)
    assert 2.6 < phrase.start <= 3 and 8 <= phrase.end < 8.3


def test_legato_between_rests_is_kept(segmenter, data):
    song = load_audio(data / "singing/singing-female.wav", RATE)[0]
    voice = segmenter.activity(F.pad(song, (2 * RATE, 2 * RATE))).voice
    assert voice[round(2.1 / CELL) : round(7.7 / CELL)].all() and not voice[: round(1.6 / CELL)].any()


def evidence(frames=300):
    return Evidence(torch.zeros(frames), torch.zeros(frames), torch.full((frames,), -80.0), 270 * frames)


def test_two_voices_are_an_overlap():
    heard = evidence()
    heard.voices[100:150], heard.voices[150:200] = 1, 2
    voice, overlap = detect(heard)
    assert torch.equal(voice, heard.voices > 0) and torch.equal(overlap, heard.voices == 2)


def test_a_consonant_that_runs_into_a_note_is_part_of_it_and_one_apart_is_not():
    heard = evidence()
    heard.f0[150:200], heard.level[150:200] = 300, -20
    heard.level[135:150] = heard.level[40:55] = -40
    voice = detect(heard).voice
    assert voice[135:200].all() and not voice[:135].any()


@pytest.mark.parametrize(("down", "kept"), [(30, True), (50, False)])
def test_notes_far_under_the_singing_are_accompaniment_but_a_quiet_verse_is_sung(down, kept):
    heard = evidence(1200)
    heard.f0[100:1100], heard.level[100:1100] = 220, -10 - down
    heard.level[100:300] = -10
    voice = detect(heard).voice
    assert voice[100:300].all() and voice[320:1100].tolist() == [kept] * 780
