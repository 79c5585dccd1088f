"""Evaluating one model on all ranks, though each has its own running statistics."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_vocal.compat import is_norm, without_buffer_sync


@contextmanager
def buffers_of_rank_zero(model: nn.Module) -> Iterator[None]:
    """Inside the block, every rank has rank 0's running statistics. All ranks must enter it.

    DDP copies them only after a step that reduced gradients, and in a forward pass, which a rank with no
    batch never reaches. FSDP2 never does.
    """
    ddp = model if isinstance(model, DistributedDataParallel) and model.broadcast_buffers else None
    statistics = [buffer for norm in filter(is_norm, model.modules()) for buffer in norm.buffers()]
    with without_buffer_sync(ddp) if ddp else nullcontext(statistics) as buffers:
        own = [buffer.clone() for buffer in buffers] if dist.get_rank() else []
        try:
            for buffer in buffers:
                shared = buffer.contiguous()
                dist.broadcast(shared, 0)
                buffer.copy_(shared)
            yield
        finally:
            for buffer, saved in zip(buffers, own, strict=False):
                buffer.copy_(saved)
