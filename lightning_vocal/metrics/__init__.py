"""Scores for generated singing."""

from lightning_vocal.metrics._base import ClipMetric
from lightning_vocal.metrics._pitch import PitchAccuracy
from lightning_vocal.metrics._spectral import MelDistance, MultiResolutionSTFT

__all__ = ["ClipMetric", "MelDistance", "MultiResolutionSTFT", "PitchAccuracy"]
