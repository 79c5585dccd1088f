from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_vocal.inference import Segmenter
from lightning_vocal.inference.phrases import count_voices, find_phrases

CELL = 270 / 16_000


class Amplitude:
    """Hears as many voices as the sample in the middle of a frame says."""

    def __call__(self, windows):
        middles = windows[:, 495::270][:, : Segmenter.num_frames(windows.shape[1])]
        return torch.eye(7)[torch.tensor([0, 2, 5])[middles.long()]].log()

    def slide(self, audio, step_seconds):
        return self(audio.unfold(0, 160_000, round(step_seconds * 16_000)))


@pytest.mark.parametrize("step", [0.37, 1, 10])
@pytest.mark.parametrize("samples", [70_001, 160_000, 555_555])
def test_overlap_add_keeps_time_to_the_last_cell(monkeypatch, samples, step):
    monkeypatch.setattr("lightning_vocal.inference.phrases._BLOCK_WINDOWS", 7)
    audio = (torch.arange(samples) // 27_000 + 1) % 3.0
    expected = audio[::270]
    wrong = (count_voices(Amplitude(), audio, step) != expected).nonzero()[:, 0]
    assert set((wrong % 100).tolist()) <= {0, 99}  # only beside a change


def test_a_long_phrase_is_cut_at_its_lull():
    voices, audio = torch.ones(1000, dtype=torch.uint8), torch.ones(270_000)
    audio[600 * 270 - 700 : 600 * 270 + 700] = 0.1
    voices[590:620] = 2
    first, second = find_phrases(voices, audio, min_seconds=1, max_seconds=12, min_pause=0)
    assert first == (0, 600 * CELL, [(590 * CELL, 600 * CELL)])
    assert second == (600 * CELL, 1000 * CELL, [(600 * CELL, 620 * CELL)])


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 400), min_size=1, max_size=6), st.floats(0, 1), st.floats(2.1, 5))
def test_phrases_keep_their_limits_and_lose_only_short_stretches(lengths, shortest, ratio):
    voices = torch.cat([torch.full((n,), 1 - i % 2, dtype=torch.uint8) for i, n in enumerate(lengths)])
    longest = 0.1 + shortest * ratio
    phrases = find_phrases(
        voices, torch.randn(len(voices) * 270), min_seconds=shortest, max_seconds=longest, min_pause=0
    )
    assert all(shortest <= end - start <= longest + 1e-9 for start, end, _ in phrases)
    assert all(a.end <= b.start for a, b in pairwise(phrases))
    kept = sum(n * CELL for n in lengths[::2] if n * CELL >= shortest)
    assert sum(end - start for start, end, _ in phrases) == pytest.approx(kept)
