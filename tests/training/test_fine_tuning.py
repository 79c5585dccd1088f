import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from auraloss.freq import STFTLoss
from torch import nn
from torch.utils.data import default_collate

from lightning_vocal import UsageError
from lightning_vocal.audio import MelSpec
from lightning_vocal.vocoder import (
    NSFHiFiGAN,
    SingingDiscriminator,
    SingingVocoder,
    export_vocoder,
    load_vocoder,
    multi_resolution_stft,
)
from tests.training.test_module import trainer, vocoder
from tests.vocoder.networks import GENERATORS, inputs, loaders, phrase


def test_the_discriminator_is_taken_from_our_checkpoint_or_its_absence_is_named():
    (run := trainer(max_steps=1)).fit(module := vocoder(), loaders(8)[0])
    run.save_checkpoint("a.ckpt")
    tuned = SingingVocoder(warm_start="a.ckpt", warm_start_discriminator=True)
    torch.testing.assert_close(tuned.state_dict(), module.state_dict(), rtol=0, atol=0)
    export_vocoder(module.generator, "a.safetensors")
    with pytest.raises(UsageError, match="holds a generator alone"):
        SingingVocoder(warm_start="a.safetensors", warm_start_discriminator=True)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_openvpis_period_discriminator_scores_as_it_did():
    theirs, widths = nn.Module(), [(1, 4, 3), (4, 6, 1)]
    theirs.convs = nn.ModuleList(
        nn.utils.weight_norm(nn.Conv2d(a, b, (5, 1), (s, 1), (2, 0))) for a, b, s in widths
    )
    theirs.conv_post = nn.utils.weight_norm(nn.Conv2d(6, 1, (3, 1), 1, (1, 0)))
    generator = GENERATORS["mini"]()
    state = {f"discriminator.mpd.discriminators.0.{key}": value for key, value in theirs.state_dict().items()}
    torch.save({"state_dict": state | generator.state_dict(prefix="generator.")}, "theirs.ckpt")
    ours = SingingDiscriminator([3], [4, 6], [])
    SingingVocoder(generator, ours, warm_start="theirs.ckpt", warm_start_discriminator=True)
    x = (audio := torch.randn(1, 1, 300)).view(1, 1, 100, 3)
    for layer in theirs.convs:
        x = F.leaky_relu(layer(x), 0.1)
    torch.testing.assert_close(ours(audio)[0][-1][:, 0], theirs.conv_post(x)[0, 0].T)


@pytest.mark.parametrize("prob", [0, 1])
def test_pitch_control_moves_the_mel_alone_and_marks_only_a_model_that_was_taught(prob):
    module, batch, given = vocoder("mini", pitch_control_prob=prob), default_collate([phrase(0, 40)]), []
    module.generator.register_forward_pre_hook(lambda _, inputs: given.append(inputs))
    module.generate(batch)
    ((mel, f0),), voiced = given, batch["f0"] > 0
    assert torch.equal(mel, batch["mel"]) != bool(prob) and torch.allclose(f0[voiced], batch["f0"][voiced])
    export_vocoder(module.generator, "out", format="openvpi")
    assert json.loads(Path("out/config.json").read_text()).get("pc_aug", False) == bool(prob)


def test_the_stft_loss_is_auralosss():
    real, fake = 0.1 * torch.randn(2, 1, 1, 8192)
    real[..., :1025] = real[..., -1025:] = fake[..., :1025] = fake[..., -1025:] = 0  # the two pad differently
    expected = sum(STFTLoss(size, size // 4, size)(fake, real) for size in (256, 1024, 2048)) / 3
    assert multi_resolution_stft(fake[0], real[0]).item() == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("name", ["standard", "light", "source-filter"])
def test_under_bf16_the_waveform_is_not_rounded(name):
    generator = GENERATORS[name]()
    with torch.autocast("cpu", torch.bfloat16):
        audio = generator(*inputs(generator, 8))
    assert audio.dtype == torch.float32 and (audio != audio.bfloat16()).float().mean() > 0.9


def test_a_short_window_is_padded_as_openvpi_pads_it():
    export_vocoder(NSFHiFiGAN(channels=32), "theirs", format="openvpi")
    config = json.loads(Path("theirs/config.json").read_text())
    Path("theirs/config.json").write_text(json.dumps(config | {"win_size": 1024}))
    audio = phrase(0, 20)["audio"]
    padded = F.pad(audio[None], ((1024 - 512) // 2,) * 2, mode="reflect")[0]
    spectrum = torch.stft(padded, 2048, 512, 1024, torch.hann_window(1024), center=False, return_complex=True)
    expected = (MelSpec().filters() @ spectrum.abs()).clamp(min=1e-5).log()
    torch.testing.assert_close(load_vocoder("theirs").mel_spec(audio)[:, :18], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["light", "source-filter", "discriminator"])
def test_each_network_compiles_as_one_graph(name):
    if name == "discriminator":
        network = SingingDiscriminator(
            [2], [4, 4], [256], 2, scales=1, scale_channels=[4] * 7, normalize_input=True
        )
        given = (torch.randn(1, 1, 2048),)
    else:
        network = GENERATORS[name]()
        network.stochastic, given = False, inputs(network, 8)
    torch.testing.assert_close(
        torch.compile(network, fullgraph=True, backend="eager")(*given), network(*given)
    )
