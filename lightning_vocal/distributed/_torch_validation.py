"""The private parts of PyTorch that validation needs."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader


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


def sync_buffers_now(model: nn.Module) -> None:
    """Do the broadcast that DDP would do in its next forward, which a rank with no batch never reaches."""
    if isinstance(model, DistributedDataParallel) and model.will_sync_module_buffers():
        model._sync_buffers()
        model.require_forward_param_sync = False


def loader_with(loader: DataLoader, **attributes: Any) -> DataLoader:
    """A copy of `loader`, of any subclass, with attributes that it refuses to have set."""
    changed = copy.copy(loader)
    vars(changed).update(attributes, _iterator=None)
    return changed
