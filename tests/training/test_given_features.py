import dataclasses
import math
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import torch.nn.functional as F

from lightning_vocal.audio import load_audio
from tests.training.test_data import joined, singing
from tests.vocoder.recordings import SPEC, write_tone

FRAMES = 60


def song(frames=FRAMES, spec=SPEC):
    """Write a swell of noise. Return its audio, and its mel as an acoustic model might blur it."""
    Path("songs/alto").mkdir(parents=True)
    noise = np.random.default_rng(0).uniform(-0.2, 0.2, frames * 128) * np.geomspace(0.01, 1, frames * 128)
    soundfile.write("songs/alto/a.wav", noise, 16000, "FLOAT")
    audio, _ = load_audio("songs/alto/a.wav")
    return audio, F.avg_pool2d(spec(audio)[None], 3, 1, 1, count_include_pad=False)[0]


def give(**arrays):
    Path("given/alto").mkdir(parents=True, exist_ok=True)
    np.savez_compressed("given/alto/a.npz", **arrays)


@pytest.mark.parametrize("spec", [SPEC, dataclasses.replace(SPEC, log_base=10, power=2, floor=1e-10)])
def test_a_crop_gets_the_given_frames_of_its_audio_at_its_gain(spec):
    audio, mel = song(spec=spec)
    give(mel=mel, f0=100 + np.arange(FRAMES))
    (batch,) = singing(
        features="given", mel_spec=spec, val_share=0, gain_prob=0.5, batch_size=12
    ).train_dataloader()
    for crop, crop_mel, f0 in zip(batch["audio"], batch["mel"], batch["f0"], strict=True):
        start = int(f0[0]) - 100
        original = audio[start * 128 : (start + 16) * 128]
        torch.testing.assert_close(crop / crop.norm(), original / original.norm())
        assert f0.tolist() == list(range(100 + start, 116 + start))
        louder = (spec(crop) - spec(original)).mean()
        torch.testing.assert_close(crop_mel, mel[:, start : start + 16] + louder, atol=1e-4, rtol=0)


@pytest.mark.parametrize("frames", [FRAMES, SPEC.n_mels])
@pytest.mark.parametrize(
    "layout", [lambda mel: mel.T, lambda mel: mel[None].double(), lambda mel: F.pad(mel, (0, 1)).T[None]]
)
def test_every_layout_gives_the_same_clip(layout, frames):
    _, mel = song(frames)
    give(mel=layout(mel))
    write_tone("songs/b.wav", 300)
    np.savez("given/b.npz", f0=np.full(125, 300))
    (clip,) = singing(features="given", val_paths="songs/alto/a.wav").val_dataloader()
    assert torch.equal(clip["mel"][0], mel)


def test_a_given_f0_is_shifted_with_the_audio_and_an_edit_is_noticed():
    song()
    give(f0=np.full(FRAMES + 1, 200))
    options = {"features": "given", "val_share": 0, "pitch_shift_prob": 1, "pitch_shift_semitones": (12, 12)}
    assert set(joined(singing(**options).train_dataloader(), "f0").flatten().tolist()) == {400}
    give(f0=np.r_[np.full(30, np.nan), np.full(30, 200)], uv=np.arange(FRAMES) >= 30)
    assert not joined(singing(**options).train_dataloader(), "f0").any()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (lambda mel: {"mel": mel / math.log(10)}, r"base 10, .* Multiply it by 2\.30259"),
        (lambda mel: {"mel": mel / math.log(10) * 20}, "in decibels"),
        (lambda mel: {"mel": mel[:, ::2]}, r"\(20, 30\), but .* hop of 128, its recording has 60 frames"),
        (lambda mel: {"mel": mel * np.nan}, "NaN"),
        (lambda mel: {"f0": np.full(120, 200)}, "120 frames of f0"),
        (lambda mel: {"f0": np.full(60, 5.3)}, "must be in Hz"),
        (lambda mel: {"f0": np.array([{}])}, "numeric arrays"),
        (lambda mel: {"pitch": mel}, "has the array `pitch` and no `f0`"),
    ],
)
def test_features_that_do_not_fit_their_recording_are_named(arrays, message):
    give(**arrays(song()[1]))
    with pytest.raises(ValueError, match=rf"a\.npz .*{message}"):
        singing(features="given").setup("fit")


def test_what_cannot_be_obeyed_is_said():
    _, mel = song()
    give(mel=mel.exp())
    with pytest.warns(UserWarning, match="far from their own"):
        singing(features="given").setup("fit")
    give(mel=mel)
    with pytest.raises(ValueError, match="Set pitch_shift_prob to 0"):
        singing(features="given", pitch_shift_prob=0.1).train_dataloader()
    write_tone("other/alto/a.wav", 300)
    with pytest.raises(ValueError, match=r"both take their features from alto/a\.npz"):
        singing(features="given", val_paths="other").setup("fit")
    write_tone("songs/b.wav", 300)
    with pytest.raises(ValueError, match=r"given/b\.npz cannot be opened"):
        singing(features="given").setup("fit")
