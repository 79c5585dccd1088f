"""Patches put back what was there, and leave the Trainer one that can be pickled."""

import pickle
from contextlib import nullcontext

import pytest
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, RichProgressBar

from lightning_vocal import SVSValidation
from lightning_vocal.compat import Patches
from lightning_vocal.compat.patches import PATCHES
from tests.callbacks import toys
from tests.gan import toys as gan


class OnlySings(toys.Toy):
    validation_step = LightningModule.validation_step
    test_step = LightningModule.test_step


class Pickles(Callback):
    def __init__(self, fail):
        self.copies, self.fail = 0, fail

    def on_train_batch_end(self, trainer, *_):
        copy = pickle.loads(pickle.dumps(trainer))
        assert copy.global_step == trainer.global_step
        self.copies += 1

    on_validation_batch_start = on_validation_epoch_end = on_train_batch_end

    def on_train_end(self, *_):
        if self.fail:
            raise KeyError


def patched(trainer):
    loops = trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop
    owners = *loops, trainer.test_loop, trainer._data_connector, trainer.lightning_module, *trainer.callbacks
    return [patch.method for patch in PATCHES.values() for owner in owners if patch.method in vars(owner)]


@pytest.mark.parametrize("fail", [False, True])
@pytest.mark.parametrize("kind", ["plain", "only sings", "gan"])
def test_a_trainer_can_be_pickled_while_it_runs_and_is_as_it_was_afterwards(kind, fail):
    key = "val/loss/total" if kind == "gan" else "val/level"
    callbacks = [
        SVSValidation(metrics=[] if kind == "gan" else [toys.Level()]),
        SVSValidation(losses=kind == "gan", audio_samples=0, seed=0, prefix="second"),
        EarlyStopping(key),
        ModelCheckpoint(monitor=key),
        pickles := Pickles(fail),
    ]
    trainer = toys.trainer(*callbacks, enable_checkpointing=True, max_epochs=1)
    module = {"plain": toys.Toy, "only sings": OnlySings, "gan": lambda: gan.Toy(ema_decay=0.5)}[kind]()
    data = gan.Loader(gan.batches([2]) if kind == "gan" else list(toys.loader(2)))
    with pytest.raises(KeyError) if fail else nullcontext():
        trainer.fit(module, data, data)
    assert pickles.copies == 5 and patched(trainer) == []
    pickle.dumps(trainer)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_patches_over_a_users_own_come_off_in_any_order(order):
    calls, trainer = [], toys.trainer(stopper := EarlyStopping("a"))
    stopper._run_early_stopping_check = own = calls.append
    layers = Patches(), Patches()
    for index, patches in enumerate(layers):
        patches.apply("stop on new scores", trainer, lambda _, index=index: calls.append(index) or True)
    layers[order[0]].undo()
    stopper._run_early_stopping_check("checked")
    assert calls == [order[1], "checked"]
    layers[order[1]].undo()
    assert stopper._run_early_stopping_check is own


def test_a_users_progress_bar_keeps_its_class():
    trainer = toys.trainer(SVSValidation(), bar := RichProgressBar(), enable_progress_bar=True, max_epochs=1)
    trainer.fit(gan.Toy(), *[gan.Loader(gan.batches([2]))] * 2)
    assert type(bar) is RichProgressBar


def test_a_checkpoint_of_weights_alone_is_validated_at_its_step(tmp_path):
    (trainer := toys.trainer()).fit(toys.Toy(), toys.loader(4))
    trainer.save_checkpoint("a.ckpt", weights_only=True)
    validation = SVSValidation(output_dir="clips", logged_samples=0)
    toys.trainer(validation).validate(toys.Toy(), toys.loader(2), "a.ckpt", verbose=False)
    assert (tmp_path / "clips/step_4").is_dir()
