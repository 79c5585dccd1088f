"""FSDP2 outside a training step. Each function does nothing to a model that FSDP2 has not sharded."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.fabric.utilities.init import _materialize_distributed_module
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState

from lightning_vocal.compat.packages import lightning_class
from lightning_vocal.errors import UsageError


def reshard(model: nn.Module) -> None:
    """Leave `model` as a training step does: sharded, with no forward waiting for its backward.

    This is no collective, so one rank may call it alone. It keeps gradients. It does not empty the CUDA
    cache, as FSDP2's side streams may still be using what was just freed.
    """
    forget_forwards(model)
    for module in _sharded_modules(model):
        module.reshard()


def forget_forwards(model: nn.Module) -> None:
    """Drop FSDP2's record of the forwards, finished or not, which would steer the next backward.

    The public `reset_iter_state` is missing from torch 2.11, raises before the first forward, reshards,
    and drops gradients that are being accumulated.
    """
    for module in filter(_is_initialized, _sharded_modules(model)):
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


def prepare_for_inference(model: nn.Module) -> None:
    """Make forward passes under `torch.inference_mode` safe for later training. All ranks must call it.

    FSDP2 makes the tensors for its whole parameters in the first forward and keeps them for good. Made in
    inference mode they could never be trained, so they are made here, one module at a time.
    """
    reshard(model)
    with torch.inference_mode(False), torch.no_grad():
        for module in _sharded_modules(model):
            # Outermost first: or a `generate` method that calls the blocks would make each of them a root.
            if not any(map(_is_initialized, _sharded_modules(module))):
                module._get_fsdp_state()._lazy_init()
            if not all(p.all_gather_outputs for group in _param_groups(module) for p in group.fsdp_params):
                module.unshard()
                module.reshard()


@contextmanager
def unsharded(model: nn.Module) -> Iterator[None]:
    """Give every rank the whole model, so that its forwards are no collectives. All ranks must enter."""
    prepare_for_inference(model)
    modules = _sharded_modules(model)
    meshes = {group: group.post_forward_mesh_info for module in modules for group in _param_groups(module)}
    try:
        for group in meshes:  # `set_reshard_after_forward` has no getter, and cannot put back a smaller mesh
            group.post_forward_mesh_info = None
        for module in modules:
            module.unshard()
        yield
    finally:
        for group, mesh_info in meshes.items():
            group.post_forward_mesh_info = mesh_info
        reshard(model)


def materialize(module: nn.Module, device: torch.device) -> None:
    """Allocate and initialize what was built on the meta device."""
    _materialize_distributed_module(module, device)


def gathered_dtype(module: FSDPModule) -> Any:
    return module._get_fsdp_state()._mp_policy.param_dtype


def weight_averagers(trainer: Any) -> list[Any]:
    return [each for each in trainer.callbacks if lightning_class(each, "WeightAveraging")]


def shard_average(averager: Any, module: nn.Module) -> None:
    """Make the copy that a WeightAveraging took before `module` was sharded a copy of this rank's shards."""
    if averager._device not in (None, torch.device("meta"), module.device):
        raise UsageError("Under FSDP2Strategy the average stays beside the shards. Give it no other device.")
    average = averager._average_model
    old, new = ([*each.parameters(), *each.buffers()] for each in (average.module, module))
    shards = {id(whole): copy.deepcopy(shard) for whole, shard in zip(old, new, strict=True)}
    average.module, average.n_averaged = copy.deepcopy(average.module, shards), torch.tensor(0)


def _sharded_modules(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def _param_groups(module: FSDPModule) -> list[Any]:
    state: Any = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # torch 2.11


def _is_initialized(module: FSDPModule) -> bool:
    """Whether FSDP2 has settled which root `module` belongs to, as it does in the first forward."""
    return module._get_fsdp_state()._is_root is not None
