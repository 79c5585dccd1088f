import math
import pickle
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.strategies import FSDPStrategy
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, DistributedSampler

from lightning_vocal import FSDPReshard, SVSValidation
from lightning_vocal.callbacks.validation.batch_plan import BatchPlan, _whole_set
from lightning_vocal.distributed.reductions import Ranks
from lightning_vocal.means import count_items
from tests.callbacks import toys
from tests.callbacks.toys import Level, Toy, exact_losses, items, loader, validate, warned


def returning(outputs):
    module = Toy()
    module.validation_step = lambda batch, batch_idx: outputs(batch_idx) if callable(outputs) else outputs
    return module


def losses_of(outputs, **options):
    with warned() as texts:
        values = validate(SVSValidation(audio_samples=0, **options), loader(5), returning(outputs))
    return values, [text for text in texts if "SVSValidation" in text]


@pytest.mark.parametrize("batch_size", [1, 3, 4, 16])
def test_losses_equal_a_float64_computation_over_the_whole_set(batch_size):
    callback = SVSValidation(loss_weights={"tokens": 0.25, "noisy": 0}, audio_samples=0)
    values, exact = validate(callback, loader(11, batch_size)), exact_losses(items(11))
    assert values["val/loss/tokens"] == pytest.approx(exact["tokens"], rel=0, abs=1e-12)
    assert values["val/loss/items"] == pytest.approx(exact["items"], rel=0, abs=1e-12)
    assert values["val/loss/total"] == pytest.approx(exact["tokens"] / 4 + exact["items"], rel=0, abs=1e-12)


def test_weighting_by_batch_size_as_self_log_does_is_far_off():
    class Logs(Toy):
        def validation_step(self, batch, batch_idx):
            loss = super().validation_step(batch, batch_idx)["loss/tokens"]
            self.log("usual", loss, batch_size=len(batch["x"]))

    usual = validate(FSDPReshard(), loader(11, 1), Logs())["usual"]
    assert abs(usual / exact_losses(items(11))["tokens"] - 1) > 0.05


def test_half_precision_losses_are_summed_in_float64():
    values, _ = losses_of({"loss/a": torch.tensor(300.0).half(), "weight/a": torch.tensor(50000.0).half()})
    assert values["val/loss/a"] == 300


def test_a_key_that_one_batch_has_and_a_zero_weight():
    def outputs(step):
        rare = {"loss/rare": 3.0} if step == 1 else {"loss/rare": None}
        return rare | {"loss/masked": 5.0 if step else math.nan, "weight/masked": step, "audio": "other"}

    assert losses_of(outputs) == ({"val/loss/rare": 3, "val/loss/masked": 5, "val/loss/total": 8}, [])


def test_a_non_finite_loss_is_logged_and_its_batch_named():
    values, (warning,) = losses_of(lambda step: {"loss/a": math.nan if step == 1 else 1.0, "loss/b": 2.0})
    assert math.isnan(values["val/loss/a"]) and math.isnan(values["val/loss/total"])
    assert values["val/loss/b"] == 2
    assert "loss/a is not finite" in warning and "batch 1" in warning


@pytest.mark.parametrize(
    ("outputs", "options", "message", "keys"),
    [
        ({"loss/a": 1.0, "weight/a": 0}, {}, "loss/a has no weight", 0),
        (torch.ones(2), {}, "returned no loss", 0),
        ({"loss/a": 1.0}, {"loss_weights": {"loss/a": 2}}, "loss_weights has 'loss/a'", 2),
    ],
)
def test_a_likely_mistake_gets_a_warning(outputs, options, message, keys):
    values, (warning,) = losses_of(outputs, **options)
    assert message in warning
    assert len(values) == keys


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ({"loss/a": torch.ones(2)}, r"'loss/a', not a tensor of shape \(2,\)"),
        ({"loss/a": 1.0, "weight/a": torch.ones(2, 3)}, r"'weight/a', not a tensor of shape \(2, 3\)"),
        ({"loss/a": 1.0, "weight/a": -1}, "negative 'weight/a'"),
        ({"loss/a": 1.0, "weight/b": 1}, "no 'loss/b'"),
        ({"loss/total": 1.0}, "adds up the total"),
    ],
)
def test_a_wrong_output_is_refused_in_the_sanity_check(outputs, message):
    trainer = toys.trainer(SVSValidation())
    with pytest.raises(ValueError, match=message):
        trainer.fit(returning(outputs), loader(4), loader(4))
    assert trainer.global_step == 0


def test_several_loaders_are_logged_apart_and_pooled():
    values = validate(SVSValidation(metrics=[Level()], output_dir="out"), {"a": loader(5), "b": loader(2)})
    for suffix, rows in (
        ("/dataloader_idx_0", items(5)),
        ("/dataloader_idx_1", items(2)),
        ("/a", items(5)),
        ("/b", items(2)),
        ("", items(5) + items(2)),
    ):
        assert values[f"val/loss/tokens{suffix}"] == pytest.approx(exact_losses(rows)["tokens"], abs=1e-12)
        assert values[f"val/audio/clips{suffix}"] == len(rows)
    assert [path.name for path in sorted(Path("out/step_0/dataloader_idx_1").iterdir())] == [
        "clip0.wav",
        "clip1.wav",
    ]


def test_a_limit_on_batches_bounds_losses_and_audio():
    module = Toy()
    values = validate(SVSValidation(), loader(9), module, limit_val_batches=2)
    assert values["val/loss/tokens"] == pytest.approx(exact_losses(items(4))["tokens"], abs=1e-12)
    assert module.sampled == [0, 1, 2, 3]


def test_test_logs_under_its_own_prefix_and_a_combined_loader_can_be_reused():
    trainer, loaders = (
        toys.trainer(SVSValidation(metrics=[Level()])),
        CombinedLoader([loader(3)], "sequential"),
    )
    trainer.validate(Toy(), loaders, verbose=False)
    validated = toys.logged(trainer)
    (returned,) = trainer.test(Toy(), loaders, verbose=False)
    assert toys.logged(trainer) == {key.replace("val/", "test/"): value for key, value in validated.items()}
    assert returned["test/level"] == validated["val/level"]
    assert returned["test/audio/seconds"] > 0


@pytest.mark.parametrize("monitor", ["val/loss/noisy", "val/level"])
def test_checkpointing_and_early_stopping_monitor_losses_and_scores(monitor):
    best, stop = ModelCheckpoint(monitor=monitor), EarlyStopping(monitor, min_delta=100, patience=1)
    trainer = toys.trainer(
        best, stop, SVSValidation(metrics=[Level()], seed=0), enable_checkpointing=True, max_epochs=9
    )
    trainer.fit(Toy(), loader(4), loader(3))
    assert trainer.current_epoch == 2
    checkpoint = torch.load(best.best_model_path, weights_only=True)
    module = Toy()
    module.load_state_dict(checkpoint["state_dict"])
    assert (
        validate(SVSValidation(metrics=[Level()], seed=0), loader(3), module)[monitor]
        == best.best_model_score
    )


@pytest.mark.parametrize("kind", ["shuffled", "stream", "shared_generator"])
def test_validation_draws_none_of_trainings_random_numbers(kind):
    def weights(*callbacks, **options):
        module, generator = Toy(), torch.Generator() if kind == "shared_generator" else None
        toys.random.seed(0), toys.np.random.seed(0)
        held_out = {
            "shuffled": loader(3, shuffle=True),
            "stream": DataLoader(toys.Stream(items(3)), 2),
            "shared_generator": loader(3, generator=generator),
        }[kind]
        toys.trainer(*callbacks, **options).fit(
            module, loader(8, shuffle=True, generator=generator), held_out
        )
        return toys.local_state(module)

    without = weights(limit_val_batches=0)
    assert weights(SVSValidation(seed=0), SVSValidation(losses=False, seed=1, prefix="b")) == without
    assert weights() != without


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(count=st.integers(1, 30), batch_size=st.integers(1, 8), world=st.integers(1, 9))
def test_a_deal_counts_each_item_once_in_equal_steps_however_it_was_split(count, batch_size, world):
    batches = [batch.tolist() for batch in DataLoader(range(count), batch_size)]
    samplers = [DistributedSampler(range(count), world, rank, shuffle=False) for rank in range(world)]
    shards = [
        list(DataLoader(range(count), batch_size, sampler=sampler).batch_sampler) for sampler in samplers
    ]
    assert _whole_set(shards, batch_size) == batches
    assert sorted(index for batch in _whole_set(shards, None) for index in batch) == list(range(count))

    plans = [BatchPlan(batches, Ranks(replica=rank, replicas=world), True) for rank in range(world)]
    assert {len(list(plan)) for plan in plans} == {len(shards[0])}
    counted = [plan.batch(step) for step in range(len(shards[0])) for plan in plans]
    assert [batch for batch in counted if batch] == batches


@dataclass
class Fields:
    rate: int
    audio: torch.Tensor


@pytest.mark.parametrize(
    ("batch", "count"),
    [
        ({"rate": torch.tensor(1), "nested": {"x": torch.ones(3, 9)}}, 3),
        ([["a", "b"], torch.ones(9, 2)], 2),
        ([{"x": torch.ones(9)}] * 4, 4),
        (Fields(1, torch.ones(5, 2)), 5),
        (object(), None),
    ],
)
def test_the_size_of_a_batch_that_no_sampler_made(batch, count):
    assert count_items(batch) == count


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"audio_samples": -2}, "audio_samples"),
        ({"logged_samples": 0.5}, "logged_samples"),
        ({"audio_batch_size": 0}, "audio_batch_size"),
        ({"audio_every_n_runs": 0}, "audio_every_n_runs"),
        ({"on_error": "ignore"}, "on_error"),
        ({"metrics": [Level]}, "ClipMetric instances"),
        ({"metrics": Level()}, "list of ClipMetric"),
        ({"decoder": torch.nn.Identity()}, "function that builds"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        SVSValidation(**options)


def test_what_would_give_wrong_audio_is_refused():
    with pytest.raises(ValueError, match='mode="sequential"'):
        validate(SVSValidation(), CombinedLoader([loader(2), loader(4)], "max_size"))
    trainer = toys.trainer(callback := SVSValidation())
    trainer._accelerator_connector.strategy = FSDPStrategy()
    with pytest.raises(ValueError, match="under FSDPStrategy"):
        callback.setup(trainer, Toy(), "fit")


def test_the_callback_can_be_sent_to_a_spawned_process():
    copy = pickle.loads(pickle.dumps(SVSValidation(metrics=[Level()], audio_samples=2)))
    assert validate(copy, loader(3))["val/audio/clips"] == 2
