"""PyTorch's private attributes that training needs."""

import torch
import torch.distributed as dist
from torch import Tensor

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
