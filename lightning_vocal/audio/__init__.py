"""Recordings, mel spectrograms and pitch."""

from lightning_vocal.audio.blocks import Framewise, Read, reading, stream_pitch
from lightning_vocal.audio.clip import Clip
from lightning_vocal.audio.f0 import (
    F0_RANGE,
    PitchTracker,
    Tracker,
    estimate_pitch,
    fill_unvoiced,
    frame_pitch,
)
from lightning_vocal.audio.figure import draw, to_pixels
from lightning_vocal.audio.io import (
    AudioReader,
    audio_writer,
    load_audio,
    load_excerpt,
    resample,
    save_audio,
)
from lightning_vocal.audio.mel import MelSpec
from lightning_vocal.audio.notes import load_notes, score_lyrics, sequence_notes
from lightning_vocal.audio.npz import checked_features, read_npz
from lightning_vocal.audio.periodicity import running
from lightning_vocal.audio.pitch import track_pitch
from lightning_vocal.audio.prompts import WithPrompts
from lightning_vocal.audio.sources import AUDIO_SUFFIXES, Recording, find_recordings
from lightning_vocal.audio.synthetic import sing_phrase

__all__ = [
    "Clip",
    "MelSpec",
    "WithPrompts",
    "estimate_pitch",
    "fill_unvoiced",
    "load_audio",
    "load_notes",
    "save_audio",
    "track_pitch",
]
