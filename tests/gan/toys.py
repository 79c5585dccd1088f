"""A small GAN, its data, and the plain PyTorch loop that GANModule must agree with."""

import copy
from functools import partial

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer
from torch import nn

from lightning_vocal import GANModule

ADAM = partial(torch.optim.Adam, lr=1e-2, eps=1e-3)
SGD = partial(torch.optim.SGD, lr=0.05, momentum=0.5)
LOSS_WEIGHTS = {"l1": 3.0, "fake": 0.5}


class Block(nn.Sequential):
    def __init__(self, width):
        super().__init__(nn.Linear(width, width), nn.Tanh())


def networks(norm=False, noise=False):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(1)
        extra = [nn.BatchNorm1d(7)] * norm + [nn.Dropout(0.2)] * noise
        generator = nn.Sequential(nn.Linear(4, 7), Block(7), *extra, nn.Linear(7, 5))
        extra = [nn.BatchNorm1d(6)] * norm
        return generator, nn.Sequential(nn.Linear(5, 6), Block(6), *extra, nn.Linear(6, 1))


def discriminator_losses(discriminator, batch, fake):
    return {
        "real": (discriminator(batch["y"]) - 1).square().mean(),
        "fake": discriminator(fake).square().mean(),
    }


def generator_losses(discriminator, batch, fake, adversarial=True):
    losses = {"l1": (fake - batch["y"]).abs().mean()}
    if adversarial:
        losses["adversarial"] = (discriminator(fake) - 1).square().mean()
    return losses


class Toy(GANModule):
    def __init__(self, optimizer=ADAM, norm=False, noise=False, **options):
        options = {"loss_weights": LOSS_WEIGHTS} | options
        super().__init__(
            *networks(norm, noise),
            generator_optimizer=optimizer,
            discriminator_optimizer=optimizer,
            **options,
        )

    def generate(self, batch):
        return self.generator(batch["x"])

    def discriminator_loss(self, batch, fake):
        return discriminator_losses(self.discriminator, batch, fake)

    def generator_loss(self, batch, fake):
        return generator_losses(self.discriminator, batch, fake, self.adversarial)


def batches(sizes, seed=0):
    source = torch.Generator().manual_seed(seed)
    return [
        {"x": torch.randn(n, 4, generator=source), "y": torch.randn(n, 5, generator=source)} for n in sizes
    ]


def join(group):
    return {key: torch.cat([batch[key] for batch in group]) for key in group[0]}


class Loader:
    """Hands out ready batches; Lightning would take a list for many loaders."""

    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __iter__(self):
        return iter(self.items)


class Stream:
    """The same, with no length."""

    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def plain_loop(data, optimizer=ADAM, generator_first=False, discriminator_start_step=0, max_grad_norm=None,
               grad_norm_type=2.0, ema_decay=None, skip=(), device="cpu", autocast=None):  # fmt: skip
    """Return the weights after one update a batch; with `ema_decay`, the generator's average instead."""
    pair = nn.ModuleDict(zip(("generator", "discriminator"), networks(), strict=True)).to(device)
    optimizers = {name: optimizer(network.parameters()) for name, network in pair.items()}
    average = copy.deepcopy(pair.generator.state_dict())
    cast = partial(torch.autocast, device, autocast, enabled=autocast is not None)
    for step, batch in enumerate(data):
        batch = {key: value.to(device) for key, value in batch.items()}
        adversarial = step >= discriminator_start_step
        with cast():
            fake = pair.generator(batch["x"])
        for name in list(pair)[:: 1 if generator_first else -1]:
            if name == "discriminator" and (not adversarial or step in skip):
                continue
            with cast():
                if name == "generator":
                    losses = generator_losses(pair.discriminator, batch, fake, adversarial)
                else:
                    losses = discriminator_losses(pair.discriminator, batch, fake.detach())
            pair.zero_grad()
            sum(LOSS_WEIGHTS.get(key, 1) * loss.float() for key, loss in losses.items()).backward()
            if max_grad_norm:
                nn.utils.clip_grad_norm_(pair[name].parameters(), max_grad_norm, grad_norm_type)
            optimizers[name].step()
        for key, weight in pair.generator.state_dict().items() if ema_decay else ():
            average[key] = ema_decay * average[key] + (1 - ema_decay) * weight
    return {key: value.cpu() for key, value in average.items()} if ema_decay else weights(pair)


def weights(module):
    state = module.state_dict()
    return {k: (v.full_tensor() if hasattr(v, "full_tensor") else v).cpu().clone() for k, v in state.items()}


def assert_close(actual, expected, atol=1e-6):
    torch.testing.assert_close(actual, expected, atol=atol, rtol=0)


def make_trainer(**options):
    defaults = {
        "accelerator": "cpu",
        "devices": dist.get_world_size() if dist.is_initialized() else 1,
        "max_epochs": -1 if "max_steps" in options else 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return Trainer(**defaults | options)


def fit(module, data, validation=None, ckpt_path=None, **options):
    trainer = make_trainer(**options)
    data, validation = (Loader(each) if isinstance(each, list) else each for each in (data, validation))
    trainer.fit(module, data, validation, ckpt_path=ckpt_path)
    return trainer


class History(Callback):
    """What was logged after each batch."""

    def __init__(self):
        self.rows = []

    def on_train_batch_end(self, trainer, *_):
        self.rows.append({key: value.item() for key, value in trainer.callback_metrics.items()})

    def __getitem__(self, key):
        return [row.get(f"train/{key}") for row in self.rows]
