"""GANModule's options, and the checks of them."""

import math
import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_vocal.errors import UsageError, require

NETWORKS = ("generator", "discriminator")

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
            require(name, getattr(self, name), valid, expected)
        for kind, makers in (("optimizer", self.optimizers), ("scheduler", self.schedulers)):
            for network, make in makers.items():
                if make is not None and not callable(make):
                    raise UsageError(
                        f"{network}_{kind} must be a function that builds the {kind}, such as a "
                        f"functools.partial of its class, not a {type(make).__name__}."
                    )

    def skips_discriminator(self, step: int) -> bool:
        """A draw that depends on the step alone, so that all ranks, and a resumed run, make the same one."""
        return (
            self.skip_discriminator_prob > 0 and random.Random(step).random() < self.skip_discriminator_prob
        )

    def turns(self, adversarial: bool) -> list[str]:
        """The networks that an update trains, in order."""
        if not adversarial:
            return ["generator"]
        return list(NETWORKS if self.generator_first else reversed(NETWORKS))
