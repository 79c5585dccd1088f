"""One network's update: the backward passes, clipping and the step, and the buffers that a turn changes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy, ParallelStrategy
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_vocal import compat
from lightning_vocal.distributed import (
    Ranks,
    forked_randomness,
    gather_numbers,
    local,
    random_state,
    set_random_state,
    shard_count,
)
from lightning_vocal.errors import UsageError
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
    """Accumulates one network's gradient batch by batch, then clips it and steps.

    It waits for the device once, in `step`, where losses, weights and norms come to the host together. So the
    backward passes do not know the total weight of the update. They divide by an estimate, `_unit`, and
    `step` rescales the gradient to the true total. `clipped` are the parameters whose gradients make up the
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
        """Start an update, in which this rank expects its batches to have the total `weight`."""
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
            # A GradScaler refuses to update unless it has seen a gradient, and losses of weight 0 give none.
            unscaled = any(p.grad is not None for group in optimizer.param_groups for p in group["params"])
            if scaler is not None and unscaled:
                scaler.unscale_(optimizer)
            # A hook must see the true gradient, which is worth a collective.
            if hooked := compat.has_optimizer_hook(self._trainer):
                weight = self._sum_over_ranks(sum(weight for _, weight in self._batches))
                if (factor := self._correction(weight)) != 1:
                    compat.scale_each(gradients(self.clipped), factor)
                compat.call_before_optimizer_step(self._trainer, optimizer)
            means, norms = self._gather(self._clipping.local_norms())
            values = {"total": math.nan} | means.means()
            values |= self._clipping.clip(norms, 1.0 if hooked else self._correction(means.sums["total"][1]))
            self.not_finite = ", ".join(name for name, value in values.items() if not math.isfinite(value))
            values["lr"] = float(optimizer.param_groups[0]["lr"])
            finite_loss = math.isfinite(values["total"])
            if stepped := finite_loss and math.isfinite(values["grad_norm"]):
                optimizer.step()
                self.optimization.end("step")
            if scaler is not None and unscaled:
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
        """Average and unscale the other network's gradients that count in the norm, as nothing else does."""
        parts = gradients(self._foreign)
        if parts and self._world_size > 1 and not isinstance(self._foreign[0], DTensor):
            flat = torch.cat([part.flatten() for part in parts]) / self._world_size
            dist.all_reduce(flat)
            for part, mean in zip(parts, flat.split([part.numel() for part in parts]), strict=True):
                part.copy_(mean.view_as(part))
        if parts and scaler is not None:
            compat.scale_each(parts, 1 / scaler.scale(torch.ones((), device=self._device)))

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


class Clipping:
    """Clips by norm. Each of `parameters` goes with the innermost submodule in `limits` that holds it."""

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
                compat.scale_each(gradients(self._groups[path]), scale)
        parts = {f"grad_norm/{path}": norm for path, norm in norms.items() if path}
        return {"grad_norm": self._norm(list(norms.values()))} | parts

    def _norm(self, parts: Sequence[float]) -> float:
        return float(np.linalg.norm(np.array(parts, float), self._norm_type))


def gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    """This rank's part of each gradient that exists."""
    parts = (local(parameter.grad) for parameter in parameters if parameter.grad is not None)
    return [part for part in parts if part.numel()]


class Buffers:
    """A module's buffers, such as BatchNorm's statistics, and a copy of them from before an update.

    It remembers owners and not tensors, since a forward pass may assign a new tensor to a buffer.
    """

    def __init__(self, module: nn.Module) -> None:
        self._places = [
            (owner, name) for owner in module.modules() for name, _ in owner.named_buffers(recurse=False)
        ]
        self._saved: list[Tensor] = []

    def save(self) -> None:
        self._saved = [buffer.clone() for buffer in self._current()]

    def repair(self) -> None:
        """Undo what a skipped batch did to running statistics, which would otherwise stay NaN for ever."""
        for buffer, saved in zip(self._current(), self._saved, strict=False):
            if buffer.shape == saved.shape and not buffer.isfinite().all():
                buffer.copy_(saved)

    def synchronize(self, trainer: Trainer) -> None:
        """Copy rank 0's buffers. Call it between updates, as a backward pass may need the old values."""
        strategy = trainer.strategy
        options = compat.ddp_options(strategy) if isinstance(strategy, DDPStrategy) else {}
        wanted = options.get("forward_sync_buffers", options.get("broadcast_buffers"))  # its older name
        if wanted is not False:
            compat.broadcast_from_rank_zero(self._current())

    @contextmanager
    def replaced_by_saved(self) -> Iterator[None]:
        """Inside, the saved copies stand in for the buffers, which a waiting backward may need untouched."""
        own = [(owner, name, b) for owner, name in self._places if (b := getattr(owner, name)) is not None]
        for (owner, name, _), saved in zip(own, self._saved, strict=True):
            setattr(owner, name, saved)
        try:
            yield
        finally:
            for owner, name, buffer in own:
                setattr(owner, name, buffer)

    def _current(self) -> list[Tensor]:
        buffers = (getattr(owner, name) for owner, name in self._places)
        return [buffer.detach() for buffer in buffers if buffer is not None]


class Replay:
    """The random state and buffers before a forward pass, so that it can be repeated."""

    def __init__(self, network: nn.Module, device: torch.device) -> None:
        self._buffers, self._device, self._random = Buffers(network), device, random_state(device)
        self._buffers.save()

    @contextmanager
    def rewound(self) -> Iterator[None]:
        with forked_randomness(self._device), self._buffers.replaced_by_saved():
            set_random_state(self._random, self._device)
            yield
