"""Mel-cepstral distortion, on the features that ESPnet takes from SPTK."""

import functools
import itertools
import math
import warnings
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_vocal.audio import Clip, resample
from lightning_vocal.errors import require_choice
from lightning_vocal.inference import float32_precision
from lightning_vocal.metrics.base import Row, ScoreInfo
from lightning_vocal.metrics.cache import Sound
from lightning_vocal.metrics.dtw import aligned
from lightning_vocal.metrics.waveforms import Align, FeatureMetric, OffsetWarning, offsets_differ, paired

_ORDER_AND_ALPHA = {
    16000: (23, 0.42),
    22050: (34, 0.45),
    24000: (34, 0.46),
    44100: (39, 0.53),
    48000: (39, 0.55),
}
_FRAME, _HOP = 1024, 256
_DECIBELS = 10 / math.log(10) * math.sqrt(2)
_FIRST_STEPS, _MAX_STEPS = 3, 100
_GRADIENTS = 6  # conjugate ones, in each of Newton's steps
_LONGEST_STEP, _CONVERGED = 1.0, 3e-3  # after a step so short, the next would be about its square
_TINY = 1e-30
_BLOCK_FRAMES = 512  # on the CPU, where they should stay in its cache


class MelCepstralDistortion(FeatureMetric):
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
        require_choice("align", align, ("dtw", "none"))
        self.include_c0, self.align, self._name = include_c0, align, "mcd_c0" if include_c0 else "mcd"

    def _choose(self, clip: Clip) -> list[Tensor]:
        return paired(clip, self._name, self.align)

    def _analyse_batch(self, sounds: list[Sound]) -> list[Tensor]:
        """On a GPU, sounds share their launches and waits. Alone, they share not even their rounding."""
        found = []
        for rate, group in itertools.groupby(sounds, lambda sound: sound.sample_rate):
            waveforms = [sound.audio for sound in group]
            for part in [[each] for each in waveforms] if self._where.type == "cpu" else [waveforms]:
                found += mel_cepstra(part, rate, self._where)
        return found

    def _score(self, clip: Clip, ours: Tensor, theirs: Tensor) -> Row:
        if not len(ours) or not len(theirs):
            return {}
        if offsets_differ(clip):
            message = f"A clip's DC offset is not its reference's, which raises {self._name}."
            warnings.warn(f"{message} Subtract their means.", OffsetWarning, stacklevel=2)
        first = 0 if self.include_c0 else 1
        ours, theirs = aligned(ours[:, first:], theirs[:, first:], self.align)
        return {self._name: _DECIBELS * (ours - theirs).norm(dim=1).mean(dtype=torch.float64).item()}


def mel_cepstra(waveforms: list[Tensor], sample_rate: int, device: torch.device) -> list[Tensor]:
    """Map each `(samples,)` to `(frames, order + 1)`. A rate with no usual order goes to the next down."""
    rate = max((known for known in _ORDER_AND_ALPHA if known <= sample_rate), default=min(_ORDER_AND_ALPHA))
    waveforms = [resample(audio, sample_rate, rate) for audio in waveforms]
    padded = [F.pad(audio, (0, -len(audio) % _HOP)) for audio in waveforms]
    frames = F.pad(torch.cat(padded), (0, _FRAME)).to(device, non_blocking=True).unfold(0, _FRAME, _HOP)
    with float32_precision(device, tf32=False):
        blocks = frames.split(_BLOCK_FRAMES * (1 if frames.is_cpu else 64))
        cepstra = torch.cat([*map(_Fit(*_ORDER_AND_ALPHA[rate], device), blocks)])
    parts = zip(waveforms, cepstra[:-1].split([len(audio) // _HOP for audio in padded]), strict=True)
    return [part[: max(0, (len(audio) - _FRAME) // _HOP + 1)] for audio, part in parts]


@functools.cache
class _Fit:
    """Mel-cepstral analysis (Fukada, Tokuda, Kobayashi and Imai, 1992) of many frames at once.

    The envelope is log |H(ω)| = Σ c[m] cos(m β(ω)), with β the phase of an all-pass filter. The fit minimizes
    the mean over ω of R − log R, where the residual R is the periodogram over |H|². That is convex in c, and
    its derivatives depend only on R's first 2 order + 1 moments. So many points on an even grid of β can have
    the same moments, and on that grid a product with the Hessian is two small matrix products for all frames.
    """

    def __init__(self, order: int, alpha: float, device: torch.device) -> None:
        like: dict[str, Any] = {"dtype": torch.float64, "device": device}
        window = torch.hamming_window(_FRAME, periodic=False, **like)
        self.window = window * 32768 / window.norm()  # ESPnet's floor below is for 16-bit integers
        size, points = order + 1, 2 * order + 1
        omega, orders = torch.linspace(0, math.pi, _FRAME // 2 + 1, **like), torch.arange(points, **like)
        beta = omega + 2 * torch.atan2(alpha * omega.sin(), 1 - alpha * omega.cos())
        slope = (1 - alpha**2) / (1 + alpha**2 - 2 * alpha * omega.cos())  # dβ/dω
        mean = (1 + (omega.sin() > 1e-9)) / _FRAME  # over the whole circle, on which the ends appear once
        cosines = (beta[:, None] * orders).cos()
        on_grid = (orders[:, None] * (orders + 0.5) * math.pi / points).cos()
        twice = 1 + orders.sign()  # a cosine series counts each term twice, but for the constant
        to_grid = mean[:, None] * cosines * twice @ on_grid / points

        self.to_log_power = 2 * cosines[:, :size].T.float()
        self.from_log_power = ((mean * slope)[:, None] * (cosines * twice / 2)[:, :size]).float()
        self.to_grid, self.flat = to_grid.float(), to_grid.sum(0).float()
        self.on_grid = on_grid[:size].float()
        self.from_grid = (on_grid.T * twice / points)[:, :size].float()
        self.smoothing = (on_grid.T * twice * (1 - orders / points) @ on_grid / points).float()  # Fejér's

    def __call__(self, frames: Tensor) -> Tensor:
        """Map `(frames, samples)` to `(frames, order + 1)` by Newton's method. Each frame stops by itself."""
        spectrum = torch.fft.rfft(frames * self.window).cfloat()
        log_power = spectrum.real.square().addcmul_(spectrum.imag, spectrum.imag).add_(1e-6).log_()
        cepstra = log_power @ self.from_log_power
        # Newton's method comes down an exponential by only one neper a step, so first divide out its shape.
        for _ in range(_FIRST_STEPS):
            excess = self._smoothed(self._residual(log_power, cepstra)) / self._smoothed(self.flat)
            cepstra.addmm_(excess.log_(), self.from_grid, alpha=0.5)
        active = torch.arange(len(cepstra), device=cepstra.device)
        for _ in range(_MAX_STEPS):
            step = self._newton_step(self._residual(log_power, cepstra[active]))
            length = step.norm(dim=1, keepdim=True)
            cepstra[active] += step * (_LONGEST_STEP / length).clamp_max(1)
            moving = (length[:, 0] > _CONVERGED).nonzero()[:, 0]
            if not len(moving):
                break
            active, log_power = active[moving], log_power[moving]
        return cepstra

    def _residual(self, log_power: Tensor, cepstra: Tensor) -> Tensor:
        return log_power.addmm(cepstra, self.to_log_power, alpha=-1).exp_() @ self.to_grid

    def _smoothed(self, residual: Tensor) -> Tensor:
        smooth = residual @ self.smoothing
        return smooth.clamp_min(1e-6 * smooth.amax(-1, keepdim=True))  # positive, but for rounding

    def _newton_step(self, residual: Tensor) -> Tensor:
        """Solve for it by conjugate gradients, preconditioned by the inverse of the smoothed residual."""
        inverse, error = 1 / self._smoothed(residual), (residual - self.flat) @ self.on_grid.T / 2
        step, direction, before = torch.zeros_like(error), torch.zeros_like(error), torch.ones_like(error)
        for _ in range(_GRADIENTS):
            guess = (error @ self.from_grid.T * inverse) @ self.from_grid
            size = (error * guess).sum(1, keepdim=True) + _TINY
            direction, before = guess.addcmul_(direction, size / before), size
            product = (direction @ self.on_grid * residual) @ self.on_grid.T
            distance = size / (direction * product).sum(1, keepdim=True).clamp_min(_TINY)
            step.addcmul_(direction, distance)
            error.addcmul_(product, distance, value=-1)
        return step
