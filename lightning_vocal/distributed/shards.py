"""Tensors that FSDP2 may have sharded. Each function accepts a plain tensor too."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor


def local(tensor: Tensor) -> Tensor:
    """This rank's part, sharing its memory and outside autograd."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """Every rank's parts, joined; all ranks must call it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def laid_out_like(tensor: Tensor, model: Tensor) -> Tensor:
    """A whole tensor that every rank holds, on the device of `model` and sharded as it is."""
    if isinstance(model, DTensor):
        return distribute_tensor(tensor, model.device_mesh, model.placements, src_data_rank=None)
    return tensor.to(model.device)


def total_norm(tensors: list[Tensor], norm_type: float) -> float:
    """The norm of all the tensors as one vector: the same number on every rank, NaN included."""
    if not tensors:
        return 0.0
    parts = [part for part in map(local, tensors) if part.numel()]
    norm = torch.nn.utils.get_total_norm(parts, norm_type)
    if isinstance(tensors[0], DTensor):
        # Gathered rather than reduced, since a maximum across ranks can lose a NaN.
        mesh, norm = tensors[0].device_mesh, norm.to(tensors[0].device, torch.float64)
        norms = [torch.empty_like(norm) for _ in range(mesh.size())]
        dist.all_gather(norms, norm, group=mesh.get_group())
        norm = torch.linalg.vector_norm(torch.stack(norms), norm_type)
    return norm.item()
