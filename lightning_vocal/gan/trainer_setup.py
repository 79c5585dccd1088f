"""Fitting the Trainer to training in turns, and refusing what cannot be fitted."""

import warnings

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    ModelParallelStrategy,
    SingleDeviceStrategy,
)

from lightning_vocal.compat import compact_progress_bar, ddp_options, undo_compile
from lightning_vocal.errors import UsageError


def refuse_trainer_options(trainer: Trainer) -> None:
    """Name our option for each Trainer option that manual optimization cannot use."""
    if trainer.accumulate_grad_batches != 1:
        raise UsageError("Give the GANModule accumulate_batches, not the Trainer accumulate_grad_batches.")
    if trainer.gradient_clip_val:
        raise UsageError("Give the GANModule max_grad_norm, not the Trainer gradient_clip_val.")
    if trainer.state.fn == "fit" and undo_compile(trainer.lightning_module):
        raise UsageError(
            "torch.compile cannot trace a GANModule's training_step. Compile the networks instead, with "
            "module.generator.compile() and module.discriminator.compile(), and fit the module itself."
        )


def prepare_trainer(trainer: Trainer) -> None:
    """Fit the strategy to training in turns, or refuse it."""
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
    compact_progress_bar(trainer)
    # It asks for the weights from before the update; resuming needs those from after it.
    warnings.filterwarnings(
        "ignore", "Using ModelCheckpoint with manual optimization and every_n_train_steps"
    )
