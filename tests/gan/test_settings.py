"""Settings that could quietly give a wrong run."""

import copy
import sys
import types
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.optim.lr_scheduler import ExponentialLR

from lightning_vocal import FSDP2Strategy, GANModule, SVSValidation, UsageError
from tests.gan.toys import (
    SGD,
    Block,
    History,
    Loader,
    Toy,
    assert_close,
    batches,
    fit,
    join,
    make_trainer,
    networks,
    plain_loop,
    weights,
)
from tests.ranks import run_ranks


class SharedName(Toy):
    def discriminator_loss(self, batch, fake):
        return {"adversarial": sum(super().discriminator_loss(batch, fake).values())}


def changed(module, network):
    return not torch.equal(getattr(module, network)[0].weight, getattr(Toy(), network)[0].weight)


def test_a_weight_can_name_its_network_and_a_name_that_both_have_warns():
    fit(module := SharedName(loss_weights={"generator/adversarial": 0}), batches([2, 2]))
    assert changed(module, "discriminator")
    with pytest.warns(UserWarning, match="weights both"):
        fit(module := SharedName(loss_weights={"adversarial": 0}), batches([2, 2]))
    assert not changed(module, "discriminator")
    with pytest.warns(UserWarning, match=r"loss_weights has \['L1'\], but no loss"):
        fit(Toy(loss_weights={"L1": 2}), batches([2]))


def test_a_loss_of_weight_0_is_only_logged_and_an_edit_applies_from_the_next_update():
    class WithStatistic(Toy):
        def generator_loss(self, batch, fake):
            return super().generator_loss(batch, fake) | {"accuracy": torch.nan}

        def on_train_batch_end(self, *_):
            self.loss_weights["l1"] = 0

    fit(WithStatistic(loss_weights={"accuracy": 0}), batches([2, 2]), callbacks=(seen := History()))
    totals = [seen["generator/l1"][0] + seen["generator/adversarial"][0], seen["generator/adversarial"][1]]
    assert seen["generator/total"] == pytest.approx(totals)


@pytest.mark.parametrize("callbacks", [[], [SVSValidation()]])
def test_validations_totals_are_weighted_as_in_training_at_the_checkpoints_step(callbacks):
    def make():
        return Toy(loss_weights={"l1": lambda step: step, "fake": 0.5})

    fit(make(), batches([2] * 3)).save_checkpoint("a.ckpt")
    (logged,) = make_trainer(callbacks=callbacks).validate(
        make(), Loader(batches([2])), "a.ckpt", verbose=False
    )
    loss = {key.removeprefix("val/loss/"): value for key, value in logged.items()}
    assert (
        loss["total"]
        == loss["generator/total"]
        == pytest.approx(3 * loss["generator/l1"] + loss["generator/adversarial"])
    )
    assert loss["discriminator/total"] == pytest.approx(
        loss["discriminator/real"] + loss["discriminator/fake"] / 2
    )


@pytest.mark.parametrize(("mode", "rate"), [("checkpoint", 0.1 * 0.5**4), ("new", 0.2 * 0.9**4)])
def test_a_new_rate_and_schedule_on_resuming_are_applied_or_named(mode, rate, recwarn):
    def make(lr, gamma, **options):
        schedule = partial(ExponentialLR, gamma=gamma)
        return Toy(
            partial(torch.optim.Adam, lr=lr),
            generator_scheduler=schedule,
            scheduler_interval="update",
            **options,
        )

    fit(make(0.1, 0.5), batches([2] * 2)).save_checkpoint("a.ckpt")
    trainer = fit(make(0.2, 0.9, resume_settings=mode), batches([2] * 2), ckpt_path="a.ckpt", max_epochs=2)
    optimizer = trainer.optimizers[0]
    assert optimizer.param_groups[0]["lr"] == pytest.approx(rate)
    assert {int(state["step"]) for state in optimizer.state.values()} == {4}
    named = any("learning rate 0.1 in the checkpoint, 0.2 here" in str(each.message) for each in recwarn)
    assert named == (mode == "checkpoint")


def test_a_schedule_by_update_follows_the_step_through_a_warm_up():
    halve = partial(ExponentialLR, gamma=0.5)
    module = Toy(SGD, discriminator_scheduler=halve, scheduler_interval="update", discriminator_start_step=2)
    fit(module, batches([2] * 4), callbacks=(seen := History()))
    assert seen["discriminator/lr"] == pytest.approx([None, None, 0.05 / 4, 0.05 / 8])


def test_parameter_groups_reach_the_optimizer():
    class Grouped(Toy):
        def parameter_groups(self, network):
            first, *rest = getattr(self, network).parameters()
            return [{"params": [first], "lr": 0.0}, {"params": rest}]

    fit(module := Grouped(), batches([2]))
    assert not changed(module, "generator") and not torch.equal(
        module.generator[0].bias, networks()[0][0].bias
    )
    with pytest.raises(UsageError, match=r"'discriminator\.duration', which is no submodule"):
        fit(Toy(max_grad_norm={"discriminator.duration": 1}), batches([2]))


def test_a_discriminator_that_is_never_finite_is_named_in_the_first_epoch():
    class Broken(Toy):
        def discriminator_loss(self, batch, fake):
            return {"real": self.discriminator(fake).mean() * torch.nan}

    with pytest.warns(UserWarning, match="discriminator's loss or gradient was never finite in epoch 0"):
        fit(Broken(loss_weights={}), batches([2, 2]))


def test_accumulation_updates_buffers_once_a_batch_and_repeats_its_random_numbers():
    module, made = Toy(norm=True, noise=True, accumulate_batches=4), {}
    module.generator.register_forward_hook(
        lambda _, x, y: made.setdefault(x[0][0, 0].item(), []).append(y.detach())
    )
    fit(module, batches([3] * 8))
    assert module.generator[2].num_batches_tracked == 8
    assert sum(map(len, made.values())) == 14 and all(
        torch.equal(each[0], each[-1]) for each in made.values()
    )


def test_the_module_can_be_copied_inside_validation():
    class Copier(Callback):
        def on_validation_epoch_end(self, trainer, module):
            self.copied, self.averaged = copy.deepcopy(module), weights(module)

    fit(Toy(ema_decay=0.5), batches([2, 2]), batches([2]), callbacks=[copier := Copier(), SVSValidation()])
    assert_close(weights(copier.copied), copier.averaged, 0)


def test_ddp_spawn_hands_back_the_moving_average(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    data = batches([2] * 3)
    fit(module := Toy(ema_decay=0.6), data, strategy="ddp_spawn", devices=2)
    with module.ema_weights():
        assert_close(weights(module.generator), plain_loop(data, ema_decay=0.6))


def test_what_cannot_work_says_what_to_do():
    with pytest.raises(UsageError, match="LightningModule"):
        GANModule(networks()[0], None)
    with pytest.raises(UsageError, match="Compile the networks instead"):
        fit(torch.compile(Toy()), batches([2]))


def test_mpi4py_without_its_library_does_not_stop_a_trainer(monkeypatch):
    from lightning.fabric.plugins.environments import mpi

    from lightning_vocal.distributed import cluster_plugins

    class Broken(types.ModuleType):
        def __getattr__(self, name):
            raise RuntimeError("cannot load MPI library") if name == "MPI" else AttributeError(name)

    monkeypatch.setitem(sys.modules, "mpi4py", Broken("mpi4py"))
    monkeypatch.setattr(mpi, "_MPI4PY_AVAILABLE", True)
    monkeypatch.setattr(mpi.MPIEnvironment, "detect", staticmethod(lambda: sys.modules["mpi4py"].MPI))
    with pytest.raises(RuntimeError, match="MPI library"):
        make_trainer()
    assert make_trainer(plugins=cluster_plugins()).world_size == 1


def in_two_groups():
    saver = ModelCheckpoint("clock", "{step}", train_time_interval=timedelta(microseconds=1), save_top_k=-1)
    module, strategy = Toy(SGD, max_grad_norm=0.5, ema_decay=0.6), FSDP2Strategy(wrap=[Block], shard_size=2)
    fit(
        module,
        batches([2, 3, 1], dist.get_rank()),
        strategy=strategy,
        callbacks=saver,
        enable_checkpointing=True,
    )
    weight = module.discriminator[0].weight
    return weights(module), tuple(weight.device_mesh.shape), len(weight.to_local())


def test_four_ranks_shard_in_two_groups_and_save_together_by_the_clock():
    joined = [join(group) for group in zip(*(batches([2, 3, 1], rank) for rank in range(4)), strict=True)]
    expected = plain_loop(joined, SGD, max_grad_norm=0.5)
    for found, mesh, rows in run_ranks(in_two_groups, 4):
        assert_close(found, expected)
        assert (mesh, rows) == ((2, 2), 3)
    assert_close(torch.load(Path("clock/step=3.ckpt"), weights_only=True)["state_dict"], expected)
