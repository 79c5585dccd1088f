"""The multi-period (HiFi-GAN) and multi-resolution (UnivNet) discriminators."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_vocal.errors import UsageError
from lightning_vocal.vocoder.layers import WeightNormed


class SingingDiscriminator(nn.Module):
    """Scores a waveform folded at several periods, and its spectrogram at several resolutions.

    Args:
        periods: One sub-discriminator each, in samples. Empty for none.
        period_channels: The width of each of their layers.
        resolutions: One sub-discriminator each, as an FFT size. Empty for none.
        resolution_channels: The width of their layers.
    """

    def __init__(
        self,
        periods: Sequence[int] = (3, 5, 7, 11, 17, 23, 37),
        period_channels: Sequence[int] = (32, 128, 512, 1024, 1024),
        resolutions: Sequence[int] = (512, 1024, 2048),
        resolution_channels: int = 32,
    ) -> None:
        super().__init__()
        if not periods and not resolutions:
            raise UsageError("SingingDiscriminator needs at least one of `periods` and `resolutions`.")
        self.periods = nn.ModuleList(_PeriodDiscriminator(period, period_channels) for period in periods)
        self.resolutions = nn.ModuleList(
            _ResolutionDiscriminator(size, resolution_channels) for size in resolutions
        )

    def forward(self, audio: Tensor) -> list[list[Tensor]]:
        """Map `(batch, 1, samples)` to each sub-discriminator's feature maps, the last being its scores."""
        return [each(audio) for each in (*self.periods, *self.resolutions)]


class _PeriodDiscriminator(nn.Module):
    def __init__(self, period: int, channels: Sequence[int]) -> None:
        super().__init__()
        self.period = period
        strides = [3] * (len(channels) - 1) + [1]
        self.layers = nn.ModuleList(
            WeightNormed(nn.Conv1d(inputs, outputs, 5, stride, padding=2))
            for (inputs, outputs), stride in zip(pairwise((1, *channels)), strides, strict=True)
        )
        self.score = WeightNormed(nn.Conv1d(channels[-1], 1, 3, padding=1))

    def forward(self, audio: Tensor) -> list[Tensor]:
        folded = F.pad(audio, (0, -audio.shape[-1] % self.period)).reshape(len(audio), -1, self.period)
        columns = folded.transpose(1, 2).reshape(len(audio) * self.period, 1, -1)
        return _feature_maps(columns, self.layers, self.score)


class _ResolutionDiscriminator(nn.Module):
    def __init__(self, n_fft: int, channels: int) -> None:
        super().__init__()
        self.n_fft = n_fft
        self.layers = nn.ModuleList(
            [
                WeightNormed(nn.Conv2d(1, channels, (3, 9), (1, 2), padding=(1, 4))),
                WeightNormed(nn.Conv2d(channels, channels, (3, 9), (1, 2), padding=(1, 4))),
                WeightNormed(nn.Conv2d(channels, channels, (3, 9), (1, 2), padding=(1, 4))),
                WeightNormed(nn.Conv2d(channels, channels, 3, padding=1)),
            ]
        )
        self.score = WeightNormed(nn.Conv2d(channels, 1, 3, padding=1))

    def forward(self, audio: Tensor) -> list[Tensor]:
        window = torch.hann_window(self.n_fft, dtype=torch.float32, device=audio.device)
        spectrum = torch.stft(
            audio[:, 0].float(), self.n_fft, window=window, pad_mode="constant", return_complex=True
        )
        # Logarithmic down to noise at about -70 dBFS, or the lowest harmonics would hide the breath.
        image = torch.log1p(100 * spectrum.abs()).transpose(1, 2)[:, None].to(audio.dtype)
        return _feature_maps(image, self.layers, self.score)


def _feature_maps(x: Tensor, layers: nn.ModuleList, score: nn.Module) -> list[Tensor]:
    maps = []
    for layer in layers:
        x = F.leaky_relu(layer(x), 0.1)
        maps.append(x)
    return [*maps, score(x)]
