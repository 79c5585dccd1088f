"""Callbacks for any LightningModule."""

from lightning_vocal.callbacks._reshard import FSDPReshard
from lightning_vocal.callbacks._validation import SVSValidation
from lightning_vocal.callbacks._variance import VarianceMonitor

__all__ = ["FSDPReshard", "SVSValidation", "VarianceMonitor"]
