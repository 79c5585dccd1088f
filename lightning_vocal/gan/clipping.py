"""Clipping a network's gradient by its norm, as a whole or submodule by submodule."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from lightning_vocal.compat import scale_each
from lightning_vocal.distributed import local, shard_count
from lightning_vocal.errors import UsageError


class Clipping:
    """Each of `parameters` is clipped with the innermost submodule in `limits` that holds it."""

    def __init__(
        self,
        name: str,
        network: nn.Module,
        parameters: Sequence[Tensor],
        limits: Mapping[str, float | None],
        norm_type: float,
    ) -> None:
        self._limits, self._norm_type, self._shards = limits, norm_type, shard_count(parameters[0])
        paths = dict.fromkeys(parameters, "")
        for path in sorted(limits, key=len):
            try:
                paths |= {p: path for p in network.get_submodule(path).parameters() if p in paths}
            except AttributeError:
                children = [child for child, _ in network.named_children()]
                raise UsageError(
                    f"max_grad_norm has '{name}.{path}', which is no submodule. The {name} has {children}."
                ) from None
        self._groups = {path: [p for p in parameters if paths[p] == path] for path in limits}

    def local_norms(self) -> list[Tensor]:
        """For each group, the norm of this rank's part of its gradient, left on the device."""
        groups = map(gradients, self._groups.values())
        return [torch.nn.utils.get_total_norm(group, self._norm_type) for group in groups]

    def clip(self, norms_by_rank: Sequence[Sequence[float]], factor: float) -> dict[str, float]:
        """Multiply the gradients by `factor` and clip them, in one pass. Return the norms, to log."""
        by_group = zip(*norms_by_rank[: self._shards], strict=True)
        norms = {path: factor * self._norm(parts) for path, parts in zip(self._groups, by_group, strict=True)}
        for path, norm in norms.items():
            limit = self._limits[path]
            clips = limit is not None and limit < norm + 1e-6 < math.inf  # the 1e-6 is clip_grad_norm_'s
            if (scale := factor * limit / (norm + 1e-6) if limit and clips else factor) != 1:
                scale_each(gradients(self._groups[path]), scale)
        parts = {f"grad_norm/{path}": norm for path, norm in norms.items() if path}
        return {"grad_norm": self._norm(list(norms.values()))} | parts

    def _norm(self, parts: Sequence[float]) -> float:
        return float(np.linalg.norm(np.array(parts, float), self._norm_type))


def gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    """This rank's part of each gradient that exists."""
    parts = (local(parameter.grad) for parameter in parameters if parameter.grad is not None)
    return [part for part in parts if part.numel()]
