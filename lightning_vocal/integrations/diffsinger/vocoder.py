"""Any of our vocoders, behind DiffSinger's interface."""

import math
from dataclasses import asdict

import numpy as np
import torch
from basics.base_vocoder import BaseVocoder
from modules.vocoders.registry import register_vocoder
from torch import Tensor
from utils.hparams import hparams

from lightning_vocal.audio import MelSpec
from lightning_vocal.errors import UsageError
from lightning_vocal.vocoder import load_vocoder

_THEIR_KEYS = {
    "sample_rate": "audio_sample_rate",
    "n_fft": "fft_size",
    "win_length": "win_size",
    "hop_length": "hop_size",
    "n_mels": "audio_num_mel_bins",
    "f_min": "fmin",
    "f_max": "fmax",
}
_NATS = {"e": 1.0, "10": math.log(10)}


def configured_mel() -> MelSpec:
    """The mel that DiffSinger's config describes, as a natural logarithm."""
    return MelSpec(**{ours: hparams[theirs] for ours, theirs in _THEIR_KEYS.items()}, padding="window")


@register_vocoder
class Vocoder(BaseVocoder):
    """DiffSinger's `vocoder`, for a `vocoder_ckpt` that is anything that `load_vocoder` opens.

    Raises:
        UsageError: The vocoder was trained on another mel than the config's. The message names the field.
    """

    def __init__(self) -> None:
        with torch.random.fork_rng(devices=()):  # building a network draws its first weights
            self.generator = load_vocoder(hparams["vocoder_ckpt"])
        ours, theirs = self.generator.mel_spec, configured_mel()
        harmless = ("log_base", "padding") if ours.margins == theirs.margins else ("log_base",)
        for field, value in asdict(theirs).items():
            if getattr(ours, field) != value and field not in harmless:
                raise UsageError(
                    f"The mel of {hparams['vocoder_ckpt']} has {field} {getattr(ours, field)!r}, but "
                    f"DiffSinger's {_THEIR_KEYS.get(field, field)} is {value!r}."
                )
        self._scale = _NATS[str(hparams.get("mel_base", 10))] / _NATS[str(ours.log_base)]

    def to_device(self, device: torch.device | str) -> None:
        self.generator.to(device)

    def get_device(self) -> torch.device:
        return next(self.generator.parameters()).device

    def spec2wav_torch(self, mel: Tensor, f0: Tensor) -> Tensor:
        """Map `(1, frames, bins)` and `(1, frames)` in Hz to `(samples,)`."""
        audio = self.generator.vocode(mel.mT * self._scale, f0).flatten()
        return audio.clamp(-1, 1)  # DiffSinger saves 16-bit samples, and lets larger ones wrap around

    def spec2wav(self, mel: np.ndarray, f0: np.ndarray) -> np.ndarray:
        """Map `(frames, bins)` and `(frames,)` in Hz to `(samples,)`."""
        return self.spec2wav_torch(torch.tensor(mel).float()[None], torch.tensor(f0)[None]).numpy()
