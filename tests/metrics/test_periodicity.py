import numpy as np
import pytest
import torch

from lightning_vocal.audio import Clip, load_audio
from lightning_vocal.metrics import Periodicity
from lightning_vocal.metrics.periodicity import band_periodicity

RATE = 44100


def tone(hertz, seconds=1.0, rate=RATE):
    """Equal harmonics up to the Nyquist frequency, with the power of unit noise in every band."""
    time = torch.arange(round(seconds * rate), dtype=torch.float64) / rate
    harmonics = torch.arange(1, rate / 2 / hertz)[:, None]
    wave = torch.cos(2 * torch.pi * hertz * harmonics * time + harmonics**2).sum(0)
    return (wave / wave.std()).float()


def scores(audio, reference, rate=RATE):
    return Periodicity().score([Clip(audio, rate, reference=reference)])[0]


@pytest.mark.parametrize("hertz", [110, 523.3])
@pytest.mark.parametrize("share", [0.5, 0.8, 1.0])
def test_a_bands_periodicity_is_the_share_of_its_power_that_repeats(hertz, share):
    audio = share**0.5 * tone(hertz) + (1 - share) ** 0.5 * torch.randn(RATE)
    found, _ = band_periodicity(audio, RATE, torch.full((1, 101), float(hertz)))
    assert found[5:-5, 1:].mean(0).tolist() == pytest.approx([share] * 3, abs=0.05)


def test_it_agrees_with_a_correlation_in_time_on_real_singing(data):
    from scipy.signal import butter, sosfiltfilt

    from lightning_vocal.audio import track_pitch

    audio = load_audio(data / "singing/vignesh.wav", RATE)[0]
    f0 = track_pitch(audio, RATE)
    band = sosfiltfilt(butter(8, (3000, 6000), "bandpass", fs=RATE, output="sos"), audio.double().numpy())
    frames, expected = [at for at in range(5, len(f0) - 5) if f0[at] > 0], []
    for at in frames:
        period, start = round(RATE / f0[at].item()), at * 441 - 441
        lags = range(period - 6, period + 7)
        pairs = ((band[start - lag // 2 :][:882], band[start - lag // 2 + lag :][:882]) for lag in lags)
        expected.append(max(np.corrcoef(*pair)[0, 1] for pair in pairs))
    found = band_periodicity(audio, RATE, f0[None])[0][frames, 2]
    assert found.mean().item() == pytest.approx(np.mean(expected), abs=0.06)
    assert np.corrcoef(found, expected)[0, 1] > 0.85


@pytest.mark.parametrize("rate", [16000, 22050, RATE])
def test_a_consonant_sung_as_a_tone_is_buzz_and_other_noise_is_not(rate):
    vowel = tone(220, 0.5, rate)
    reference, right = (torch.cat([vowel, torch.randn(rate // 2), vowel]) for _ in range(2))
    assert scores(right, reference, rate)["unvoiced_buzz"] < 0.03
    for hertz in (220, 311):  # also at a pitch that the reference never had
        buzzing = torch.cat([vowel, tone(hertz, 0.5, rate), vowel])
        assert scores(buzzing, reference, rate)["unvoiced_buzz"] > 0.65


def test_a_whispered_vowel_is_an_error_but_no_buzz():
    found = scores(torch.randn(RATE), tone(220))
    assert found["periodicity_error"] > 0.7
    assert found.get("unvoiced_buzz", 0) == 0


def test_level_and_silence_do_not_count():
    reference = torch.cat([tone(220, 0.5), torch.randn(RATE // 2), torch.zeros(RATE)])
    assert max(scores(reference / 100, reference).values()) < 1e-3
    assert scores(reference, None) == {}
