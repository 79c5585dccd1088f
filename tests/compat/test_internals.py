"""A failure here names the private attribute that a new Lightning or PyTorch has moved."""

import ast
import inspect
from functools import reduce
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, RichProgressBar
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from lightning.pytorch.trainer import call
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import lightning_vocal
from lightning_vocal.compat import PortableCallback, loader_with, write_loop_position
from lightning_vocal.compat.fsdp import _param_groups
from lightning_vocal.compat.patches import PATCHES
from tests.callbacks import toys
from tests.conftest import LIGHTNING
from tests.gan.toys import make_trainer
from tests.ranks import run_ranks


def validated():
    trainer = toys.trainer()
    trainer.validate(toys.Toy(), toys.loader(1), verbose=False)
    trainer.validating = True
    return trainer


def stepped_optimizer():
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
    torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.step()
    return optimizer


LOOP = "fit_loop.epoch_loop"
USED = {
    make_trainer: f"{LOOP}.manual_optimization.optim_step_progress {LOOP}._batches_that_stepped "
    f"{LOOP}.batch_progress.is_last_batch {LOOP}.batch_progress.total.ready {LOOP}._should_check_val_fx "
    f"{LOOP}._should_check_val_epoch "
    f"{LOOP}.val_loop._restarting fit_loop._data_fetcher fit_loop._combined_loader "
    "fit_loop.max_batches fit_loop.total_batch_idx fit_loop.epoch_progress.increment_processed "
    "_checkpoint_connector._loaded_checkpoint _data_connector _signal_connector._slurm_sigusr_handler_fn",
    validated: "_accelerator_connector.use_distributed_sampler _evaluation_loop._combined_loader.flattened "
    "_evaluation_loop._is_sequential _evaluation_loop.max_batches _results.log "
    "_logger_connector.log_eval_end_metrics",
    LightningModule: "_on_before_batch_transfer _compiler_ctx _trainer",
    DDPStrategy: "_ddp_kwargs _setup_model _ddp_comm_state _ddp_comm_hook _ddp_comm_wrapper",
    ModelParallelStrategy: "_data_parallel_size _layer_sync",
    ModelCheckpoint: "_train_time_interval _should_save_on_train_epoch_end _monitor_candidates "
    "_save_topk_checkpoint _save_last_checkpoint",
    RichProgressBar: "_init_progress _metric_component _get_train_description",
    stepped_optimizer: "_opt_called",
    lambda: DataLoader([]): "_iterator",
    lambda: call: "_call_callback_hooks _call_lightning_module_hook",
    lambda: (
        torch
    ): "_foreach_mul_ _foreach_lerp_ distributed._broadcast_coalesced nn.modules.batchnorm._NormBase",
}
USED_ON_A_RANK = {
    "state": "_is_root _lazy_init _training_state _modules_to_run_forward _state_ctx.iter_forward_root "
    "_mp_policy.param_dtype",
    "group": "_training_state _post_forward_indices _wait_all_gather_streams_on_event post_forward_mesh_info "
    "comm_ctx.post_forward_order comm_ctx.all_gather_state",
    "parameter": "all_gather_outputs",
    "ddp": "_sync_buffers _assign_modules_buffers modules_buffers require_forward_param_sync",
}
# By way of `_param_groups`, and by the test of WeightAveraging in tests/strategies.
CALLED_BY_THE_TEST = "_get_fsdp_state _fsdp_param_groups _fsdp_param_group _average_model _device"


@pytest.mark.parametrize("make", USED)
def test_attributes_are_where_they_were(make):
    assert not missing(make(), *USED[make].split())


def test_the_tables_above_hold_every_private_attribute_that_compat_uses():
    listed = (
        " ".join([*USED.values(), *USED_ON_A_RANK.values(), CALLED_BY_THE_TEST]).replace(".", " ").split()
    )
    used = {
        node.attr
        for path in Path(lightning_vocal.__file__).with_name("compat").glob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") != "self"
    }
    assert {name for name in used if name[0] == "_" and name[1] != "_"} <= set(listed)


@pytest.mark.parametrize("name", PATCHES)
def test_each_patch_finds_its_method_and_takes_its_arguments(name):
    monitors = EarlyStopping("a"), ModelCheckpoint(monitor="a")
    if {"validate together": LIGHTNING < (2, 6), "resume without validating": LIGHTNING >= (2, 5)}.get(name):
        pytest.skip("this Lightning does not need it")
    options = {
        "strategy": "ddp_spawn",
        "devices": 2,
        "val_check_interval": "00:00:01:00" if LIGHTNING >= (2, 6) else 1,
    }
    trainer = toys.trainer(*monitors, enable_checkpointing=True, **options)
    trainer.strategy.connect(LightningModule())
    trainer.strategy._configure_launcher()
    trainer.strategy.set_world_ranks()
    patch = PATCHES[name]
    owners = list(patch.owners(trainer))
    assert owners
    for owner in owners:
        arguments = inspect.signature(getattr(owner, patch.method)).parameters
        inspect.signature(patch.replacement).bind("the patch", *arguments)


def test_the_loops_state_has_the_layout_that_resuming_rewrites():
    trainer = make_trainer()
    checkpoint = {"loops": {"fit_loop": trainer.fit_loop.state_dict()}}
    write_loop_position(checkpoint, epoch=2, batch=3, batches=13, last=False)
    trainer.fit_loop.load_state_dict(checkpoint["loops"]["fit_loop"])
    assert (trainer.current_epoch, trainer.fit_loop.batch_idx, trainer.fit_loop.total_batch_idx) == (2, 2, 12)
    assert trainer.fit_loop.restarting
    if LIGHTNING >= (2, 5):
        trainer.fit_loop.update_restart_stage()
        assert trainer.fit_loop.restarted_mid_epoch and trainer.fit_loop.epoch_loop.restarted_on_last


def missing(instance, *paths):
    def exists(path):
        try:
            reduce(getattr, path.split("."), instance)
        except AttributeError:
            return False
        return True

    return [f"{type(instance).__name__}.{path}" for path in paths if not exists(path)]


def test_lightning_still_passes_a_loaders_stage_by_these_names():
    trainer = toys.trainer()
    arguments = inspect.signature(trainer._data_connector._prepare_dataloader).parameters
    assert list(arguments) == ["dataloader", "shuffle", "mode"]


def test_lightning_still_lends_log_to_callbacks_before_it_checks_the_module():
    met = []

    class Early(PortableCallback):
        def _on_attach(self, module):
            met.append(module)

    with pytest.raises(Exception, match="No `validation_step"):
        toys.trainer(Early()).validate(module := LightningModule(), toys.loader(1))
    assert met == [module]


def missing_from_torch():
    module = fully_shard(torch.nn.Linear(2, 2))
    module(torch.ones(2))
    (group,) = _param_groups(module)
    found = {
        "state": module._get_fsdp_state(),
        "group": group,
        "parameter": group.fsdp_params[0],
        "ddp": DistributedDataParallel(torch.nn.BatchNorm1d(2)),
    }
    return [name for key, paths in USED_ON_A_RANK.items() for name in missing(found[key], *paths.split())]


def test_pytorch_still_has_what_validation_uses():
    assert run_ranks(missing_from_torch, 1) == [[]]


def test_a_loader_still_reads_its_attributes_when_it_is_iterated():
    loader = DataLoader(range(4), 2, num_workers=1, persistent_workers=True, timeout=5)
    changed = loader_with(loader, batch_sampler=[[3], [0, 1]], num_workers=0, timeout=0)
    assert [batch.tolist() for batch in changed] == [[3], [0, 1]]
    assert list(loader.batch_sampler) == [[0, 1], [2, 3]]
