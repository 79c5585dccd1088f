import numpy as np
import pytest
import pyworld
import torch
from scipy.signal import butter, lfilter, sosfiltfilt

from lightning_vocal.audio import Clip, MelSpec, fill_unvoiced, frame_pitch, load_audio
from lightning_vocal.metrics import PESQ, MelDistance, PitchAccuracy
from lightning_vocal.vocoder import SourceFilter, transpose_mel

pytestmark = pytest.mark.parametrize(
    "spec", [MelSpec(), MelSpec(24000, 1024, 960, 240, 80, 0, 12000, log_base=10, power=2, floor=1e-10)]
)


def analyse(path, spec):
    real = load_audio(path, spec.sample_rate)[0]
    real = real[: len(real) // spec.hop_length * spec.hop_length]
    return real, spec(real)[None], frame_pitch(real, spec)[None]


def test_untrained_it_resynthesizes_real_singing_better_than_world(data, spec):
    (real, mel, f0), rate = analyse(data / "singing/vocadito_10.wav", spec), spec.sample_rate
    ours = [Clip(SourceFilter(spec).vocode(mel, fill_unvoiced(f0))[0, 0], rate, real)]
    world = pyworld.synthesize(*pyworld.wav2world(real.double().numpy(), rate), rate)[: len(real)]
    assert PESQ()(ours)["pesq"] > PESQ()([Clip(torch.from_numpy(world).float(), rate, real)])["pesq"]
    assert MelDistance()(ours)["mel_l1"] < 0.25


def test_untrained_it_transposes_a_voice_whose_harmonics_the_mel_resolves(data, spec):
    (real, mel, f0), ratio = analyse(data / "singing/singing-female.wav", spec), 2 ** (7 / 12)
    higher = SourceFilter(spec).vocode(transpose_mel(mel, f0, ratio, spec), fill_unvoiced(f0) * ratio)[0, 0]
    scores = PitchAccuracy(align="none", semitones=7)([Clip(higher, spec.sample_rate, real)])
    assert scores["pitch_accuracy"] > 0.96


def vowel(spec, period=200):
    """Pulses through two resonances, and what an untrained generator sings from their mel."""
    pulses = np.tile(np.eye(period)[0], 60 * spec.hop_length // period)
    for hertz in (700, 1500):
        pulses = lfilter([1], [1, -2 * 0.98 * np.cos(2 * np.pi * hertz / spec.sample_rate), 0.98**2], pulses)
    mel = spec(
        torch.from_numpy(
            0.3 * pulses / abs(pulses).max() + 1e-3 * np.random.default_rng(0).normal(size=len(pulses))
        )
    )[None]
    return mel, SourceFilter(spec).vocode(mel, torch.full((1, mel.shape[-1]), spec.sample_rate / period))[
        0, 0
    ]


def test_each_pulse_rings_and_dies_away_as_in_a_vocal_tract(spec):
    sung = vowel(spec)[1]
    energy = sung[: len(sung) // 200 * 200].view(-1, 200).square().mean(0)
    assert energy[:60].sum() > 5 * energy[-60:].sum()


def test_untrained_it_has_breath_at_the_top_of_a_vowel_and_none_at_the_bottom(spec):
    def periodicity(low, high):
        band = sosfiltfilt(
            butter(4, (low, high), "bandpass", fs=spec.sample_rate, output="sos"), vowel(spec)[1]
        )
        return np.corrcoef(band[:-200], band[200:])[0, 1]

    assert periodicity(100, 2000) > 0.95 and periodicity(8000, 11000) < 0.75


def test_the_rounds_of_matching_converge_faster_for_their_momentum(spec, monkeypatch):
    def distance():
        torch.manual_seed(0)
        mel, sung = vowel(spec)
        return (spec(sung) - mel).abs().mean()

    ours = distance()
    monkeypatch.setattr("lightning_vocal.vocoder.generators.mel_matching._MOMENTUM", 0)
    assert ours < 0.97 * distance()
