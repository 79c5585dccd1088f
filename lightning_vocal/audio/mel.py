"""The log-mel spectrogram, and every number that changes it."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_vocal.errors import require

_BLOCK_FRAMES = 2048  # transformed at once: a whole song's spectrum is many times the size of its mel


@dataclass(frozen=True)
class MelSpec:
    """A mel specification. Call it on audio; `dataclasses.asdict` stores it.

    The defaults are those of the DiffSinger community's 44.1 kHz vocoders. The window is a periodic Hann.

    Args:
        sample_rate: The rate of the audio, in Hz.
        n_fft: The size of the Fourier transform, in samples.
        win_length: The length of the window, in samples.
        hop_length: Samples from one frame to the next.
        n_mels: The number of bins.
        f_min: The lower edge of the first bin, in Hz.
        f_max: The upper edge of the last bin, in Hz.
        log_base: The base of the logarithm.
        floor: Smaller values are raised to this before the logarithm.
        padding: "same" centres frame i on the middle of hop i, as HiFi-GAN does; "center" on its first
            sample, as librosa does. "window" is openvpi's: it pads for the window and not for the transform,
            so a frame lies `(n_fft - win_length) / 2` samples later than with "same". All reflect the audio.
        mel_scale: The formula that spaces the bins.
        normalize: Give each filter the same area (librosa's `norm="slaney"`), not the same height.
        power: 1 filters the magnitude, 2 the energy.
        epsilon: Added to the energy, under the magnitude's square root: 1e-6 in VITS, 1e-9 in HiFi-GAN.

    Examples:
        >>> MelSpec(hop_length=441)(torch.zeros(2, 44100)).shape
        torch.Size([2, 128, 100])
    """

    sample_rate: int = 44100
    n_fft: int = 2048
    win_length: int = 2048
    hop_length: int = 512
    n_mels: int = 128
    f_min: float = 40.0
    f_max: float = 16000.0
    log_base: Literal["e", 10] = "e"
    floor: float = 1e-5
    padding: Literal["same", "center", "window"] = "same"
    mel_scale: Literal["slaney", "htk"] = "slaney"
    normalize: bool = True
    power: Literal[1, 2] = 1
    epsilon: float = 0.0

    def __post_init__(self) -> None:
        for field in ("sample_rate", "n_fft", "win_length", "hop_length", "n_mels"):
            value = getattr(self, field)
            self._require(field, isinstance(value, int) and value > 0, "a positive integer")
        self._require("win_length", self.win_length <= self.n_fft, f"at most n_fft ({self.n_fft})")
        self._require("hop_length", self.hop_length <= self.n_fft, f"at most n_fft ({self.n_fft})")
        nyquist = self.sample_rate / 2
        self._require("f_max", self.f_max <= nyquist, f"at most half the sample rate ({nyquist:g})")
        self._require("f_min", 0 <= self.f_min < self.f_max, f"from 0 to below f_max ({self.f_max:g})")
        self._require("floor", self.floor > 0, "positive")
        self._require("log_base", self.log_base in ("e", 10), "'e' or 10")
        self._require("padding", self.padding in ("same", "center", "window"), "'same', 'center' or 'window'")
        self._require("win_length", min(self.margins) >= 0, f"at least hop_length ({self.hop_length})")
        self._require("mel_scale", self.mel_scale in ("slaney", "htk"), "'slaney' or 'htk'")
        self._require("power", self.power in (1, 2), "1 or 2")
        self._require("epsilon", 0 <= self.epsilon < math.inf, "0 or more")

    @property
    def margins(self) -> tuple[int, int]:
        """The samples reflected before and after the audio. Frame i begins at `i * hop_length - before`."""
        overhang = self.n_fft if self.padding == "center" else self.n_fft - self.hop_length
        before = (self.win_length - self.hop_length if self.padding == "window" else overhang) // 2
        return before, overhang - before

    def _require(self, field: str, holds: bool, expected: str) -> None:
        require(f"MelSpec.{field}", getattr(self, field), holds, expected)

    def __call__(self, audio: Tensor) -> Tensor:
        """Map `(..., samples)` to `(..., n_mels, samples // hop_length)`, in float32 even under autocast."""
        frames = audio.shape[-1] // self.hop_length
        shape = (*audio.shape[:-1], self.n_mels, frames)
        if 0 in shape:
            return audio.new_zeros(shape, dtype=torch.float32)
        with torch.autocast(audio.device.type, enabled=False):
            padded = _reflect(audio.float().reshape(-1, audio.shape[-1]), *self.margins)
            step = _BLOCK_FRAMES * self.hop_length
            blocks = [
                self._filter(padded[:, start : start + step - self.hop_length + self.n_fft])
                for start in range(0, frames * self.hop_length, step)
            ]
            mel = torch.cat(blocks, dim=-1)[..., :frames].clamp(min=self.floor)
            return (mel.log() if self.log_base == "e" else mel.log10()).reshape(shape)

    def _filter(self, padded: Tensor) -> Tensor:
        window, filters = _window_and_filters(self, padded.device)
        spectrum = torch.stft(
            padded, self.n_fft, self.hop_length, self.win_length, window, center=False, return_complex=True
        ).abs()
        if self.epsilon:
            spectrum = (spectrum.square() + self.epsilon).sqrt()
        return filters @ (spectrum if self.power == 1 else spectrum.square())

    def filters(self, device: torch.device | str = "cpu") -> Tensor:
        """The triangular filters, `(n_mels, n_fft // 2 + 1)`, in float32."""
        return _window_and_filters(self, torch.device(device))[1].clone()


def _reflect(audio: Tensor, left: int, right: int) -> Tensor:
    """Reflection padding that takes short audio too, and whose gradient is deterministic on CUDA."""
    audio = F.pad(audio, (0, max(0, right + 1 - audio.shape[-1])))
    return torch.cat([audio[:, 1 : left + 1].flip(-1), audio, audio[:, -right - 1 : -1].flip(-1)], dim=-1)


@lru_cache(maxsize=64)
def _window_and_filters(spec: MelSpec, device: torch.device) -> tuple[Tensor, Tensor]:
    """The window, `(win_length,)`, and the triangular filters, `(n_mels, n_fft // 2 + 1)`."""
    with torch.inference_mode(False):  # first built in validation, they must still serve a backward pass
        low, high = (_to_mel(hertz, spec.mel_scale) for hertz in (spec.f_min, spec.f_max))
        step = (high - low) / (spec.n_mels + 1)
        corners = [_to_hertz(low + step * index, spec.mel_scale) for index in range(spec.n_mels + 2)]
        edges = torch.tensor(corners, dtype=torch.float64, device="cpu")[:, None]
        lower, centre, upper = edges[:-2], edges[1:-1], edges[2:]
        hertz = torch.fft.rfftfreq(spec.n_fft, 1 / spec.sample_rate, dtype=torch.float64, device="cpu")
        filters = torch.minimum((hertz - lower) / (centre - lower), (upper - hertz) / (upper - centre))
        filters = filters.clamp(min=0) * (2 / (upper - lower) if spec.normalize else 1)
        window = torch.hann_window(spec.win_length, dtype=torch.float32, device=device)
        return window, filters.float().to(device)


# Slaney's scale is linear up to 1 kHz, which is mel 15, and then takes 27 steps to 6.4 kHz.
_SLANEY_STEP = math.log(6.4) / 27


def _to_mel(hertz: float, scale: str) -> float:
    if scale == "htk":
        return 2595 * math.log10(1 + hertz / 700)
    return hertz * 15 / 1000 if hertz < 1000 else 15 + math.log(hertz / 1000) / _SLANEY_STEP


def _to_hertz(mel: float, scale: str) -> float:
    if scale == "htk":
        return 700 * (10 ** (mel / 2595) - 1)
    return mel * 1000 / 15 if mel < 15 else 1000 * math.exp((mel - 15) * _SLANEY_STEP)
