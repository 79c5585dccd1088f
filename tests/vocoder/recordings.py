"""Small recordings whose pitch and position can be read off any crop."""

from pathlib import Path

import numpy as np
import soundfile

from lightning_vocal.audio import MelSpec

SPEC = MelSpec(16000, 512, 512, 128, 20, 40, 8000)


def write_tone(path, hertz, seconds=1.0, rate=16000, channels=1, octaves=0.0):
    """A sine at half of full scale, which glides up by `octaves` a second."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    frequency = hertz * 2 ** (octaves * np.arange(round(seconds * rate)) / rate)
    audio = 0.5 * np.sin(2 * np.pi * frequency.cumsum() / rate)
    soundfile.write(path, np.tile(audio[:, None], channels), rate)


def write_tones(folder, count=6, seconds=1.0):
    """Recording `i` is at 200 + 20 i Hz."""
    for index in range(count):
        write_tone(f"{folder}/{index}.wav", 200 + 20 * index, seconds)
    return folder
