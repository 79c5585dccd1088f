import pytest
import torch

from lightning_vocal.audio import MelSpec
from lightning_vocal.training import augment


def test_the_blur_reaches_the_share_that_was_asked_for():
    mel = torch.randn(400, 8, 8)
    assert (augment.blur_randomly(mel, 0.25) != mel).flatten(1).any(1).float().mean() == pytest.approx(
        0.25, abs=0.07
    )


def test_the_transposition_goes_both_ways_up_to_its_limit(monkeypatch):
    monkeypatch.setattr(augment, "transpose_mel", lambda mel, f0, ratio, spec: 12 * ratio.log2().view_as(mel))
    semitones = augment.transpose_randomly(torch.zeros(400, 1, 1), None, MelSpec(), 1, 5)
    assert -5 <= semitones.min() < -4.5 and 4.5 < semitones.max() <= 5
