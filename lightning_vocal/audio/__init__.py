"""Recordings, mel spectrograms and pitch."""

from lightning_vocal.audio._clip import Clip

__all__ = ["Clip"]
