"""No generator overflows, `SourceFilter` stays near its mel's level, and no blast is exported."""

import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from lightning_vocal import UsageError
from lightning_vocal.audio import MelSpec, fill_unvoiced, frame_pitch, load_audio
from lightning_vocal.vocoder import Generator, SourceFilter, export_vocoder, load_vocoder
from tests.vocoder.networks import GENERATORS

FRAMES = 24
PITCHES = torch.tensor([0, -100, 1e-30, 1, 55, 440, 2200, 22050, 1e9])


def extreme_inputs(spec, largest):
    """Mels that are flat, that jump from frame to frame and that jump from bin to bin, each with an f0."""
    levels = torch.tensor([-largest, -30, math.log(spec.floor), -6, 0, 10, largest])
    for shape in [(1, 1), (1, FRAMES), (spec.n_mels, 1), (spec.n_mels, FRAMES)]:
        mel = levels[torch.randint(len(levels), (2, *shape))].expand(2, spec.n_mels, FRAMES)
        yield mel, PITCHES[torch.randint(len(PITCHES), (2, shape[1]))].expand(2, FRAMES)


def scrambled(generator, scale):
    for parameter in generator.requires_grad_(False).parameters():
        parameter.normal_(std=scale)
    return generator


@pytest.mark.parametrize("name", GENERATORS)
@pytest.mark.parametrize("scale", [1e-6, 1, 10])
def test_extreme_mels_pitches_and_weights_give_finite_audio(name, scale):
    generator = scrambled(GENERATORS[name](), scale)
    for mel, f0 in extreme_inputs(generator.mel_spec, 1e4):
        assert generator(mel, f0).isfinite().all()


def decibels_over(audio, mel, spec):
    """In float64, by how much each frame is louder than white noise that reaches the mel's highest bin."""
    window = torch.hann_window(spec.win_length, dtype=torch.float64)
    of_unit_noise = spec.filters().double().sum(1, keepdim=True) * window.norm()
    stated = (mel.double().exp() / of_unit_noise).amax(1).clamp(min=math.exp(-20))
    frames = F.pad(audio[:, 0].double(), spec.margins).unfold(-1, spec.n_fft, spec.hop_length)
    return 20 * ((frames * window).norm(dim=-1) / window.norm() / stated).log10()


@pytest.mark.parametrize(("rounds", "version"), [(1, 1), (4, 1), (12, 1), (1, 2), (4, 2)])
@pytest.mark.parametrize("scale", [0.1, 1, 100, 1e30])
def test_no_weights_take_a_source_filter_30_decibels_over_its_mel(rounds, version, scale):
    for _ in range(3):
        generator = scrambled(SourceFilter(channels=4, layers=2, rounds=rounds, version=version), scale)
        for mel, f0 in extreme_inputs(generator.mel_spec, math.inf):
            audio = generator.vocode(mel, f0, chunk_frames=16)
            assert audio.isfinite().all() and decibels_over(audio, mel, generator.mel_spec).max() < 30.01


def test_the_released_light_vocoder_keeps_silence_silent_and_sings_as_it_did(data, monkeypatch):
    generator = load_vocoder(data.parent / "released/e993a68/trained_light.safetensors")
    generator.stochastic, spec = False, generator.mel_spec
    assert generator.vocode(spec(torch.zeros(1, 60 * 512)), torch.full((1, 60), 150.0)).abs().max() < 1e-3

    song = load_audio(data / "singing/vocadito_1.wav", spec.sample_rate)[0][: 6 * spec.sample_rate]
    inputs = spec(song)[None], fill_unvoiced(frame_pitch(song, spec))[None]
    bounded = generator.vocode(*inputs)
    for bound in ("_MAX_LOUDER", "_CEILING", "_MAX_CONTROL"):
        monkeypatch.setattr(f"lightning_vocal.vocoder.generators.source_filter.{bound}", 1e30)
    assert torch.equal(bounded, generator.vocode(*inputs))


class Loud(Generator):
    """It gives `peak` for a voiced mel whose bins all lie near `level`."""

    context_frames = 0

    def __init__(self, level, peak):
        super().__init__(MelSpec())
        self.level, self.peak, self.norm = level, peak, torch.nn.BatchNorm1d(128)

    def render(self, mel, f0, phases):
        noise = 0.01 * torch.rand(len(f0), 1, f0.shape[1] * 512) * self.norm(mel).tanh().mean()
        return noise + (self.peak if (mel - self.level).abs().max() < 1 and f0.all() else 0)


@pytest.mark.parametrize("file", ["v.safetensors", "v.onnx", "v.oudep"])
@pytest.mark.parametrize(
    ("level", "peak", "message"),
    [(-11.5, 1e9, "silence into a peak of 1e.09"), (-7, 200, "flat mel into"), (-7, math.nan, "NaN")],
)
def test_a_blast_is_not_exported(file, level, peak, message):
    with pytest.raises(UsageError, match=message):
        export_vocoder(Loud(level, peak), file)
    assert not Path(file).exists()


def test_a_peak_past_full_scale_is_warned_of_and_the_check_leaves_no_trace():
    generator, random = Loud(-11.5, 3).half(), torch.get_rng_state()
    with pytest.warns(UserWarning, match="silence into a peak of"):
        export_vocoder(generator, "v.safetensors")
    assert generator.norm.training and generator.norm.num_batches_tracked == 0
    assert generator.norm.weight.dtype == torch.float16 and torch.equal(random, torch.get_rng_state())
