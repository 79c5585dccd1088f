"""Adversarial training of a generator and a discriminator."""

from lightning_vocal.gan.espnet import ESPnetGANModule
from lightning_vocal.gan.losses import TurnLosses
from lightning_vocal.gan.module import GANModule
from lightning_vocal.gan.validation import TOTALS

__all__ = ["ESPnetGANModule", "GANModule", "TurnLosses"]
