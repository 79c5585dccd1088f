"""Recordings, mel spectrograms and pitch."""

from lightning_vocal.audio._clip import Clip
from lightning_vocal.audio._io import load_audio
from lightning_vocal.audio._mel import MelSpec
from lightning_vocal.audio._pitch import track_pitch
from lightning_vocal.audio._prompts import WithPrompts

__all__ = ["Clip", "MelSpec", "WithPrompts", "load_audio", "track_pitch"]
