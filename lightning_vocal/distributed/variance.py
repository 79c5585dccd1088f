"""The spread of a representation, over the rows of all ranks."""

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_vocal.errors import UsageError


def compute_var(y: Tensor) -> Tensor:
    """The mean over features of sqrt(unbiased variance + 1e-6) of the rows of `y` on all ranks.

    `y` is `(..., features)`: every other dimension counts rows. With a process group, all ranks must call
    this; they may have unequal numbers of rows, or none. The result is a scalar with the device and dtype of
    `y` (float32 for 16-bit input), is NaN if there are fewer than two rows in all, and has a gradient.

    Examples:
        >>> compute_var(torch.tensor([[1.0, 5], [2, 5], [3, 5]]))
        tensor(0.5005)
    """
    if y.dim() < 2 or y.shape[-1] == 0 or not y.is_floating_point():
        raise UsageError(
            f"compute_var needs floats of shape (..., features), not {y.dtype} {tuple(y.shape)}."
        )
    dtype = torch.promote_types(y.dtype, torch.float32)
    rows = y.flatten(end_dim=-2).to(dtype)
    wide = torch.float32 if y.device.type == "mps" else torch.float64
    # Two passes: from a sum and a sum of squares, a large mean would leave only rounding error.
    sums = rows.detach().sum(0).to(wide)
    sums = _sum_over_ranks(torch.cat([sums, sums.new_full((1,), len(rows))]))
    count = sums[-1]
    centred = rows - (sums[:-1] / count).to(dtype)
    drift, squares = _sum_over_ranks(torch.stack([centred.sum(0), centred.square().sum(0)]).to(wide))
    # `drift` is what rounding left of the mean. With fewer than two rows, one of these divisions is 0 / 0.
    variance = (squares - drift * (drift / count)).clamp(min=0) / (count - 1)
    return (variance + 1e-6).sqrt().mean().to(dtype)


def _sum_over_ranks(tensor: Tensor) -> Tensor:
    if not (dist.is_available() and dist.is_initialized()):
        return tensor
    total = tensor.detach().clone()
    dist.all_reduce(total)
    # Adds zero, with a gradient that is the joined rows' once DDP or FSDP2 has averaged over the ranks.
    return total + dist.get_world_size() * (tensor - tensor.detach())
