"""PESQ, the telephone networks' measure of quality, which vocoder papers report."""

import math
from typing import Any, ClassVar

from lightning_vocal.audio import Clip, resample
from lightning_vocal.errors import import_extra
from lightning_vocal.metrics.base import Row, ScoreInfo
from lightning_vocal.metrics.waveforms import Float32Metric, paired

_RATE = 16000
_MAX_SECONDS = 20  # the C code writes past its table of 50 utterances, each 0.4 s or more with its pause


class PESQ(Float32Metric):
    """`pesq`: wide-band PESQ (ITU-T P.862.2) against the reference, from about 1 to 4.64.

    A clip longer than 20 s is scored in equal parts, and gets the mean of those that hold a sound. It needs
    the `pesq` extra.
    """

    score_info: ClassVar = {"pesq": ScoreInfo("PESQ", True, digits=2)}

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        import_extra("pesq", "pesq")

    def _score(self, clip: Clip) -> Row:
        from pesq import BufferTooShortError, NoUtterancesError, pesq

        if not (pair := paired(clip, "pesq")):
            return {}
        count = math.ceil(len(pair[0]) / clip.sample_rate / _MAX_SECONDS)
        parts = (resample(waveform, clip.sample_rate, _RATE).tensor_split(count) for waveform in pair)
        values = []
        for audio, reference in zip(*parts, strict=True):
            if not (reference.any() and audio.any()):  # it divides by their levels
                continue
            try:
                values.append(pesq(_RATE, reference.numpy(), audio.numpy(), "wb"))
            except (BufferTooShortError, NoUtterancesError):
                continue
        return {"pesq": sum(values) / len(values)} if values else {}
