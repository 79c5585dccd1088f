"""StyleGAN2's lazy R1 penalty on the discriminator. Run it: python examples/recipes/lazy_r1.py

The networks are toys, to be replaced by yours.
"""

from functools import partial

import torch
import torch.nn.functional as F
from lightning.pytorch import Trainer
from torch import nn
from torch.utils.data import DataLoader

from lightning_vocal import GANModule

GAMMA, EVERY = 10.0, 4


def networks():
    generator = nn.Sequential(nn.Conv1d(1, 8, 9, padding=4), nn.Tanh(), nn.Conv1d(8, 1, 9, padding=4))
    return generator, nn.Sequential(nn.Conv1d(1, 8, 15, 4), nn.Tanh(), nn.Conv1d(8, 1, 3))


def items(count):
    return 0.3 * torch.randn(count, 1, 256)


class LazyR1(GANModule):
    def generate(self, batch):
        return self.generator(torch.randn_like(batch))

    def discriminator_loss(self, batch, fake):
        due = self.global_step % EVERY == 0
        real = batch.detach().requires_grad_(due)
        scores = self.discriminator(real)
        losses = {"real": F.softplus(-scores).mean(), "fake": F.softplus(self.discriminator(fake)).mean()}
        if due:
            (slope,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
            losses["r1"] = slope.square().flatten(1).sum(1).mean()
        return losses

    def generator_loss(self, batch, fake):
        return {"adversarial": F.softplus(-self.discriminator(fake)).mean()}


def build():
    optimizer = partial(torch.optim.Adam, lr=2e-4, betas=(0.0, 0.99))
    return LazyR1(
        *networks(),
        generator_optimizer=optimizer,
        discriminator_optimizer=optimizer,
        loss_weights={"r1": GAMMA / 2 * EVERY},  # it makes up for the steps without it
    )


if __name__ == "__main__":
    Trainer(max_epochs=2).fit(build(), DataLoader(items(32), 4), DataLoader(items(4)))
