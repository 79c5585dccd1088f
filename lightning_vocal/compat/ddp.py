"""DDP's options and wrappers, and copying tensors from rank 0."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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
def buffers_of_rank_zero(trainer: Any) -> Iterator[None]:
    """Inside the block, every rank has rank 0's running statistics. All ranks must enter it.

    DDP copies them only after a step that reduced gradients, and in a forward pass, which a rank with no
    batch never reaches. FSDP2 never does.
    """
    model = trainer.strategy.model
    norms = (each for each in model.modules() if isinstance(each, nn.modules.batchnorm._NormBase))
    buffers = [buffer for norm in norms for buffer in norm.buffers()]
    with ExitStack() as undo:
        if isinstance(model, DistributedDataParallel) and model.broadcast_buffers:
            model._assign_modules_buffers()  # a buffer may have been replaced since the last step
            undo.callback(setattr, model, "require_forward_param_sync", model.require_forward_param_sync)
            buffers, model.require_forward_param_sync = model.modules_buffers, False
        for buffer in buffers if trainer.global_rank else ():
            undo.callback(buffer.copy_, buffer.clone())
        for buffer in buffers if trainer.world_size > 1 else ():
            shared = buffer.contiguous()
            dist.broadcast(shared, 0)
            buffer.copy_(shared)
        yield


def sync_buffers_now(model: object) -> None:
    """Make the copy of rank 0's buffers that DDP would make in its next forward pass, if there is one."""
    if isinstance(model, DistributedDataParallel) and model.will_sync_module_buffers():
        model._sync_buffers()
        model.require_forward_param_sync = False
