"""Sliding 10-second windows over a recording."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_vocal.errors import UsageError

SAMPLE_RATE = 16_000
WINDOW_SAMPLES = 160_000
# The Segmenter's frame i is computed from the FRAME_SIZE samples that start at i * FRAME_STEP.
FRAME_STEP = 270
FRAME_SIZE = 991
FRAME_SECONDS = FRAME_STEP / SAMPLE_RATE
MAX_SAMPLES = 60 * SAMPLE_RATE  # of a window given directly; it keeps every offset in a kernel within 32 bits
_GRID = 160  # the sinc filters advance by a divisor of it, so windows on it can share them


def step_samples(step_seconds: float) -> int:
    steps = step_seconds * SAMPLE_RATE / _GRID
    if not (0 < step_seconds <= 10 and math.isclose(steps, round(steps))):
        raise UsageError(f"The step must be a multiple of 0.01 s, from 0.01 to 10, not {step_seconds}.")
    return round(steps) * _GRID


def sliding_windows(audio: Tensor, step_seconds: float, device: torch.device) -> Tensor:
    """The fewest windows that cover every sample, and at least one: a view of a float32 copy on `device`."""
    check_float("audio", audio, "samples")
    step, beyond = step_samples(step_seconds), len(audio) - WINDOW_SAMPLES
    padded = F.pad(audio.detach().to(device, torch.float32), (0, max(-beyond, -beyond % step)))
    return padded.unfold(0, WINDOW_SAMPLES, step)


def window_starts(samples: int, step: int) -> list[int]:
    """Where windows start so that none is padded. The last one ends with the recording.

    Both models normalize over their window, so among zeros a solo is heard as nobody, or as two voices.
    """
    last = max(0, samples - WINDOW_SAMPLES)
    return [*range(0, last, step), last]


def check_float(name: str, x: Tensor, *axes: str) -> None:
    if not isinstance(x, Tensor) or x.ndim != len(axes) or not x.is_floating_point():
        found = f"{x.dtype} of shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        raise UsageError(f"{name} must be a float tensor of shape ({', '.join(axes)}), not {found}.")


def check_recording(audio: Tensor) -> None:
    check_float("audio", audio, "samples")
    if not audio.isfinite().all():
        raise UsageError("The audio holds NaN or infinity.")


def check_length(length: int, least: int, most: int, unit: str) -> None:
    if not least <= length <= most:
        raise UsageError(
            f"A window must have from {least:,} to {most:,} {unit}, not {length:,}. "
            "`slide` takes a recording of any length."
        )
