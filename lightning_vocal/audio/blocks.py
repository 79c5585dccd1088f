"""Analysing a recording frame by frame, with only a block of it in memory."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_vocal.audio.f0 import PitchTracker
from lightning_vocal.audio.mel import MelSpec
from lightning_vocal.audio.pitch import CONTEXT_SECONDS

Read = Callable[[int], Tensor]  # gives the next so many samples, or as many as are left

_PITCH_BLOCK_SECONDS = 40


class Framewise:
    """Gives slices of `analyse(recording)`, where a frame depends on `context` frames to each side.

    No slice may start before the last one. The recording is taken to end in one more frame of zeros.

    Attributes:
        samples: How many have been read.
    """

    def __init__(self, read: Read, hop: int, analyse: Callable[[Tensor], Tensor], context: int) -> None:
        self._read, self._hop, self._analyse, self._context = read, hop, analyse, context
        self.samples, self._held = 0, torch.empty(0)

    def __call__(self, frames: slice) -> Tensor:
        hop = self._hop
        first, end = max(frames.start - self._context, 0), (frames.stop + self._context) * hop
        new = self._read(max(end - self.samples, 0))
        self.samples += len(new)
        self._held = audio = torch.cat([self._held.to(new), new])[first * hop - self.samples :]
        if self.samples < end:
            audio = F.pad(audio, (0, hop - self.samples % hop))
        return self._analyse(audio)[..., frames.start - first : frames.stop - first]

    def whole(self, block: int) -> Tensor:
        """All the frames, `block` of them at a time."""
        parts: list[Tensor] = []
        while not parts or parts[-1].shape[-1] == block:
            parts.append(self(slice(len(parts) * block, (len(parts) + 1) * block)))
        return torch.cat(parts, dim=-1)


def reading(audio: Tensor) -> Read:
    """Read `(samples,)` as a file would be read."""
    done = 0

    def read(samples: int) -> Tensor:
        nonlocal done
        start, done = done, done + samples
        return audio[start:done]

    return read


def stream_pitch(read: Read, spec: MelSpec, tracker: PitchTracker) -> tuple[Tensor, int]:
    """`frame_pitch` of a whole recording, and its number of samples."""
    rate, hop = spec.sample_rate, spec.hop_length

    def analyse(audio: Tensor) -> Tensor:
        # The last sample would start a frame that the recording lacks, which could move its neighbours.
        f0 = tracker(audio[:-1], rate, hop / rate)
        return F.pad(f0, (0, len(audio) // hop - len(f0)))

    pitch = Framewise(read, hop, analyse, math.ceil(CONTEXT_SECONDS * rate / hop))
    return pitch.whole(math.ceil(_PITCH_BLOCK_SECONDS * rate / hop)), pitch.samples
