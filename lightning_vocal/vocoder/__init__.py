"""The singing vocoder: its generators, discriminator, training task and data."""

from lightning_vocal.vocoder._data import SingingData
from lightning_vocal.vocoder._discriminator import SingingDiscriminator
from lightning_vocal.vocoder._generator import Generator
from lightning_vocal.vocoder._harmonic_noise import HarmonicNoise
from lightning_vocal.vocoder._module import SingingVocoder
from lightning_vocal.vocoder._nsf_hifigan import NSFHiFiGAN
from lightning_vocal.vocoder._storage import export_vocoder, load_vocoder

__all__ = [
    "Generator",
    "HarmonicNoise",
    "NSFHiFiGAN",
    "SingingData",
    "SingingDiscriminator",
    "SingingVocoder",
    "export_vocoder",
    "load_vocoder",
]
