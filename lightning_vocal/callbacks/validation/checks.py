"""Arguments and Trainers that SVSValidation cannot serve, refused by name."""

import pkgutil
from collections.abc import Callable
from typing import Any

from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, Strategy

from lightning_vocal.compat import is_instance
from lightning_vocal.errors import UsageError, require


def require_sampling_support(strategy: Strategy) -> None:
    is_stage_3 = is_instance(strategy, DeepSpeedStrategy) and strategy.zero_stage_3
    if is_stage_3 or is_instance(strategy, FSDPStrategy):
        raise UsageError(
            f"SVSValidation cannot sample audio under {type(strategy).__name__}, where each forward needs "
            "every rank. Use FSDP2Strategy or DDP, or pass audio_samples=0."
        )


def synthesize_function(given: Callable[..., Any] | str) -> Callable[..., Any]:
    """The function itself, or the one at an import path."""
    try:
        found = pkgutil.resolve_name(given) if isinstance(given, str) else given
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"synthesize={given!r} cannot be imported: {error}") from error
    require("synthesize", given, callable(found), "a function (module, batch), or its import path")
    return found
