"""How a module reaches a Trainer, and how it comes back from spawned processes."""

import sys
from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.environments import MPIEnvironment
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.utilities.compile import to_uncompiled

from lightning_vocal.compat.evaluation import overriding
from lightning_vocal.errors import UsageError


def undo_compile(module: LightningModule) -> bool:
    """Whether the Trainer was given `torch.compile(module)`. Its compiled steps are put back."""
    if compiled := module._compiler_ctx is not None:
        to_uncompiled(module)
    return compiled


def hide_broken_mpi() -> None:
    """Where mpi4py is installed without an MPI library, as in many GPU images, every `Trainer()` raises."""
    try:
        MPIEnvironment.detect()
    except RuntimeError:
        MPIEnvironment.detect = staticmethod(lambda: False)  # type: ignore[method-assign]


def explain_mixed_imports() -> None:
    """Make a `pytorch_lightning` Trainer say why it refuses a module built on `lightning.pytorch`.

    It calls nothing of the module first. The function replaced here runs only on its way to that refusal.
    """
    legacy: Any = sys.modules.get("pytorch_lightning.utilities.compile")
    if legacy is not None:
        legacy._check_mixed_imports = _refuse_our_modules


def _refuse_our_modules(model: object) -> None:
    if isinstance(model, LightningModule):
        raise UsageError(
            f"{type(model).__name__} is built on `lightning.pytorch`, but this Trainer comes from "
            "`pytorch_lightning`, and the two packages do not mix. Import the Trainer, its callbacks and its "
            "loggers from `lightning.pytorch`."
        )


def send_with_weights(trainer: Trainer, key: str, make: Callable[[], Any]) -> None:
    """Under `ddp_spawn` and its kin, add `make()` to the state dict that the caller loads after `fit`."""
    launcher = trainer.strategy.launcher
    if isinstance(launcher, _MultiProcessingLauncher):
        collect = launcher._collect_rank_zero_results

        def collect_with_more(trainer: Trainer, results: Any) -> Any:
            state = trainer.lightning_module.state_dict()
            state[key] = make()
            with overriding(trainer.lightning_module, "state_dict", lambda: state):
                return collect(trainer, results)

        launcher._collect_rank_zero_results = collect_with_more  # type: ignore[method-assign]
