"""How nearly a sound repeats itself at each lag, once steady noise is filtered out."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

REACH_SECONDS = 2.0  # how far to each side of a frame its noise is looked for

_PERIODS_PER_WINDOW = 3  # of the lowest pitch, in the long window
_TOP_HERTZ = 5000.0  # the spectrum fades out towards it; higher harmonics are too unsteady to help
_NOISE_SECONDS = 0.08  # to each side: power is averaged over this
_NOISE_HERTZ = 70.0  # to each side: the least power is looked for within this
_NOISE_BIAS = 6.0  # the least of so many averages lies far under the noise's peaks
_RESIDUAL_NOISE = 0.03  # what passes the filter by chance is narrow, and would look periodic by itself
_FILTER_SECONDS = 0.02  # to each side: the filter follows the power averaged over this
_TINY = 1e-30


class Periodicity:
    """The normalized autocorrelation of frames, which is 1 at a lag at which the sound repeats exactly.

    A long window holds the lowest pitches and stands up to noise, and one half as long follows ornaments.
    Their results are averaged at the lags that fit in both.

    Attributes:
        lags: `(lags,)`, from just under the period of `f_max` to just over that of `f_min`.
        lag_rate: How many lags make a second. It follows the band, so peaks are as sharp at any sample rate.
    """

    def __init__(
        self, rate: int, hop_seconds: float, f_min: float, f_max: float, device: torch.device
    ) -> None:
        top = max(_TOP_HERTZ, 2.25 * f_max)
        self._factor = max(1, int(rate / (2.2 * top)))
        low_rate = rate / self._factor
        self._hop_seconds, self._hop = hop_seconds, hop_seconds * low_rate
        self._half = 2 * math.ceil(_PERIODS_PER_WINDOW / 4 * low_rate / f_min)
        self._n_fft = 128 * math.ceil((2 * self._half + low_rate / f_min) / 128)
        self._bin_hertz = low_rate / self._n_fft
        bins = top / self._bin_hertz
        self._n_lags = 2 ** math.ceil(math.log2(4 * bins))
        self.lag_rate = self._n_lags * self._bin_hertz
        self._span = slice(int(self.lag_rate / f_max) - 1, math.ceil(self.lag_rate / f_min) + 2)

        like: dict[str, Any] = {"dtype": torch.float32, "device": device}
        self.lags = torch.arange(self._span.start, self._span.stop, **like)
        kept = min(int(bins), self._n_fft // 2) // 2 * 2
        self._fade = (torch.arange(kept, **like) * (math.pi / 2 / bins)).cos().square()
        own = self._n_lags / self.lags  # each lag's frequency, in bins
        self._fundamental = [edge.ceil().long().clamp_max(kept) for edge in (0.8 * own - 1, 1.2 * own + 1)]
        taps = torch.arange(-6 * self._factor, 6 * self._factor + 1, **like)
        self._lowpass = (taps / self._factor).sinc() * torch.hann_window(len(taps), False, **like)
        windows = [torch.hann_window(2 * self._half // shrink + 1, False, **like) for shrink in (1, 2)]
        self._windows = [window / window.norm() for window in windows]  # noise is then as loud in both

        # Each window's share at each lag, over the window's own autocorrelation, which tapers the sound's.
        periods = self._half / low_rate * self.lag_rate / self.lags
        share = 0.5 * ((periods - 2.5) / 1.5).clamp(0, 1)
        tapers = [self._correlate(self._power(self._windows[s - 1], s) * self._fade[::s], s) for s in (1, 2)]
        self._weights = [
            part * taper[0] / taper[self._span].clamp_min(0.1 * taper[0])
            for part, taper in zip((1 - share, share), tapers, strict=True)
        ]

    def __call__(self, audio: Tensor, frames: range) -> tuple[Tensor, Tensor, Tensor]:
        """Map `(rows, samples)` to the periodicity and the share of power at each lag's own frequency, both
        `(rows, frames, lags)`, and the dB `(rows, frames, 1)`."""
        long = self._cut(audio, frames)
        short = long[..., self._half // 2 : -self._half // 2]
        powers = [
            self._power((part - part.mean(-1, keepdim=True)).mul_(self._windows[shrink - 1]), shrink)
            for shrink, part in ((1, long), (2, short))
        ]
        level = (powers[1] * self._fade[::2]).sum(-1, keepdim=True)
        noise = self._noise(powers[0], level)
        # Bands count equally in a clean frame. In a noisy one, each counts less the more noise it has.
        weight = self._fade[::2] / (noise + level / noise.shape[-1] + _TINY)
        residual = _RESIDUAL_NOISE * 4 / self._n_lags * (noise * weight).sum(-1, keepdim=True) + _TINY
        near = round(_FILTER_SECONDS / self._hop_seconds)
        periodicity: Any = 0
        for shrink, power in zip((1, 2), powers, strict=True):
            smooth = running(_mean, running(_mean, power, near, near), 1, 1, dim=-1)
            n, w = (x.repeat_interleave(2, -1) if shrink == 1 else x for x in (noise, weight))
            gain = (1 - n / smooth.add_(_TINY)).clamp_min_(0).square_()  # Wiener's filter
            correlation = self._correlate(gain.mul_(w).mul_(power), shrink)
            periodicity = periodicity + (
                correlation[..., self._span] / (correlation[..., :1] + residual) * self._weights[shrink - 1]
            )
        below = F.pad(powers[0].cumsum(-1), (1, 0))
        low, high = (below[..., edge] for edge in self._fundamental)
        return periodicity, (high - low) / (below[..., -1:] + _TINY), 10 * (level + _TINY).log10()

    def _cut(self, audio: Tensor, frames: range) -> Tensor:
        """The long windows `(rows, frames, samples)` at the lower rate, with zeros beyond the ends."""
        centres = (torch.arange(frames.start, frames.stop, dtype=torch.float64) * self._hop).round().long()
        reach = self._half * self._factor + len(self._lowpass) // 2
        first, last = (round(frames[end] * self._hop) for end in (0, -1))
        start, stop = first * self._factor - reach, last * self._factor + reach + 1
        part = audio[:, max(0, start) : stop].float()
        part = F.pad(part, (max(0, -start), stop - max(0, start) - part.shape[-1]))
        part = F.conv1d(part[:, None], self._lowpass[None, None], stride=self._factor)[:, 0]
        return part.unfold(-1, 2 * self._half + 1, 1)[
            :, (centres - first).to(audio.device, non_blocking=True)
        ]

    def _power(self, frames: Tensor, shrink: int) -> Tensor:
        spectrum = torch.fft.rfft(frames, self._n_fft // shrink)[..., : len(self._fade) // shrink]
        return spectrum.real.square().addcmul_(spectrum.imag, spectrum.imag)

    def _correlate(self, power: Tensor, shrink: int) -> Tensor:
        return torch.fft.irfft(power, self._n_lags // shrink)

    def _noise(self, power: Tensor, level: Tensor) -> Tensor:
        """The noise `(rows, frames, bins / 2)`: the least power found nearby, in time and in frequency.

        Looking in time finds the rests. Looking between the harmonics keeps a held note out of the estimate.
        """
        near, reach = round(_NOISE_SECONDS / self._hop_seconds), round(REACH_SECONDS / self._hop_seconds)
        width = round(_NOISE_HERTZ / (2 * self._bin_hertz))
        smooth = running(_mean, _mean(power[..., 0::2], power[..., 1::2]), near, near)
        # Digital silence is padding or an edit, and says nothing of the noise beside it.
        smooth = smooth.masked_fill(running(torch.minimum, level, near, near) == 0, math.inf)
        least = running(torch.minimum, running(torch.minimum, smooth, reach, reach), width, width, dim=-1)
        return _NOISE_BIAS * running(_mean, least.nan_to_num(posinf=0), width, width, dim=-1)


def running(
    combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, before: int, after: int, dim: int = 1
) -> Tensor:
    """Combine each value with so many neighbours along `dim`, in log(width) rounds. The ends are repeated."""
    ends = [x.narrow(dim, at, 1).repeat_interleave(count, dim) for at, count in ((0, before), (-1, after))]
    x, width = torch.cat([ends[0], x, ends[1]], dim), 1
    while step := min(width, before + 1 + after - width):
        length = x.shape[dim] - step
        x, width = combine(x.narrow(dim, 0, length), x.narrow(dim, step, length)), width + step
    return x


def _mean(a: Tensor, b: Tensor) -> Tensor:
    return torch.lerp(a, b, 0.5)
