"""HiFi-GAN driven by a neural source-filter excitation, with the layer names of openvpi's checkpoints."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_vocal.audio import MelSpec
from lightning_vocal.errors import UsageError
from lightning_vocal.vocoder.generators.base import Generator, accumulate_phase, full_precision
from lightning_vocal.vocoder.layers import WeightNormed, in_tiles

_SLOPE = 0.1
_HARMONICS = 9
_SINE_LEVEL = 0.1
_VOICED_NOISE, _UNVOICED_NOISE = 0.003, _SINE_LEVEL / 3
_MINI_STAGE = 1  # the mini source joins after this upsampling, at that stage's rate


class NSFHiFiGAN(Generator):
    """The singing community's vocoder. The defaults are its 44.1 kHz, 128-bin, hop-512 model.

    Args:
        mel_spec: The input's specification.
        source: "standard" adds nine harmonics and noise to every stage; "mini" adds one sine to the second.
        channels: The width before the first upsampling; each one halves it.
        upsample_rates: Their product is the hop.
        upsample_kernels: One kernel size for each rate.
        block_type: HiFi-GAN's residual block 1 (two convolutions for each dilation) or 2 (one).
        block_kernels: Each stage averages one residual block of each kernel size.
        block_dilations: The dilations within each of those blocks.
        hidden_noise: The deviation of noise added after the first convolution.
        pitch_controllable: Records that the weights were trained to follow an f0 that differs from the
            mel's (openvpi's `pc_aug`). The network is the same; `vocode` then transposes the f0 alone.
    """

    continuous_f0 = True

    def __init__(
        self,
        mel_spec: MelSpec | None = None,
        *,
        source: Literal["standard", "mini"] = "standard",
        channels: int = 512,
        upsample_rates: Sequence[int] = (8, 8, 2, 2, 2),
        upsample_kernels: Sequence[int] = (16, 16, 4, 4, 4),
        block_type: Literal[1, 2] = 1,
        block_kernels: Sequence[int] = (3, 7, 11),
        block_dilations: Sequence[Sequence[int]] = ((1, 3, 5), (1, 3, 5), (1, 3, 5)),
        hidden_noise: float = 0.0,
        pitch_controllable: bool = False,
    ) -> None:
        super().__init__(
            mel_spec,
            source=source,
            channels=channels,
            upsample_rates=list(upsample_rates),
            upsample_kernels=list(upsample_kernels),
            block_type=block_type,
            block_kernels=list(block_kernels),
            block_dilations=[list(dilations) for dilations in block_dilations],
            hidden_noise=hidden_noise,
            pitch_controllable=pitch_controllable,
        )
        self._check_arguments()
        self.mini, self.hidden_noise = source == "mini", hidden_noise
        self.source_hop = math.prod(upsample_rates[: _MINI_STAGE + 1] if self.mini else upsample_rates)
        self.source_rate = self.mel_spec.sample_rate * self.source_hop / self.mel_spec.hop_length
        widths = [channels >> stage for stage in range(1, len(upsample_rates) + 1)]

        self.conv_pre = _conv(self.mel_spec.n_mels, channels, 7)
        self.ups = nn.ModuleList(
            WeightNormed(nn.ConvTranspose1d(inputs, outputs, kernel, rate, padding=(kernel - rate) // 2))
            for inputs, outputs, kernel, rate in zip(
                [channels, *widths[:-1]], widths, upsample_kernels, upsample_rates, strict=True
            )
        )
        self.resblocks = nn.ModuleList(
            (_Block1 if block_type == 1 else _Block2)(width, kernel, dilations)
            for width in widths
            for kernel, dilations in zip(block_kernels, block_dilations, strict=True)
        )
        self.conv_post = _conv(widths[-1], 1, 7)
        if self.mini:
            self.source_conv = nn.Conv1d(1, widths[_MINI_STAGE], 1)
            nn.init.normal_(self.source_conv.weight, std=0.01)
        else:
            self.m_source = nn.ModuleDict({"l_linear": nn.Linear(_HARMONICS, 1)})
            strides = [math.prod(upsample_rates[stage + 1 :]) for stage in range(len(widths))]
            self.noise_convs = nn.ModuleList(
                nn.Conv1d(1, width, 2 * stride if stride > 1 else 1, stride, padding=stride // 2)
                for width, stride in zip(widths, strides, strict=True)
            )
        self.block_reach = max(
            kernel // 2 * (sum(dilations) + len(dilations))
            for kernel, dilations in zip(block_kernels, block_dilations, strict=True)
        )
        self.context_frames = self._reach()

    def phases(self, f0: Tensor) -> Tensor:
        end_of_frame = f0.new_full((1,), self.source_hop)
        phase = accumulate_phase(self._cycles(f0, end_of_frame)[..., 0])[:, None]
        if self.mini:
            return phase
        phases = phase * torch.arange(1, _HARMONICS + 1, device=f0.device)[:, None]
        if self.stochastic:
            phases[:, 1:] += torch.rand_like(phases[:, 1:, :1])
        return phases.frac()

    def render(self, mel: Tensor, f0: Tensor, phases: Tensor) -> Tensor:
        dtype = next(self.conv_post.parameters()).dtype
        source = self._source(f0, phases, dtype)
        x = self.conv_pre(mel)
        if self.stochastic and self.hidden_noise:
            x = x + self.hidden_noise * torch.randn_like(x)
        for stage, upsample in enumerate(self.ups):
            x = upsample(F.leaky_relu(x, _SLOPE))
            if not self.mini:
                x = x + self.noise_convs[stage](source)
            elif stage == _MINI_STAGE:
                x = x + self.source_conv(source)
            x = in_tiles(partial(self._blocks, stage), x, self.block_reach)
        with full_precision(x):  # a waveform rounded to 16 bits has a floor of noise
            return torch.tanh(self.conv_post(F.leaky_relu(x).to(dtype)).float())

    def _blocks(self, stage: int, x: Tensor) -> Tensor:
        """The mean of a stage's residual blocks."""
        count = len(self.resblocks) // len(self.ups)
        first, *others = (self.resblocks[stage * count + block](x) for block in range(count))
        return sum(others, first) / count

    def _cycles(self, f0: Tensor, samples: Tensor) -> Tensor:
        """The cycles from each frame's start to each of `samples`: `(batch, frames, len(samples))`."""
        step = f0[..., None] / self.source_rate
        if not self.mini:
            return step * samples
        glide = step.diff(dim=1, append=step[:, -1:])
        return step * samples + 0.5 * glide * samples * (samples - 1) / self.source_hop

    def _source(self, f0: Tensor, phases: Tensor, dtype: torch.dtype) -> Tensor:
        """The excitation, `(batch, 1, frames * source_hop)`."""
        cycles = self._cycles(f0, torch.arange(1, self.source_hop + 1, device=f0.device))[:, None]
        harmonics = torch.arange(1, phases.shape[1] + 1, device=f0.device)[:, None, None]
        sines = torch.sin(2 * math.pi * (phases[..., None] + harmonics * cycles))
        if self.mini:
            return sines.flatten(2).to(dtype)
        voiced = f0[:, None, :, None] > 0
        sines = _SINE_LEVEL * voiced * sines
        if self.stochastic:
            sines += torch.where(voiced, _VOICED_NOISE, _UNVOICED_NOISE) * torch.randn_like(sines)
        with full_precision(f0):
            return torch.tanh(self.m_source["l_linear"](sines.flatten(2).mT.to(dtype))).mT

    def _reach(self) -> int:
        """An upper bound on the receptive field to one side, in frames."""
        a = self.arguments
        frames, samples_per_frame = 3.0, 1  # the first convolution reaches further than the source does
        for rate, kernel in zip(a["upsample_rates"], a["upsample_kernels"], strict=True):
            samples_per_frame *= rate
            frames += (kernel + self.block_reach) / samples_per_frame
        return math.ceil(frames + 3 / samples_per_frame)

    def _check_arguments(self) -> None:
        a, hop = self.arguments, self.mel_spec.hop_length
        rates, kernels = a["upsample_rates"], a["upsample_kernels"]
        rules = {
            f"source must be 'standard' or 'mini', not {a['source']!r}": a["source"] in ("standard", "mini"),
            f"block_type must be 1 or 2, not {a['block_type']!r}": a["block_type"] in (1, 2),
            f"upsample_rates {rates} multiply to {math.prod(rates)}, but the mel's hop_length is {hop}": (
                math.prod(rates) == hop
            ),
            f"upsample_kernels {kernels} must each exceed their rate in {rates} by 0, 2, 4, ...": (
                len(kernels) == len(rates)
                and all(k >= r and (k - r) % 2 == 0 for k, r in zip(kernels, rates, strict=True))
            ),
            f"{a['channels']} channels cannot be halved {len(rates)} times": a["channels"] >> len(rates) > 0,
            f"block_kernels {a['block_kernels']} must be odd, with one list of block_dilations each": (
                0 < len(a["block_kernels"]) == len(a["block_dilations"])
                and all(kernel % 2 for kernel in a["block_kernels"])
            ),
            "the mini source needs at least two upsample_rates": a["source"] != "mini" or len(rates) > 1,
            f"the standard source needs the last of upsample_rates {rates} to be even": (
                a["source"] == "mini" or len(rates) < 2 or rates[-1] % 2 == 0
            ),
        }
        for rule, holds in rules.items():
            if not holds:
                raise UsageError(f"NSFHiFiGAN: {rule}.")


class _Block1(nn.Module):
    def __init__(self, channels: int, kernel: int, dilations: Sequence[int]) -> None:
        super().__init__()
        self.convs1 = nn.ModuleList(_conv(channels, channels, kernel, dilation) for dilation in dilations)
        self.convs2 = nn.ModuleList(_conv(channels, channels, kernel) for _ in dilations)

    def forward(self, x: Tensor) -> Tensor:
        for dilated, plain in zip(self.convs1, self.convs2, strict=True):
            x = x + plain(F.leaky_relu(dilated(F.leaky_relu(x, _SLOPE)), _SLOPE))
        return x


class _Block2(nn.Module):
    def __init__(self, channels: int, kernel: int, dilations: Sequence[int]) -> None:
        super().__init__()
        self.convs = nn.ModuleList(_conv(channels, channels, kernel, dilation) for dilation in dilations)

    def forward(self, x: Tensor) -> Tensor:
        for dilated in self.convs:
            x = x + dilated(F.leaky_relu(x, _SLOPE))
        return x


def _conv(inputs: int, outputs: int, kernel: int, dilation: int = 1) -> nn.Module:
    return WeightNormed(nn.Conv1d(inputs, outputs, kernel, dilation=dilation, padding=kernel // 2 * dilation))
