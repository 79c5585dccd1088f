"""One network's side of training: its optimizer, its schedule, and the step that ends its turn."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from time import perf_counter

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy, ParallelStrategy
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_vocal.distributed._lightning import call_before_optimizer_step
from lightning_vocal.distributed._shards import local, total_norm
from lightning_vocal.distributed._torch import scale_each
from lightning_vocal.gan._losses import Losses, Means
from lightning_vocal.gan._options import Options


class Learner:
    """Built once the network is on its device and, under FSDP2, sharded."""

    def __init__(self, name: str, network: nn.Module, module: LightningModule, options: Options) -> None:
        self.name, self._module, self._options = name, module, options
        self.parameters = list(network.parameters())
        if not any(parameter.requires_grad for parameter in self.parameters):
            raise ValueError(f"The {name} has no trainable parameters.")
        if make_optimizer := options.optimizers[name]:
            self.optimizer = make_optimizer(network.parameters())
        else:
            self.optimizer = torch.optim.AdamW(self.parameters, lr=2e-4, betas=(0.8, 0.99))
        make_scheduler = options.schedulers[name]
        self.scheduler = make_scheduler(self.optimizer) if make_scheduler else None
        self.clipped = self.parameters  # whose gradients make up the norm
        trainer = module.trainer
        under_ddp = isinstance(trainer.strategy, DDPStrategy) and trainer.world_size > 1
        self._unreduced = {
            key: p for key, p in network.named_parameters() if under_ddp and not p.requires_grad
        }
        self._means = Means()
        self._batches: list[Losses] = []
        self._seconds: Counter[str] = Counter()

    @property
    def plateau(self) -> ReduceLROnPlateau | None:
        return self.scheduler if isinstance(self.scheduler, ReduceLROnPlateau) else None

    @contextmanager
    def frozen(self) -> Iterator[None]:
        trainable = [parameter for parameter in self.parameters if parameter.requires_grad]
        for parameter in trainable:
            parameter.requires_grad_(False)
        try:
            yield
        finally:
            for parameter in trainable:
                parameter.requires_grad_(True)

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """With `log_timing`, add the block's time to the turn's `<phase>_seconds`."""
        if not self._options.log_timing:
            yield
            return
        device = self._module.device
        torch.get_device_module(device).synchronize()
        start = perf_counter()
        yield
        torch.get_device_module(device).synchronize()
        self._seconds[f"{phase}_seconds"] += perf_counter() - start  # type: ignore[assignment]

    def backward(self, losses: Losses, group_weight: float, sync: bool) -> None:
        """Add a batch's share of the gradient; with `sync`, average what has been added across ranks."""
        trainer = self._module.trainer
        strategy = trainer.strategy
        share = losses.weight * trainer.world_size / group_weight if group_weight else 0.0
        holds_back = not sync and isinstance(strategy, ParallelStrategy)
        wire = strategy.block_backward_sync() if holds_back else nullcontext()  # type: ignore[attr-defined]
        with self.timed("backward"), wire, self._no_autocast():
            self._module.manual_backward(losses.total if share == 1 else losses.total * share)
        self._batches.append(losses)

    def step(self, group_weight: float) -> tuple[bool, dict[str, float]]:
        """Unscale, call the hook, clip, and step unless something is not finite.

        Return whether it stepped, and what to log. Both are the same on every rank, but for the times.
        """
        if thawed := [key for key, parameter in self._unreduced.items() if parameter.requires_grad]:
            raise RuntimeError(
                f"{self.name}.{thawed[0]} was frozen when fit began, so DDP never averages its gradient and "
                "the ranks would drift apart. Freeze it in on_fit_start, with find_unused_parameters=True."
            )
        trainer = self._module.trainer
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        means = self._means(self._batches, trainer.world_size)
        total, weight = means.get("total", (math.nan, group_weight))
        report = {name: mean for name, (mean, _) in means.items()}
        report |= {"total": total, "lr": float(self.optimizer.param_groups[0]["lr"])}
        with self.timed("step"), self._no_autocast():
            if scaler is not None:
                scaler.unscale_(self.optimizer)
            if not math.isclose(weight, group_weight):  # a model gave its own weights, after the forward
                scale_each([local(gradient) for gradient in self._gradients()], group_weight / weight)
            call_before_optimizer_step(trainer, self.optimizer)
            report["grad_norm"] = norm = self._clip()
            stepped = math.isfinite(norm) and math.isfinite(total)
            if stepped:
                self.optimizer.step()
                self.step_scheduler("step")
            if scaler is not None:
                scaler.update()
        report |= self._seconds
        self._batches.clear()
        self._seconds.clear()
        return stepped, report

    def step_scheduler(self, interval: str) -> None:
        if self.scheduler and not self.plateau and interval == self._options.scheduler_interval:
            self.scheduler.step()

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def _clip(self) -> float:
        gradients, limit = self._gradients(), self._options.max_grad_norm
        norm = total_norm(gradients, self._options.grad_norm_type)
        if limit is not None and limit < norm + 1e-6 < math.inf:  # the 1e-6 is clip_grad_norm_'s
            scale_each([local(gradient) for gradient in gradients], limit / (norm + 1e-6))
        return norm

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.clipped if parameter.grad is not None]

    def _no_autocast(self) -> torch.autocast:
        return torch.autocast(self._module.device.type, enabled=False)
