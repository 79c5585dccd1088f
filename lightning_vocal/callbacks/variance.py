"""The callback that watches representations for collapse."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_vocal.compat import PortableCallback
from lightning_vocal.distributed import compute_var
from lightning_vocal.errors import UsageError


class VarianceMonitor(PortableCallback):
    """Logs `compute_var` of submodules' outputs as `train/variance/<name>`, and stops a collapsed run.

    Args:
        modules: Names as in `named_modules`. Of a tuple, list or dict, the first tensor counts.
        min_value: Stop training when a value is below this. By default, never.
        after_steps: Do not stop before this step.
        every_n_steps: How often to measure.
        feature_dim: Where the outputs have their features: 1 for a convolution's channels.
    """

    def __init__(
        self,
        modules: Sequence[str],
        *,
        min_value: float | None = None,
        after_steps: int = 0,
        every_n_steps: int = 50,
        feature_dim: int = -1,
    ) -> None:
        self._names = [modules] if isinstance(modules, str) else list(modules)
        if not self._names:
            raise UsageError("modules must name at least one submodule.")
        if every_n_steps < 1:
            raise UsageError(f"every_n_steps must be 1 or more, not {every_n_steps}.")
        self._min_value, self._after_steps = min_value, after_steps
        self._every_n_steps, self._feature_dim = every_n_steps, feature_dim
        self._hooks: list[RemovableHandle] = []
        self._rows: dict[str, Tensor] = {}
        self._watching = False
        self._step = 0

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        known = dict(pl_module.named_modules(remove_duplicate=False))
        if unknown := [name for name in self._names if name not in known]:
            children = [name for name, _ in pl_module.named_children()]
            raise UsageError(
                f"VarianceMonitor found no submodule {unknown[0]!r}. The top level has {children}."
            )
        # For the whole fit: torch.compile does not notice a hook that is added after it has traced.
        keep = torch.compiler.disable(self._keep)
        self._hooks = [known[name].register_forward_hook(partial(keep, name)) for name in self._names]

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._step = trainer.global_step
        # A module that steps several optimizers adds several to `global_step` in one batch.
        stride = len(trainer.optimizers) or 1
        self._watching = self._is_due(self._step + stride)

    def _is_due(self, step: int) -> bool:
        return step // self._every_n_steps > self._step // self._every_n_steps

    def _keep(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if not self._watching:
            return
        parts = output.values() if isinstance(output, dict) else output
        parts = [output] if not isinstance(output, dict | tuple | list) else parts
        tensor = next((part for part in parts if isinstance(part, Tensor)), None)
        if tensor is None or tensor.dim() < 2 or not tensor.is_floating_point():
            raise UsageError(f"VarianceMonitor needs {name!r} to give a float tensor of rows and features.")
        # A copy, as the next layer may work in place.
        self._rows[name] = tensor.detach().movedim(self._feature_dim, -1).flatten(end_dim=-2).clone()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        rows, self._rows, self._watching = self._rows, {}, False
        if not self._is_due(trainer.global_step):
            return
        # A rank on which a submodule did not run learns its width, and takes part with no rows.
        widths = torch.tensor([rows[name].shape[1] if name in rows else 0 for name in self._names])
        widths = widths.to(pl_module.device)
        if trainer.world_size > 1:
            dist.all_reduce(widths, dist.ReduceOp.MAX)
        for name, width in zip(self._names, widths.tolist(), strict=True):
            if not width:
                continue
            value = compute_var(rows.get(name, torch.empty(0, width)).to(pl_module.device, torch.float32))
            pl_module.log(f"train/variance/{name}", value, batch_size=1)
            collapsed = self._min_value is not None and value < self._min_value
            if collapsed and trainer.global_step >= self._after_steps:
                trainer.should_stop = True
                rank_zero_warn(
                    f"Stopping at step {trainer.global_step}: the output of {name!r} has collapsed. "
                    f"Its spread is {value:.3g}, and min_value is {self._min_value:g}."
                )

    def on_fit_end(self, *_: Any) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._rows, self._watching = {}, False

    on_exception = on_fit_end  # type: ignore[assignment]
