import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lightning_vocal.audio import Clip, MelSpec, load_audio
from lightning_vocal.audio.io import resample
from lightning_vocal.metrics import Duration, MelCepstralDistortion, MelDistance, MultiResolutionSTFT
from tests.metrics.sounds import mel_cepstra, sing

CHANGES = {
    "half_gain": lambda x: x / 2,
    "two_tap_lowpass": lambda x: (x + F.pad(x, (1, -1))) / 2,
    "echo_441": lambda x: x + F.pad(x, (441, -441)) / 2,
}


def test_mcd_and_mstft_match_sptk_and_auraloss(data):
    answers = json.loads((data / "reference/spectral_metrics.json").read_text())
    assert len(answers) == 9
    without_c0, with_c0 = MelCepstralDistortion(align="none"), MelCepstralDistortion(True, align="none")
    for answer in answers:
        audio, rate = load_audio(data / "singing" / answer["file"])
        clips = [Clip(CHANGES[answer["change"]](audio), rate, audio)]
        assert without_c0.score(clips) == [{"mcd": pytest.approx(answer["mcd_without_c0"], abs=2e-4)}]
        assert with_c0.score(clips) == [{"mcd_c0": pytest.approx(answer["mcd_with_c0"], abs=2e-4)}]
        assert MultiResolutionSTFT().score(clips) == [{"mstft": pytest.approx(answer["mstft"], rel=1e-4)}]


TIME = np.arange(1536) / 48000
HARD_TO_FIT = {
    "high note": sum(np.sin(2 * np.pi * 1000 * k * TIME) / k for k in range(1, 20)) / 3,
    "whistle": np.sin(2 * np.pi * 23000 * TIME),
    "constant": np.full_like(TIME, 0.5),
    "silence": np.zeros_like(TIME),
    "blast": 1e6 * np.sin(2 * np.pi * 440 * TIME),
}


@pytest.mark.parametrize("sound", HARD_TO_FIT)
def test_mel_cepstra_are_the_optimum_that_float64_finds(sound):
    audio = torch.from_numpy(HARD_TO_FIT[sound]).float()
    window = np.hamming(1024) * 32768 / np.linalg.norm(np.hamming(1024))
    power = np.abs(np.fft.fft(audio[:1024].numpy() * window)) ** 2 + 1e-6
    delay = np.exp(-2j * np.pi * np.arange(1024) / 1024)
    basis = 2 * np.cos(np.angle((delay - 0.55) / (1 - 0.55 * delay))[:, None] * np.arange(40))
    best = np.linalg.lstsq(basis, np.log(power))[0]
    for _ in range(40):
        residual = power / np.exp(basis @ best)
        best += np.linalg.solve(basis.T * residual @ basis, basis.T @ (residual - 1))
    assert 6.14 * np.linalg.norm(mel_cepstra(audio, 48000)[0].numpy() - best) < 1e-3  # in dB


@pytest.mark.parametrize("rate", [16000, 24000, 48000])
def test_half_the_gain_moves_only_c0(rate):
    audio = sing([60, 64], rate=rate)
    clips = [Clip(audio / 2, rate, audio)]
    expected = 10 / math.log(10) * math.sqrt(2) * math.log(2)
    assert MelCepstralDistortion(include_c0=True).score(clips) == [
        {"mcd_c0": pytest.approx(expected, abs=1e-3)}
    ]
    assert MelCepstralDistortion().score(clips) == [{"mcd": pytest.approx(0, abs=1e-3)}]


@pytest.mark.parametrize(("rate", "analysed_at"), [(8000, 16000), (32000, 24000), (96000, 48000)])
def test_mcd_takes_other_rates_to_a_customary_one(rate, analysed_at):
    audio = sing([60], rate=rate)
    expected = mel_cepstra(resample(audio, rate, analysed_at), analysed_at)
    torch.testing.assert_close(mel_cepstra(audio, rate), expected)


def test_alignment_forgives_timing_and_nothing_else():
    reference = sing([60, 64, 67, 72, None], 0.32)
    late = [Clip(reference.roll(256 * 10), 16000, reference)]
    other_vowels = [Clip(sing([None, 60, 64, 67, 72], 0.32), 16000, reference)]
    aligned, unaligned = MelCepstralDistortion(), MelCepstralDistortion(align="none")
    assert aligned.score(late)[0]["mcd"] < 0.3 * unaligned.score(late)[0]["mcd"]
    assert aligned.score(late)[0]["mcd"] < 0.5 * aligned.score(other_vowels)[0]["mcd"]


@pytest.mark.parametrize(("rate", "n_fft"), [(16000, 1024), (44100, 2048)])
def test_mel_l1_matches_librosa(rate, n_fft):
    import librosa

    def log_mel(audio):
        padded = np.pad(audio.double().numpy(), 3 * n_fft // 8, mode="reflect")
        options = {"n_mels": 128, "fmin": 40, "fmax": min(16000, rate / 2), "center": False, "power": 1}
        mel = librosa.feature.melspectrogram(y=padded, sr=rate, n_fft=n_fft, hop_length=n_fft // 4, **options)
        return np.log(mel.clip(min=1e-5))

    audio, reference = F.pad(sing([60], rate=rate), (0, round(0.3 * rate))), sing([61, 64], rate=rate)
    expected = np.abs(log_mel(audio) - log_mel(reference)).mean()
    assert MelDistance().score([Clip(audio, rate, reference)]) == [
        {"mel_l1": pytest.approx(expected, rel=1e-4)}
    ]


def test_mel_l1_is_in_natural_log_whatever_the_specification():
    noise = torch.randn(16000)
    metric = MelDistance(MelSpec(22050, 1024, 1024, 256, 80, f_max=7000, log_base=10, floor=1.0))
    assert metric.score([Clip(noise / 2, 16000, noise)]) == [{"mel_l1": pytest.approx(math.log(2), rel=1e-4)}]


@pytest.mark.parametrize("samples", [1025, 4321, 60000])
def test_mstft_matches_auraloss_at_any_length(samples):
    from auraloss.freq import MultiResolutionSTFTLoss

    audio, reference = torch.randn(2, samples) * torch.linspace(0, 1, samples)
    expected = MultiResolutionSTFTLoss()(audio[None, None], reference[None, None]).item()
    assert MultiResolutionSTFT().score([Clip(audio, 16000, reference)])[0]["mstft"] == pytest.approx(
        expected, rel=1e-5
    )


def test_duration_error_is_absolute_seconds():
    clips = [Clip(torch.zeros(samples), 16000, torch.zeros(16000)) for samples in (0, 12000, 24000)]
    assert [row["duration_error"] for row in Duration().score(clips)] == [1, 0.25, 0.5]


def test_mcd_names_a_dc_offset_that_the_reference_lacks(recwarn):
    audio = sing([45, None], 1)
    MelCepstralDistortion().score([Clip(audio + 0.003, 16000, sing([47, None], 1) + 0.003)])
    assert not recwarn
    with pytest.warns(UserWarning, match="DC offset"):
        MelCepstralDistortion().score([Clip(audio + 0.003, 16000, audio)])
