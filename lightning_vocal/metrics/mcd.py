"""Mel-cepstral distortion, on the features that ESPnet takes from SPTK."""

import math
import warnings
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightning_vocal.audio import Clip, resample
from lightning_vocal.errors import require_choice
from lightning_vocal.metrics.base import Row, ScoreInfo
from lightning_vocal.metrics.cache import ReferenceCache
from lightning_vocal.metrics.dtw import warping_path
from lightning_vocal.metrics.waveforms import (
    Align,
    Float32Metric,
    OffsetWarning,
    common_length,
    offsets_differ,
)

_ORDER_AND_ALPHA = {
    16000: (23, 0.42),
    22050: (34, 0.45),
    24000: (34, 0.46),
    44100: (39, 0.53),
    48000: (39, 0.55),
}
_FRAME, _HOP = 1024, 256
_DECIBELS = 10 / math.log(10) * math.sqrt(2)
_MAX_ITERATIONS = 30
_CONVERGED = 1e-3  # the relative change of a frame's residual power at which SPTK stops
_BLOCK_FRAMES = 256  # on the CPU, where they should stay in its cache


class MelCepstralDistortion(Float32Metric):
    """`mcd`: the mean distance in dB between the mel-cepstra of a clip and of its reference.

    Args:
        include_c0: Count the gain coefficient too, as ESPnet does. The score is then named `mcd_c0`.
        align: "dtw" pairs frames so that their distances add up to the least; "none" pairs them by time.
    """

    score_info: ClassVar = {
        "mcd": ScoreInfo("MCD", False, "dB", 2),
        "mcd_c0": ScoreInfo("MCD with c0", False, "dB", 2),
    }

    def __init__(self, include_c0: bool = False, align: Align = "dtw", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.include_c0 = include_c0
        require_choice("align", align, ("dtw", "none"))
        self.align = align
        self._references = ReferenceCache()

    def _score(self, clip: Clip) -> Row:
        name, first = ("mcd_c0", 0) if self.include_c0 else ("mcd", 1)
        if clip.reference is None or (self.align == "none" and not common_length(clip, name)):
            return {}
        generated = mel_cepstra(clip.audio, clip.sample_rate)[:, first:]
        reference = self._references.get(mel_cepstra, clip.reference, clip.sample_rate)[:, first:]
        frames = min(len(generated), len(reference))
        if frames == 0:
            return {}
        if offsets_differ(clip):
            message = f"A clip's DC offset is not its reference's, which raises {name}. Subtract their means."
            warnings.warn(message, OffsetWarning, stacklevel=2)
        ours, theirs = warping_path(generated, reference) if self.align == "dtw" else (slice(frames),) * 2
        distance = (generated[ours] - reference[theirs]).norm(dim=1)
        return {name: _DECIBELS * distance.mean(dtype=torch.float64).item()}


def mel_cepstra(audio: Tensor, sample_rate: int) -> Tensor:
    """Map `(samples,)` to `(frames, order + 1)`. A rate with no customary order goes to the next one down."""
    rate = max((known for known in _ORDER_AND_ALPHA if known <= sample_rate), default=min(_ORDER_AND_ALPHA))
    order, alpha = _ORDER_AND_ALPHA[rate]
    audio = resample(audio, sample_rate, rate)
    if len(audio) < _FRAME:
        return audio.new_zeros(0, order + 1)
    window = torch.hamming_window(_FRAME, periodic=False, dtype=torch.float64, device=audio.device)
    window *= 32768 / window.norm()  # ESPnet reads 16-bit integers, and the floor below is on their scale
    fit = _Fit(order, alpha, audio.device)
    cepstra = []
    for block in audio.unfold(0, _FRAME, _HOP).split(_BLOCK_FRAMES * (1 if audio.is_cpu else 32)):
        spectrum = torch.fft.rfft(block * window)
        cepstra.append(fit(spectrum.real.square() + spectrum.imag.square() + 1e-6).float())
    return torch.cat(cepstra)


class _Fit:
    """Mel-cepstral analysis (Fukada, Tokuda, Kobayashi and Imai, 1992) of many frames at once, in float64.

    The envelope is log |H(ω)| = Σ c[m] cos(m β(ω)), with β the phase of an all-pass filter. The fit minimizes
    the mean over ω of R − log R, where the residual R is the periodogram over |H|². That is convex in c.
    """

    def __init__(self, order: int, alpha: float, device: torch.device) -> None:
        omega = torch.linspace(0, math.pi, _FRAME // 2 + 1, dtype=torch.float64, device=device)
        beta = omega + 2 * torch.atan2(alpha * omega.sin(), 1 - alpha * omega.cos())
        slope = (1 - alpha**2) / (1 + alpha**2 - 2 * alpha * omega.cos())  # dβ/dω
        cosines = (beta[:, None] * torch.arange(2 * order + 1, device=device)).cos()
        mean = torch.full_like(omega, 2 / _FRAME)  # over the whole circle, on which the ends appear once
        mean[[0, -1]] /= 2

        self.to_log_power = 2 * cosines[:, : order + 1].T
        self.from_log_power = (mean * slope)[:, None] * cosines[:, : order + 1]
        self.from_log_power[:, 0] /= 2
        self.to_moments = mean[:, None] * cosines
        self.flat_moments = self.to_moments.sum(0)[: order + 1]

    def __call__(self, periodogram: Tensor) -> Tensor:
        """Map `(frames, bins)` to `(frames, order + 1)` by Newton's method. Each frame stops by itself."""
        cepstra = periodogram.log() @ self.from_log_power
        size = cepstra.shape[1]
        active = torch.arange(len(cepstra), device=cepstra.device)
        power = torch.full_like(cepstra[:, 0], math.inf)
        for _ in range(_MAX_ITERATIONS):
            moments = (periodogram[active] * (-cepstra[active] @ self.to_log_power).exp()) @ self.to_moments
            moving = (moments[:, 0] - power).abs() >= _CONVERGED * moments[:, 0]
            active, moments = active[moving], moments[moving]
            if not len(active):
                break
            power = moments[:, 0]
            hankel = moments.unfold(1, size, 1)
            toeplitz = (
                torch.cat([moments[:, 1:size].flip(1), moments[:, :size]], 1).unfold(1, size, 1).flip(1)
            )
            gradient = moments[:, :size] - self.flat_moments
            cepstra[active] += torch.linalg.solve_ex(hankel + toeplitz, gradient).result
        return cepstra
