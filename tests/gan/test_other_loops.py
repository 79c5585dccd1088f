"""Loops that train one network a batch, and checkpoints that a hand-written loop saved."""

from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR

from lightning_vocal import FSDP2Strategy, GANDDPStrategy, UsageError
from lightning_vocal.gan import import_checkpoint
from tests.gan.toys import (
    ADAM,
    LOSS_WEIGHTS,
    SGD,
    Block,
    History,
    Loader,
    Toy,
    assert_close,
    batches,
    discriminator_losses,
    fit,
    generator_losses,
    join,
    networks,
    weights,
)
from tests.ranks import run_ranks


def alternate(step):
    return ["discriminator" if step % 2 else "generator"]


def turn(name, generator, discriminator, optimizer, batch):
    fake = generator(batch["x"])
    losses = (
        generator_losses(discriminator, batch, fake)
        if name == "generator"
        else discriminator_losses(discriminator, batch, fake.detach())
    )
    optimizer.zero_grad()
    sum(LOSS_WEIGHTS.get(key, 1) * loss for key, loss in losses.items()).backward()
    optimizer.step()


def alternating_loop(data):
    pair = nn.ModuleDict(zip(("generator", "discriminator"), networks(), strict=True))
    optimizers = {name: ADAM(network.parameters()) for name, network in pair.items()}
    for step, batch in enumerate(data):
        (name,) = alternate(step)
        turn(name, *pair.values(), optimizers[name], batch)
    return weights(pair)


def test_an_alternating_schedule_matches_a_plain_loop_and_logs_both_networks():
    module, data, history = Toy(turn_schedule=alternate), batches([3, 2, 4, 3, 2]), History()
    fit(module, data, callbacks=history)
    assert_close(weights(module), alternating_loop(data))
    assert (
        module.global_step == 5
        and None not in history["generator/total"] + history["discriminator/total"][1:]
    )


def on_a_rank():
    found = []
    for strategy in ("ddp", GANDDPStrategy(), FSDP2Strategy(wrap=[Block])):
        fit(
            module := Toy(turn_schedule=alternate),
            batches([3, 2, 4, 3, 2, 2], dist.get_rank()),
            strategy=strategy,
        )
        found.append(weights(module))
    return found


def test_it_does_on_two_ranks():
    joined = [
        join(pair) for pair in zip(*(batches([3, 2, 4, 3, 2, 2], rank) for rank in range(2)), strict=True)
    ]
    for found in run_ranks(on_a_rank, 2):
        assert_close(found, [alternating_loop(joined)] * 3)


@pytest.mark.parametrize("turns", [[], "generator", ["critic"], ["generator", "generator"]])
def test_a_schedule_that_names_no_networks_is_refused(turns):
    with pytest.raises(UsageError, match=r"turn_schedule\(0\) must be a list"):
        fit(Toy(turn_schedule=lambda _: turns), batches([2]))
    with pytest.raises(UsageError, match="takes the place of generator_first"):
        Toy(turn_schedule=alternate, generator_first=True)


def test_a_turn_with_no_gradient_under_a_grad_scaler_leaves_its_network_alone():
    module = Toy(loss_weights={"real": 0, "fake": 0})
    fit(module, batches([2, 2]), plugins=MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 8.0)))
    generator, discriminator = networks()
    assert_close(weights(module.discriminator), weights(discriminator), atol=0)
    assert not torch.equal(module.generator[0].weight, generator[0].weight)


class HandWritten(LightningModule):
    """With other names, two groups of parameters, and a hyperparameter that is an object."""

    def __init__(self, order, optimizer=ADAM, schedule=None, folder=Path("data")):
        super().__init__()
        self.save_hyperparameters("folder")
        self.net_g, self.net_d = networks()
        self.order, self.optimizer, self.schedule, self.automatic_optimization = (
            order,
            optimizer,
            schedule,
            False,
        )

    def configure_optimizers(self):
        groups = {
            "generator": self.net_g.parameters(),
            "discriminator": [
                {"params": self.net_d[:2].parameters()},
                {"params": self.net_d[2:].parameters()},
            ],
        }
        optimizers = [self.optimizer(groups[name]) for name in self.order]
        return optimizers, [
            ExponentialLR(each, 0.5 if name == "generator" else 0.9)
            for name, each in zip(self.order, optimizers, strict=True)
        ]

    def training_step(self, batch, batch_idx):
        step = self.trainer.fit_loop.total_batch_idx
        for name in self.schedule(step) if self.schedule else ("discriminator", "generator"):
            turn(name, self.net_g, self.net_d, self.optimizers()[self.order.index(name)], batch)
        for scheduler in self.lr_schedulers() if self.trainer.is_last_batch else ():
            scheduler.step()


SAME = batches([3]) * 3  # so that it does not matter where in an epoch a loader starts again
ORDERS = [["generator", "discriminator"], ["discriminator", "generator"]]


@pytest.mark.parametrize("saved", ["epoch=1-step=*", "epoch=1", "after fit"])
@pytest.mark.parametrize(
    ("order", "optimizer", "schedule"),
    [(ORDERS[0], ADAM, None), (ORDERS[1], SGD, None), (ORDERS[1], ADAM, alternate)],
)
def test_an_imported_run_goes_on_as_the_old_loop_would_have(order, optimizer, schedule, saved, capsys):
    savers = [
        ModelCheckpoint("old", every_n_train_steps=4 if schedule else 8),
        ModelCheckpoint("old", "{epoch}"),
    ]
    fit(
        HandWritten(order, optimizer, schedule),
        SAME,
        max_epochs=2,
        enable_checkpointing=True,
        callbacks=savers,
    ).save_checkpoint("old/after fit.ckpt")
    fit(unbroken := HandWritten(order, optimizer, schedule), SAME, max_epochs=4)

    schedulers = {
        "generator_scheduler": partial(ExponentialLR, gamma=0.5),
        "discriminator_scheduler": partial(ExponentialLR, gamma=0.9),
    }
    module = Toy(optimizer, turn_schedule=schedule, **schedulers)
    (source,) = Path("old").glob(f"{saved}.ckpt")
    import_checkpoint(source, module, "new.ckpt", generator="net_g", discriminator="net_d")
    assert f"is {4 if '*' in saved else 6} updates" in capsys.readouterr().out
    assert_close(weights(module.generator), weights(networks()[0]), atol=0)
    fit(module, SAME, ckpt_path="new.ckpt", max_epochs=4)
    assert module.global_step == 12
    assert_close(
        [weights(module.generator), weights(module.discriminator)],
        [weights(unbroken.net_g), weights(unbroken.net_d)],
    )


def test_what_cannot_be_imported_or_resumed_is_named():
    fit(HandWritten(ORDERS[0], folder="data"), SAME).save_checkpoint("old.ckpt")
    with pytest.raises(UsageError, match=r"global_step.*import_checkpoint"):
        fit(Toy(), Loader(SAME), ckpt_path="old.ckpt")
    names = {"generator": "net_g", "discriminator": "net_d"}
    Path("words.ckpt").write_text("words")
    for source, out, given, message in [
        ("old.ckpt", "new.ckpt", {}, r"no 'generator'.*\['net_d', 'net_g'\]"),
        ("old.ckpt", "new.ckpt", names | {"generator": "net_d"}, "net_d is not this generator"),
        ("old.ckpt", "old.ckpt", names, "is an input"),
        ("words.ckpt", "new.ckpt", names, "cannot be read"),
    ]:
        with pytest.raises(UsageError, match=message):
            import_checkpoint(source, Toy(), out, **given)
    assert not Path("new.ckpt").exists()
