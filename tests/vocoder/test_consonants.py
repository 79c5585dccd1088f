"""What version 2 of `SourceFilter` adds: voicing, onsets, level, and care outside the mel."""

import math

import pytest
import torch
from lightning.pytorch import Trainer
from scipy.signal import butter, sosfiltfilt

from lightning_vocal import UsageError
from lightning_vocal.audio import Clip, MelSpec, fill_unvoiced, frame_pitch, load_audio
from lightning_vocal.metrics import Periodicity
from lightning_vocal.training.augment import vary_recordings
from lightning_vocal.vocoder import SingingData, SingingVocoder, SourceFilter, export_vocoder
from tests.vocoder.networks import GENERATORS, phrase, small_discriminator

SPEC, RATE = MelSpec(), 44100


def sing(generator, audio, f0):
    return generator.vocode(SPEC(audio)[None], f0.expand(1, len(audio) // 512))[0, 0]


def decibels(audio, low, high):
    hertz = torch.fft.rfftfreq(len(audio), 1 / RATE)
    spectrum = torch.fft.rfft(audio * torch.hann_window(len(audio)))
    return 20 * spectrum[(low <= hertz) & (hertz < high)].norm().log10().item()


@pytest.mark.parametrize("gain", [0.01, 30])
def test_a_gain_on_the_input_is_the_same_gain_on_the_output(gain):
    generator, item = GENERATORS["source-filter-2"](), phrase(0, 40)
    generator.stochastic, mel, f0 = False, item["mel"][None], fill_unvoiced(item["f0"][None])
    expected = generator.vocode(mel, f0)
    assert (generator.vocode(mel + math.log(gain), f0) / gain - expected).norm() < 1e-3 * expected.norm()


def test_a_burst_out_of_silence_starts_more_sharply_than_in_version_1():
    def early(version):
        shares = []
        for start in range(8192, 8704, 64):
            burst = 1e-4 * torch.randn(32 * 512)
            burst[start : start + 2000] += 0.1 * torch.randn(2000) * (-torch.arange(2000) / 400).exp()
            energy = sing(SourceFilter(version=version), burst, torch.zeros(1)).square()
            shares.append(energy[: start - 220].sum() / energy.sum())  # more than 5 ms too soon
        return sum(shares) / len(shares)

    assert early(2) < 0.6 * early(1)


def test_no_weights_add_a_band_above_the_mel_or_rumble_below_it():
    noise, generator = 0.05 * torch.randn(60 * 512), GENERATORS["source-filter-2"]()
    torch.nn.init.normal_(generator.last.weight, std=0.3)
    sung = sing(generator, noise, torch.tensor(220.0))
    above = [decibels(sung, low, low + 1500) for low in range(14500, 21000, 1500)]
    assert above == sorted(above, reverse=True) and above[-1] < above[0] - 15
    assert decibels(sing(SourceFilter(version=2), noise, torch.zeros(1)), 0, 15) < decibels(noise, 0, 15) - 15


def test_a_low_voice_peaks_lower_than_in_version_1(data):
    audio = load_audio(data / "singing/vocadito_1.wav", RATE)[0][: 400 * 512]
    f0 = fill_unvoiced(frame_pitch(audio, SPEC)[None])
    old, new = (sing(SourceFilter(version=version), audio, f0).abs().max() for version in (1, 2))
    assert new < 0.85 * old


def test_a_short_training_tells_an_unheard_singers_sibilant_from_her_vowel_and_buzzes_less(data):
    audio = load_audio(data / "labelled/nitech_004.flac", RATE)[0][6 * RATE :][: 300 * 512]
    f0 = fill_unvoiced(frame_pitch(audio, SPEC)[None])
    generator = SourceFilter(channels=2, layers=1, rounds=1, version=2)

    def buzz():
        return Periodicity().score([Clip(sing(generator, audio, f0), RATE, audio)])[0]["unvoiced_buzz"]

    before = buzz()
    module = SingingVocoder(
        generator,
        discriminator_start_step=None,
        consonant_prob=0.5,
        generator_optimizer=lambda weights: torch.optim.Adam(weights, 5e-3),
    )
    songs = SingingData(data / "singing/vocadito_1.wav", batch_size=3, crop_frames=20, val_share=0)
    Trainer(max_steps=50, accelerator="cpu", barebones=True, limit_val_batches=0).fit(module, songs)
    odds = generator(SPEC(audio)[None], f0, voicing=True)[0]
    assert (odds[126:131] < 0).all() and (
        odds[140:165] > 0
    ).all()  # by the corpus's labels, "sh" and then "i"
    assert buzz() < before - 0.05


def tones(count=64):
    audio = 0.1 * torch.sin(2 * torch.pi * 220 * torch.arange(32 * 512) / RATE).repeat(count, 1)
    audio += 1e-3 * torch.randn_like(audio)
    return {"audio": audio, "mel": SPEC(audio), "f0": torch.full((count, 32), 220.0)}


def test_a_made_up_consonant_is_unvoiced_and_the_mel_follows_the_audio():
    batch = tones()
    varied = vary_recordings(batch | {"mel": batch["mel"] + 0.5}, SPEC, 0.5, 0)
    torch.testing.assert_close(varied["mel"], SPEC(varied["audio"]) + 0.5)  # a given mel keeps its error
    unvoiced = varied["f0"] == 0
    assert 20 < unvoiced.any(1).sum() < 44
    assert torch.equal(varied["audio"][~unvoiced.any(1)], batch["audio"][~unvoiced.any(1)])
    low = sosfiltfilt(butter(4, 400, fs=RATE, output="sos"), varied["audio"].numpy())
    tone = torch.from_numpy(low.copy()).view(64, 32, 512).std(-1)
    assert tone[unvoiced].median() < 0.05 * tone[~unvoiced].median()
    assert (varied["audio"].view(64, 32, 512) == 0).all(-1).any()  # some are rests


def test_a_colour_moves_the_spectrum_by_a_few_decibels_and_leaves_the_pitch():
    batch = tones()
    varied = vary_recordings(batch, SPEC, 0, 1)
    assert 2 < 8.69 * (varied["mel"] - batch["mel"])[..., 4:-4].std() < 7
    assert torch.equal(varied["f0"], batch["f0"]) and varied["audio"].abs().max() <= 1


def test_an_older_model_goes_on_as_it_was_under_a_recipe_for_version_2():
    export_vocoder(old := GENERATORS["source-filter"](), "old.safetensors")
    with pytest.warns(UserWarning, match="version 1"):
        new = GENERATORS["source-filter-2"]()
        module = SingingVocoder(new, discriminator_start_step=None, warm_start="old.safetensors")
    torch.testing.assert_close(module.generator.state_dict(), old.state_dict())


def test_settings_that_cannot_be_obeyed_are_refused():
    with pytest.raises(UsageError, match="None means never"):
        SingingVocoder(SourceFilter(), small_discriminator(), discriminator_start_step=None)
    with pytest.raises(UsageError, match="version must be one of"):
        SourceFilter(version=3)
    with pytest.raises(UsageError, match="2 to tell the voicing"):
        SourceFilter()(torch.zeros(1, 128, 4), torch.zeros(1, 4), voicing=True)
