"""Callbacks for any LightningModule."""

from lightning_vocal.callbacks.reshard import FSDPReshard
from lightning_vocal.callbacks.validation.callback import SVSValidation
from lightning_vocal.callbacks.variance import VarianceMonitor

__all__ = ["FSDPReshard", "SVSValidation", "VarianceMonitor"]
