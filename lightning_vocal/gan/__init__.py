"""Adversarial training of a generator and a discriminator."""

from lightning_vocal.gan._espnet import ESPnetGANModule
from lightning_vocal.gan._module import GANModule

__all__ = ["ESPnetGANModule", "GANModule"]
