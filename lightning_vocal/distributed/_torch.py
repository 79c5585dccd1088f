"""Every use of PyTorch's private attributes: first training's, then validation's."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

_BUCKET_BYTES = 250 * 2**20  # as DistributedDataParallel broadcasts


def broadcast_from_rank_zero(tensors: list[Tensor]) -> None:
    """Overwrite many tensors with rank 0's, in few collectives."""
    if tensors and dist.group.WORLD is not None:
        dist._broadcast_coalesced(dist.group.WORLD, [tensor.detach() for tensor in tensors], _BUCKET_BYTES, 0)


def scale_each(tensors: list[Tensor], factor: float) -> None:
    if tensors:
        torch._foreach_mul_(tensors, factor)


def lerp_each(tensors: list[Tensor], ends: list[Tensor], weight: float) -> None:
    if tensors:
        torch._foreach_lerp_(tensors, ends, weight)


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
    """Forget the forwards that no backward will follow, finished or not.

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
        group.wait_for_unshard()  # a prefetch left pending would later hand over stale weights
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


@contextmanager
def buffers_of_rank_zero(model: nn.Module) -> Iterator[None]:
    """Lend every rank rank 0's running statistics, so that all evaluate one model. A collective.

    DDP does so only after a step that reduced gradients, and in a forward, which a rank with no batch never
    reaches. FSDP2 never does.
    """
    ddp = model if isinstance(model, DistributedDataParallel) and model.broadcast_buffers else None
    norms = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._NormBase)]
    buffers = [buffer for norm in norms for buffer in norm.buffers()]
    if ddp:
        ddp._assign_modules_buffers()  # a buffer may have been replaced since the last step
        buffers = ddp.modules_buffers
    would_sync = bool(ddp and ddp.require_forward_param_sync)
    own = [buffer.clone() for buffer in buffers] if dist.get_rank() else []
    try:
        if ddp:
            ddp.require_forward_param_sync = False
        for buffer in buffers:
            shared = buffer.contiguous()
            dist.broadcast(shared, 0)
            buffer.copy_(shared)
        yield
    finally:
        for buffer, saved in zip(buffers, own, strict=False):
            buffer.copy_(saved)
        if ddp:
            ddp.require_forward_param_sync = would_sync


def loader_with(loader: DataLoader, **attributes: Any) -> DataLoader:
    """A copy of `loader`, of any subclass, with attributes that it refuses to have set."""
    changed = copy.copy(loader)
    vars(changed).update(attributes, _iterator=None)
    return changed
