"""The singer's latent frames, and the decoder that turns them into sound.

A real system learns both, as an audio autoencoder. Here they are written down, so that only the singer needs
training. A frame holds pitch, two formants and the voice's brightness, each of roughly unit size.
"""

import torch
import torch.nn.functional as F
from torch import nn

SAMPLE_RATE = 16000
HOP = 640
FEATURES = 4
PATCH = 5  # frames; a patch lasts one beat of the score
BEAT_SECONDS = PATCH * HOP / SAMPLE_RATE

LOWEST, PITCHES = 57, 13  # MIDI: the octave from A3
FORMANTS = torch.tensor([[800, 1200], [450, 2000], [300, 2400], [450, 800], [330, 700]])  # a e i o u, in Hz

_CENTRE = torch.tensor([63.0, 500.0, 1500.0, 0.0])
_SCALE = torch.tensor([3.0, 200.0, 700.0, 1.0])


def encode(pitch, vowel, brightness):
    """MIDI pitch `(frames,)`, vowel numbers `(frames,)` and a number from -1 to 1 give `(frames, 4)`."""
    return (
        torch.column_stack([pitch, FORMANTS[vowel], torch.full_like(pitch, brightness)]) - _CENTRE
    ) / _SCALE


class Decoder(nn.Module):
    """A sum of harmonics, shaped by the formants: `(frames, 4)` to `(frames × HOP,)`."""

    def __init__(self, harmonics: int = 12):
        super().__init__()
        self.register_buffer("numbers", torch.arange(1.0, harmonics + 1)[:, None])
        self.register_buffer("centre", _CENTRE.clone())
        self.register_buffer("scale", _SCALE.clone())

    def forward(self, latents):
        controls = latents.float().clamp(-3, 3) * self.scale + self.centre
        pitch, first, second, brightness = F.interpolate(controls.T[None], scale_factor=HOP, mode="linear")[0]
        hertz = self.numbers * 440 * 2 ** ((pitch - 69) / 12)
        resonance = sum(1 / (1 + ((hertz - formant) / 120) ** 2) for formant in (first, second))
        gains = (0.3 + resonance) * self.numbers ** (0.4 * brightness - 1.2) * (hertz < SAMPLE_RATE / 2)
        return 0.2 * (gains * torch.sin(2 * torch.pi * (hertz / SAMPLE_RATE).cumsum(-1))).sum(0)
