"""DDP's options and wrappers, and copying tensors from rank 0."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from lightning.pytorch.overrides.distributed import _register_ddp_comm_hook, _sync_module_states
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_vocal.errors import UsageError

_BUCKET_BYTES = 250 * 2**20  # as DistributedDataParallel broadcasts


def ddp_options(strategy: DDPStrategy) -> dict[str, Any]:
    """The arguments that the strategy will give DistributedDataParallel; edits take effect."""
    return strategy._ddp_kwargs


def wrap_in_ddp(strategy: DDPStrategy, module: nn.Module) -> DistributedDataParallel:
    """Wrap one of several networks, with the strategy's options and communication hook."""
    if strategy._ddp_comm_state is not None:  # PowerSGD's, for one, is keyed by the index of the bucket
        raise UsageError("One ddp_comm_state cannot serve two networks. Use Lightning's DDPStrategy for it.")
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
