"""A source-filter generator that is light enough to train on a CPU."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_vocal.audio import MelSpec
from lightning_vocal.vocoder.generators.base import Generator, accumulate_phase
from lightning_vocal.vocoder.transpose import bin_centres

_OVERLAP = 4  # hops in a filtering window
_WARP_HERTZ = 2000.0  # bands are evenly spaced below about this, and widen above it
_POOL_WIDTHS = (0.5, 2.0)  # in bands: the first resolves low harmonics, the second averages over them
_LEVEL_MEAN, _LEVEL_SPREAD = -5.0, 2.5  # roughly those of a natural-log mel of singing
_MIN_LOG_GAIN, _MAX_LOG_GAIN = -100.0, 4.0  # from far below, rounding in the response overflows


class HarmonicNoise(Generator):
    """A pulse train at the given pitch, and white noise, each through a filter that a small network sets.

    The pitch is built in, so training only has to find the filters. For a new light vocoder, take
    `SourceFilter`, which scores better before any training.

    Args:
        mel_spec: The input's specification.
        channels: The width of the network, which convolves over time and frequency.
        layers: Its number of residual layers.
        bands: The points along frequency at which it sets each filter's gain.
        pitch_controllable: Records that the weights were trained to follow an f0 that differs from the mel's.
    """

    def __init__(
        self,
        mel_spec: MelSpec | None = None,
        *,
        channels: int = 24,
        layers: int = 3,
        bands: int = 64,
        pitch_controllable: bool = False,
    ) -> None:
        super().__init__(mel_spec, channels=channels, layers=layers, bands=bands)
        if pitch_controllable:  # left out otherwise, so that older releases open the export
            self.arguments["pitch_controllable"] = True
        self.pooling = nn.Buffer(_pooling(self.mel_spec, bands), persistent=False)
        self.response = nn.Buffer(_response(self.mel_spec, bands), persistent=False)
        features = 2 * len(_POOL_WIDTHS) + 3
        self.first = nn.Conv2d(features, channels, 3, padding=1)
        self.layers = nn.ModuleList(nn.Conv2d(channels, channels, 3, padding=1) for _ in range(layers))
        self.last = nn.Conv2d(channels, 2, 1)
        self.context_frames = 1 + layers + _OVERLAP  # the network's reach, then the filters'

    def phases(self, f0: Tensor) -> Tensor:
        end_of_frame = f0.new_full((1,), self.mel_spec.hop_length)
        return accumulate_phase(self._glide(f0, end_of_frame)[0][..., 0])[:, None]

    def render(self, mel: Tensor, f0: Tensor, phases: Tensor) -> Tensor:
        with torch.autocast(f0.device.type, enabled=False):
            features = self._features(mel.float(), f0)
        x = self.first(features.to(self.first.weight.dtype))
        for layer in self.layers:
            x = x + layer(F.leaky_relu(x, 0.1))
        levels = self.last(x).float()
        with torch.autocast(f0.device.type, enabled=False):
            pulses = self._pulses(f0, phases[:, 0])
            noise = torch.randn_like(pulses) if self.stochastic else torch.zeros_like(pulses)
            log_gains = (_LEVEL_MEAN + _LEVEL_SPREAD * levels).clamp(_MIN_LOG_GAIN, _MAX_LOG_GAIN)
            return self._filter(torch.stack([pulses, noise], dim=1), log_gains)

    def _features(self, mel: Tensor, f0: Tensor) -> Tensor:
        """Each band's peak and mean levels, its place and the pitch: `(batch, features, frames, bands)`."""
        spec, pooling = self.mel_spec, self.pooling.float()
        level = mel.mT[:, None] * (1.0 if spec.log_base == "e" else math.log(10)) / spec.power
        peaks = (level.clamp(-30, 30).exp() @ pooling).log()
        levels = (torch.cat([peaks, level @ pooling], dim=1) - _LEVEL_MEAN) / _LEVEL_SPREAD
        place = torch.linspace(-1, 1, pooling.shape[-1], dtype=torch.float32, device=f0.device)
        voiced = (f0 > 0).float()[:, None, :, None]
        octaves = voiced * torch.log2(f0.clamp(min=1) / 220)[:, None, :, None]
        return torch.cat([levels, *torch.broadcast_tensors(place, voiced, octaves)], dim=1)

    def _glide(self, f0: Tensor, samples: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """At `samples` into each frame: the cycles since its start, the cycles a sample, and a voicing gate.

        Each is `(batch, frames, len(samples))`. The pitch runs straight from one frame's start to the
        next's; where only one of them is voiced, it is held while the gate fades.
        """
        start = f0[..., None] / self.mel_spec.sample_rate
        end = torch.cat([start[:, 1:], start[:, -1:]], dim=1)
        share = samples / self.mel_spec.hop_length
        gate = torch.lerp((start > 0).float(), (end > 0).float(), share)
        start, end = start.where(start > 0, end), end.where(end > 0, start)
        return samples * torch.lerp(start, end, share / 2), torch.lerp(start, end, share), gate

    def _pulses(self, f0: Tensor, phase: Tensor) -> Tensor:
        """A band-limited pulse train with no offset and the power of unit noise, `(batch, samples)`."""
        samples = torch.arange(self.mel_spec.hop_length, dtype=torch.float32, device=f0.device)
        cycles, step, gate = self._glide(f0, samples)
        cycles, step = cycles + phase[..., None], step.clamp(min=1e-4)
        pulses = torch.sinc((cycles - cycles.round()) / step) - step
        return (gate * pulses / step.sqrt()).flatten(1)

    def _filter(self, sources: Tensor, log_gains: Tensor) -> Tensor:
        """Filter `(batch, 2, samples)` by `(batch, 2, frames, bands)` and mix to `(batch, 1, samples)`."""
        hop, samples = self.mel_spec.hop_length, sources.shape[-1]
        size, margin = _OVERLAP * hop, (_OVERLAP - 1) * hop
        window = torch.hann_window(size, dtype=torch.float32, device=sources.device)
        pieces = F.pad(sources, (margin // 2, margin - margin // 2)).unfold(-1, size, hop)
        log_magnitude, angle = (log_gains @ part for part in self.response.float())
        spectrum = torch.fft.rfft(pieces * window) * torch.polar(log_magnitude.exp(), angle)
        pieces = torch.fft.irfft(spectrum.sum(1), size) * window * hop / window.square().sum()
        audio = F.fold(pieces.mT, (1, samples + margin), (1, size), stride=(1, hop))
        return audio[:, 0, :, margin // 2 : margin // 2 + samples]


def _distances(hertz: Tensor, spec: MelSpec, bands: int) -> Tensor:
    """How many bands each frequency lies from each band's centre, `(len(hertz), bands)`."""
    place = torch.log1p(hertz / _WARP_HERTZ) / math.log1p(spec.sample_rate / 2 / _WARP_HERTZ)
    return (place[:, None] * (bands - 1) - torch.arange(bands, device=hertz.device)).abs()


def _pooling(spec: MelSpec, bands: int) -> Tensor:
    """Weighted means from mel bins to bands, `(widths, bins, bands)`; beyond f_max, of the last bins."""
    distances = _distances(bin_centres(spec), spec, bands)
    weights = torch.stack([(-0.5 * (distances / width) ** 2).softmax(0) for width in _POOL_WIDTHS])
    return weights.where(weights > 1e-9, 0)  # subnormal numbers are slow on a CPU


def _response(spec: MelSpec, bands: int) -> Tensor:
    """From log gains to a minimum-phase filter's log magnitude and angle, `(2, bands, frequencies)`.

    Both are linear in the gains. Minimum phase, as of a vocal tract, buzzes less than zero phase.
    """
    half = _OVERLAP * spec.hop_length // 2
    hertz = torch.linspace(0, spec.sample_rate / 2, half + 1)
    cepstrum = torch.fft.irfft((1 - _distances(hertz, spec, bands).T).clamp(min=0))[:, : half + 1]
    cepstrum[:, 1:half] *= 2
    log_response = torch.fft.rfft(cepstrum, 2 * half)
    return torch.stack([log_response.real, log_response.imag])
