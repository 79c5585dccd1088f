"""Adversarial training of a generator and a discriminator."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_vocal.gan.importing import import_checkpoint
from lightning_vocal.gan.losses import TOTALS, TurnLosses, map_tensors
from lightning_vocal.gan.module import GANModule
from lightning_vocal.gan.resume import foreign_checkpoint

if TYPE_CHECKING:
    from lightning_vocal.integrations.espnet import ESPnetGANModule

__all__ = ["ESPnetGANModule", "GANModule", "TurnLosses", "import_checkpoint"]


def __getattr__(name: str) -> Any:
    """ESPnetGANModule builds on this package, so it is imported on first use."""
    if name != "ESPnetGANModule":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("lightning_vocal.integrations.espnet").ESPnetGANModule
