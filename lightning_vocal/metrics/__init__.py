"""Scores for generated singing."""

from lightning_vocal.metrics.base import ClipMetric
from lightning_vocal.metrics.duration import Duration
from lightning_vocal.metrics.mcd import MelCepstralDistortion
from lightning_vocal.metrics.models import FromTorchMetrics, NoReference
from lightning_vocal.metrics.pitch import PitchAccuracy
from lightning_vocal.metrics.spectral import MelDistance, MultiResolutionSTFT
from lightning_vocal.metrics.voice import SingerSimilarity, VoiceActivity
from lightning_vocal.metrics.waveforms import MAX_TRIM_SECONDS, LengthWarning, lengths_differ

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
