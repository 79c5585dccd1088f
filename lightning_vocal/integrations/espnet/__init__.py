"""ESPnet's GAN models, recipes and checkpoints."""

from lightning_vocal.integrations.espnet.module import ESPnetGANModule

__all__ = ["ESPnetGANModule"]
