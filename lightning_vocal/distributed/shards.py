"""Tensors that FSDP2 may have sharded. Each function accepts a plain tensor too."""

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
    """A copy of `tensor` on the device of `model` and sharded as it is; or itself, if it is sharded so.

    Every rank must hold it whole, or else all must call this.
    """
    if not isinstance(model, DTensor):
        return whole(tensor).to(model.device, copy=True)
    layout = model.device_mesh, model.placements
    if isinstance(tensor, DTensor) and (tensor.device_mesh, tensor.placements) == layout:
        return tensor
    return distribute_tensor(whole(tensor), *layout, src_data_rank=None).clone()


def shard_count(tensor: Tensor) -> int:
    """How many ranks, from rank 0 on, hold one whole copy between them."""
    return tensor.device_mesh.size(tensor.device_mesh.ndim - 1) if isinstance(tensor, DTensor) else 1
