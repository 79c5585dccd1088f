"""A failure here names the private attribute that a new Lightning or PyTorch has moved."""

import inspect
from functools import reduce
from operator import attrgetter

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from lightning.pytorch.trainer import call
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from lightning_vocal.compat.callbacks import EarlyCallback
from lightning_vocal.compat.evaluation import loader_with
from lightning_vocal.compat.fsdp import _param_groups
from lightning_vocal.compat.resume import write_loop_position
from tests.callbacks import toys
from tests.gan.toys import make_trainer
from tests.ranks import run_ranks

LOOP = "fit_loop.epoch_loop"
USED = [
    (
        make_trainer,
        f"{LOOP}.manual_optimization.optim_step_progress.increment_by {LOOP}._batches_that_stepped "
        f"{LOOP}.batch_progress.is_last_batch {LOOP}.batch_progress.total.ready {LOOP}._should_check_val_fx "
        f"{LOOP}.val_loop.on_iteration_done fit_loop._data_fetcher fit_loop._combined_loader "
        "fit_loop.max_batches fit_loop.total_batch_idx fit_loop.epoch_progress.increment_processed "
        "_val_check_time_interval",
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


def missing(instance, *paths):
    def exists(path):
        try:
            reduce(getattr, path.split("."), instance)
        except AttributeError:
            return False
        return True

    return [f"{type(instance).__name__}.{path}" for path in paths if not exists(path)]


def test_lightning_still_has_what_validation_uses():
    trainer, module = toys.trainer(), toys.Toy()
    trainer.validate(module, toys.loader(1), verbose=False)
    assert not missing(module, "_on_before_batch_transfer", "_current_fx_name")
    assert not missing(
        trainer,
        "_accelerator_connector.use_distributed_sampler",
        "_evaluation_loop._combined_loader.flattened",
        "_evaluation_loop._is_sequential",
        "_evaluation_loop._results.log",
        "fit_loop.epoch_loop.val_loop.reset",
        "fit_loop.epoch_loop._batches_that_stepped",
    )
    arguments = inspect.signature(trainer._data_connector._prepare_dataloader).parameters
    assert list(arguments) == ["dataloader", "shuffle", "mode"]


def test_lightning_still_lends_log_to_callbacks_before_it_checks_the_module():
    met = []

    class Early(EarlyCallback):
        def _on_attach(self, module):
            met.append(module)

    with pytest.raises(Exception, match="No `validation_step"):
        toys.trainer(Early()).validate(module := LightningModule(), toys.loader(1))
    assert met == [module]


def missing_from_torch():
    module = fully_shard(torch.nn.Linear(2, 2))
    module(torch.ones(2))
    (group,) = _param_groups(module)
    state = (
        "_is_root",
        "_lazy_init",
        "_training_state",
        "_modules_to_run_forward",
        "_state_ctx.iter_forward_root",
    )
    return [
        *missing(module._get_fsdp_state(), *state),
        *missing(group, "_training_state", "_post_forward_indices", "_wait_all_gather_streams_on_event"),
        *missing(group, "post_forward_mesh_info", "comm_ctx.post_forward_order", "comm_ctx.all_gather_state"),
        *missing(group.fsdp_params[0], "all_gather_outputs"),
        *missing(
            DistributedDataParallel(torch.nn.BatchNorm1d(2)),
            "_assign_modules_buffers",
            "modules_buffers",
            "require_forward_param_sync",
        ),
    ]


def test_pytorch_still_has_what_validation_uses():
    assert run_ranks(missing_from_torch, 1) == [[]]


def test_a_loader_still_reads_its_attributes_when_it_is_iterated():
    loader = DataLoader(range(4), 2, num_workers=1, persistent_workers=True, timeout=5)
    changed = loader_with(loader, batch_sampler=[[3], [0, 1]], num_workers=0, timeout=0)
    assert [batch.tolist() for batch in changed] == [[3], [0, 1]]
    assert list(loader.batch_sampler) == [[0, 1], [2, 3]]
