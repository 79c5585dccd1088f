"""GANModule's options, and the checks of them and of the Trainer."""

import math
import random
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    ModelParallelStrategy,
    SingleDeviceStrategy,
)
from lightning.pytorch.utilities import rank_zero_warn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_vocal.distributed._lightning import callbacks_of, ddp_options, saves_by_the_clock

MakeOptimizer = Callable[[Iterable], Optimizer]
MakeScheduler = Callable[[Optimizer], LRScheduler]


@dataclass(frozen=True)
class Options:
    """As GANModule describes them; `optimizers` and `schedulers` are keyed by network."""

    optimizers: Mapping[str, MakeOptimizer | None]
    schedulers: Mapping[str, MakeScheduler | None]
    scheduler_interval: str
    scheduler_monitor: str | None
    loss_weights: Mapping[str, float]
    generator_first: bool
    discriminator_start_step: int
    skip_discriminator_prob: float
    accumulate_batches: int
    max_grad_norm: float | None
    grad_norm_type: float
    ema_decay: float | None
    log_timing: bool

    def __post_init__(self) -> None:
        whole_batches = isinstance(self.accumulate_batches, int) and self.accumulate_batches >= 1
        for name, valid, expected in [
            ("scheduler_interval", self.scheduler_interval in ("epoch", "step"), '"epoch" or "step"'),
            ("loss_weights", all(map(math.isfinite, self.loss_weights.values())), "finite"),
            ("discriminator_start_step", self.discriminator_start_step >= 0, "0 or more"),
            ("skip_discriminator_prob", 0 <= self.skip_discriminator_prob <= 1, "from 0 to 1"),
            ("accumulate_batches", whole_batches, "a whole number, 1 or more"),
            ("max_grad_norm", self.max_grad_norm is None or self.max_grad_norm > 0, "above 0, or None"),
            ("grad_norm_type", self.grad_norm_type > 0, "above 0"),
            ("ema_decay", self.ema_decay is None or 0 <= self.ema_decay < 1, "from 0 to below 1, or None"),
        ]:
            if not valid:
                raise ValueError(f"{name} must be {expected}, not {getattr(self, name)!r}.")
        for kind, makers in (("optimizer", self.optimizers), ("scheduler", self.schedulers)):
            for network, make in makers.items():
                if make is not None and not callable(make):
                    raise TypeError(
                        f"{network}_{kind} must be a function that builds the {kind}, such as a "
                        f"functools.partial of its class, not a {type(make).__name__}."
                    )

    def skips_discriminator(self, step: int) -> bool:
        """A draw that depends on the step alone, so that all ranks, and a resumed run, make the same one."""
        return (
            self.skip_discriminator_prob > 0 and random.Random(step).random() < self.skip_discriminator_prob
        )


def refuse_trainer_options(trainer: Trainer) -> None:
    """Name our option for each Trainer option that manual optimization cannot use."""
    if trainer.accumulate_grad_batches != 1:
        raise ValueError("Give the GANModule accumulate_batches, not the Trainer accumulate_grad_batches.")
    if trainer.gradient_clip_val:
        raise ValueError("Give the GANModule max_grad_norm, not the Trainer gradient_clip_val.")


def prepare_trainer(trainer: Trainer) -> None:
    """Fit the strategy to training in turns, or refuse it."""
    strategy = trainer.strategy
    if isinstance(strategy, ModelParallelStrategy):
        supported = strategy.device_mesh["tensor_parallel"].size() == 1
    else:
        known = isinstance(strategy, SingleDeviceStrategy | DDPStrategy)
        supported = known and not isinstance(strategy, DeepSpeedStrategy)
    if not supported:
        raise ValueError(
            f"GANModule does not train under this {type(strategy).__name__}. "
            'Use one device, "ddp", GANDDPStrategy or FSDP2Strategy.'
        )
    if isinstance(strategy, DDPStrategy):
        if ddp_options(strategy).get("static_graph"):
            raise ValueError("static_graph cannot be used with a GANModule: each turn has its own graph.")
        if not getattr(strategy, "reduces_by_turn", False):
            ddp_options(strategy)["find_unused_parameters"] = True  # each turn leaves one network unused
    if any(map(saves_by_the_clock, callbacks_of(trainer))):
        rank_zero_warn(
            "ModelCheckpoint(train_time_interval=...) never saves under manual optimization, which GANModule "
            "uses. Give it every_n_train_steps."
        )
    # It asks for the weights from before the update; resuming needs those from after it.
    warnings.filterwarnings(
        "ignore", "Using ModelCheckpoint with manual optimization and every_n_train_steps"
    )
