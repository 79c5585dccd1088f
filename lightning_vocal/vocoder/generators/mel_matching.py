"""Filtering a signal until its mel spectrogram is a given one. It has no parameters and is differentiable."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_vocal.audio import MelSpec
from lightning_vocal.errors import require
from lightning_vocal.vocoder.transpose import bin_centres

Spectrum = tuple[Tensor, Tensor]  # real and imaginary, `(batch, frames, frequencies)`: ONNX has no complex

_TOP_BAND_HERTZ = 1000.0  # the spacing of the bands that are added above the mel
_LAST_BAND = 0.85  # of the Nyquist frequency. It runs to the top, so no resampler's cut-off can be learned
_TOP_SLOPE = -2e-4  # how their level is first guessed to fall, in nepers a hertz
_SPARING_LAST_BAND, _SPARING_SLOPE = 0.95, -4e-4
_MOMENTUM = 0.6
_MAX_CUT, _MAX_BOOST = 6.0, 3.0  # in one round, in nepers
_SILENCE = 1e-16


class MelMatcher(nn.Module):
    """The short-time transform of a `MelSpec`, and the rounds that bring a spectrum to given levels.

    A level is the natural log of an amplitude, on a scale where white noise is flat, whatever the mel's
    base, power and normalization. The bands are the mel's bins and a few more, up to the Nyquist frequency.
    A signal is as long as its frames span, `n_fft - hop` more than their hops, so nothing is ever padded.

    Args:
        spec: The mel's specification.
        sparing: Add as little as may be where the mel says nothing: no rumble below it, and less above it.

    Attributes:
        hertz: The bands' centres, `(bands,)`.
        spread: Interpolates from the bands to the transform's frequencies, `(bands, frequencies)`.
        overlap: How many frames share a sample.
    """

    def __init__(self, spec: MelSpec, sparing: bool = False) -> None:
        super().__init__()
        hop, size, nyquist = spec.hop_length, spec.n_fft, spec.sample_rate / 2
        require("The mel's win_length", spec.win_length, spec.win_length >= 2 * hop, "at least two hops")
        self.spec, self.overlap = spec, math.ceil(size / hop)
        margin = size - spec.win_length
        window = F.pad(torch.hann_window(spec.win_length), (margin // 2, margin - margin // 2))

        filters = spec.filters()
        (bins,) = filters.sum(1).nonzero(as_tuple=True)  # a bin too narrow to hold a frequency says nothing
        filters, centres = filters[bins], bin_centres(spec)[bins]
        top = float(centres[-1])
        width = max(0.0, (_SPARING_LAST_BAND if sparing else _LAST_BAND) * nyquist - top)
        above = torch.linspace(0, width, 1 + math.ceil(width / _TOP_BAND_HERTZ))[1:]
        hertz = torch.cat([centres, top + above])
        frequencies = torch.fft.rfftfreq(size, 1 / spec.sample_rate)
        spread, slope = interpolation(hertz, frequencies), _SPARING_SLOPE if sparing else _TOP_SLOPE
        offsets = filters.sum(1).log() / spec.power + window.norm().log()
        filters = torch.cat([filters, spread[len(bins) :]])
        buffer = partial(nn.Buffer, persistent=False)
        self.hertz, self.spread = buffer(hertz), buffer(spread)
        self.widths = buffer(spread.sum(1).clamp(min=1e-3).log())
        self.filters = buffer(F.normalize(filters, p=1).T.contiguous())
        self.window = buffer(window / window.norm())
        self.bins = buffer(torch.cat([bins, bins[-1].expand(len(above))]))
        self.offsets = buffer(torch.cat([offsets, offsets[-1] - slope * above]))
        self.muted = buffer(-20.0 * (frequencies < sparing * spec.f_min))

    def from_mel(self, mel: Tensor) -> Tensor:
        """The levels `(batch, frames, bands)` that a mel states; above its top they are a guess."""
        to_nepers = (1.0 if self.spec.log_base == "e" else math.log(10)) / self.spec.power
        return (to_nepers * mel.mT.index_select(-1, self.bins) - self.offsets).clamp(-20, 10)

    def levels(self, spectrum: Spectrum) -> Tensor:
        """The levels of a spectrum, `(batch, frames, bands)`."""
        real, imaginary = spectrum
        energy = torch.addcmul(real * real + _SILENCE, imaginary, imaginary)
        return ((energy if self.spec.power == 2 else energy.sqrt()) @ self.filters).log() / self.spec.power

    def loudness(self, levels: Tensor) -> Tensor:
        """The level of each frame as a whole, `(batch, frames, 1)`."""
        return (2 * levels + self.widths).logsumexp(-1, keepdim=True) / 2

    def analyse(self, signal: Tensor) -> Spectrum:
        pieces = signal.unfold(-1, self.spec.n_fft, self.spec.hop_length)
        real, imaginary = torch.view_as_real(torch.fft.rfft(pieces * self.window)).unbind(-1)
        return real, imaginary

    def match(self, spectrum: Spectrum, target: Tensor, rounds: int) -> Tensor:
        """The signal `(batch, samples)` of a spectrum, after `rounds` corrections toward the levels `target`.

        Each round scales every band by what it lacks. The frames then disagree where they overlap, so part
        of the change is lost when they are added up, and the next round measures again. Unlike
        Griffin-Lim it only applies smooth gains, so harmonics stay harmonics and noise stays noise.
        """
        coverage = self._overlap_add(self.window.square().expand(*target.shape[:2], -1)[:1])
        scale = 1 / coverage.clamp(min=0.01 * self.window.square().max())
        signal = self._correct(spectrum, target) * scale
        ahead = signal
        for _ in range(rounds - 1):
            signal, before = self._correct(self.analyse(ahead), target) * scale, signal
            ahead = signal + _MOMENTUM * (signal - before)
        return signal

    def limit(self, signal: Tensor, ceiling: Tensor) -> Tensor:
        """Turn a signal down wherever a frame's `loudness` would pass `ceiling`, `(batch, frames, 1)`.

        No sample gets more gain than any frame that holds it may have, and elsewhere the gain is exactly 1.
        """
        size, hop = self.spec.n_fft, self.spec.hop_length
        power = signal.square().unfold(-1, size, hop) @ self.window.square()[:, None]
        excess = F.relu(((power + _SILENCE**2) * (size // 2 + 1)).log() / 2 - ceiling)
        shifted = [F.pad(excess, (0, 0, index, self.overlap - index)) for index in range(self.overlap + 1)]
        at_hops = (-torch.cat(shifted, dim=-1).amax(-1, keepdim=True)).exp()
        ramp = torch.arange(hop, dtype=torch.float32, device=signal.device) / hop
        gain = at_hops[:, :-1] * (1 - ramp) + at_hops[:, 1:] * ramp
        return signal * gain.flatten(1)[:, : signal.shape[-1]]

    def analyse_shaped(self, signal: Tensor, loudness: Tensor) -> Spectrum:
        """The spectrum of a steady signal, with each frame's power moved to where `loudness` allows it.

        A hop holds no more power than the quietest frame over it has room for. That places an onset to within
        a hop, where filtering frame by frame would fade it in over a window.
        """
        size, hop, last = self.spec.n_fft, self.spec.hop_length, self.overlap - 1
        power = self.window.square()
        shares = F.pad(power, (0, self.overlap * hop - size)).view(-1, hop).sum(1).clamp(min=1e-6).log() / 2
        room = [F.pad(loudness - shares[at], (0, 0, at, last - at), value=1e3) for at in range(self.overlap)]
        at_hops = torch.cat(room, dim=-1).amin(-1, keepdim=True)
        padded = torch.cat([at_hops[:, :1], at_hops, at_hops[:, -1:]], dim=1)
        ramp = (torch.arange(hop, dtype=torch.float32, device=signal.device) + 0.5) / hop - 0.5
        levels = (
            at_hops + (padded[:, 2:] - at_hops) * ramp.relu() + (padded[:, :-2] - at_hops) * (-ramp).relu()
        )
        gain = levels.exp().flatten(1)[:, : signal.shape[-1]]
        scale = (gain.square().unfold(-1, size, hop) @ power[:, None]).rsqrt()
        real, imaginary = self.analyse(signal * gain)
        return real * scale, imaginary * scale

    def _correct(self, spectrum: Spectrum, target: Tensor) -> Tensor:
        lacking = (target - self.levels(spectrum)).clamp(-_MAX_CUT, _MAX_BOOST)
        gain = (lacking @ self.spread + self.muted).exp()
        scaled = torch.view_as_complex(torch.stack([part * gain for part in spectrum], dim=-1))
        return self._overlap_add(torch.fft.irfft(scaled, self.spec.n_fft) * self.window)

    def _overlap_add(self, pieces: Tensor) -> Tensor:
        """`(batch, frames, n_fft)` to `(batch, samples)`. On a CPU this is 7 times as fast as `F.fold`."""
        hop, last = self.spec.hop_length, self.overlap - 1
        spare = self.overlap * hop - self.spec.n_fft
        parts = (F.pad(pieces, (0, spare)) if spare else pieces).split(hop, dim=-1)
        first, *others = (F.pad(part, (0, 0, index, last - index)) for index, part in enumerate(parts))
        signal = sum(others, first).flatten(1)
        return signal[:, :-spare] if spare else signal


def interpolation(known: Tensor, wanted: Tensor) -> Tensor:
    """The matrix `(len(known), len(wanted))` that joins values by straight lines and holds the two ends."""
    right = torch.bucketize(wanted, known).clamp(1, len(known) - 1)
    share = ((wanted - known[right - 1]) / (known[right] - known[right - 1]).clamp(min=1e-3)).clamp(0, 1)
    rows = torch.arange(len(known))[:, None]
    return (rows == right) * share + (rows == right - 1) * (1 - share)
