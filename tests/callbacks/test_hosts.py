"""The rule for a plugin: adding SVSValidation changes nothing of the module's own."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, seed_everything
from torch.utils.data import DataLoader, DistributedSampler

from lightning_vocal import SVSValidation
from tests.callbacks import hosts, toys
from tests.callbacks.toys import Level, exact_losses, items, on_ranks, validate, warned
from tests.ranks import run_ranks
from tests.test_reference_runs import Curves


def outcome(kind, with_us):
    """All that is the module's own, and then our curves."""
    seed_everything(0)
    module, log, folder = kind(), Curves(), f"{kind.__name__}_{with_us}"
    callbacks = module.own_callbacks() + [SVSValidation(synthesize=hosts.sing, metrics=[Level()])] * with_us
    options = {"devices": dist.get_world_size(), "strategy": "ddp"} if dist.is_initialized() else {}
    options |= dict(
        getattr(module, "options", ()), enable_progress_bar=any("Bar" in str(each) for each in callbacks)
    )
    trainer = toys.trainer(
        *callbacks,
        max_epochs=5,
        logger=log,
        log_every_n_steps=1,
        enable_checkpointing=True,
        default_root_dir=folder,
        **options,
    )
    classes = [type(each) for each in trainer.callbacks]
    trainer.fit(module)
    trainer.strategy.barrier()
    assert [type(each) for each in trainer.callbacks] == classes
    own = {
        "curves": {key: curve for key, curve in log.curves.items() if not key.startswith(("val/", "epoch"))},
        "validated on": module.seen,
        "checkpoints": sorted(path.name for path in Path(folder).rglob("*.ckpt")),
        "stopped at": (trainer.current_epoch, trainer.global_step),
        "weights": toys.local_state(module),
        "next random number": torch.rand(()).item(),
    }
    return own, {key: curve for key, curve in log.curves.items() if key.startswith("val/")}


def check(kind, without, with_us, rank=0):
    (expected, _), (found, ours) = without, with_us
    assert found == expected
    if rank == 0:
        assert ours["val/level"][::2] == found["curves"].get("own", ours["val/level"])[::2]
    assert found["stopped at"][0] == (5 if kind is hosts.NeverValidates else 3)


@pytest.mark.parametrize("kind", hosts.HOSTS)
def test_on_one_rank(kind, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that what `seed_everything` writes there is undone
    check(kind, outcome(kind, False), outcome(kind, True))


class Steady(toys.Toy):
    """It draws no random numbers, and keeps a mean of its own."""

    def validation_step(self, batch, batch_idx):
        self.log("own", batch["value"].mean(), sync_dist=True, batch_size=len(batch["value"]))
        tokens = batch["tokens"].sum()
        mean = (batch["value"] * batch["tokens"]).sum() / tokens
        return {"loss/tokens": mean, "weight/tokens": tokens, "loss/items": batch["value"].mean()}


def on_a_rank(folder):
    os.chdir(folder)
    found, rank = (
        {kind: [outcome(kind, with_us) for with_us in (False, True)] for kind in hosts.HOSTS},
        dist.get_rank(),
    )
    own_split = {"use_distributed_sampler": False}
    loaders = {
        **{f"{count} items": (DataLoader(items(count), 2), {}) for count in (1, 5, 7)},
        "own sampler": (DataLoader(items(7), 2, sampler=DistributedSampler(items(7))), {}),
        "buckets": (DataLoader(items(7), batch_sampler=[[6, 0, 3], [1], [4, 2], [5]]), {}),
        "padded buckets": (
            DataLoader(items(7), batch_sampler=[[[6, 0, 3], [4, 2, 5]], [[1], [6, 0, 3]]][rank]),
            own_split,
        ),
        "an empty rank": (DataLoader(items(7), batch_sampler=[[list(range(7))], []][rank]), own_split),
    }
    for strategy in ("ddp", "fsdp2"):
        for name, (loader, options) in loaders.items():
            options = on_ranks(strategy)[1] | options
            found[strategy, name] = validate(SVSValidation(metrics=[Level()]), loader, Steady(), **options)
    with warned() as texts:
        outcome(hosts.Automatic, True)
    return found | {"warnings": texts}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_ranks(on_a_rank, 2, tmp_path_factory.mktemp("hosts"))


@pytest.mark.parametrize("kind", hosts.HOSTS)
def test_on_two_ranks(ranks, kind):
    for rank, found in enumerate(ranks):
        check(kind, *found[kind], rank)


def test_padding_that_must_stay_for_the_modules_random_numbers_is_named(ranks):
    assert any("the losses are not exact" in text for text in ranks[0]["warnings"])


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
@pytest.mark.parametrize(
    "name", ["1 items", "5 items", "7 items", "own sampler", "buckets", "padded buckets", "an empty rank"]
)
def test_our_losses_are_exact_on_the_modules_own_batches(ranks, strategy, name):
    count = int(name[0]) if name[0].isdigit() else 7
    for found in ranks:
        values = found[strategy, name]
        assert {key: values[f"val/loss/{key}"] for key in ("tokens", "items")} == pytest.approx(
            exact_losses(items(count)), abs=1e-12
        )
        assert values["val/audio/clips"] == count
    if name == "7 items":  # Lightning's padding is gone from the module's own mean too
        assert values["own"] == pytest.approx(exact_losses(items(7))["items"])
    if name.endswith("items"):
        alone = validate(SVSValidation(metrics=[Level()]), DataLoader(items(count), 2), Steady())
        assert values["val/level"] == pytest.approx(alone["val/level"], abs=1e-12)


def test_the_audio_comes_from_the_average_that_an_earlier_callback_swapped_in():
    module, heard = hosts.OwnAverage(), []

    def sing(module, batch):
        heard.append(module.net[0].weight.clone())
        return hosts.sing(module, batch)

    toys.trainer(average := hosts.Average(), SVSValidation(synthesize=sing), max_epochs=1).fit(module)
    assert torch.equal(heard[-1], average.other) and not torch.equal(heard[-1], module.net[0].weight)


def test_a_key_that_the_module_logs_stays_its_own():
    class Logs(LightningModule):
        def validation_step(self, batch, batch_idx):
            self.log("val/loss/total", 7.0)
            return {"loss/a": 1.0}

    with pytest.warns(UserWarning, match="logs val/loss/total itself"):
        assert validate(SVSValidation(), DataLoader(range(2)), Logs()) == {
            "val/loss/a": 1,
            "val/loss/total": 7,
        }
