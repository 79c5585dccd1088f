"""Computing across ranks."""

from lightning_vocal.distributed._variance import compute_var

__all__ = ["compute_var"]
