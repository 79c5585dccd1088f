"""Scores for generated singing."""

from lightning_vocal.metrics._base import ClipMetric
from lightning_vocal.metrics._duration import Duration
from lightning_vocal.metrics._mcd import MelCepstralDistortion
from lightning_vocal.metrics._models import FromTorchMetrics, NoReference
from lightning_vocal.metrics._pitch import PitchAccuracy
from lightning_vocal.metrics._spectral import MelDistance, MultiResolutionSTFT
from lightning_vocal.metrics._voice import SingerSimilarity, VoiceActivity

__all__ = [
    "ClipMetric",
    "Duration",
    "FromTorchMetrics",
    "MelCepstralDistortion",
    "MelDistance",
    "MultiResolutionSTFT",
    "NoReference",
    "PitchAccuracy",
    "SingerSimilarity",
    "VoiceActivity",
]
