"""A failure here names the private attribute that a new Lightning or PyTorch has moved."""

from operator import attrgetter

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from lightning.pytorch.trainer import call

from lightning_vocal.distributed._lightning_training import write_loop_position
from tests.gan.toys import make_trainer

LOOP = "fit_loop.epoch_loop"
USED = [
    (
        make_trainer,
        f"{LOOP}.manual_optimization.optim_step_progress.increment_by {LOOP}._batches_that_stepped "
        f"{LOOP}.batch_progress.is_last_batch {LOOP}.batch_progress.total.ready {LOOP}._should_check_val_fx "
        f"{LOOP}.val_loop.on_iteration_done fit_loop._data_fetcher fit_loop._combined_loader "
        "fit_loop.max_batches fit_loop.total_batch_idx fit_loop.epoch_progress.increment_processed",
    ),
    (DDPStrategy, "_ddp_kwargs _setup_model _ddp_comm_state _ddp_comm_hook _ddp_comm_wrapper _layer_sync"),
    (ModelParallelStrategy, "_data_parallel_size"),
    (ModelCheckpoint, "_train_time_interval"),
    (lambda: call, "_call_callback_hooks _call_lightning_module_hook"),
    (lambda: torch, "_foreach_mul_ _foreach_lerp_ distributed._broadcast_coalesced"),
]


@pytest.mark.parametrize(("make", "names"), USED)
def test_attributes_are_where_they_were(make, names):
    attrgetter(*names.split())(make())


def test_the_loops_state_has_the_layout_that_resuming_rewrites():
    trainer = make_trainer()
    checkpoint = {"loops": {"fit_loop": trainer.fit_loop.state_dict()}}
    write_loop_position(checkpoint, epoch=2, batch=3, batches=13, last=False)
    trainer.fit_loop.load_state_dict(checkpoint["loops"]["fit_loop"])
    trainer.fit_loop.update_restart_stage()
    assert (trainer.current_epoch, trainer.fit_loop.batch_idx, trainer.fit_loop.total_batch_idx) == (2, 2, 12)
    assert trainer.fit_loop.restarted_mid_epoch
    assert trainer.fit_loop.epoch_loop.restarted_on_last
