"""A GANModule that puts back the upper harmonics of a muffled voice. Run it: python examples/gan_module.py"""

from functools import partial

import torch
import torch.nn.functional as F
from lightning.pytorch import Trainer, seed_everything
from torch import nn
from torch.utils.data import DataLoader

from lightning_vocal import Clip, GANModule, SVSValidation
from lightning_vocal.metrics import MelDistance

SAMPLE_RATE = 16_000


def convolutions(stride):
    return nn.Sequential(
        nn.Conv1d(1, 16, 15, stride, padding=7),
        nn.LeakyReLU(0.1),
        nn.Conv1d(16, 16, 15, stride, padding=7),
        nn.LeakyReLU(0.1),
        nn.Conv1d(16, 1, 15, padding=7),
    )


class Brightener(GANModule):
    def generate(self, batch):
        return batch["muffled"] + self.generator(batch["muffled"])

    def discriminator_loss(self, batch, fake):
        return {
            "real": (self.discriminator(batch["audio"]) - 1).square().mean(),
            "fake": self.discriminator(fake).square().mean(),
        }

    def generator_loss(self, batch, fake):
        losses = {"waveform": F.l1_loss(fake, batch["audio"])}
        if self.adversarial:
            losses["adversarial"] = (self.discriminator(fake) - 1).square().mean()
        return losses

    def synthesize(self, batch):  # for SVSValidation
        pairs = zip(self.generate(batch), batch["audio"], strict=True)
        return [Clip(fake[0], SAMPLE_RATE, reference=real[0]) for fake, real in pairs]


def notes(count, samples=2048):
    """Held notes of eight harmonics, each with a copy that has only the first two."""
    harmonics, seconds = torch.arange(1, 9)[:, None], torch.arange(samples) / SAMPLE_RATE
    for f0 in torch.empty(count).uniform_(200, 400):
        partials = 0.3 * torch.sin(2 * torch.pi * f0 * harmonics * seconds) / harmonics
        yield {"audio": partials.sum(0, keepdim=True), "muffled": partials[:2].sum(0, keepdim=True)}


def main(steps=200):
    seed_everything(0)
    module = Brightener(
        convolutions(stride=1),
        convolutions(stride=4),
        generator_optimizer=partial(torch.optim.AdamW, lr=2e-3, betas=(0.8, 0.99)),
        generator_scheduler=partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.95),
        loss_weights={"waveform": 45},
        discriminator_start_step=steps // 4,
        max_grad_norm=10,
        ema_decay=0.9,
    )
    training = DataLoader(list(notes(160)), batch_size=8, shuffle=True)
    held_out = DataLoader(list(notes(4)), batch_size=4)
    trainer = Trainer(max_steps=steps, log_every_n_steps=10, callbacks=SVSValidation(metrics=[MelDistance()]))
    (before,) = trainer.validate(module, held_out)
    trainer.fit(module, training, held_out)
    (after,) = trainer.validate(module, held_out)
    return before, after


if __name__ == "__main__":
    main()
