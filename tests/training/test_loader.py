import gc
import os
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loops import _TrainingEpochLoop

from lightning_vocal import GANModule
from lightning_vocal.vocoder import SingingData
from tests.ranks import run_ranks
from tests.vocoder.recordings import SPEC, write_tones

pytestmark = pytest.mark.filterwarnings("error:You're resuming from a checkpoint that ended before")
REPEATED = 0 if hasattr(_TrainingEpochLoop, "restarted_on_last") else 1  # batches, by Lightning before 2.5


class Listener(LightningModule):
    """A plain module that keeps the crops that it is given."""

    mel_spec = SPEC

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.heard = []

    def training_step(self, batch, batch_idx):
        self.heard.append(batch["audio"])
        return self.weight * batch["audio"].mean()

    def validation_step(self, batch, batch_idx):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class ListeningGAN(GANModule):
    mel_spec = SPEC

    def __init__(self):
        super().__init__(torch.nn.Linear(20, 1), torch.nn.Linear(1, 1))
        self.heard = []

    def generate(self, batch):
        if self.training:
            self.heard.append(batch["audio"])
        return self.generator(batch["mel"].mT)

    def discriminator_loss(self, batch, fake):
        return {"fake": self.discriminator(fake).square().mean()}

    def generator_loss(self, batch, fake):
        return {"fake": (self.discriminator(fake) - 1).square().mean()}


def singing(paths="songs", **options):
    defaults = {"batch_size": 2, "crop_frames": 8, "batches_per_epoch": 3, "gain_prob": 0.5}
    return SingingData(paths, pitch_shift_prob=0.5, **defaults | options)


def fit(data, module=Listener, ckpt_path=None, callbacks=(), **options):
    listener = module()
    Trainer(
        accelerator="cpu", logger=False, enable_progress_bar=False, enable_model_summary=False,
        enable_checkpointing=bool(callbacks), callbacks=list(callbacks), **options,
    ).fit(listener, data, ckpt_path=ckpt_path)  # fmt: skip
    return torch.stack(listener.heard)


@pytest.fixture(autouse=True)
def songs(isolated, monkeypatch):
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    write_tones("songs", 3, 0.3)


def test_crops_follow_from_the_seed_alone(monkeypatch):
    state = torch.get_rng_state()
    expected = fit(singing(), max_epochs=3)
    assert torch.equal(torch.get_rng_state(), state)
    assert len(expected.flatten(0, 1).unique(dim=0)) == 18
    assert torch.equal(fit(singing(num_workers=2), max_epochs=3), expected)
    assert torch.equal(fit(singing(), max_steps=9, limit_train_batches=2), expected)
    assert torch.equal(fit(singing(), max_epochs=3, reload_dataloaders_every_n_epochs=1), expected)
    assert torch.equal(fit(singing(), max_epochs=2, overfit_batches=2), expected[[0, 1, 0, 1]])
    other = fit(singing(seed=1), max_epochs=3)
    monkeypatch.setenv("PL_GLOBAL_SEED", "1")
    assert torch.equal(fit(singing(), max_epochs=3), other) and not torch.equal(other, expected)


@pytest.mark.parametrize("module", [Listener, ListeningGAN])
@pytest.mark.parametrize(
    "length", [{"max_steps": 9}, {"max_epochs": 3}, {"max_steps": 9, "limit_val_batches": 0}]
)
@pytest.mark.parametrize(
    "when",
    [{"every_n_train_steps": 1}, {"save_on_train_epoch_end": True}, {"save_on_train_epoch_end": False}],
)
def test_a_run_resumed_from_any_checkpoint_goes_on_with_the_same_crops(module, length, when):
    expected = fit(
        singing(), module, callbacks=[ModelCheckpoint("all", "{step}", save_top_k=-1, **when)], **length
    )
    assert len(expected) == 9
    for step in (2, 3, 4, 6):
        if (path := Path(f"all/step={step}.ckpt")).exists():
            resumed = fit(singing(), module, path, **length)
            start = step - REPEATED * (module is Listener and "every_n_train_steps" in when)
            assert torch.equal(resumed, expected[start:][: 9 - step if "max_steps" in length else None]), step


def test_a_resumed_run_keeps_its_seed_under_another_global_one(monkeypatch):
    expected = fit(singing(), callbacks=[ModelCheckpoint("all", "{step}", save_top_k=-1)], max_epochs=2)
    monkeypatch.setenv("PL_GLOBAL_SEED", "7")
    assert torch.equal(fit(singing(), ckpt_path="all/step=3.ckpt", max_epochs=2), expected[3:])


def test_without_a_trainer_the_loader_resumes_from_its_own_state():
    loader = singing().train_dataloader()
    run = [(batch["audio"], loader.state_dict()) for _ in range(2) for batch in loader]
    for done, left in [(1, 2), (3, 3), (5, 1)]:
        resumed = singing().train_dataloader()
        resumed.load_state_dict(run[done - 1][1])
        expected = [audio for audio, _ in run[done : done + left]]
        torch.testing.assert_close([batch["audio"] for batch in resumed], expected, atol=0, rtol=0)
    with pytest.raises(ValueError, match="Upgrade"):
        loader.load_state_dict({"format_version": 2, "batches": 0})


def on_ranks(folder):
    os.chdir(folder)
    options = {"devices": 1, "num_nodes": 2, "strategy": "ddp", "max_steps": 7}  # both fill one cache
    unbroken = fit(singing(), callbacks=[ModelCheckpoint("all", "{step}", every_n_train_steps=4)], **options)
    resumed = fit(singing(num_workers=1), ckpt_path="all/step=4.ckpt", **options)
    with pytest.raises(ValueError, match=r"bad\.wav"):
        fit(singing(["songs", "bad.wav"]), **options)
    gc.collect()  # ends the loader's worker, which would outlive this rank
    return unbroken, resumed


def test_ranks_share_out_the_batches_of_one_process_and_resume(tmp_path):
    Path("bad.wav").touch()
    unbroken, resumed = zip(*run_ranks(on_ranks, 2, tmp_path, nodes=2), strict=True)
    expected = fit(singing(batch_size=4, cache_dir="another"), max_steps=7)
    assert torch.equal(torch.cat(unbroken, 1), expected)
    assert torch.equal(torch.cat(resumed, 1), expected[4 - REPEATED :][:3])
