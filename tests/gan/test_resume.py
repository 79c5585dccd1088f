from unittest import mock

import pytest
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from torch.utils.data import DataLoader, DistributedSampler

from tests.gan.resuming import Counting, Finishing, SaveEverywhere, Stateful, outcome
from tests.gan.toys import Toy, assert_close, batches, fit, plain_loop, weights


def run(loader, seed=0, module=None, **options):
    seed_everything(seed)
    module = Stateful(**module or {})
    fit(module, loader, DataLoader(batches([2]), batch_size=None), **options)
    return outcome(module)


def assert_resumes(paths, make_loader, expected, **options):
    assert paths
    for path in paths:
        torch.load(path, weights_only=True)
        resumed = run(make_loader(), seed=1, ckpt_path=path, **options)
        torch.testing.assert_close(resumed, expected, atol=0, rtol=0, msg=f"{path.name}: {{}}".format)


@pytest.mark.parametrize(
    ("loader", "options"),
    [
        (Counting, {"max_epochs": 3}),
        (Finishing, {"max_steps": 8, "val_check_interval": 2, "check_val_every_n_epoch": None}),
        (Finishing, {"max_epochs": 3, "module": {"accumulate_batches": 2}, "val_check_interval": 1}),
        (Counting, {"max_steps": 8, "limit_val_batches": 0, "module": {"generator_scheduler": None}}),
    ],
)
def test_a_checkpoint_from_any_hook_resumes_exactly(tmp_path, loader, options):
    saver = SaveEverywhere(tmp_path)
    expected = run(loader(), callbacks=saver, **options)
    assert expected["skipped"] == 1
    assert max(expected["rates"]) < 0.01 or "limit_val_batches" in options
    paths = [path for path in saver.paths if int(path.name.split("-")[0]) <= 6]
    assert_resumes(paths, loader, expected, **options)


@pytest.mark.parametrize(
    "trigger",
    [{"every_n_train_steps": 3}, {"save_on_train_epoch_end": False}, {"save_on_train_epoch_end": True}],
)
def test_plateau_and_epoch_schedulers_lose_no_step_through_model_checkpoint(tmp_path, trigger):
    saver = ModelCheckpoint(tmp_path / "saved", "{step}", save_top_k=-1, **trigger)
    expected = run(Counting(), max_epochs=3, callbacks=saver, enable_checkpointing=True)
    assert expected["rates"] == pytest.approx([0.01 * 0.7**2, 0.01 * 0.8**3])
    assert_resumes([tmp_path / "saved/step=6.ckpt"], Counting, expected, max_epochs=3)


@pytest.mark.parametrize("stop", [1, 3, 7])
def test_a_run_that_max_steps_ended_goes_on_exactly(tmp_path, stop):
    seed_everything(0)
    fit(Stateful(), Counting(), batches([2]), max_steps=stop).save_checkpoint(
        path := tmp_path / "stopped.ckpt"
    )
    assert_resumes([path], Counting, run(Counting(), max_epochs=3), max_epochs=3)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_ordinary_loader_resumes_exactly_at_an_epochs_end(tmp_path, workers):
    def make_loader():
        data = batches([3] * 3)
        order = {"sampler": DistributedSampler(data, 1, 0)} if workers else {"shuffle": True}
        return DataLoader(data, batch_size=None, num_workers=workers, persistent_workers=workers > 0, **order)

    saver = SaveEverywhere(tmp_path)
    expected = run(make_loader(), max_steps=9, callbacks=saver)
    assert_resumes([tmp_path / "6-batch.ckpt", tmp_path / "6-epoch.ckpt"], make_loader, expected, max_steps=9)


def test_a_checkpoint_saved_for_an_error_inside_an_update_resumes_before_that_update(tmp_path):
    class Failing(Toy):
        def generate(self, batch):
            if self.global_step == 2:
                raise KeyError
            return super().generate(batch)

    data, saver = batches([2]) * 4, OnExceptionCheckpoint(tmp_path, "failed")
    with pytest.raises(KeyError):
        fit(Failing(), data, callbacks=saver, enable_checkpointing=True)
    fit(module := Toy(), data, ckpt_path=tmp_path / "failed.ckpt")
    assert_close(weights(module), plain_loop(data))


def test_a_checkpoint_saved_after_fit_has_the_accelerators_random_state(tmp_path):
    trainer = fit(Toy(), batches([2]))
    trainer.strategy._root_device = torch.device("cuda", 0)  # by now the module is back on the CPU
    with mock.patch("torch.cuda.get_rng_state", return_value=torch.ones(1)):
        trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert "cuda" in torch.load(tmp_path / "last.ckpt")["gan"]["ranks"][0]["random"]


def test_a_finished_run_has_nothing_to_add(tmp_path):
    trainer = fit(first := Toy(), batches([2, 2]))
    trainer.save_checkpoint(path := tmp_path / "done.ckpt")
    second = Toy()
    assert fit(second, batches([2, 2]), ckpt_path=path).global_step == 2
    assert_close(weights(second), weights(first), 0)


def test_a_run_that_was_already_at_max_steps_saves_what_it_loaded(tmp_path):
    seed_everything(0)
    fit(Stateful(), Counting(), batches([2]), max_steps=4).save_checkpoint(path := tmp_path / "again.ckpt")
    fit(Stateful(), Counting(), batches([2]), path, max_steps=4).save_checkpoint(path)
    assert_resumes([path], Counting, run(Counting(), max_epochs=3), max_epochs=3)


def test_a_newer_format_is_refused(tmp_path):
    fit(Toy(), batches([2])).save_checkpoint(path := tmp_path / "new.ckpt")
    checkpoint = torch.load(path, weights_only=True)
    checkpoint["gan"]["format_version"] += 1
    torch.save(checkpoint, path)
    with pytest.raises(ValueError, match="Upgrade lightning-vocal"):
        Toy.load_from_checkpoint(path)
