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
_PACKAGE_OF = {
    "Clip": "audio",
    "ESPnetGANModule": "gan",
    "FSDP2Strategy": "strategies",
    "FSDPReshard": "callbacks",
    "GANDDPStrategy": "strategies",
    "GANModule": "gan",
    "SVSValidation": "callbacks",
    "UsageError": "errors",
    "VarianceMonitor": "callbacks",
    "compute_var": "distributed",
}


def __getattr__(name: str) -> Any:
    if name not in _PACKAGE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_PACKAGE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
