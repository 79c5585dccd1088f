"""Arguments and Trainers that the callbacks cannot serve, refused by name."""

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy

from lightning_vocal.errors import UsageError


def require_lightning_trainer(callback: Callback, trainer: object) -> None:
    if not isinstance(trainer, Trainer):
        raise UsageError(
            f"{type(callback).__name__} is built on `lightning.pytorch`, but this Trainer comes from "
            f"`{type(trainer).__module__.partition('.')[0]}`, and the two packages do not mix. "
            "Import the Trainer and the LightningModule from `lightning.pytorch`."
        )


def require_sampling_support(callback: Callback, trainer: Trainer) -> None:
    strategy = trainer.strategy
    if isinstance(strategy, FSDPStrategy) or (
        isinstance(strategy, DeepSpeedStrategy) and strategy.zero_stage_3
    ):
        raise UsageError(
            f"SVSValidation cannot sample audio under {type(strategy).__name__}, where each forward needs "
            "every rank. Use FSDP2Strategy or DDP, or pass audio_samples=0."
        )
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    for other in callbacks[: callbacks.index(callback)]:
        if isinstance(other, WeightAveraging):
            raise UsageError(
                f"List SVSValidation before {type(other).__name__} in `callbacks`, which otherwise takes "
                "the averaged weights back before the audio is sampled."
            )
