"""GANModule as people run it: the example, the docs' snippets, a config, and real data."""

import runpy
import sys

import pytest
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader

from lightning_vocal import ESPnetGANModule, FSDP2Strategy, GANDDPStrategy, SVSValidation
from lightning_vocal.audio.io import save_audio
from lightning_vocal.vocoder import HarmonicNoise, SingingData, SingingDiscriminator, SingingVocoder
from tests.gan.espnet_toys import Model, espnet_batches
from tests.gan.resuming import Counting, SaveEverywhere, Stateful, outcome
from tests.gan.toys import Block, Loader, assert_close, batches, fit, make_trainer, networks
from tests.manual import ROOT, snippets


def test_the_example_learns():
    before, after = runpy.run_path(str(ROOT / "examples/gan_module.py"))["main"](steps=60)
    assert after["val/loss/generator/waveform"] < 0.7 * before["val/loss/generator/waveform"]
    assert "val/loss/discriminator/real" in after.keys() - before.keys()


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_vocoder_resumes_exactly_on_singing_data(tmp_path, accumulate):
    for index in range(3):
        tone = torch.sin(torch.arange(30_000) * (0.03 + 0.01 * index)) + 0.1 * torch.randn(30_000)
        save_audio(tmp_path / f"songs/{index}.wav", 0.3 * tone, 44100)

    def run(seed, ckpt_path=None, callbacks=()):
        seed_everything(seed)
        networks = HarmonicNoise(), SingingDiscriminator((2,), (4, 8), (), 4)
        module = SingingVocoder(
            *networks, discriminator_start_step=2, ema_decay=0.5, accumulate_batches=accumulate
        )
        data = SingingData(tmp_path / "songs", batch_size=2, crop_frames=8, batches_per_epoch=3, seed=0)
        trainer = make_trainer(max_epochs=2, callbacks=[SVSValidation(audio_samples=0), *callbacks])
        trainer.fit(module, data, ckpt_path=ckpt_path)
        return outcome(module)

    expected = run(0, callbacks=[SaveEverywhere(tmp_path)])
    for saved in ("1-batch", "3-batch", "3-epoch", "4-batch"):
        assert_close(run(1, tmp_path / f"{saved}.ckpt"), expected, 0)


@pytest.mark.parametrize("bar", [TQDMProgressBar, RichProgressBar])
def test_progress_bars_survive_a_resume_that_starts_with_validation(tmp_path, bar):
    options = {"max_epochs": 2, "val_check_interval": 1}
    fit(first := Stateful(), Counting(), batches([2]), callbacks=SaveEverywhere(tmp_path), **options)
    for saved in (2, 3):
        path, shown = tmp_path / f"{saved}-batch.ckpt", {"callbacks": bar(), "enable_progress_bar": True}
        fit(second := Stateful(), Counting(), batches([2]), path, **options, **shown)
        assert_close(outcome(second), outcome(first), 0)


@pytest.mark.parametrize(
    ("kind", "strategy"),
    [
        (GANDDPStrategy, {"dict_kwargs": {"find_unused_parameters": True}}),
        (FSDP2Strategy, {"init_args": {"wrap": ["tests.gan.toys.Block"]}}),
    ],
)
def test_a_config_builds_the_module_and_its_strategy(monkeypatch, kind, strategy):
    monkeypatch.setattr(sys, "argv", ["train"])
    model = {
        "model": {"class_path": "tests.gan.espnet_toys.Model"},
        "generator_optimizer": {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.5}},
        "generator_scheduler": {
            "class_path": "torch.optim.lr_scheduler.StepLR",
            "init_args": {"step_size": 7},
        },
    }
    trainer = {
        "accelerator": "cpu",
        "strategy": {"class_path": f"lightning_vocal.{kind.__name__}"} | strategy,
    }
    args = {"model": model, "trainer": trainer}
    cli = LightningCLI(ESPnetGANModule, args=args, run=False, seed_everything_default=False)
    assert type(cli.trainer.strategy) is kind
    trainer = fit(cli.model, espnet_batches([2]))
    assert [type(optimizer) for optimizer in trainer.optimizers] == [torch.optim.SGD, torch.optim.AdamW]
    assert trainer.lr_scheduler_configs[0].scheduler.step_size == 7
    trainer.save_checkpoint("built.ckpt")
    assert "gan" in torch.load("built.ckpt", weights_only=True)


@pytest.mark.parametrize("page", ["gan", "espnet", "strategies"])
def test_the_snippets_in_the_docs_run(tmp_path, page):
    generator, discriminator = networks()
    (tmp_path / "exp").mkdir()
    torch.save({"model": Model().state_dict(), "optimizers": []}, tmp_path / "exp/checkpoint.pth")
    given = {
        "generator": generator,
        "discriminator": discriminator,
        "loader": Loader([{"mel": batch["x"], "audio": batch["y"]} for batch in batches([2] * 12)]),
        "model": Model(),
        "train_loader": Loader(espnet_batches([2, 3])),
        "valid_loader": DataLoader(espnet_batches([2]), batch_size=None),
        "ResidualBlock": Block,
    }
    for snippet in snippets(f"docs/{page}.md"):
        exec(snippet.replace("Trainer(", 'Trainer(accelerator="cpu", '), given)
    if page != "strategies":
        assert given["module"].global_step == {"gan": 10, "espnet": 4}[page]
