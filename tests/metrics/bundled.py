"""The metrics that need no weights, and a clip for them."""

from functools import partial

from lightning_vocal.audio import Clip
from lightning_vocal.metrics import (
    Duration,
    MelCepstralDistortion,
    MelDistance,
    MultiResolutionSTFT,
    Periodicity,
    PitchAccuracy,
)
from tests.metrics.sounds import sing

FRAME_WISE = {
    "mel": MelDistance,
    "mstft": MultiResolutionSTFT,
    "mcd_c0 by time": partial(MelCepstralDistortion, include_c0=True, align="none"),
    "periodicity": Periodicity,
    "pitch by time": partial(PitchAccuracy, align="none"),
}
METRICS = FRAME_WISE | {
    "mel warped": partial(MelDistance, align="dtw"),
    "mcd": MelCepstralDistortion,
    "pitch": PitchAccuracy,
    "duration": Duration,
}


def take(melody, rate=16000):
    sung = sing(melody, 0.2, rate, vibrato=0.7, seed=1)
    return Clip(sung[:-100], rate, sing(melody, 0.2, rate))
