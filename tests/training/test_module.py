import copy
from functools import partial
from itertools import chain

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch import nn
from torch.utils.data import default_collate

from benchmarks import gan_step
from lightning_vocal import SVSValidation
from lightning_vocal.audio import MelSpec
from lightning_vocal.audio.mel import _window_and_filters
from lightning_vocal.metrics import MelDistance, PitchAccuracy
from lightning_vocal.vocoder import (
    HarmonicNoise,
    NSFHiFiGAN,
    SingingDiscriminator,
    SingingVocoder,
    SourceFilter,
    load_vocoder,
)
from tests.vocoder.networks import GENERATORS, inputs, loaders, phrase, small_discriminator


def vocoder(name="light", **options):
    return SingingVocoder(GENERATORS[name](), small_discriminator(), **options)


def trainer(**options):
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    return Trainer(**{"accelerator": "cpu", "devices": 1, "num_sanity_val_steps": 0, **quiet, **options})


def test_losses_equal_a_float64_computation():
    module, batch = vocoder(), default_collate([phrase(0, 16), phrase(1, 16)])
    with torch.no_grad():
        fake = module.generate(batch)
        losses = module.discriminator_loss(batch, fake) | module.generator_loss(batch, fake)
        real_maps, fake_maps = (
            [[feature.double().numpy() for feature in maps] for maps in module.discriminator(audio)]
            for audio in (batch["audio"][:, None], fake)
        )
    full_band = MelSpec(f_max=22050)
    assert len(real_maps) == 3
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(
        {
            "real": sum(np.mean((1 - maps[-1]) ** 2) for maps in real_maps),
            "fake": sum(np.mean(maps[-1] ** 2) for maps in fake_maps),
            "adversarial": sum(np.mean((1 - maps[-1]) ** 2) for maps in fake_maps),
            "feature_matching": sum(
                np.abs(one - other).mean()
                for one, other in zip(chain(*real_maps), chain(*fake_maps), strict=True)
            ),
            "mel": (full_band(fake[:, 0]).double() - full_band(batch["audio"])).abs().mean().item(),
        },
        rel=1e-5,
    )


def test_the_weights_are_those_of_a_plain_loop_with_pytorchs_weight_norm(monkeypatch):
    """In float64, since float32's rounding alone parts them by up to 1.5e-6, depending on the processor."""
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)  # the mel and the losses call it
    monkeypatch.setattr("lightning_vocal.audio.mel._window_and_filters", _window_and_filters.__wrapped__)
    sgd = partial(torch.optim.SGD, lr=1e-4)  # AdamW would magnify the rounding of gradients near zero
    monkeypatch.setattr(gan_step, "ADAMW", sgd)
    ours = vocoder("standard", generator_optimizer=sgd, discriminator_optimizer=sgd).double()
    start = nn.ModuleList([ours.generator, ours.discriminator])
    start, theirs = copy.deepcopy(start), copy.deepcopy(start)
    batch = default_collate([phrase(0, 8), phrase(1, 8)])
    batch = {key: value.double() for key, value in batch.items()}
    batch["f0"] = batch["f0"].clamp(min=100)
    gan_step.under_lightning(ours, gan_step.Clock(batch, 1))
    gan_step.plain_loop(theirs, gan_step.Clock(batch | {"audio": batch["audio"][:, None]}, 1))
    for network, expected, untrained in zip((ours.generator, ours.discriminator), theirs, start, strict=True):
        got, wanted, first = (
            nn.utils.parameters_to_vector(each.parameters()) for each in (network, expected, untrained)
        )
        assert (got - wanted).abs().max() < 1e-12
        assert (wanted - first).abs().max() > 1e-4


def test_a_period_discriminator_sees_samples_a_period_apart():
    audio = torch.randn(2, 1, 100, requires_grad=True)
    ((*_, scores),) = SingingDiscriminator(periods=[7], period_channels=[4, 4], resolutions=[])(audio)
    scores[7 + 2].sum().backward()
    assert audio.grad.nonzero().tolist() == [[1, 0, sample] for sample in range(2, 100, 7)]


def test_padding_changes_no_clip_and_is_silent():
    module, items = vocoder().eval(), [phrase(0, 20), phrase(1, 20)]
    module.generator.stochastic = False
    batch = default_collate(items) | {"frames": torch.tensor([20, 9]), "name": ["long", "short"]}
    long, short = module.synthesize(batch)
    assert (long.name, short.name, len(long.audio)) == ("long", "short", 20 * 512)
    assert torch.equal(short.reference, items[1]["audio"][: 9 * 512])
    assert torch.equal(short.audio, module.generator(batch["mel"][1:, :, :9], batch["f0"][1:, :9])[0, 0])
    fake = module.generate(batch)
    assert fake[1, 0, 9 * 512 - 1] and not fake[1, 0, 9 * 512 :].any()


def test_nsf_hifigan_trains_with_both_kinds_of_f0_and_validates_with_diffsingers():
    module, batch, seen = vocoder("mini"), default_collate([phrase(0, 16), phrase(1, 16)]), []
    module.generator.register_forward_pre_hook(
        lambda _, arguments: seen.append((arguments[1] > 0).all(-1).tolist())
    )
    module.train().generate(batch)
    module.eval().generate(batch)
    assert seen == [[True, False], [True, True]]


def test_a_checkpoint_opens_with_its_moving_average():
    module, run = vocoder(ema_decay=0.5), trainer(max_steps=3)
    run.fit(module, loaders(frames=8)[0])
    run.save_checkpoint("run.ckpt")
    loaded = load_vocoder("run.ckpt")
    assert not torch.equal(loaded.last.weight, module.generator.last.weight)
    with module.ema_weights():
        torch.testing.assert_close(loaded.state_dict(), module.generator.state_dict(), rtol=0, atol=0)


def test_a_warm_start_takes_the_generator_alone_and_a_resume_takes_everything():
    first, run, train = vocoder(), trainer(max_steps=2), loaders(frames=8)[0]
    run.fit(first, train)
    run.save_checkpoint("first.ckpt")
    frozen = dict.fromkeys(
        ["generator_optimizer", "discriminator_optimizer"], partial(torch.optim.AdamW, lr=0)
    )

    warm, run = (
        SingingVocoder(None, small_discriminator(), warm_start="first.ckpt", **frozen),
        trainer(max_steps=1),
    )
    assert warm.generator.training
    fresh = copy.deepcopy(warm.discriminator.state_dict())
    run.fit(warm, train)
    assert {int(state["step"]) for state in run.optimizers[0].state.values()} == {run.global_step} == {1}
    torch.testing.assert_close(warm.generator.state_dict(), first.generator.state_dict())
    torch.testing.assert_close(warm.discriminator.state_dict(), fresh)

    run = trainer(max_steps=3)
    run.fit(vocoder(warm_start="first.ckpt"), train, ckpt_path="first.ckpt")
    assert {int(state["step"]) for state in run.optimizers[1].state.values()} == {run.global_step} == {3}

    other = SingingVocoder(HarmonicNoise(MelSpec(f_min=0), channels=8), small_discriminator())
    with pytest.raises(ValueError, match=r"f_min is 0 in the generator but 40\.0 in the checkpoint"):
        trainer(max_steps=3).fit(other, train, ckpt_path="first.ckpt")


def test_data_with_another_mel_is_refused():
    data = LightningDataModule.from_datasets([phrase(0, 8)])
    data.mel_spec = MelSpec(floor=1e-9)
    with pytest.raises(ValueError, match="floor is 1e-05 in the generator but 1e-09 in the data"):
        trainer(max_steps=1).fit(vocoder(), data)


def test_true_half_precision_is_refused():
    with pytest.raises(ValueError, match="bf16-true would round f0"):
        trainer(max_steps=1, precision="bf16-true").fit(vocoder(), loaders(frames=8)[0])


class OwnGenerator(nn.Module):
    mel_spec = MelSpec()

    def __init__(self, hop=512):
        super().__init__()
        self.upsample = nn.ConvTranspose1d(128, 1, hop, hop)

    def forward(self, mel, f0):
        return self.upsample(mel)


def test_a_users_own_generator_trains_and_warm_starts():
    module, run = SingingVocoder(OwnGenerator(), small_discriminator()), trainer(max_steps=1)
    run.fit(module, loaders(frames=8)[0])
    run.save_checkpoint("own.ckpt")
    with pytest.raises(ValueError, match="OwnGenerator, which is not a bundled generator"):
        load_vocoder("own.ckpt")
    again = SingingVocoder(OwnGenerator(), small_discriminator(), warm_start="own.ckpt")
    assert torch.equal(again.generator.upsample.weight, module.generator.upsample.weight)


def test_a_generator_that_does_not_fit_is_named():
    with pytest.raises(ValueError, match="needs a MelSpec"):
        SingingVocoder(nn.Linear(1, 1))
    with pytest.raises(ValueError, match=r"returned \(1, 1, 2048\), not \(1, 1, 4096\).*hop_length of 512"):
        SingingVocoder(OwnGenerator(hop=256), small_discriminator()).generate(default_collate([phrase(0, 8)]))


def train_in_mixed_precision(module, steps, **options):
    """Check that both networks moved and that nothing overflowed; return the first and last validation."""
    before = copy.deepcopy(module.state_dict())
    validation = SVSValidation(metrics=[MelDistance(), PitchAccuracy(align="none")], on_error="raise")
    run, (train, val) = trainer(max_steps=steps, callbacks=[validation], **options), loaders(batches=steps)
    (first,) = run.validate(module, val, verbose=False)
    run.fit(module, train)
    (last,) = run.validate(module, val, verbose=False)
    assert np.isfinite(list(last.values())).all() and last["val/audio/clips"] == 2
    after = module.cpu().state_dict()
    assert all(weight.isfinite().all() for weight in after.values())
    moved = {key.split(".")[0] for key in before if not torch.equal(before[key], after[key])}
    assert moved == {"generator", "discriminator"}
    return first, last


def light_vocoder():
    return vocoder(generator_optimizer=partial(torch.optim.AdamW, lr=1e-2, betas=(0.8, 0.99)))


def test_the_light_generator_learns_in_bf16_on_the_cpu():
    first, last = train_in_mixed_precision(light_vocoder(), 12, precision="bf16-mixed")
    assert last["val/mel_l1"] < 0.8 * first["val/mel_l1"]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_the_light_generator_learns_on_a_gpu(precision):
    first, last = train_in_mixed_precision(light_vocoder(), 100, accelerator="cuda", precision=precision)
    assert last["val/mel_l1"] < 0.6 * first["val/mel_l1"]
    assert last["val/pitch_accuracy"] > 0.8


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "source"), [("16-mixed", "standard"), ("bf16-mixed", "mini")])
def test_the_full_size_vocoder_learns_on_a_gpu(precision, source):
    module = SingingVocoder(NSFHiFiGAN(source=source))
    # In fp16 the first steps are skipped while the loss scale comes down.
    first, last = train_in_mixed_precision(module, 44, accelerator="cuda", precision=precision)
    assert last["val/mel_l1"] < first["val/mel_l1"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["standard", "mini", "light"])
def test_a_gpu_vocodes_as_the_cpu_does(name):
    generator = GENERATORS[name]().requires_grad_(False)
    generator.stochastic = False
    mel, f0 = inputs(generator, 60)
    expected, audio = generator(mel, f0), generator.cuda().vocode(mel, f0, chunk_frames=25)
    assert audio.device.type == "cpu"
    assert (audio - expected).norm() < 1e-2 * expected.norm()  # cuDNN may round to TF32


@pytest.mark.parametrize("share", [0.0, 0.25])
def test_under_pitch_control_the_voicing_is_also_taught_with_another_f0(share):
    generator, seen = SourceFilter(version=2, channels=4, layers=1, rounds=1), []
    module = SingingVocoder(generator, discriminator_start_step=None, pitch_control_prob=share)
    generator.voicing.register_forward_hook(lambda _, inputs, __: seen.append(inputs[2]))
    audio = torch.randn(2, 8 * 512) / 10
    batch = {"audio": audio, "mel": generator.mel_spec(audio), "f0": torch.full((2, 8), 220.0)}
    module.generator_loss(batch, audio[:, None])
    assert 110 <= seen[0].min() <= seen[0].max() <= 440 and (seen[0] != 220).any() == bool(share)
