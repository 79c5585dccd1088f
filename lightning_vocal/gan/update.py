"""One network's update: its losses go in batch by batch, and a report of the step comes out."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from time import perf_counter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy, ParallelStrategy
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_vocal.compat import call_before_optimizer_step, has_optimizer_hook, scale_each
from lightning_vocal.distributed import Ranks, gather_numbers
from lightning_vocal.gan.clipping import Clipping, gradients
from lightning_vocal.gan.losses import TurnLosses
from lightning_vocal.gan.optimization import Optimization
from lightning_vocal.gan.options import Options
from lightning_vocal.means import WeightedMeans


class Report(NamedTuple):
    """The outcome of a step. It is the same on every rank, but for the times."""

    stepped: bool
    healthy: bool  # it stepped, or overflowed only because a GradScaler is looking for its scale
    values: dict[str, float]  # to log


class NetworkUpdate:
    """Waits for the device once, in `step`, where losses, weights and norms come to the host together.

    So the backward passes cannot know the weight of the whole update. They divide by a stand-in, `_unit`, and
    the gradient is put right when it is clipped. `clipped` are the parameters whose gradients make up the
    norm, which may include others than the network's own.
    """

    def __init__(
        self,
        name: str,
        network: nn.Module,
        groups: Iterable,
        clipped: Iterable[Tensor],
        trainer: Trainer,
        options: Options,
    ) -> None:
        self.name, self._trainer, self._log_timing = name, trainer, options.log_timing
        self.optimization = Optimization(name, network, groups, options)
        self.parameters, self.clipped = list(network.parameters()), list(clipped)
        self.loss_names: list[str] = []  # all that any rank has returned
        self.failures, self.not_finite = 0, ""  # turns since the last healthy one, and what the latest had
        limits = options.norm_limits(name)
        self._clipping = Clipping(name, network, self.clipped, limits, options.grad_norm_type)
        own = set(self.parameters)
        self._foreign = [parameter for parameter in self.clipped if parameter not in own]
        under_ddp = isinstance(trainer.strategy, DDPStrategy) and trainer.world_size > 1
        self._unreduced = {
            key: p for key, p in network.named_parameters() if under_ddp and not p.requires_grad
        }
        self._device, self._world_size = trainer.strategy.root_device, trainer.world_size
        self._unit = 0.0
        self._batches: list[tuple[dict[str, Tensor], float]] = []
        self._seconds: dict[str, float] = defaultdict(float)

    def begin(self, weight: float) -> None:
        """`weight` is what this rank expects its batches to weigh."""
        if self._world_size == 1:
            self._unit = weight or 1.0
        elif not self._unit:  # a power of two rounds nothing, so a resumed run may settle on another
            self._unit = 2.0 ** round(math.log2(self._sum_over_ranks(weight) or 1))

    def backward(self, losses: TurnLosses, weight: float, sync: bool) -> None:
        """Add a batch's share of the gradient; with `sync`, average what has been added across ranks."""
        strategy, share = self._trainer.strategy, weight * self._world_size / self._unit
        holds_back = not sync and isinstance(strategy, ParallelStrategy)
        no_sync = strategy.block_backward_sync() if holds_back else nullcontext()  # type: ignore[attr-defined]
        with self.timed("backward"), no_sync, torch.autocast(self._device.type, enabled=False):
            strategy.backward(losses.total if share == 1 else losses.total * share, None)
        named = losses.named | {"total": losses.total}
        self._batches.append(({name: loss.detach() for name, loss in named.items()}, weight))

    def step(self) -> Report:
        """Unscale, call the hook, clip, and step unless something is not finite."""
        self._refuse_thawed()
        optimizer = self.optimization.optimizer
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        with self.timed("step"), torch.autocast(self._device.type, enabled=False):
            self._settle_foreign_gradients(scaler)
            if scaler is not None:
                scaler.unscale_(optimizer)
            # A hook must see the true gradient, which is worth a collective.
            if hooked := has_optimizer_hook(self._trainer):
                weight = self._sum_over_ranks(sum(weight for _, weight in self._batches))
                if (factor := self._correction(weight)) != 1:
                    scale_each(gradients(self.clipped), factor)
                call_before_optimizer_step(self._trainer, optimizer)
            means, norms = self._gather(self._clipping.local_norms())
            values = {"total": math.nan} | means.means()
            values |= self._clipping.clip(norms, 1.0 if hooked else self._correction(means.sums["total"][1]))
            self.not_finite = ", ".join(name for name, value in values.items() if not math.isfinite(value))
            values["lr"] = float(optimizer.param_groups[0]["lr"])
            finite_loss = math.isfinite(values["total"])
            if stepped := finite_loss and math.isfinite(values["grad_norm"]):
                optimizer.step()
                self.optimization.end("step")
            if scaler is not None:
                scaler.update()
        healthy = stepped or (finite_loss and scaler is not None and scaler.get_scale() > 1)
        self.failures = 0 if healthy else self.failures + 1
        values |= self._seconds
        self._seconds.clear()
        self._batches.clear()
        return Report(stepped, healthy, values)

    def zero_grad(self) -> None:
        for parameter in self.parameters + self._foreign:
            parameter.grad = None

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """With `log_timing`, add the block's time to the report's `<phase>_seconds`."""
        if not self._log_timing:
            yield
            return
        torch.get_device_module(self._device).synchronize()
        start = perf_counter()
        yield
        torch.get_device_module(self._device).synchronize()
        self._seconds[f"{phase}_seconds"] += perf_counter() - start

    def _gather(self, norms: list[Tensor]) -> tuple[WeightedMeans, list[list[float]]]:
        """The losses over all batches and ranks, and each rank's `norms`. A new name costs a second round."""
        own = {name for named, _ in self._batches for name in named}
        if self._world_size == 1:
            self.loss_names = sorted(own.union(self.loss_names))
        names = self.loss_names * len(self._batches)
        numbers: list[Tensor | float] = [len(own.difference(names)), *norms]
        for named, weight in self._batches:
            for name in self.loss_names:
                numbers += (named[name], weight) if name in named else (0.0, 0.0)
        rows = gather_numbers(numbers, self._device, self._world_size)
        if any(row[0] for row in rows):
            self.loss_names = sorted(set(names).union(*Ranks.of(self._trainer).share(own)))
            return self._gather(norms)
        means, start = WeightedMeans(), 1 + len(norms)
        for row in rows:
            for name, value, weight in zip(names, row[start::2], row[start + 1 :: 2], strict=True):
                means.add(name, value, weight)
        return means, [row[1:start] for row in rows]

    def _sum_over_ranks(self, weight: float) -> float:
        return sum(each for (each,) in gather_numbers([weight], self._device, self._world_size))

    def _correction(self, weight: float) -> float:
        return self._unit / weight if weight and not math.isclose(weight, self._unit) else 1.0

    def _settle_foreign_gradients(self, scaler: torch.amp.GradScaler | None) -> None:
        """Average and unscale what neither GANDDPStrategy nor the scaler touches, but the norm counts."""
        parts = gradients(self._foreign)
        if parts and self._world_size > 1 and not isinstance(self._foreign[0], DTensor):
            flat = torch.cat([part.flatten() for part in parts]) / self._world_size
            dist.all_reduce(flat)
            for part, mean in zip(parts, flat.split([part.numel() for part in parts]), strict=True):
                part.copy_(mean.view_as(part))
        if parts and scaler is not None:
            scale_each(parts, 1 / scaler.scale(torch.ones((), device=self._device)))

    def _refuse_thawed(self) -> None:
        if thawed := [key for key, parameter in self._unreduced.items() if parameter.requires_grad]:
            raise RuntimeError(
                f"{self.name}.{thawed[0]} was frozen when fit began, so DDP never averages its gradient and "
                "the ranks would drift apart. Freeze it in on_fit_start, with find_unused_parameters=True."
            )


class Updates(dict[str, NetworkUpdate]):
    """One run's updates, by network. They hold its Trainer, so a copy of the module gets none of them."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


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
