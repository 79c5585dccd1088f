"""DDP's options and wrappers, and copying tensors from rank 0."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from lightning.pytorch.overrides.distributed import _register_ddp_comm_hook, _sync_module_states
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

_BUCKET_BYTES = 250 * 2**20  # as DistributedDataParallel broadcasts


def ddp_options(strategy: DDPStrategy) -> dict[str, Any]:
    """The arguments that the strategy will give DistributedDataParallel; edits take effect."""
    return strategy._ddp_kwargs


def has_comm_state(strategy: DDPStrategy) -> bool:
    return strategy._ddp_comm_state is not None


def wrap_in_ddp(strategy: DDPStrategy, module: nn.Module) -> DistributedDataParallel:
    """Wrap one of several networks, with the strategy's options and communication hook."""
    wrapper = strategy._setup_model(module)
    _register_ddp_comm_hook(wrapper, None, strategy._ddp_comm_hook, strategy._ddp_comm_wrapper)
    return wrapper


def copy_state_from_rank_zero(module: nn.Module) -> None:
    _sync_module_states(module)


def broadcast_from_rank_zero(tensors: list[Tensor]) -> None:
    """Overwrite many tensors with rank 0's, in few collectives."""
    if tensors and dist.group.WORLD is not None:
        dist._broadcast_coalesced(dist.group.WORLD, [tensor.detach() for tensor in tensors], _BUCKET_BYTES, 0)


@contextmanager
def without_buffer_sync(ddp: DistributedDataParallel) -> Iterator[list[Tensor]]:
    """Yield the buffers that DDP broadcasts in a forward pass, and stop it from doing so inside the block."""
    ddp._assign_modules_buffers()  # a buffer may have been replaced since the last step
    would_sync, ddp.require_forward_param_sync = ddp.require_forward_param_sync, False
    try:
        yield ddp.modules_buffers
    finally:
        ddp.require_forward_param_sync = would_sync


def sync_buffers_now(model: object) -> None:
    """Make the copy of rank 0's buffers that DDP would make in its next forward pass, if there is one."""
    if isinstance(model, DistributedDataParallel) and model.will_sync_module_buffers():
        model._sync_buffers()
        model.require_forward_param_sync = False


def is_norm(module: nn.Module) -> bool:
    """Whether the module is a batch or instance norm, whose buffers are running statistics."""
    return isinstance(module, nn.modules.batchnorm._NormBase)
