"""The multi-period and multi-scale (HiFi-GAN) and multi-resolution (UnivNet) discriminators."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_vocal.errors import UsageError, require, require_choice, require_count
from lightning_vocal.vocoder.layers import WeightNormed

_SLOPE = 0.1
_QUIETEST_RMS = 1e-3  # `normalize_input` leaves what is quieter than -60 dBFS quiet
_SPECTROGRAM_RMS = 0.1  # where it puts the level for the spectrograms, whose logarithm has a knee
_SCORE_GAIN = 4.0  # over the root of the number of features that a score reads
_SCALE_LAYERS = (  # kernel, stride and groups
    (15, 1, 1), (41, 2, 4), (41, 2, 16), (41, 4, 16), (41, 4, 16), (41, 1, 16), (5, 1, 1),
)  # fmt: skip


class SingingDiscriminator(nn.Module):
    """Scores a waveform folded at several periods, at several sample rates, and as several spectrograms.

    For a new one, set `normalize_input` and `initialization="kaiming"`, as the recipes do. With neither,
    its first scores barely depend on audio as quiet as singing, and it stays at chance for a long time.

    Args:
        periods: One sub-discriminator each, in samples. Empty for none.
        period_channels: The width of each of their layers.
        resolutions: One sub-discriminator each, as an FFT size. Empty for none.
        resolution_channels: The width of their layers.
        scales: How many sub-discriminators read the plain waveform, each at half the rate of the last.
        scale_channels: The width of each of their seven layers.
        normalize_input: Bring each item to the same RMS level first. The other losses then set the level.
        initialization: PyTorch's "default", which shrinks the signal in every layer, or "kaiming".
    """

    def __init__(
        self,
        periods: Sequence[int] = (3, 5, 7, 11, 17, 23, 37),
        period_channels: Sequence[int] = (32, 128, 512, 1024, 1024),
        resolutions: Sequence[int] = (512, 1024, 2048),
        resolution_channels: int = 32,
        *,
        scales: int = 0,
        scale_channels: Sequence[int] = (128, 128, 256, 512, 1024, 1024, 1024),
        normalize_input: bool = False,
        initialization: Literal["default", "kaiming"] = "default",
    ) -> None:
        super().__init__()
        if not (periods or resolutions or scales):
            raise UsageError(
                "SingingDiscriminator needs at least one of `periods`, `resolutions` and `scales`."
            )
        require_count("scales", scales, 0)
        require("scale_channels", scale_channels, len(scale_channels) == len(_SCALE_LAYERS), "seven widths")
        require_choice("initialization", initialization, ("default", "kaiming"))
        self.arguments: dict[str, Any] = {  # all that decides what a set of weights computes
            "periods": list(periods),
            "period_channels": list(period_channels),
            "resolutions": list(resolutions),
            "resolution_channels": resolution_channels,
            "scales": scales,
            "scale_channels": list(scale_channels),
            "normalize_input": normalize_input,
        }
        self.normalize_input = normalize_input
        self.periods = nn.ModuleList(_PeriodDiscriminator(period, period_channels) for period in periods)
        self.resolutions = nn.ModuleList(
            _ResolutionDiscriminator(size, resolution_channels) for size in resolutions
        )
        self.scales = nn.ModuleList(_ScaleDiscriminator(index, scale_channels) for index in range(scales))
        if initialization == "kaiming":
            for each in (*self.periods, *self.resolutions, *self.scales):
                _initialize_kaiming(each)

    def forward(self, audio: Tensor) -> list[list[Tensor]]:
        """Map `(batch, 1, samples)` to each sub-discriminator's feature maps, the last being its scores.

        Items never affect each other, and each map's first axis goes through them in order.
        """
        quieter = audio
        if self.normalize_input:
            audio = audio * (audio.float().square().mean(-1, keepdim=True) + _QUIETEST_RMS**2).rsqrt()
            quieter = _SPECTROGRAM_RMS * audio
        return [
            *(each(audio) for each in self.periods),
            *(each(quieter) for each in self.resolutions),
            *(each(audio) for each in self.scales),
        ]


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


class _ScaleDiscriminator(nn.Module):
    """HiFi-GAN's scale discriminator, with weight norm, as spectral norm changes its state in each call."""

    def __init__(self, halvings: int, channels: Sequence[int]) -> None:
        super().__init__()
        self.halvings = halvings
        self.layers = nn.ModuleList(
            WeightNormed(nn.Conv1d(*widths, kernel, stride, kernel // 2, groups=math.gcd(groups, *widths)))
            for widths, (kernel, stride, groups) in zip(pairwise((1, *channels)), _SCALE_LAYERS, strict=True)
        )
        self.score = WeightNormed(nn.Conv1d(channels[-1], 1, 3, padding=1))

    def forward(self, audio: Tensor) -> list[Tensor]:
        for _ in range(self.halvings):
            audio = F.avg_pool1d(audio, 4, stride=2, padding=2)
        return _feature_maps(audio, self.layers, self.score)


class _ResolutionDiscriminator(nn.Module):
    def __init__(self, n_fft: int, channels: int) -> None:
        super().__init__()
        self.n_fft = n_fft
        strided = [nn.Conv2d(inputs, channels, (3, 9), (1, 2), (1, 4)) for inputs in (1, channels, channels)]
        last = nn.Conv2d(channels, channels, 3, padding=1)
        self.layers = nn.ModuleList(map(WeightNormed, [*strided, last]))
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
        x = F.leaky_relu(layer(x), _SLOPE)
        maps.append(x)
    return [*maps, score(x)]


@torch.no_grad()
def _initialize_kaiming(network: Any) -> None:
    """Give each filter the length at which a leaky ReLU's output has the variance of its input.

    The scoring filter is shorter. It reads thousands of positive features, so at that length Adam's first
    steps would all push one way and throw the scores far beyond 0 and 1.
    """
    for layer in (*network.layers, network.score):
        nn.init.kaiming_normal_(layer.weight_v, _SLOPE)
        layer.weight_g.fill_(nn.init.calculate_gain("leaky_relu", _SLOPE))
        layer.bias.zero_()
    network.score.weight_g.clamp_(max=_SCORE_GAIN / math.sqrt(network.score.weight_v.numel()))
