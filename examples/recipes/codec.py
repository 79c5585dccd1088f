"""A neural codec with EnCodec's loss balancer and DAC's clipping. Run it: python examples/recipes/codec.py

The networks are toys, to be replaced by yours.
"""

from functools import partial

import torch
import torch.nn.functional as F
from lightning.pytorch import Trainer
from torch import nn
from torch.utils.data import DataLoader

from lightning_vocal import GANModule

SHARES = {"waveform": 0.1, "spectrum": 0.4, "adversarial": 0.5}  # of the gradient that reaches the decoder
DECAY = 0.9


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Conv1d(1, 8, 16, 16), nn.ConvTranspose1d(8, 1, 16, 16)

    def forward(self, audio):
        latent = self.encoder(audio)
        rounded = (8 * latent.detach()).round() / 8
        return self.decoder(latent + (rounded - latent).detach()), F.mse_loss(latent, rounded)


def networks():
    return Codec(), nn.Sequential(nn.Conv1d(1, 8, 15, 4), nn.LeakyReLU(0.1), nn.Conv1d(8, 1, 3))


def items(count):
    return 0.3 * torch.randn(count, 1, 256)


class BalancedCodec(GANModule):
    def __init__(self, *networks, **options):
        super().__init__(*networks, **options)
        self.register_buffer("norms", torch.zeros(len(SHARES)))  # buffers, so that a checkpoint has them
        self.register_buffer("seen", torch.zeros(()))

    def generate(self, batch):
        return self.generator(batch)

    def discriminator_loss(self, batch, fake):
        return {
            "real": F.relu(1 - self.discriminator(batch)).mean(),
            "fake": F.relu(1 + self.discriminator(fake[0])).mean(),
        }

    def generator_loss(self, batch, fake):
        audio, commitment = fake
        losses = {
            "waveform": F.l1_loss(audio, batch),
            "spectrum": F.l1_loss(torch.fft.rfft(audio).abs(), torch.fft.rfft(batch).abs()),
            "adversarial": F.relu(1 - self.discriminator(audio)).mean(),
        }
        balanced = {"balanced": self.balance(losses, audio)} if self.training else {}
        return losses | balanced | {"commitment": commitment}

    def balance(self, losses, audio):
        """Weight each loss so that its gradient on the audio has its share of a norm of 1."""
        gradients = [torch.autograd.grad(losses[name], audio, retain_graph=True)[0] for name in SHARES]
        norms = torch.stack([gradient.flatten(1).norm(dim=1).mean() for gradient in gradients])
        self.norms.mul_(DECAY).add_(self.trainer.strategy.reduce(norms, reduce_op="mean"))
        self.seen.mul_(DECAY).add_(1)
        means = self.norms / self.seen
        return sum(
            SHARES[name] / (mean + 1e-12) * losses[name] for name, mean in zip(SHARES, means, strict=True)
        )


def build():
    optimizer = partial(torch.optim.Adam, lr=3e-4, betas=(0.5, 0.9))
    return BalancedCodec(
        *networks(),
        generator_optimizer=optimizer,
        discriminator_optimizer=optimizer,
        loss_weights=dict.fromkeys(SHARES, 0),  # logged, and trained through "balanced" alone
        max_grad_norm={"generator": 10, "discriminator": 0.1},
    )


if __name__ == "__main__":
    Trainer(max_epochs=2).fit(build(), DataLoader(items(32), 4), DataLoader(items(4)))
