"""SVSValidation with a seed, on real Gloo ranks. Each world size is launched once, for all the cases."""

import csv
import os
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, DistributedSampler

from lightning_vocal import Clip, FSDP2Strategy, FSDPReshard, GANDDPStrategy, GANModule, SVSValidation
from lightning_vocal.audio import load_audio
from tests.callbacks import toys
from tests.callbacks.toys import Level, Toy, exact_losses, items, loader, on_ranks, validate, warned
from tests.ranks import run_ranks

Seeded = partial(SVSValidation, seed=0)
STRATEGIES = ["ddp", "fsdp2", "fully_shard"]
COUNTS = [1, 5, 7]
BUCKETS = [[6, 0, 3], [1], [4, 2], [5]]


def sampled(folder):
    """The clips and the table that a pass left."""
    step = Path(folder, "step_0")
    clips = {path.stem: load_audio(path)[0].tolist() for path in step.glob("*.wav")}
    return clips, list(csv.DictReader((step / "scores.csv").read_text().splitlines()))


def run(strategy, loaders, *, faults=None, trainer=None, **options):
    kind, ranks = on_ranks(strategy)
    callback = Seeded(metrics=[Level()], **options)
    with warned() as texts:
        values = validate(callback, loaders, kind(faults), **ranks, **(trainer or {}))
    return values, [text for text in texts if "SVSValidation" in text or "Sampler" in text or "sync_" in text]


class Uneven(Toy):
    """Returns other keys, in another order, for each batch, and logs in Lightning's own ways too."""

    def validation_step(self, batch, batch_idx):
        self.log("own", batch["value"].mean(), sync_dist=True, on_step=True, batch_size=len(batch["x"]))
        index = batch["index"].item()
        pairs = [("loss/one", 1.0), ("loss/hundred", 100.0), (f"loss/only{index}", float(index))]
        pairs += [("loss/masked", 7.0 if index == 1 else torch.nan), ("weight/masked", float(index == 1))]
        return dict(pairs[:: 1 if index % 2 else -1]) | {"loss/broken": torch.inf if index == 1 else 0}


class ReadsOnRankZero(Toy):
    def on_validation_epoch_end(self):
        if self.trainer.is_global_zero:
            assert "val/level" in self.trainer.callback_metrics


class Picky(Level):
    def score(self, clips):
        if any(clip.name == "clip2" for clip in clips):
            raise KeyError("no such singer")
        return super().score(clips)


def fit(strategy, validating):
    kind, options = on_ranks(strategy)
    module = kind(faults={3: RuntimeError})
    module.network.blocks[0][3].eval()
    toys.random.seed(0), toys.np.random.seed(0)
    callbacks = [Seeded(metrics=[Level()], audio_samples=3), FSDPReshard()] if validating else []
    trainer = toys.trainer(
        *callbacks,
        val_check_interval=3,
        accumulate_grad_batches=2,
        limit_val_batches=1.0 * validating,
        **options,
    )
    trainer.fit(module, loader(12 * trainer.world_size, shuffle=True), loader(7))
    modes = [each.training for each in module.modules()]
    return toys.local_state(module), modes, toys.logged(trainer), module.statistics


class AveragedGAN(GANModule):
    def generate(self, batch):
        return self.generator(batch["x"])

    def discriminator_loss(self, batch, fake):
        return {"fake": self.discriminator(fake).square().mean()}

    def generator_loss(self, batch, fake):
        return {"adversarial": (1 - self.discriminator(fake)).square().mean()}

    def synthesize(self, batch):
        return [Clip(self.generator(x[None])[0], toys.RATE) for x in batch["x"]]


def gan_state(make_strategy, validating):
    torch.manual_seed(0), toys.random.seed(0), toys.np.random.seed(0)
    module = AveragedGAN(toys.Network(), torch.nn.Linear(4, 1), ema_decay=0.9, accumulate_batches=2)
    world = torch.distributed.get_world_size()
    trainer = toys.trainer(
        *[Seeded(metrics=[Level()])] * validating,
        strategy=make_strategy(),
        devices=world,
        val_check_interval=3,
        limit_val_batches=1.0 * validating,
    )
    trainer.fit(module, loader(12 * world, shuffle=True), loader(3))
    assert ("val/level" in trainer.callback_metrics) == validating
    return toys.local_state(module)


def gan_levels(strategy):
    """The logged score, and what the averaged and the trained generator give."""
    module = AveragedGAN(toys.Network(), torch.nn.Linear(4, 1), ema_decay=0.9)
    world = torch.distributed.get_world_size()
    trainer = toys.trainer(Seeded(metrics=[Level()]), strategy=strategy, devices=world)
    trainer.fit(module, loader(4 * world), loader(3))

    @torch.no_grad()
    def level():
        return module.generator.eval()(next(iter(loader(3, 3)))["x"]).abs().mean().item()

    with module.ema_weights():
        averaged = level()
    return toys.logged(trainer)["val/level"], averaged, level()


def raising(strategy):
    try:
        run(strategy, loader(5), faults={2: ZeroDivisionError}, on_error="raise")
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def own_split(strategy, rank, world):
    rows, own = items(7), {"use_distributed_sampler": False}
    shard = (BUCKETS * 2)[rank : -(-len(BUCKETS) // world) * world : world]  # padded with repeats
    return {
        "sampler": run(strategy, DataLoader(rows, 2, sampler=DistributedSampler(rows, shuffle=False))),
        "buckets": run(strategy, DataLoader(rows, batch_sampler=BUCKETS)),
        "split_buckets": run(strategy, DataLoader(rows, batch_sampler=shard), trainer=own),
        "split_dataset": run(strategy, DataLoader(rows[rank::world], 1), trainer=own),
        "stream": run(strategy, DataLoader(toys.Stream(rows if rank == 1 else []), 2)),
    }


def every_case(folder):
    os.chdir(folder)
    rank, world = torch.distributed.get_rank(), torch.distributed.get_world_size()
    found = {}
    for strategy in STRATEGIES:
        for count in COUNTS:
            found[strategy, count] = run(strategy, loader(count), output_dir=f"{strategy}{count}")
        found[strategy, "fit"] = fit(strategy, True), fit(strategy, False)
        if world > 1:
            faults = {0: "nan", 3: torch.OutOfMemoryError}
            found[strategy, "faults"] = run(strategy, loader(7), faults=faults)
            found[strategy, "raise"] = raising(strategy)
    if world > 1:
        found["own_split"] = {strategy: own_split(strategy, rank, world) for strategy in ("ddp", "fsdp2")}
        found["one_replica"] = run("one_replica", loader(5), output_dir="one_replica")
        found["several"] = run("fsdp2", [loader(5), loader(1)])
        found["limited"] = run("fsdp2", loader(9), trainer={"limit_val_batches": 1})
        found["workers"] = run("ddp", loader(7, num_workers=1, multiprocessing_context="fork"))
        options = on_ranks("ddp")[1]
        found["keys"] = validate(Seeded(audio_samples=0), loader(5, 1), Uneven(), **options)
        found["metric"] = validate(Seeded(metrics=[Picky()]), loader(5), ReadsOnRankZero(), **options)
        found["stock"] = stock(options)
        found["gan"] = [gan_levels(GANDDPStrategy()), gan_levels(FSDP2Strategy(wrap=[toys.Block]))]
        found["gan_fit"] = [
            (gan_state(make, True), gan_state(make, False))
            for make in (lambda: "ddp", GANDDPStrategy, FSDP2Strategy)
        ]
    return found


def stock(options):
    class Logs(Toy):
        def validation_step(self, batch, batch_idx):
            losses = super().validation_step(batch, batch_idx)
            self.log(
                "weighted", losses["loss/tokens"], batch_size=int(losses["weight/tokens"]), sync_dist=True
            )

    return validate(FSDPReshard(), loader(5), Logs(), **options)["weighted"]


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    launched = {}

    def by_world(world):
        if world not in launched:
            folder = tmp_path_factory.mktemp(f"world{world}")
            launched[world] = folder, run_ranks(every_case, world, folder)
        return launched[world]

    return by_world


def assert_exact(values, rows):
    for name, expected in exact_losses(rows).items():
        assert values[f"val/loss/{name}"] == pytest.approx(expected, rel=0, abs=1e-12)


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("world", [1, 2, 3])
def test_losses_clips_and_scores_are_those_of_one_device(launch, world, strategy, count):
    alone = validate(Seeded(metrics=[Level()], output_dir="alone"), loader(count))
    folder, ranks = launch(world)
    for found in ranks:
        values, warnings = found[strategy, count]
        assert_exact(values, items(count))
        assert values == pytest.approx(alone, rel=0, abs=1e-12)
        assert values["val/audio/clips"] == count
        assert not warnings
    assert sampled(folder / f"{strategy}{count}") == sampled("alone")


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("world", [1, 2, 3])
def test_validation_leaves_training_bit_for_bit_as_it_was(launch, world, strategy):
    for found in launch(world)[1]:
        (weights, modes, values, _), (plain_weights, plain_modes, *_) = found[strategy, "fit"]
        assert (values["val/audio/clips"], values["val/audio/failed"]) == (2, 1)
        assert weights == plain_weights
        assert modes == plain_modes
        assert modes.count(False) == 1


@pytest.fixture(params=[2, 3])
def ranks(request, launch):
    return launch(request.param)[1]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_all_ranks_evaluate_with_the_same_running_statistics(ranks, strategy):
    first, *others = [found[strategy, "fit"][0][3] for found in ranks]
    assert len(first) == 5
    assert all(other == first for other in others)


def test_a_gan_is_sampled_with_its_averaged_weights(ranks):
    for logged, averaged, trained in ranks[0]["gan"]:
        assert logged == pytest.approx(averaged, rel=1e-6)
        assert logged != pytest.approx(trained, rel=1e-5)


def test_without_the_callback_padding_skews_even_a_rightly_weighted_loss(ranks):
    assert abs(ranks[0]["stock"] - exact_losses(items(5))["tokens"]) > 1e-3


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_failure_costs_one_clip_and_is_named_on_rank_zero(ranks, strategy):
    for found in ranks:
        values, _ = found[strategy, "faults"]
        assert (values["val/audio/clips"], values["val/audio/failed"]) == (5, 2)
    (warning,) = ranks[0][strategy, "faults"][1]
    assert "clip0: synthesize: UsageError: The audio holds NaN" in warning
    assert "clip3: synthesize: OutOfMemoryError: it broke" in warning


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_rank_raises(ranks, strategy):
    errors = [found[strategy, "raise"] for found in ranks]
    assert errors.pop(1) == "ZeroDivisionError: it broke"
    for error in errors:
        assert error.startswith("RuntimeError: Rank 1 failed with ZeroDivisionError: it broke")
        assert "clip2" in error


def test_a_metric_that_fails_on_one_rank_costs_one_score(ranks):
    for found in ranks:
        assert (found["metric"]["val/audio/clips"], found["metric"]["val/audio/failed"]) == (5, 1)


def test_keys_need_not_agree_between_ranks(ranks):
    expected = {"one": 1, "hundred": 100, "masked": 7, "broken": torch.inf, "total": torch.inf}
    expected |= {f"only{index}": index for index in range(5)}
    for found in ranks:
        losses = {key.removeprefix("val/loss/"): v for key, v in found["keys"].items() if "loss" in key}
        assert losses == expected
        assert "own_epoch" in found["keys"]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
@pytest.mark.parametrize("kind", ["sampler", "buckets", "split_buckets", "split_dataset", "stream"])
def test_a_users_own_split_is_exact(ranks, strategy, kind):
    for found in ranks:
        values, _ = found["own_split"][strategy][kind]
        assert_exact(values, items(7))
        assert (values["val/audio/clips"], values["val/audio/failed"]) == (7, 0)
    values, warnings = ranks[0]["own_split"][strategy][kind]
    assert not warnings
    if kind == "sampler":
        assert values == ranks[0][strategy, 7][0]


def test_a_gan_trains_bit_for_bit_as_without_validation(ranks):
    for found in ranks:
        for with_validation, without in found["gan_fit"]:
            assert with_validation == without


def test_ranks_that_share_their_data_count_it_once(launch):
    alone = validate(Seeded(metrics=[Level()], output_dir="alone"), loader(5))
    folder, ranks = launch(2)
    assert [found["one_replica"][0] for found in ranks] == [alone, alone]
    assert sampled(folder / "one_replica") == sampled("alone")


def test_several_loaders_a_limit_and_workers(ranks):
    alone = validate(Seeded(metrics=[Level()]), [loader(5), loader(1)])
    for found in ranks:
        assert found["several"][0] == pytest.approx(alone, rel=0, abs=1e-12)
        assert_exact(found["limited"][0], items(2 * len(ranks)))
        assert found["workers"][0] == found["ddp", 7][0]


def on_own_disk(root):
    folder = root / f"node{os.environ['NODE_RANK']}"
    folder.mkdir()
    os.chdir(folder)
    callback = Seeded(metrics=[Level()], output_dir="out", logged_samples=2, audio_batch_size=1)
    return validate(
        callback, loader(5), strategy="ddp", devices=1, num_nodes=2, logger=TensorBoardLogger(".")
    )


def test_two_nodes_without_a_shared_disk_lose_no_clip(tmp_path):
    alone = validate(Seeded(metrics=[Level()], output_dir="alone", audio_batch_size=1), loader(5))
    for values in run_ranks(on_own_disk, 2, tmp_path, nodes=2):
        assert {key: values[key] for key in alone} == pytest.approx(alone, rel=0, abs=1e-12)

    clips, table = sampled("node0/out")
    others = {path.stem: load_audio(path)[0].tolist() for path in Path("node1/out/step_0").iterdir()}
    assert sorted(others) == ["clip1", "clip3"]
    assert (clips | others, table) == sampled("alone")
    events = EventAccumulator("node0/lightning_logs/version_0").Reload()
    assert {"val/clip1/generated", "val/clip3/generated"} <= set(events.Tags()["audio"])
