"""One network's update: its losses go in batch by batch, and a report of the step comes out."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from time import perf_counter
from typing import NamedTuple

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy, ParallelStrategy
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_vocal.compat import call_before_optimizer_step, scale_each
from lightning_vocal.distributed import add_ranks, local, total_norm
from lightning_vocal.errors import UsageError
from lightning_vocal.gan.losses import TurnLosses
from lightning_vocal.gan.options import Options
from lightning_vocal.means import WeightedMeans


class Report(NamedTuple):
    """The outcome of a step. It is the same on every rank, but for the times."""

    stepped: bool
    healthy: bool  # it stepped, or overflowed only because a GradScaler is looking for its scale
    values: dict[str, float]  # to log


class NetworkUpdate:
    """A network's optimizer and scheduler. Built once the network is on its device and sharded.

    `clipped` are the parameters whose gradients make up the norm. They may include others than its own.
    """

    def __init__(
        self, name: str, network: nn.Module, clipped: Iterable[Tensor], trainer: Trainer, options: Options
    ) -> None:
        self.name, self._trainer, self._options = name, trainer, options
        self.parameters, self.clipped = list(network.parameters()), list(clipped)
        if not any(parameter.requires_grad for parameter in self.parameters):
            raise UsageError(f"The {name} has no trainable parameters.")
        if make_optimizer := options.optimizers[name]:
            self.optimizer = make_optimizer(network.parameters())
        else:
            self.optimizer = torch.optim.AdamW(self.parameters, lr=2e-4, betas=(0.8, 0.99))
        make_scheduler = options.schedulers[name]
        self.scheduler = make_scheduler(self.optimizer) if make_scheduler else None
        self.plateau = self.scheduler if isinstance(self.scheduler, ReduceLROnPlateau) else None
        own = set(self.parameters)
        self._foreign = [parameter for parameter in self.clipped if parameter not in own]
        under_ddp = isinstance(trainer.strategy, DDPStrategy) and trainer.world_size > 1
        self._unreduced = {
            key: p for key, p in network.named_parameters() if under_ddp and not p.requires_grad
        }
        self._device = trainer.strategy.root_device
        self._batches: list[tuple[dict[str, Tensor], float]] = []
        self._names: list[str] = []
        self._seconds: Counter[str] = Counter()

    def backward(self, losses: TurnLosses, weight: float, group_weight: float, sync: bool) -> None:
        """Add a batch's share of the gradient; with `sync`, average what has been added across ranks."""
        strategy = self._trainer.strategy
        share = weight * self._trainer.world_size / group_weight if group_weight else 0.0
        holds_back = not sync and isinstance(strategy, ParallelStrategy)
        no_sync = strategy.block_backward_sync() if holds_back else nullcontext()  # type: ignore[attr-defined]
        with self.timed("backward"), no_sync, torch.autocast(self._device.type, enabled=False):
            strategy.backward(losses.total if share == 1 else losses.total * share, None)
        self._batches.append((losses.named | {"total": losses.total}, weight))

    def step(self, group_weight: float) -> Report:
        """Unscale, call the hook, clip, and step unless something is not finite."""
        self._refuse_thawed()
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        means = self._means()
        values = {"total": math.nan} | means.means() | {"lr": float(self.optimizer.param_groups[0]["lr"])}
        weight = means.sums["total"][1] or group_weight
        with self.timed("step"), torch.autocast(self._device.type, enabled=False):
            self._settle_foreign_gradients(scaler)
            if scaler is not None:
                scaler.unscale_(self.optimizer)
            if not math.isclose(weight, group_weight):  # a model gave its own weights, after the forward
                scale_each([local(gradient) for gradient in _gradients(self.clipped)], group_weight / weight)
            call_before_optimizer_step(self._trainer, self.optimizer)
            values["grad_norm"] = norm = self._clip()
            finite_loss = math.isfinite(values["total"])
            if stepped := finite_loss and math.isfinite(norm):
                self.optimizer.step()
                self.step_scheduler("step")
            if scaler is not None:
                scaler.update()
        values |= self._seconds
        self._seconds.clear()
        return Report(
            stepped, stepped or (finite_loss and scaler is not None and scaler.get_scale() > 1), values
        )

    def step_scheduler(self, interval: str) -> None:
        if self.scheduler and not self.plateau and interval == self._options.scheduler_interval:
            self.scheduler.step()

    def zero_grad(self) -> None:
        for parameter in self.parameters + self._foreign:
            parameter.grad = None

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """With `log_timing`, add the block's time to the report's `<phase>_seconds`."""
        if not self._options.log_timing:
            yield
            return
        torch.get_device_module(self._device).synchronize()
        start = perf_counter()
        yield
        torch.get_device_module(self._device).synchronize()
        self._seconds[f"{phase}_seconds"] += perf_counter() - start  # type: ignore[assignment]

    def _means(self) -> WeightedMeans:
        """The losses since the last step, over all batches and ranks."""
        means = WeightedMeans()
        for named, weight in self._batches:
            values = torch.stack([value.detach().to(self._device) for value in named.values()]).tolist()
            for name, value in zip(named, values, strict=True):
                means.add(name, value, weight)
        self._batches.clear()
        return add_ranks(means, self._names, self._device) if self._trainer.world_size > 1 else means

    def _settle_foreign_gradients(self, scaler: torch.amp.GradScaler | None) -> None:
        """Average and unscale what neither GANDDPStrategy nor the scaler touches, but the norm counts."""
        gradients, world_size = _gradients(self._foreign), self._trainer.world_size
        if gradients and world_size > 1 and not isinstance(gradients[0], DTensor):
            flat = torch.cat([gradient.flatten() for gradient in gradients]) / world_size
            dist.all_reduce(flat)
            for gradient, part in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
                gradient.copy_(part.view_as(gradient))
        if gradients and scaler is not None:
            scale_each([local(gradient) for gradient in gradients], 1 / scaler.get_scale())

    def _clip(self) -> float:
        gradients, limit = _gradients(self.clipped), self._options.max_grad_norm
        norm = total_norm(gradients, self._options.grad_norm_type)
        if limit is not None and limit < norm + 1e-6 < math.inf:  # the 1e-6 is clip_grad_norm_'s
            scale_each([local(gradient) for gradient in gradients], limit / (norm + 1e-6))
        return norm

    def _refuse_thawed(self) -> None:
        if thawed := [key for key, parameter in self._unreduced.items() if parameter.requires_grad]:
            raise RuntimeError(
                f"{self.name}.{thawed[0]} was frozen when fit began, so DDP never averages its gradient and "
                "the ranks would drift apart. Freeze it in on_fit_start, with find_unused_parameters=True."
            )


def _gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


@contextmanager
def frozen(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Inside, no gradient is computed for `parameters`."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)
