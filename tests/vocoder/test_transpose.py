import math

import pytest
import torch

from lightning_vocal.audio import MelSpec
from lightning_vocal.vocoder.transpose import transpose_mel
from tests.vocoder.networks import phrase


def vowel_mel(hertz):
    """The same two formants and level at any pitch."""
    harmonics = hertz * torch.arange(1, 16000 // hertz, dtype=torch.float64)[:, None]
    gains = sum(1 / (1 + ((harmonics - formant) / 500) ** 2) for formant in (600, 2800))
    audio = (0.05 * gains * torch.sin(2 * math.pi * harmonics * torch.arange(8192) / 44100)).sum(0)
    return MelSpec()(0.07 * audio / audio.std() + 3e-3 * torch.randn(8192))[:, 3:-3]


@pytest.mark.parametrize(
    ("hertz", "semitones", "error_left"),
    [(220, 4, 0.4), (415, 7, 0.4), (415, -5, 0.4), (150, 12, 0.5)],  # an octave doubles the peaks' width too
)
def test_the_result_is_close_to_the_same_vowel_sung_at_the_new_pitch(hertz, semitones, error_left):
    ratio = 2 ** (semitones / 12)
    mel, expected = vowel_mel(hertz), vowel_mel(hertz * ratio)
    moved = transpose_mel(mel, torch.full((10,), float(hertz)), ratio, MelSpec())
    assert (moved.exp() - expected.exp()).norm() < error_left * (mel.exp() - expected.exp()).norm()


def test_unvoiced_frames_and_a_ratio_of_one_change_nothing():
    item = phrase(0, 50)
    mel, f0 = item["mel"], item["f0"]
    torch.testing.assert_close(transpose_mel(mel, f0, 1.0, MelSpec()), mel)
    assert torch.equal((transpose_mel(mel, f0, 1.5, MelSpec()) == mel).all(0), f0 == 0)


@pytest.mark.parametrize("spec", [MelSpec(), MelSpec(log_base=10, power=2, normalize=False)])
def test_a_batch_takes_a_ratio_for_each_item(spec):
    items, ratios = [phrase(seed, 60, spec) for seed in range(2)], torch.tensor([0.6, 1.5])
    mel, f0 = (torch.stack([item[key] for item in items]) for key in ("mel", "f0"))
    moved = transpose_mel(mel, f0, ratios, spec)
    for index, ratio in enumerate(ratios.tolist()):
        torch.testing.assert_close(moved[index], transpose_mel(mel[index], f0[index], ratio, spec))
