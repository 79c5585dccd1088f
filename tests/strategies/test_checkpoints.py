"""Checkpoints across strategies and world sizes, and exact resuming on two ranks."""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import seed_everything
from torch.distributed.tensor import DTensor

from lightning_vocal import FSDP2Strategy
from lightning_vocal.checkpoints import generator_state
from tests.gan.resuming import Counting, SaveEverywhere, Stateful, outcome
from tests.gan.toys import Block, Loader, Toy, assert_close, batches, fit, make_trainer, plain_loop, weights
from tests.ranks import run_ranks
from tests.strategies.test_training import STRATEGIES

# The same on every rank, so that every world size takes the same steps. An epoch is one batch.
DATA = batches([4])
OPTIONS = {"discriminator_start_step": 2, "ema_decay": 0.6}


def on_two_ranks(folder):
    results, rank = {}, dist.get_rank()
    # Under FSDP2 from folders. Its single files are resumed from in the tests below.
    for name, make in (
        STRATEGIES | {"fsdp2": lambda: FSDP2Strategy([Block], sharded_checkpoints=True)}
    ).items():
        options = {"max_epochs": 3, "val_check_interval": 2}
        saver = SaveEverywhere(folder / name)
        seed_everything(rank)
        module = Stateful(accumulate_batches=1 + (name == "gan_ddp"))
        fit(module, Counting(seed=rank), DATA, strategy=make(), callbacks=saver, **options)
        results[name] = [outcome(module)]
        for saved in ("1-batch", "3-epoch", "5-batch", "5-validation"):
            seed_everything(9)
            module = Stateful(accumulate_batches=1 + (name == "gan_ddp"))
            fit(module, Counting(), DATA, folder / name / f"{saved}.ckpt", strategy=make(), **options)
            results[name].append(outcome(module))
    return results


def test_two_ranks_resume_exactly_each_with_its_own_data_and_random_numbers(tmp_path):
    for results in run_ranks(on_two_ranks, 2, tmp_path):
        assert_close(
            {name: runs[1:] for name, runs in results.items()}, {n: r[:1] * 4 for n, r in results.items()}, 0
        )


def relay(folder, legs):
    for strategy, start, stop in legs:
        module, path = Toy(**OPTIONS), folder / f"{start}.ckpt" if start else None
        trainer = fit(module, DATA, DATA, path, max_steps=stop, strategy=STRATEGIES[strategy]())
        trainer.save_checkpoint(folder / f"{stop}.ckpt")


def other_ways_in(folder):
    """FSDP2 loading into weights that are on the meta device, and into ones that are already sharded."""
    with torch.device("meta"):
        module = Toy(**OPTIONS)
    fit(module, DATA, ckpt_path=folder / "3.ckpt", max_steps=4, strategy=FSDP2Strategy())
    assert all(isinstance(parameter, DTensor) for parameter in module.parameters())
    from_meta = weights(module)
    make_trainer(strategy=FSDP2Strategy()).validate(module, Loader(DATA), folder / "1.ckpt", verbose=False)
    with module.ema_weights():
        average = weights(module.generator)
    return from_meta, weights(module), average


@pytest.fixture(scope="module")
def relayed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("relay")
    run_ranks(relay, 2, folder, [("fsdp2", 0, 1), ("gan_ddp", 1, 3)])
    run_ranks(relay, 3, folder, [("fsdp2", 3, 5)])
    relay(folder, [("auto", 5, 6)])
    return folder


def test_a_run_goes_on_under_other_strategies_and_world_sizes(relayed):
    for step in (1, 3, 5, 6):
        checkpoint = torch.load(relayed / f"{step}.ckpt", weights_only=True)
        assert_close(dict(checkpoint["state_dict"]), plain_loop(DATA * step, discriminator_start_step=2))
        assert_close(generator_state(checkpoint), plain_loop(DATA * step, **OPTIONS))


def test_a_checkpoint_in_the_warm_up_adds_no_step_to_adam(relayed):
    def steps(step):
        optimizers = torch.load(relayed / f"{step}.ckpt", weights_only=True)["optimizer_states"]
        return [{int(state["step"]) for state in optimizer["state"].values()} for optimizer in optimizers]

    assert steps(1) == [{1}, set()]
    assert steps(5) == [{5}, {3}]


def test_fsdp2_loads_into_meta_and_into_sharded_weights(relayed):
    expected = [plain_loop(DATA * steps, discriminator_start_step=2) for steps in (4, 1)]
    for result in run_ranks(other_ways_in, 2, relayed):
        assert_close(list(result), [*expected, plain_loop(DATA, **OPTIONS)])
