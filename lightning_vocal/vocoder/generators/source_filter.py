"""The light generator: pulses and noise, filtered until they have the mel that a small network restores."""

import math
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_vocal.audio import MelSpec
from lightning_vocal.errors import require, require_choice
from lightning_vocal.vocoder.generators.base import Generator, accumulate_phase, full_precision
from lightning_vocal.vocoder.generators.mel_matching import MelMatcher, Spectrum
from lightning_vocal.vocoder.generators.voicing import Voicing

_NOISE_SAMPLES = 2**16
_GOLDEN = (math.sqrt(5) - 1) / 2  # steps of this size take the longest to come back near their start
_NARROWEST_HERTZ, _WIDTHS = 60.0, 7  # of the envelope's smoothing, an octave apart
_BREATH, _BREATH_HERTZ = 0.03, 2000.0  # the first guess: noise at -30 dB, rising by 12 dB an octave from here
# How far the network may move a level, in nepers. Above the mel's top it would otherwise learn the cut-off
# of whichever codec a recording went through, and give it to singers who sound alike.
_REACH, _REACH_ABOVE = 100.0, 0.35
# Trained networks ask for up to 0.7 nepers, to make up for a blur. Rumble below the mel's lowest bin takes a
# quiet frame of real singing up to 21 dB over its mel, so the ceiling leaves that alone too.
_MAX_LOUDER, _CEILING = 1.5, 30 * math.log(10) / 20
_MAX_CONTROL = 1e4  # far past any use, and small enough that nothing made from it overflows
_DILATIONS = (1, 2, 4)  # along frequency, in turn
_FEATURES, _CONTROLS = 13, 8
# Version 2's first guess, in nepers over version 1's, and the most that training may take off it. A mel does
# not show how breathy a vowel's top is, so the network would give every singer the clearest one's.
_MORE_BREATH, _LESS_BREATH = 1.0, 0.25
# Pulses whose harmonics all arrive at once buzz in a low voice, and peak higher than a singer does. So above
# the lowest harmonics their delay ripples along frequency, in full up to a pitch of 200 Hz and less above.
_DELAY_SECONDS, _DELAY_RIPPLE_HERTZ, _DELAY_PITCH = 0.003, 700.0, 200.0
_BURST_HERTZ = 1500.0  # the bands above this time the noise, as a voice may hum below it through a closure


class SourceFilter(Generator):
    """A pulse train at the given pitch and white noise, filtered until their mel is the one wanted.

    Matching the mel needs no training, so it sings from the first step. A small network learns what
    matching cannot do: the balance of pulses and breath, what lies above the mel's top, and the sharp mel
    behind a blurred one. With `stochastic` off its noise is the same on every call, not silent.

    Whatever the weights and the input, no frame of the output is more than 30 dB louder than its mel states.

    Args:
        mel_spec: The input's specification. Its window must span at least two hops.
        channels: The width of the network, which convolves over time and frequency.
        layers: Its number of residual layers.
        rounds: How many times the output's mel is measured and corrected.
        pitch_controllable: Records that the weights were trained to follow an f0 that differs from the
            mel's. `SingingVocoder` sets it; `vocode` then transposes the f0 alone.
        version: Use 2 for a new model, as the `light` recipe does. It tells consonants and breaths from the
            mel, keeps onsets sharp, and follows a gain on its input exactly. 1 is what older configs mean.

    Examples:
        >>> generator = SourceFilter()
        >>> mel = generator.mel_spec(0.1 * torch.randn(1, 20 * 512))
        >>> generator.vocode(mel, torch.full((1, 20), 220.0)).shape
        torch.Size([1, 1, 10240])
    """

    continuous_f0 = True

    def __init__(
        self,
        mel_spec: MelSpec | None = None,
        *,
        channels: int = 24,
        layers: int = 3,
        rounds: int = 4,
        pitch_controllable: bool = False,
        version: Literal[1, 2] = 1,
    ) -> None:
        sizes = {"channels": channels, "layers": layers, "rounds": rounds}
        super().__init__(mel_spec, **sizes, pitch_controllable=pitch_controllable)
        for name, size in sizes.items():
            require(f"SourceFilter's {name}", size, size >= 1, "at least 1")
        require_choice("SourceFilter's version", version, (1, 2))
        if version > 1:  # left out otherwise, so that older releases open what they can
            self.arguments["version"] = version
        self.rounds, self.version = rounds, version
        self.matcher = MelMatcher(self.mel_spec, sparing=version > 1)
        # NumPy promises never to change this stream, so a stored model keeps its sound.
        noise = torch.from_numpy(np.random.RandomState(0).standard_normal(_NOISE_SAMPLES)).float()
        self.noise = nn.Buffer(noise, persistent=False)
        breath = (_BREATH * (1 + (self.matcher.hertz / _BREATH_HERTZ) ** 2)).log().clamp(max=0)
        self.breath = nn.Buffer(breath + _MORE_BREATH * (version > 1), persistent=False)
        reach = torch.where(self.matcher.hertz > self.mel_spec.f_max, _REACH_ABOVE, _REACH)
        self.reach = nn.Buffer(reach, persistent=False)
        self.smoothing = nn.Buffer(_smoothing(self.matcher.hertz), persistent=False)
        self.minimum_phase = nn.Buffer(_minimum_phase(self.matcher), persistent=False)

        turns = torch.fft.rfftfreq(self.mel_spec.n_fft, 1 / self.mel_spec.sample_rate) / _DELAY_RIPPLE_HERTZ
        ripple = _DELAY_SECONDS * _DELAY_RIPPLE_HERTZ * (2 * math.pi * turns).sin()
        self.dispersion = nn.Buffer(ripple * (turns - 1).clamp(0, 1), persistent=False)

        self.first = nn.Conv2d(_FEATURES, channels, 3, padding=1)
        self.layers = nn.ModuleList(_Layer(channels, _DILATIONS[i % len(_DILATIONS)]) for i in range(layers))
        self.last = nn.Linear(channels, _CONTROLS)
        for parameter in self.last.parameters():
            nn.init.zeros_(parameter)  # untrained, it is plain mel matching
        self.context_frames = 7 + layers + rounds * (self.matcher.overlap - 1) + 2 * self.matcher.overlap
        self.voicing = Voicing(self.matcher.hertz) if version > 1 else None
        if self.voicing is not None:
            self.context_frames += self.matcher.overlap
        self._in_mel = int((self.matcher.hertz < self.mel_spec.f_max).sum())
        self._below_bursts = min(int((self.matcher.hertz < _BURST_HERTZ).sum()), self._in_mel - 1)

    def forward(self, mel: Tensor, f0: Tensor, *, voicing: bool = False) -> Tensor:
        """The waveform or, with `voicing`, each frame's log odds of being voiced, `(batch, frames)`.

        The waveform passes no gradient to those odds, since spectral losses prefer a tone to any noise.
        `SingingVocoder` trains them on the tracker's voicing.
        """
        if not voicing:
            return super().forward(mel, f0)
        require("SourceFilter's version", self.version, self.voicing is not None, "2 to tell the voicing")
        assert self.voicing is not None
        with full_precision(f0):
            given, f0 = self.matcher.from_mel(mel.float()), f0.float()
            return self.voicing(given, self._smooth(given.exp(), f0)[..., 0, :].log(), f0)

    def phases(self, f0: Tensor) -> Tensor:
        """The pulses' phase, and where each frame reads the table of noise, so that chunks share both."""
        start, end = self._glide(f0)
        phase = accumulate_phase((start + end) * (self.mel_spec.hop_length / 2))
        place = torch.rand_like(f0) if self.stochastic else accumulate_phase(torch.full_like(f0, _GOLDEN))
        return torch.stack([phase, place], dim=1)

    def render(self, mel: Tensor, f0: Tensor, phases: Tensor) -> Tensor:
        matcher = self.matcher
        with full_precision(f0):
            given = matcher.from_mel(mel.float())
            stated = matcher.loudness(given)
            pulses, noise = self._sources(f0, phases, given, stated)
            comb = matcher.levels(pulses).exp()
            envelope, outline = self._smooth(given.exp(), f0).log().unbind(-2)
            comb_mean = self._smooth(comb, f0)[..., 0, :]
            bends = _bend(given, -1), _bend(given, -2)
            ripple = ((comb + _BREATH) / (comb_mean + _BREATH)).log()
            level, voiced = (given + 6) / 3, (f0[..., None] > 0).float()
            if self.voicing is not None:
                odds = self.voicing(given, envelope, f0).detach()[..., None].nan_to_num(0).clamp(-20, 20)
                level, voiced = ((given - stated + 6) / 3).clamp(min=-3), voiced * odds.sigmoid()
            features = self._features(level, given, envelope, outline, ripple, bends, f0, voiced)
        hidden = self.first(features.permute(0, 3, 1, 2))
        for layer in self.layers:
            hidden = layer(hidden)
        with full_precision(f0):
            controls = self.last(hidden.permute(0, 2, 3, 1).float())
            controls = controls.where(~controls.isnan(), 0).clamp(-_MAX_CONTROL, _MAX_CONTROL)
            breath, shape, delay, lift, across, along, distrust, louder = self._held(controls).unbind(-1)
            if self.voicing is None:
                breath = (self.breath + 2 * breath).clamp(-8, 6).exp()
            else:
                breath = (self.breath + F.celu(2 * breath, _LESS_BREATH)).clamp(max=6).exp()
                breath = breath + (-2 * odds).clamp(max=6).exp()
            gain = envelope + shape - (comb_mean + breath).log()
            angle = (outline + delay) @ self.minimum_phase
            if self.version > 1:
                angle = angle + self.dispersion * (_DELAY_PITCH / f0[..., None].clamp(min=_DELAY_PITCH)) ** 2
            spectrum = self._filter(pulses, noise, breath, gain, angle)
            mismatch = matcher.levels(spectrum) - given
            change = lift - across * bends[0] - along * bends[1] + distrust * mismatch
            change = self._held(change[..., None])[..., 0]
            # Whatever its new shape, a frame is as loud as it was given, but for what a blur has cost it.
            loudness = stated + F.leaky_relu(louder.mean(-1, keepdim=True), 0.05).clamp(max=_MAX_LOUDER)
            change = change + loudness - matcher.loudness(given + self._limited(change))
            target = (given + self._limited(change)).minimum(stated + _CEILING - matcher.widths / 2)
            signal = matcher.limit(matcher.match(spectrum, target, self.rounds), stated + _CEILING)
        before = self.mel_spec.margins[0]
        return signal[:, None, before : before + f0.shape[-1] * self.mel_spec.hop_length]

    def _sources(
        self, f0: Tensor, phases: Tensor, given: Tensor, stated: Tensor
    ) -> tuple[Spectrum, Spectrum]:
        matcher, pulses, noise = self.matcher, self._pulses(f0, phases[:, 0]), self._noise(phases[:, 1])
        if self.version == 1:
            return matcher.analyse(pulses), matcher.analyse(noise)
        high = given[..., self._below_bursts : self._in_mel].logsumexp(-1, keepdim=True)
        return matcher.analyse_shaped(pulses, stated), matcher.analyse_shaped(noise, high)

    def _held(self, values: Tensor) -> Tensor:
        """`(batch, frames, bands, n)`. In version 2, the bands above the mel follow its last bin."""
        if self.version == 1:
            return values
        bands = torch.arange(values.shape[2], device=values.device)
        return values.index_select(2, bands.clamp(max=self._in_mel - 1))

    def _limited(self, change: Tensor) -> Tensor:
        return self.reach * (change / self.reach).tanh()

    def _features(
        self,
        level: Tensor,
        given: Tensor,
        envelope: Tensor,
        outline: Tensor,
        ripple: Tensor,
        bends: tuple[Tensor, Tensor],
        f0: Tensor,
        voiced: Tensor,
    ) -> Tensor:
        hertz, pitch = self.matcher.hertz, f0[..., None]
        columns = [
            level,
            (envelope - envelope.mean(-1, keepdim=True)) / 2,
            given - envelope,
            envelope - outline,
            ripple,
            *(2 * bend for bend in bends),
            *(_roughness(bend) for bend in bends),
            torch.log1p(hertz / 500) - 2,
            (hertz / self.mel_spec.f_max - 0.9).clamp(0, 1) * 4,
            voiced,
            voiced * torch.log2(pitch.clamp(min=1) / 220),
        ]
        return torch.stack([column.expand_as(given) for column in columns], dim=-1)

    def _filter(
        self, pulses: Spectrum, noise: Spectrum, breath: Tensor, gain: Tensor, angle: Tensor
    ) -> Spectrum:
        breath, gain = breath @ self.matcher.spread, (gain.clamp(max=12) @ self.matcher.spread).exp()
        real, imaginary = (
            torch.addcmul(one, breath, other) for one, other in zip(pulses, noise, strict=True)
        )
        cosine, sine = gain * angle.cos(), gain * angle.sin()
        return real * cosine - imaginary * sine, real * sine + imaginary * cosine

    def _smooth(self, amplitudes: Tensor, f0: Tensor) -> Tensor:
        """Means of `(batch, frames, bands)` over `f0` and over twice that to each side, in a new axis -2.

        The first hides the ripple of that pitch's harmonics, the second that of a mel sung higher.
        """
        octaves = torch.log2(f0.where(f0 > 0, 220.0) / _NARROWEST_HERTZ).clamp(0, _WIDTHS - 2)
        octaves = torch.stack([octaves, octaves + 1], dim=-1)[..., None]
        shares = (1 - (octaves - torch.arange(_WIDTHS, device=f0.device)).abs()).clamp(min=0)
        return shares @ (amplitudes @ self.smoothing).unflatten(-1, (_WIDTHS, -1))

    def _glide(self, f0: Tensor) -> tuple[Tensor, Tensor]:
        """The cycles a sample at each frame's start and end. Beside an unvoiced frame the pitch is held."""
        start = f0 / self.mel_spec.sample_rate
        end = torch.cat([start[:, 1:], start[:, -1:]], dim=1)
        return start.where(start > 0, end), end.where(end > 0, start)

    def _pulses(self, f0: Tensor, phase: Tensor) -> Tensor:
        """A band-limited pulse train with no offset and the power of unit noise, held through the margins."""
        hop, (before, after) = self.mel_spec.hop_length, self._margins
        samples = torch.arange(hop, dtype=torch.float32, device=f0.device)
        start, end = (step[..., None] for step in self._glide(f0))
        voiced = (f0[..., None] > 0).float()
        share = samples / hop
        gate = (voiced + share * (torch.cat([voiced[:, 1:], voiced[:, -1:]], dim=1) - voiced)).flatten(1)
        step = (start + share * (end - start)).flatten(1)
        cycles = (phase[..., None] + samples * (start + share / 2 * (end - start))).flatten(1)
        earlier, later = torch.arange(-before, 0, device=f0.device), torch.arange(after, device=f0.device) + 1
        cycles = torch.cat(
            [cycles[:, :1] + earlier * step[:, :1], cycles, cycles[:, -1:] + later * step[:, -1:]], 1
        )
        gate, step = (
            torch.cat([x[:, :1].expand(-1, before), x, x[:, -1:].expand(-1, after)], 1) for x in (gate, step)
        )
        step, offset = step.clamp(1e-4, 0.25), cycles - cycles.round()
        band = 1 - 2 * step  # the window widens the band, so it ends a harmonic early and nothing aliases
        pulses = band * torch.sinc(band * offset / step) * torch.cos(math.pi * offset).square() - step
        return gate * pulses / step.sqrt()

    def _noise(self, places: Tensor) -> Tensor:
        """White noise: a run of the table for each frame, with the first and last lengthened."""
        hop, (before, after) = self.mel_spec.hop_length, self._margins
        starts = (places * _NOISE_SAMPLES).long()
        run = torch.arange(-before, hop + after, device=places.device)
        body = (starts[..., None] + run[before : before + hop]).flatten(1)
        index = torch.cat([starts[:, :1] + run[:before], body, starts[:, -1:] + run[before + hop :]], dim=1)
        return self.noise[(index + _NOISE_SAMPLES) % _NOISE_SAMPLES]

    @property
    def _margins(self) -> tuple[int, int]:
        """How far the first and last frames reach past the output, in samples."""
        before = self.mel_spec.margins[0]
        return before, self.mel_spec.n_fft - self.mel_spec.hop_length - before


class _Layer(nn.Module):
    """A residual convolution, gated by the mean of the whole frame, since blur shows in all bands at once."""

    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(channels, channels, 3, padding=(1, dilation), dilation=(1, dilation))
        self.summary = nn.Conv2d(channels, 2 * channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        active = F.silu(x)
        scale, shift = self.summary(active.mean(-1, keepdim=True)).chunk(2, dim=1)
        return torch.addcmul(x + shift, self.convolution(active), 1 + scale)


def _bend(levels: Tensor, dim: int) -> Tensor:
    """The second difference along `dim`. A blur adds a multiple of it, so subtracting one sharpens."""
    padded = torch.cat([levels.narrow(dim, 0, 1), levels, levels.narrow(dim, -1, 1)], dim)
    return padded.diff(n=2, dim=dim)


def _roughness(bend: Tensor) -> Tensor:
    """How jagged the frames nearby are, `(batch, frames, 1)`, which tells a sharp mel from a blurred one."""
    by_frame = (bend.abs() + 0.02).log().mean(-1)[:, None] + 2
    return 2 * F.avg_pool1d(by_frame, 9, stride=1, padding=4, count_include_pad=False).mT


def _smoothing(hertz: Tensor) -> Tensor:
    """Triangular means over the bands, of every width side by side: `(bands, widths * bands)`."""
    spacing = torch.gradient(hertz)[0].clamp(min=1)
    widths = (_NARROWEST_HERTZ * 2 ** torch.arange(_WIDTHS))[:, None].maximum(2 * spacing)
    weights = (1 - (hertz[:, None, None] - hertz).abs() / widths).clamp(min=0) * spacing[:, None, None]
    return (weights / weights.sum(0)).flatten(1)


def _minimum_phase(matcher: MelMatcher) -> Tensor:
    """From a filter's levels to its angles, `(bands, frequencies)`. A vocal tract's is minimum phase."""
    size = matcher.spec.n_fft
    cepstrum = torch.fft.irfft(matcher.spread, size)[:, : (size + 1) // 2]
    return 2 * torch.fft.rfft(cepstrum, size).imag.contiguous()
