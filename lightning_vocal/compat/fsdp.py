"""FSDP2's record of its forward passes, and the steps of Lightning's set-up that FSDP2Strategy repeats."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.fabric.utilities.init import _materialize_distributed_module
from lightning.pytorch.strategies import Strategy
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState

from lightning_vocal.compat.packages import lightning_class
from lightning_vocal.errors import UsageError


def _param_groups(module: FSDPModule) -> list[Any]:
    state: Any = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # torch 2.11


def is_initialized(module: FSDPModule) -> bool:
    """Whether FSDP2 has settled which root `module` belongs to, as it does in the first forward."""
    return module._get_fsdp_state()._is_root is not None


def initialize_as_root(module: FSDPModule) -> None:
    module._get_fsdp_state()._lazy_init()


def has_gathered(module: FSDPModule) -> bool:
    """Whether the tensors that hold the whole parameters exist. FSDP2 makes them once and reuses them."""
    return all(param.all_gather_outputs for group in _param_groups(module) for param in group.fsdp_params)


def clear_forward_state(module: FSDPModule) -> None:
    """Clear FSDP2's record of forward passes that no backward pass will follow, finished or not.

    The public `reset_iter_state` is missing from torch 2.11, raises before the first forward, reshards,
    and drops gradients that are being accumulated.
    """
    if not is_initialized(module):
        return
    state = module._get_fsdp_state()
    state._training_state = TrainingState.IDLE
    state._modules_to_run_forward.clear()
    state._state_ctx.iter_forward_root = None
    for group in _param_groups(module):
        group._training_state = TrainingState.IDLE
        group._post_forward_indices.clear()
        group.comm_ctx.post_forward_order.clear()
        group.wait_for_unshard()  # a prefetch left pending would later give stale weights
        if last := getattr(group.comm_ctx, "all_gather_state", None):
            group._wait_all_gather_streams_on_event(last.event)
            group.comm_ctx.all_gather_state = None


@contextmanager
def no_reshard_after_forward(modules: Iterable[FSDPModule]) -> Iterator[None]:
    """Like `set_reshard_after_forward(False)`, which has no getter and cannot put back a smaller mesh."""
    saved = {group: group.post_forward_mesh_info for module in modules for group in _param_groups(module)}
    try:
        for group in saved:
            group.post_forward_mesh_info = None
        yield
    finally:
        for group, mesh_info in saved.items():
            group.post_forward_mesh_info = mesh_info


def convert_batch_norms(strategy: Strategy, module: nn.Module) -> None:
    """Honour `Trainer(sync_batchnorm=True)`."""
    if layer_sync := getattr(strategy, "_layer_sync", None):
        layer_sync.apply(module)


def materialize(strategy: Strategy, module: nn.Module) -> None:
    """Allocate and initialize what was built on the meta device."""
    _materialize_distributed_module(module, strategy.root_device)


def gathered_dtype(module: FSDPModule) -> Any:
    return module._get_fsdp_state()._mp_policy.param_dtype


def weight_averagers(trainer: Any) -> list[Any]:
    return [each for each in trainer.callbacks if lightning_class(each, "WeightAveraging")]


def shard_average(averager: Any, module: nn.Module) -> None:
    """Make the copy that a WeightAveraging took before `module` was sharded a copy of this rank's shards."""
    if averager._device not in (None, torch.device("meta"), module.device):
        raise UsageError("Under FSDP2Strategy the average stays beside the shards. Give it no other device.")
    average = averager._average_model
    average.n_averaged = torch.tensor(0, device="cpu")
    for kind in (nn.Module.parameters, nn.Module.buffers):
        for old, new in zip(kind(average.module), kind(module), strict=True):
            torch.utils.swap_tensors(old, new.detach().clone())


def set_data_parallel_size(strategy: Any, size: int) -> None:
    strategy._data_parallel_size = size
