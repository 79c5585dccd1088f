"""VITS2's training, with its second discriminator for durations. Run it: python examples/recipes/vits2.py

The networks are toys, to be replaced by yours. The losses, their weights and the updates are the paper's.
"""

from functools import partial

import torch
import torch.nn.functional as F
from lightning.pytorch import Trainer
from torch import nn
from torch.utils.data import DataLoader

from lightning_vocal import GANModule
from lightning_vocal.audio import MelSpec

MEL = MelSpec(16000, 256, 256, 64, 16, f_max=8000)


class Synthesizer(nn.Module):
    """A prior from the text, a posterior from the audio, a decoder and a duration predictor."""

    def __init__(self):
        super().__init__()
        self.text, self.posterior = nn.Embedding(20, 8), nn.Conv1d(16, 8, 1)
        self.decoder, self.duration = nn.ConvTranspose1d(4, 1, 64, 64), nn.Conv1d(8, 1, 3, padding=1)

    def forward(self, batch):
        hidden = self.text(batch["text"]).mT
        mean_p, log_p = F.interpolate(hidden, batch["audio"].shape[-1] // 64).chunk(2, 1)
        mean_q, log_q = (0.1 * self.posterior(MEL(batch["audio"][:, 0]))).chunk(2, 1)
        z = mean_q + torch.randn_like(mean_q) * log_q.exp()
        return {
            "audio": self.decoder(z).tanh(),
            "kl": (log_p - log_q - 0.5 + 0.5 * (z - mean_p) ** 2 * (-2 * log_p).exp()).mean(),
            "hidden": hidden.detach(),
            "log_durations": self.duration(hidden.detach()),
        }


def networks():
    waveform = nn.Sequential(nn.Conv1d(1, 8, 15, 4), nn.LeakyReLU(0.1), nn.Conv1d(8, 1, 3))
    duration = nn.Sequential(nn.Conv1d(9, 8, 1), nn.LeakyReLU(0.1), nn.Conv1d(8, 1, 1))
    return Synthesizer(), nn.ModuleDict({"waveform": waveform, "duration": duration})


def items(count):
    for _ in range(count):
        yield {
            "text": torch.randint(20, (4,)),
            "log_durations": torch.rand(1, 4),
            "audio": 0.1 * torch.randn(1, 1024),
        }


class VITS2(GANModule):
    def generate(self, batch):
        return self.generator(batch)  # any nest of tensors will do

    def scores(self, sung, hidden):
        return {
            "waveform": self.discriminator.waveform(sung["audio"]),
            "duration": self.discriminator.duration(torch.cat([hidden, sung["log_durations"]], 1)),
        }

    def discriminator_loss(self, batch, fake):
        on_real, on_fake = self.scores(batch, fake["hidden"]), self.scores(fake, fake["hidden"])
        return {name: (on_real[name] - 1).square().mean() + on_fake[name].square().mean() for name in on_real}

    def generator_loss(self, batch, fake):
        features = self.discriminator.waveform[:2]
        return {
            "mel": F.l1_loss(MEL(fake["audio"]), MEL(batch["audio"])),
            "kl": fake["kl"],
            "duration_mse": F.mse_loss(fake["log_durations"], batch["log_durations"]),
            "features": F.l1_loss(features(fake["audio"]), features(batch["audio"])),
            **{
                f"adversarial_{name}": (s - 1).square().mean()
                for name, s in self.scores(fake, fake["hidden"]).items()
            },
        }


def build():
    optimizer = partial(torch.optim.AdamW, lr=2e-4, betas=(0.8, 0.99), eps=1e-9)
    decay = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.999875)
    return VITS2(
        *networks(),
        generator_optimizer=optimizer,
        discriminator_optimizer=optimizer,
        generator_scheduler=decay,
        discriminator_scheduler=decay,
        loss_weights={"mel": 45, "features": 2},
        max_grad_norm={"discriminator.duration": 0.5},
    )


if __name__ == "__main__":
    Trainer(max_epochs=2).fit(build(), DataLoader(list(items(32)), 4), DataLoader(list(items(4))))
