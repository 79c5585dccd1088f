"""A user's own generator vocodes in chunks, exports, and opens again."""

import pytest
import torch

from lightning_vocal import UsageError
from lightning_vocal.audio import MelSpec
from lightning_vocal.vocoder import Generator, HarmonicNoise, export_vocoder, load_vocoder

SPEC = MelSpec(16000, 512, 512, 128, 20, f_max=8000)


class Wider(HarmonicNoise):
    pass


class Louder(HarmonicNoise):
    def __init__(self, gain=1.0):
        super().__init__(SPEC, channels=4)
        self.gain = gain

    def render(self, mel, f0, phases):
        return self.gain * super().render(mel, f0, phases)


class Upsampler(Generator):
    def __init__(self, mel_spec=None, kernel=3):
        super().__init__(mel_spec, kernel=kernel)
        self.layer = torch.nn.Conv1d(self.mel_spec.n_mels, self.mel_spec.hop_length, kernel, padding="same")
        self.context_frames = kernel // 2

    def render(self, mel, f0, phases):
        return self.layer(mel).mT.flatten(1)[:, None]


@pytest.mark.parametrize(
    "build", [lambda: Wider(SPEC, channels=5), lambda: Louder(3), lambda: Upsampler(SPEC, 5)]
)
def test_a_subclass_opens_again_with_its_arguments(build):
    generator, mel, f0 = build(), torch.randn(1, 20, 30) - 5, torch.full((1, 30), 200.0)
    export_vocoder(generator, "mine.safetensors")
    with pytest.raises(UsageError, match=r"architectures=\["):
        load_vocoder("mine.safetensors")
    opened = load_vocoder("mine.safetensors", architectures=[Wider, Louder, Upsampler])
    generator.stochastic = opened.stochastic = False
    assert type(opened) is type(generator)
    torch.testing.assert_close(opened.vocode(mel, f0, chunk_frames=7), generator(mel, f0), rtol=0, atol=1e-5)
