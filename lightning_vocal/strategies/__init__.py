"""Strategies for training on many devices."""

from lightning_vocal.strategies.ddp import GANDDPStrategy
from lightning_vocal.strategies.fsdp2 import FSDP2Strategy

__all__ = ["FSDP2Strategy", "GANDDPStrategy"]
