"""The singing vocoder's networks, losses and file formats."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_vocal.vocoder.discriminators import SingingDiscriminator
from lightning_vocal.vocoder.features import warn_of_wrong_scale
from lightning_vocal.vocoder.formats.description import (
    DESCRIPTION_KEY,
    describe,
    require_same_generator,
    require_same_mel,
)
from lightning_vocal.vocoder.formats.discriminator import (
    DISCRIMINATOR_KEY,
    describe_discriminator,
    load_discriminator,
    require_same_discriminator,
)
from lightning_vocal.vocoder.formats.export import check_export, export_checkpoint, export_vocoder
from lightning_vocal.vocoder.formats.package import PackagedVocoder, is_package
from lightning_vocal.vocoder.formats.storage import find_weights, load_vocoder, load_weights_into
from lightning_vocal.vocoder.generators.base import Generator
from lightning_vocal.vocoder.generators.harmonic_noise import HarmonicNoise
from lightning_vocal.vocoder.generators.nsf_hifigan import NSFHiFiGAN
from lightning_vocal.vocoder.generators.source_filter import SourceFilter
from lightning_vocal.vocoder.layers import shared_weights
from lightning_vocal.vocoder.losses import feature_matching, least_squares, multi_resolution_stft
from lightning_vocal.vocoder.resynthesis import vocode_file
from lightning_vocal.vocoder.transpose import transpose_mel

if TYPE_CHECKING:
    from lightning_vocal.training import SingingData, SingingVocoder

__all__ = [
    "Generator",
    "HarmonicNoise",
    "NSFHiFiGAN",
    "SingingData",
    "SingingDiscriminator",
    "SingingVocoder",
    "SourceFilter",
    "export_vocoder",
    "load_vocoder",
    "vocode_file",
]


def __getattr__(name: str) -> Any:
    """Import SingingData and SingingVocoder on first use, since they need Lightning."""
    if name not in ("SingingData", "SingingVocoder"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("lightning_vocal.training"), name)
