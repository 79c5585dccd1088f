"""Kaldi's log mel filter bank, as WeSpeaker's models were trained on it."""

import torch
from torch import Tensor

from lightning_vocal.inference.windows import SAMPLE_RATE

BINS = 80
FRAME_SIZE = 400
FRAME_STEP = 160
_FFT_SIZE = 512


def mel_filters() -> Tensor:
    """`(257, 80)`: triangles on Kaldi's mel scale, from 20 Hz to 8 kHz."""
    hertz = torch.fft.rfftfreq(_FFT_SIZE, 1 / SAMPLE_RATE, dtype=torch.float64)
    mels, (low, high) = torch.log1p(hertz / 700), torch.log1p(hertz.new_tensor([20, SAMPLE_RATE / 2]) / 700)
    width = (high - low) / (BINS + 1)
    centres = low + width * torch.arange(1, BINS + 1)
    return (1 - (mels[:, None] - centres).abs() / width).clamp_min(0).float()


def filter_bank(audio: Tensor, filters: Tensor) -> Tensor:
    """`(..., samples)` to `(..., frames, 80)`, less the mean over time."""
    frames = (audio * 32768).unfold(-1, FRAME_SIZE, FRAME_STEP)
    frames = frames - frames.mean(-1, keepdim=True)
    frames = frames - 0.97 * torch.cat([frames[..., :1], frames[..., :-1]], -1)
    frames *= torch.hamming_window(FRAME_SIZE, periodic=False, dtype=audio.dtype, device=audio.device)
    spectrum = torch.fft.rfft(frames, _FFT_SIZE)
    power = spectrum.real.square() + spectrum.imag.square()
    log_mel = (power @ filters).clamp_min(torch.finfo(torch.float32).eps).log()
    return log_mel - log_mel.mean(-2, keepdim=True)
