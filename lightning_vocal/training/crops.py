"""Training crops and validation clips, read from disk when they are asked for."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from lightning_vocal.audio import MelSpec, load_excerpt
from lightning_vocal.training.pitch_cache import Entry
from lightning_vocal.training.split import Span


@dataclass(frozen=True)
class Augmentation:
    """How likely each change to a crop is, and the range that its size is drawn from."""

    gain_prob: float
    gain_db: tuple[float, float]
    pitch_shift_prob: float
    pitch_shift_semitones: tuple[float, float]

    def reading_rate(self, sample_rate: int, random: np.random.Generator) -> int:
        """Audio that is read at this rate and played at `sample_rate` is shifted in pitch."""
        if random.random() >= self.pitch_shift_prob:
            return sample_rate
        rate = sample_rate / 2 ** (random.uniform(*self.pitch_shift_semitones) / 12)
        return 50 * round(rate / 50)  # a round rate often meets the file's samples, so reads stay short

    def gain(self, audio: Tensor, random: np.random.Generator) -> float:
        """A factor that never raises `audio` past full scale, which a generator cannot follow."""
        if random.random() >= self.gain_prob:
            return 1.0
        headroom = 1 / max(audio.abs().max().item(), 1e-6)
        return min(10 ** (random.uniform(*self.gain_db) / 20), max(1.0, headroom))


class Crops(Dataset[dict[str, Tensor]]):
    """An endless sequence of crops, each of which follows from the seed and its position alone.

    Every span is divided into slots of about a crop's length. A lap visits each slot once, in shuffled
    order, and starts a crop somewhere in it.
    """

    def __init__(
        self, spans: list[Span], mel_spec: MelSpec, frames: int, augmentation: Augmentation, seed: int
    ) -> None:
        self.spans, self.mel_spec, self.frames = spans, mel_spec, frames
        self.augmentation, self.seed = augmentation, seed
        self.first_slots = np.cumsum([0, *(math.ceil(span.frames / frames) for span in spans)])
        self.slots = int(self.first_slots[-1])

    def __getitem__(self, position: int) -> dict[str, Tensor]:
        lap, turn = divmod(position, self.slots)
        slot = _shuffled(self.slots, self.seed, lap)[turn]
        index = np.searchsorted(self.first_slots, slot, side="right") - 1
        span, (first_slot, next_slot) = self.spans[index], self.first_slots[index : index + 2]
        random = np.random.default_rng([self.seed, lap, 1 + turn])
        place = (slot - first_slot + random.random()) / (next_slot - first_slot)

        entry, hop = span.entry.refreshed(), self.mel_spec.hop_length
        rate = self.augmentation.reading_rate(self.mel_spec.sample_rate, random)
        speed = self.mel_spec.sample_rate / rate
        samples, end = self.frames * hop, int(span.stop * hop / speed)
        start = int(place * max(0, end - samples))
        if entry.mel_distance is not None:  # a given mel has only whole frames
            start = round(start / hop) * hop

        # With the audio around it, a crop's mel is a slice of the recording's, as it will be in synthesis.
        context = math.ceil(max(self.mel_spec.n_fft / 2, *self.mel_spec.margins) / hop)
        first = start - context * hop
        audio = load_excerpt(entry.audio, rate, first, samples + 2 * context * hop)
        audio[end - first :] = 0  # what follows may be held out
        audio *= (gain := self.augmentation.gain(audio, random))
        mel = self.mel_spec(audio)[:, context:-context]
        if entry.mel_distance is not None:
            given = entry.given_mel(start // hop, min(span.stop, start // hop + self.frames))
            mel[:, : given.shape[1]] = _louder(given, gain, self.mel_spec)
        times = (start / hop + torch.arange(self.frames, dtype=torch.float64)) * speed
        return {
            "audio": audio[context * hop : -context * hop],
            "mel": mel,
            "f0": _pitch_at(entry, times) * speed * (times < span.stop),
        }


def _louder(mel: Tensor, gain: float, spec: MelSpec) -> Tensor:
    """The mel of the same audio times `gain`. What lay at the floor has no known level, and stays there."""
    if gain == 1:
        return mel
    log = math.log if spec.log_base == "e" else math.log10
    floor = log(spec.floor)
    return (mel + spec.power * log(gain)).clamp(min=floor).where(mel > floor + 1e-4, mel)


@lru_cache(maxsize=2)
def _shuffled(slots: int, seed: int, lap: int) -> np.ndarray:
    return np.random.default_rng([seed, lap, 0]).permutation(slots)


def _pitch_at(entry: Entry, times: Tensor) -> Tensor:
    """The f0 at fractional frames: between two voiced ones a straight line, elsewhere the nearer one's."""
    first = int(times[0])
    f0 = entry.pitch(first, int(times[-1]) + 2)
    before, after, weight = f0[times.long() - first], f0[times.long() - first + 1], times.frac().float()
    return torch.lerp(before, after, torch.where((before > 0) & (after > 0), weight, weight.round()))


class Clips(Dataset[dict[str, Any]]):
    """Held-out clips, whole and unchanged."""

    def __init__(self, spans: list[Span], mel_spec: MelSpec, min_frames: int) -> None:
        self.spans, self.mel_spec, self.min_frames = spans, mel_spec, min_frames

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, index: int) -> dict[str, Any]:
        span, hop = self.spans[index], self.mel_spec.hop_length
        entry = span.entry.refreshed()
        audio = load_excerpt(entry.audio, self.mel_spec.sample_rate, span.start * hop, span.frames * hop)
        mel = self.mel_spec(audio) if entry.mel_distance is None else entry.given_mel(span.start, span.stop)
        f0 = entry.pitch(span.start, span.stop)
        return {"audio": audio, "mel": mel, "f0": f0, "name": span.name, "frames": span.frames}

    def collate(self, clips: list[dict[str, Any]]) -> dict[str, Any]:
        """Pad with silence to the longest clip, and to a crop, the least that a network must take."""
        frames = max(self.min_frames, *(clip["frames"] for clip in clips))
        return default_collate([self._pad(clip, frames - clip["frames"]) for clip in clips])

    def _pad(self, clip: dict[str, Any], frames: int) -> dict[str, Any]:
        silence = torch.zeros(frames * self.mel_spec.hop_length)
        return clip | {
            "audio": torch.cat([clip["audio"], silence]),
            "mel": torch.cat([clip["mel"], self.mel_spec(silence)], dim=-1),
            "f0": F.pad(clip["f0"], (0, frames)),
        }
