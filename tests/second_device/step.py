"""What one step of a vocoder asks of a GPU: `python -m tests.second_device.step [GENERATOR]`."""

import sys
from contextlib import ExitStack

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lightning_vocal import vocoder
from lightning_vocal.audio import MelSpec
from tests.second_device.device import Counts, counting, trainer_options

COUNTED_STEP = 2


class CountStep(Callback):
    """Counts from the start of one step to the start of the next, and the optimizers' share of that."""

    def __init__(self):
        self.step, self.optimizers = Counts(), Counts()
        self.open = ExitStack()

    def on_train_batch_start(self, trainer, module, batch, index):
        self.open.close()
        if index == COUNTED_STEP:
            self.step = self.open.enter_context(counting())
            self.open.enter_context(register_optimizer_step_pre_hook(self.before_optimizer))
            self.open.enter_context(register_optimizer_step_post_hook(self.after_optimizer))

    def before_optimizer(self, *_):
        self.before = self.step.operations.copy()

    def after_optimizer(self, *_):
        self.optimizers.operations += self.step.operations - self.before


def count_step(generator=None, **options):
    """The counts of a step that is not logged, and those of its optimizers.

    The networks have the layers of the full-size ones. They are narrower, which changes no count.
    """
    generator = generator or vocoder.NSFHiFiGAN(channels=64)
    discriminator = vocoder.SingingDiscriminator(period_channels=[2] * 5, resolution_channels=2)
    audio = 0.1 * torch.randn(2, 8 * MelSpec().hop_length)
    batch = {"audio": audio, "mel": MelSpec()(audio), "f0": torch.full((2, 8), 220.0)}
    counter = CountStep()
    Trainer(
        max_steps=COUNTED_STEP + 2,
        logger=DummyLogger(),
        callbacks=[counter],
        enable_checkpointing=False,
        enable_model_summary=False,
        **trainer_options(),
    ).fit(
        vocoder.SingingVocoder(generator, discriminator, **{"ema_decay": 0.999} | options),
        torch.utils.data.DataLoader([batch] * 100, batch_size=None),
    )
    return counter.step, counter.optimizers


def main():
    step, optimizers = count_step(getattr(vocoder, sys.argv[1])() if sys.argv[1:] else None)
    for title, counter in {
        "host syncs": step.syncs,
        "operations outside the optimizers": step.operations - optimizers.operations,
        "operations in the optimizers": optimizers.operations,
        "views, which launch nothing": step.views,
    }.items():
        print(f"\n{counter.total()} {title}")
        print(", ".join(f"{count} {name}" for name, count in counter.most_common(25)))


if __name__ == "__main__":
    main()
