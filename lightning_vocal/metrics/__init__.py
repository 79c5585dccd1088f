"""Scores for generated singing."""

from lightning_vocal.metrics.aesthetics import Aesthetics
from lightning_vocal.metrics.base import ClipMetric, Row, ScoreInfo, Weighted, numbers
from lightning_vocal.metrics.cache import forget_references
from lightning_vocal.metrics.duration import Duration
from lightning_vocal.metrics.frechet import FrechetDistance
from lightning_vocal.metrics.lyrics import LyricsError
from lightning_vocal.metrics.mcd import MelCepstralDistortion
from lightning_vocal.metrics.models import FromTorchMetrics, NoReference
from lightning_vocal.metrics.periodicity import Periodicity
from lightning_vocal.metrics.pesq import PESQ
from lightning_vocal.metrics.pitch import PitchAccuracy, drawing_options
from lightning_vocal.metrics.runner import Failure, Runner, Scores, States
from lightning_vocal.metrics.score import ScoreAccuracy
from lightning_vocal.metrics.spectral import MelDistance, MultiResolutionSTFT
from lightning_vocal.metrics.voice import SingerSimilarity, VoiceActivity
from lightning_vocal.metrics.waveforms import (
    MAX_TRIM_SECONDS,
    LengthWarning,
    OffsetWarning,
    lengths_differ,
    offsets_differ,
    on_host,
    waveforms_of,
)
from lightning_vocal.metrics.whisper import WHISPER_SOURCE

__all__ = [
    "PESQ",
    "Aesthetics",
    "ClipMetric",
    "Duration",
    "FrechetDistance",
    "FromTorchMetrics",
    "LyricsError",
    "MelCepstralDistortion",
    "MelDistance",
    "MultiResolutionSTFT",
    "NoReference",
    "Periodicity",
    "PitchAccuracy",
    "ScoreAccuracy",
    "ScoreInfo",
    "SingerSimilarity",
    "VoiceActivity",
    "Weighted",
]
