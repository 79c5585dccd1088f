"""A run with every kind of state, checkpoints from every hook that can save, and loaders that resume."""

import random
from functools import partial

import numpy as np
import torch
from lightning.pytorch import Callback
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau

from tests.gan.toys import Toy, batches, weights


class Stateful(Toy):
    """Draws from all three generators, in validation too, and has a plateau and an epoch schedule."""

    def __init__(self, **options):
        defaults = {
            "norm": True,
            "noise": True,
            "generator_scheduler": partial(ReduceLROnPlateau, factor=0.7, patience=0),
            "scheduler_monitor": "score",
            "discriminator_scheduler": partial(ExponentialLR, gamma=0.8),
            "discriminator_start_step": 2,
            "skip_discriminator_prob": 0.3,
            "ema_decay": 0.8,
        }
        super().__init__(**defaults | options)

    def generate(self, batch):
        return super().generate(batch) + 0.1 * (random.random() + np.random.rand() + torch.rand(()).item())

    def on_validation_epoch_end(self):
        self.log("score", float(self.global_step), sync_dist=True)  # always worse: no step can go unnoticed


def outcome(module):
    """What a resumed run must reproduce."""
    with module.ema_weights():
        average = weights(module.generator)
    trainer = module.trainer
    return {
        "weights": weights(module),
        "average": average,
        "rates": [optimizer.param_groups[0]["lr"] for optimizer in trainer.optimizers],
        "counts": [trainer.global_step, trainer.current_epoch, trainer.fit_loop.total_batch_idx],
        "skipped": trainer.callback_metrics["train/generator/skipped_steps"].item(),
    }


class SaveEverywhere(Callback):
    """As a user's callback it runs before GANModule's hooks, which is harder than ModelCheckpoint's place."""

    def __init__(self, folder):
        self.folder, self.paths = folder, []

    def save(self, hook, trainer):
        self.paths.append(self.folder / f"{trainer.fit_loop.total_batch_idx + 1}-{hook}.ckpt")
        trainer.save_checkpoint(self.paths[-1])

    def on_train_batch_end(self, trainer, *_):
        self.save("batch", trainer)

    def on_validation_end(self, trainer, _):
        self.save("validation", trainer)

    def on_train_epoch_end(self, trainer, _):
        self.save("epoch", trainer)


class Counting:
    """Counts the batches handed out; from an epoch's end it goes on to the next epoch."""

    def __init__(self, length=3, seed=0):
        self.length, self.seed, self.count = length, seed, 0

    def __len__(self):
        return self.length

    def __iter__(self):
        for _ in range(self.count % self.length, self.length):
            yield self.hand_out()

    def hand_out(self):
        self.count += 1
        (batch,) = batches([3 + self.count % 2], seed=100 * self.seed + self.count)
        if self.count == 6:
            batch["x"][0, 0] = torch.nan
        return batch

    def state_dict(self):
        return {"count": self.count, "seed": self.seed}

    def load_state_dict(self, state):
        vars(self).update(state)


class Finishing(Counting):
    """First finishes the epoch that it was in, even if nothing is left of it."""

    position = resume_at = 0

    def __iter__(self):
        self.position, self.resume_at = self.resume_at, 0
        return self

    def __next__(self):
        if self.position == self.length:
            raise StopIteration
        self.position += 1
        return self.hand_out()

    def state_dict(self):
        return super().state_dict() | {"resume_at": self.position}
