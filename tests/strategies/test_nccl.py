"""Both strategies on NCCL, with the one GPU that a test machine has."""

import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from lightning_vocal import FSDP2Strategy, VarianceMonitor, compute_var
from lightning_vocal.checkpoints import generator_state
from lightning_vocal.outputs.checkpoint_io import AtomicCheckpointIO
from lightning_vocal.vocoder import SingingVocoder
from tests.gan.test_precision import mixed
from tests.gan.toys import (
    SGD,
    Loader,
    Toy,
    assert_close,
    batches,
    fit,
    join,
    make_trainer,
    plain_loop,
    weights,
)
from tests.strategies.test_training import STRATEGIES
from tests.vocoder.networks import GENERATORS, loaders, small_discriminator

pytestmark = pytest.mark.gpu
DEVICE, BACKEND = "cuda", "nccl"


@pytest.fixture(scope="module", autouse=True)
def process_group():
    dist.init_process_group(BACKEND, store=dist.HashStore(), rank=0, world_size=1)
    with mock.patch.dict(os.environ):  # given Lightning's LOCAL_RANK, a later test would launch no ranks
        yield
    dist.destroy_process_group()


def on_gpu(strategy):
    return {"accelerator": DEVICE, "strategy": "ddp" if strategy == "auto" else STRATEGIES[strategy]()}


@pytest.mark.parametrize(
    ("strategy", "precision", "tolerance"),
    [
        *((strategy, "32-true", 1e-5) for strategy in STRATEGIES),
        *((strategy, "bf16-mixed", 3e-3) for strategy in STRATEGIES),
        ("gan_ddp", "16-mixed", 3e-4),
    ],
)
@pytest.mark.parametrize("generator_first", [False, True])
def test_validating_training_and_resuming(tmp_path, strategy, precision, tolerance, generator_first):
    data, path = batches([2, 5] * 4), tmp_path / "half.ckpt"
    options = {"optimizer": SGD, "max_grad_norm": 0.3, "generator_first": generator_first}

    def trainer_options():
        chosen = mixed(DEVICE) if precision == "16-mixed" else {"precision": precision}
        return chosen | on_gpu(strategy)

    first, second = (Toy(accumulate_batches=2, ema_decay=0.5, **options) for _ in range(2))
    # Under NCCL this first forward runs in inference mode.
    make_trainer(**trainer_options()).validate(first, Loader(data[:1]), verbose=False)
    monitor = VarianceMonitor(["generator.1"], every_n_steps=1)
    trainer = fit(first, data, data[:1], val_check_interval=3, callbacks=monitor, **trainer_options())
    trainer.save_checkpoint(path)
    assert DEVICE in torch.load(path)["gan"]["ranks"][0]["random"]
    assert trainer.logged_metrics["train/variance/generator.1"] > 0
    fit(second, data, data[:1], path, max_epochs=2, **trainer_options())
    groups = [join(data[start : start + 2]) for start in range(0, 8, 2)] * 2
    assert_close(weights(second), plain_loop(groups, **options), tolerance)
    with second.ema_weights():
        assert_close(weights(second.generator), plain_loop(groups, ema_decay=0.5, **options), tolerance)


@pytest.mark.parametrize("sharded_checkpoints", [False, True])
def test_a_sharded_vocoder_is_saved_and_loads_into_shards(sharded_checkpoints):
    def train(steps, path=None):
        strategy = FSDP2Strategy(sharded_checkpoints=sharded_checkpoints)
        module = SingingVocoder(GENERATORS["standard"](), small_discriminator(), ema_decay=0.5)
        trainer = make_trainer(accelerator=DEVICE, strategy=strategy, max_steps=steps, max_epochs=-1)
        trainer.fit(module, loaders()[0], ckpt_path=path)
        assert all(isinstance(p, DTensor) and p.device.type == DEVICE for p in module.parameters())
        return module, trainer

    module, trainer = train(2)
    trainer.save_checkpoint("two.ckpt")
    assert Path("two.ckpt").is_dir() == sharded_checkpoints
    saved = AtomicCheckpointIO().load_checkpoint("two.ckpt", weights_only=True)
    assert_close(dict(saved["state_dict"]), weights(module), 0)
    with module.ema_weights():
        assert_close(generator_state(saved), weights(module.generator), 0)

    train(2, "two.ckpt")[1].save_checkpoint("again.ckpt")
    again = AtomicCheckpointIO().load_checkpoint("again.ckpt", weights_only=True)
    assert_close(again["state_dict"], saved["state_dict"], 0)
    for ours, theirs in zip(again["optimizer_states"], saved["optimizer_states"], strict=True):
        assert theirs["state"]
        assert_close(ours["state"], theirs["state"], 0)
    resumed, trainer = train(3, "two.ckpt")
    assert trainer.global_step == 3
    assert any(not torch.equal(value, saved["state_dict"][key]) for key, value in weights(resumed).items())


def test_compute_var_stays_on_the_device():
    rows = torch.randn(50, 3, device=DEVICE, dtype=torch.float16)
    assert_close(compute_var(rows), (rows.float().var(0) + 1e-6).sqrt().mean())
