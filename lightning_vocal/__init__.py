"""Correct adversarial training, validation and listening for singing-voice models under Lightning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_vocal.audio import Clip
    from lightning_vocal.callbacks import FSDPReshard, SVSValidation, VarianceMonitor
    from lightning_vocal.distributed import compute_var
    from lightning_vocal.errors import UsageError
    from lightning_vocal.gan import ESPnetGANModule, GANModule
    from lightning_vocal.strategies import FSDP2Strategy, GANDDPStrategy

__all__ = [
    "Clip",
    "ESPnetGANModule",
    "FSDP2Strategy",
    "FSDPReshard",
    "GANDDPStrategy",
    "GANModule",
    "SVSValidation",
    "UsageError",
    "VarianceMonitor",
    "compute_var",
]

# Imported on first use, so that `--help` and the inference core never wait for Lightning.
_NAMES_IN = {
    "audio": ["Clip"],
    "callbacks": ["FSDPReshard", "SVSValidation", "VarianceMonitor"],
    "distributed": ["compute_var"],
    "errors": ["UsageError"],
    "gan": ["ESPnetGANModule", "GANModule"],
    "strategies": ["FSDP2Strategy", "GANDDPStrategy"],
}


def __getattr__(name: str) -> Any:
    for package, names in _NAMES_IN.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{package}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
