"""GANModule's options, and the checks of them, of its networks and of the Trainer's settings."""

import random
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    ModelParallelStrategy,
    SingleDeviceStrategy,
)
from lightning.pytorch.utilities import rank_zero_info
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_vocal.compat import ddp_options, undo_compile
from lightning_vocal.errors import UsageError, require, require_choice, require_count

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
    generator_first: bool
    discriminator_start_step: int
    skip_discriminator_prob: float
    accumulate_batches: int
    max_grad_norm: float | Mapping[str, float | None] | None
    grad_norm_type: float
    ema_decay: float | None
    log_timing: bool
    turn_schedule: Callable[[int], Sequence[str]] | None

    def __post_init__(self) -> None:
        require_choice("scheduler_interval", self.scheduler_interval, ("epoch", "step", "update"))
        require_choice("generator_first", self.generator_first, (False, True))
        require_choice("log_timing", self.log_timing, (False, True))
        require_count("accumulate_batches", self.accumulate_batches, 1)
        numbers: list[tuple[str, object, Callable, str]] = [
            ("discriminator_start_step", self.discriminator_start_step, lambda x: x >= 0, "0 or more"),
            ("skip_discriminator_prob", self.skip_discriminator_prob, lambda x: 0 <= x <= 1, "from 0 to 1"),
            ("grad_norm_type", self.grad_norm_type, lambda x: x > 0, "above 0"),
            ("ema_decay", self.ema_decay or 0, lambda x: 0 <= x < 1, "from 0 to below 1, or None"),
        ]
        for key, limit in self._limits().items():
            known = str(key).partition(".")[0] in NETWORKS
            require("max_grad_norm", key, known, 'keyed by "generator", "discriminator" or their submodules')
            if limit is not None:
                numbers.append(("max_grad_norm", limit, lambda x: x > 0, "above 0, or None"))
        for name, value, holds, expected in numbers:
            require(name, value, isinstance(value, Real) and holds(value), expected)
        if self.turn_schedule is not None:
            require(
                "turn_schedule", self.turn_schedule, callable(self.turn_schedule), "a function of the step"
            )
            if self.generator_first or self.skip_discriminator_prob:
                raise UsageError(
                    "turn_schedule takes the place of generator_first and skip_discriminator_prob."
                )
        for kind, makers in (("optimizer", self.optimizers), ("scheduler", self.schedulers)):
            for network, make in makers.items():
                if make is not None and not callable(make):
                    raise UsageError(
                        f"{network}_{kind} must be a function that builds the {kind}, such as a "
                        f"functools.partial of its class, not a {type(make).__name__}."
                    )

    def norm_limits(self, network: str) -> dict[str, float | None]:
        """The limits on a network's gradient norm, by the path of a submodule; "" is the network itself."""
        own = {key: limit for key, limit in self._limits().items() if key.partition(".")[0] == network}
        return {"": None} | {key.partition(".")[2]: limit for key, limit in own.items()}

    def skips_discriminator(self, step: int) -> bool:
        """Whether to skip its turn. The step is the seed, so all ranks and a resumed run draw alike."""
        return (
            self.skip_discriminator_prob > 0 and random.Random(step).random() < self.skip_discriminator_prob
        )

    def turns(self, adversarial: bool) -> list[str]:
        """Both networks in the usual order or, without `adversarial`, the generator alone."""
        if not adversarial:
            return ["generator"]
        return list(NETWORKS if self.generator_first else reversed(NETWORKS))

    def turns_at(self, step: int) -> list[str]:
        """The networks that the update at `step` trains, in order."""
        if self.turn_schedule is None or step < self.discriminator_start_step:
            return self.turns(step >= self.discriminator_start_step and not self.skips_discriminator(step))
        turns = self.turn_schedule(step)
        valid = isinstance(turns, list | tuple) and 0 < len(turns) == sum(name in turns for name in NETWORKS)
        require(f"turn_schedule({step})", turns, valid, 'a list of "generator", "discriminator" or both')
        return list(turns)

    def _limits(self) -> Mapping[str, float | None]:
        limit = self.max_grad_norm
        return limit if isinstance(limit, Mapping) else dict.fromkeys(NETWORKS, limit)


def require_networks(generator: object, discriminator: object) -> None:
    if discriminator is None:
        raise UsageError(
            "GANModule needs a discriminator. To train the generator alone for a while, set "
            "discriminator_start_step; for a model with none, write a LightningModule and add SVSValidation."
        )
    if not (isinstance(generator, nn.Module) and isinstance(discriminator, nn.Module)):
        raise UsageError(
            f"The generator and the discriminator must each be an nn.Module, not {type(generator).__name__} "
            f"and {type(discriminator).__name__}. Hold several networks in an nn.ModuleDict."
        )
    if set(generator.parameters()) & set(discriminator.parameters()):
        raise UsageError("The generator and the discriminator must not share parameters.")


def explain_mixed_imports() -> None:
    """Say why a `pytorch_lightning` Trainer would refuse the module, as its own message does not."""
    if "pytorch_lightning" in sys.modules:
        rank_zero_info(
            "GANModule is built on `lightning.pytorch`, so a `pytorch_lightning` Trainer will refuse it. "
            "Import the Trainer, its callbacks and its loggers from `lightning.pytorch`."
        )


def refuse_trainer_options(trainer: Trainer) -> None:
    """Refuse the Trainer's options that manual optimization cannot use, and name ours instead."""
    if trainer.accumulate_grad_batches != 1:
        raise UsageError("Give the GANModule accumulate_batches, not the Trainer accumulate_grad_batches.")
    if trainer.gradient_clip_val:
        raise UsageError("Give the GANModule max_grad_norm, not the Trainer gradient_clip_val.")
    if trainer.state.fn == "fit" and undo_compile(trainer.lightning_module):
        raise UsageError(
            "torch.compile cannot trace a GANModule's training_step. Compile the networks instead, with "
            "module.generator.compile() and module.discriminator.compile(), and fit the module itself."
        )


def prepare_strategy(trainer: Trainer) -> None:
    """Set the strategy up to train one network at a time, or refuse one that cannot."""
    strategy = trainer.strategy
    if isinstance(strategy, ModelParallelStrategy):
        supported = strategy.device_mesh["tensor_parallel"].size() == 1
    else:
        known = isinstance(strategy, SingleDeviceStrategy | DDPStrategy)
        supported = known and not isinstance(strategy, DeepSpeedStrategy)
    if not supported:
        raise UsageError(
            f"GANModule does not train under this {type(strategy).__name__}. "
            'Use one device, "ddp", GANDDPStrategy or FSDP2Strategy.'
        )
    if isinstance(strategy, DDPStrategy):
        if ddp_options(strategy).get("static_graph"):
            raise UsageError("static_graph cannot be used with a GANModule: each turn has its own graph.")
        if not getattr(strategy, "reduces_by_turn", False):
            ddp_options(strategy)["find_unused_parameters"] = True  # each turn leaves one network unused
