import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from lightning_vocal.audio import MelSpec, load_audio, track_pitch
from lightning_vocal.audio.f0 import fill_unvoiced
from lightning_vocal.audio.synthetic import sing_phrase
from lightning_vocal.vocoder import HarmonicNoise, NSFHiFiGAN, layers, load_vocoder
from lightning_vocal.vocoder.generators.base import accumulate_phase
from tests.vocoder.networks import GENERATORS, inputs

every_generator = pytest.mark.parametrize("name", GENERATORS)


def quiet(generator):
    generator.stochastic = False
    return generator.requires_grad_(False)


@pytest.mark.parametrize("kind", ["nsf", "mini_nsf"])
def test_openvpi_checkpoints_reproduce_their_waveforms_and_mel(data, kind):
    expected = load_file(data / "reference/openvpi_outputs.safetensors")
    generator = quiet(load_vocoder(data / f"reference/openvpi_{kind}"))
    audio, _ = load_audio(data / "singing/singing-female.wav")
    assert (generator.mel_spec(audio[None, :44032]) - expected["mel"]).abs().max() < 1e-3
    assert (generator(expected["mel"], expected["f0"]) - expected[f"waveform_{kind}"]).abs().max() < 1e-5


def test_block_type_2_is_hifigans():
    """No published checkpoint has it, so here it is in float64, with PyTorch's own weight norm."""
    block = GENERATORS["standard-block-2"]().resblocks[2]
    weights, x = {key: value.double() for key, value in block.state_dict().items()}, torch.randn(1, 16, 200)
    expected = x.double()
    for index, dilation in enumerate([3, 12]):
        weight = torch._weight_norm(weights[f"convs.{index}.weight_v"], weights[f"convs.{index}.weight_g"], 0)
        bias = weights[f"convs.{index}.bias"]
        expected = expected + F.conv1d(F.leaky_relu(expected, 0.1), weight, bias, 1, "same", dilation)
    torch.testing.assert_close(block(x), expected.float())


@every_generator
@pytest.mark.parametrize("chunk_frames", [7, 69, 70, 500])
def test_chunks_equal_the_whole(name, chunk_frames):
    generator = quiet(GENERATORS[name]())
    mel, f0 = inputs(generator, 70, batch=2)
    whole = generator(mel, f0)
    assert whole.shape == (2, 1, 70 * generator.mel_spec.hop_length)
    shares = []
    chunked = generator.vocode(mel, f0, chunk_frames, progress=shares.append)
    assert (chunked - whole).abs().max() < 1e-5 * whole.abs().max()
    assert sum(shares) == pytest.approx(1)


@every_generator
def test_context_covers_all_that_a_frame_depends_on(name):
    """An untrained network's far taps are too faint for the test above to see, but NaN is not faint."""
    generator = quiet(GENERATORS[name]())
    reach, hop = generator.context_frames, generator.mel_spec.hop_length
    mel, f0 = inputs(generator, 2 * reach + 3)
    phases = generator.phases(f0)
    for tensor in (mel, f0, phases):
        tensor[..., [0, -1]] = math.nan
    audio = generator.render(mel, f0, phases)[0, 0]
    assert audio[0].isnan() and audio[(reach + 1) * hop : (reach + 2) * hop].isfinite().all()


@pytest.mark.parametrize("name", ["standard", "standard-block-2", "mini-24k"])
def test_tiles_equal_the_whole_and_reach_as_far_as_the_blocks_do(name, monkeypatch):
    """These networks are so narrow that one tile of the real size would hold all of their input."""
    monkeypatch.setattr(layers, "_TILE_VALUES", 0)
    monkeypatch.setattr(layers, "_MIN_TILE", 301)
    generator = quiet(GENERATORS[name]())
    mel, f0 = inputs(generator, 12, batch=2)
    whole = generator(mel, f0)
    assert (generator.vocode(mel, f0) - whole).abs().max() < 1e-5 * whole.abs().max()

    x = torch.zeros(1, generator.arguments["channels"] // 2, 1000)
    x[..., 500] = math.nan  # unlike a far tap, it is not faint
    (spoilt,) = generator._blocks(0, x)[0, 0].isnan().nonzero(as_tuple=True)
    assert (spoilt - 500).abs().max() <= generator.block_reach


def test_chunks_share_their_random_phases(monkeypatch):
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
    generator = GENERATORS["standard"]().requires_grad_(False)
    mel, f0 = inputs(generator, 60)
    torch.manual_seed(1)
    whole = generator(mel, f0)
    torch.manual_seed(1)
    torch.testing.assert_close(generator.vocode(mel, f0, 16), whole, atol=1e-6, rtol=0)
    assert (generator(mel, f0) - whole).abs().max() > 1e-4


def test_noise_does_not_click_between_chunks():
    class Rumble(HarmonicNoise):
        def _filter(self, sources, log_gains):
            lowpass = (-0.5 * torch.arange(64.0)).clamp(min=-12)
            return super()._filter(sources, lowpass.expand_as(log_gains))

    generator = Rumble(channels=1, layers=0)
    audio = generator.vocode(torch.zeros(1, 128, 200), torch.zeros(1, 200), chunk_frames=5)[0, 0]
    steps = audio.diff().abs()
    assert steps[511::512].max() < 5 * audio.diff().std() < audio.std() / 3


@every_generator
def test_stochastic_switches_all_randomness(name):
    generator = GENERATORS[name]()
    generator.hidden_noise = 0.1
    mel, f0 = inputs(generator, 12)
    assert not torch.equal(generator(mel, f0), generator(mel, f0))
    state = torch.get_rng_state()
    assert torch.equal(quiet(generator)(mel, f0), generator(mel, f0))
    assert torch.equal(state, torch.get_rng_state())


@every_generator
def test_one_frame_gradients_and_pickling(name):
    generator = pickle.loads(pickle.dumps(GENERATORS[name]()))
    mel, f0 = inputs(generator, 12)
    assert generator(mel[..., :1], f0[:, :1]).shape == (1, 1, generator.mel_spec.hop_length)
    generator(mel, f0).square().sum().backward()
    if getattr(generator, "voicing", None):
        assert all(weight.grad is None for weight in generator.voicing.parameters())
        generator(mel, f0, voicing=True).sum().backward()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in generator.parameters())


@pytest.mark.parametrize("name", ["standard", "mini", "light"])
def test_autocast_leaves_the_source_in_full_precision(name):
    generator = quiet(GENERATORS[name]())
    mel, f0 = inputs(generator, 100)
    expected_phases, expected = generator.phases(f0), generator(mel, f0)
    with torch.autocast("cpu", torch.bfloat16):
        phases, audio = generator.phases(f0), generator(mel, f0)
    assert torch.equal(phases, expected_phases)
    assert audio.dtype == torch.float32
    assert (audio - expected).norm() < 0.05 * expected.norm()


def test_phase_does_not_drift_over_an_hour():
    cycles = 1 + 10 * torch.rand(310_000)
    error = accumulate_phase(cycles) - (cycles.double().cumsum(0) - cycles)
    assert (error - error.round()).abs().max() < 1e-6


@pytest.mark.parametrize("hertz", [70.0, 261.6, 1046.5])
def test_the_light_generator_sings_the_pitch_it_is_given(hertz):
    generator = quiet(HarmonicNoise())
    audio = generator(torch.full((1, 128, 40), -5.0), torch.full((1, 40), hertz))[0, 0]
    spectrum = np.abs(np.fft.rfft(audio[2048:-2048].numpy() * np.hanning(len(audio) - 4096)))[:2000] ** 2
    harmonic = np.fft.rfftfreq(len(audio) - 4096, 1 / 44100)[:2000] / hertz
    assert spectrum[np.abs(harmonic - harmonic.round()) * hertz < 8].sum() > 0.99 * spectrum.sum()
    assert spectrum[harmonic.round() == 1].sum() > 1e-3 * spectrum.sum()


def test_flat_filters_pass_a_signal_unchanged():
    sources = torch.randn(1, 2, 20 * 512)
    audio = HarmonicNoise()._filter(sources, torch.zeros(1, 2, 20, 64))
    torch.testing.assert_close(audio[0, 0, 1024:-1024], sources[0].sum(0)[1024:-1024], atol=1e-4, rtol=0)


def test_fill_unvoiced_is_linear_in_log_frequency():
    f0 = (100 + 500 * torch.rand(20, 30)) * (torch.rand(20, 30) < 0.3)
    for row, filled in zip(f0.numpy(), fill_unvoiced(f0).numpy(), strict=True):
        voiced = np.flatnonzero(row)
        np.testing.assert_allclose(
            filled, np.exp(np.interp(np.arange(30), voiced, np.log(row[voiced]))), 1e-5
        )
    assert fill_unvoiced(torch.zeros(1, 3)).tolist() == [[220, 220, 220]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mel_spec": MelSpec(hop_length=256)}, "multiply to 512, but the mel's hop_length is 256"),
        ({"upsample_kernels": [16, 16, 4, 4, 3]}, "upsample_kernels"),
        ({"upsample_kernels": [16, 16]}, "upsample_kernels"),
        ({"channels": 16}, "16 channels"),
        ({"block_kernels": [3, 7, 10]}, "block_kernels"),
        ({"block_dilations": [[1, 3, 5]]}, "block_dilations"),
        ({"source": "tiny"}, "source"),
        ({"block_type": 3}, "block_type"),
    ],
)
def test_impossible_networks_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        NSFHiFiGAN(**arguments)


@pytest.mark.parametrize("shapes", [((1, 9, 128), (1, 9)), ((1, 128, 9), (1, 10)), ((128, 9), (9,))])
def test_wrong_shapes_are_named(shapes):
    with pytest.raises(ValueError, match=r"mel \(batch, 128, frames\)"):
        HarmonicNoise()(*map(torch.zeros, shapes))


@pytest.mark.parametrize(("seed", "rate"), [(0, 44100), (1, 44100), (2, 16000)])
def test_synthetic_singing_has_a_breath_and_the_melody_it_claims(seed, rate):
    state = torch.get_rng_state()
    audio, f0 = sing_phrase(seed, rate, seconds=2)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(audio, sing_phrase(seed, rate, seconds=2)[0])
    assert 0.2 < audio.abs().max() < 1
    truth, tracked = f0[:: rate // 100], track_pitch(audio, rate)[:200]
    cents = 1200 * torch.log2(tracked / truth)[truth > 0]
    assert (cents.abs() < 50).float().mean() > 0.9
    assert truth.max() / truth[truth > 0].min() > 2 ** (1 / 12)
    assert audio[: rate // 3].std() > 1e-3 and not tracked[:30].any()
