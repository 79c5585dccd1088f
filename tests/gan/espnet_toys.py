"""A model that keeps ESPnet's conventions, and ESPnet's own trainer to run it."""

import dataclasses
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn

from lightning_vocal import ESPnetGANModule
from tests.gan.toys import SGD, batches, discriminator_losses, generator_losses, networks, weights


class Synthesizer(nn.Module):
    def __init__(self, cache):
        super().__init__()
        self.generator, self.discriminator = networks()
        self.cache, self._cache, self.forwards = cache, None, 0

    def generate(self, x):
        fake, self._cache = self._cache, None
        if fake is None:
            fake = self.generator(x)
            self.forwards += 1
            self._cache = fake if self.cache and self.training else None
        return fake


class Model(nn.Module):
    def __init__(self, cache=True, optim_idx=int):
        super().__init__()
        self.svs, self.optim_idx = Synthesizer(cache), optim_idx

    def forward(self, x, y, counts, forward_generator):
        fake, discriminator = self.svs.generate(x), self.svs.discriminator
        if forward_generator:
            losses = generator_losses(discriminator, {"y": y}, fake)
        else:
            losses = discriminator_losses(discriminator, {"y": y}, fake.detach())
        return {
            "loss": sum(losses.values())[None],
            "stats": {name: loss.detach()[None] for name, loss in losses.items()} | {"absent": None},
            "weight": counts.sum()[None],
            "optim_idx": self.optim_idx(0 if forward_generator else 1),
        }


def espnet_batches(sizes, rank=0, nan_at=None):
    """Pairs of ids and inputs. The weight is not the batch size, and its ratio to it differs by rank."""
    data = [
        batch | {"counts": torch.full((len(batch["x"]),), 1 + 2 * rank)} for batch in batches(sizes, rank)
    ]
    if nan_at is not None:
        data[nan_at]["x"][0, 0] = torch.nan
    return [([f"id{i}" for i in range(len(batch["x"]))], batch) for batch in data]


def adapt(model, optimizer=SGD, **options):
    return ESPnetGANModule(model, generator_optimizer=optimizer, discriminator_optimizer=optimizer, **options)


def espnet_epoch(model, data, optimizer=SGD, scheduler=None, generator_first=False, grad_clip=1e9):
    """Train with ESPnet's GANTrainer; return the weights, and what it would put in `checkpoint.pth`."""
    from espnet2.train.distributed_utils import DistributedOption
    from espnet2.train.gan_trainer import GANTrainer, GANTrainerOptions
    from espnet2.train.reporter import Reporter

    pair = model.svs
    optimizers = [optimizer(network.parameters()) for network in (pair.generator, pair.discriminator)]
    schedulers = [scheduler and scheduler(each) for each in optimizers]
    options = dict.fromkeys((field.name for field in dataclasses.fields(GANTrainerOptions)), False)
    options |= {"accum_grad": 1, "grad_clip_type": 2.0, "log_interval": 1000, "ngpu": 0}
    options |= {"grad_clip": grad_clip, "generator_first": generator_first}
    distributed = dist.is_initialized()
    wrapped = (
        nn.parallel.DistributedDataParallel(model, find_unused_parameters=True) if distributed else model
    )
    reporter = Reporter(epoch=1)
    with reporter.observe("train") as observer:
        GANTrainer.train_one_epoch(
            wrapped, data, optimizers, schedulers, None, observer, None,
            GANTrainerOptions(**options), DistributedOption(distributed=distributed),
        )  # fmt: skip
    checkpoint = {
        "model": model.state_dict(),
        "reporter": reporter.state_dict(),
        "optimizers": [each.state_dict() for each in optimizers],
        "schedulers": [each and each.state_dict() for each in schedulers],
        "scaler": None,
    }
    return SimpleNamespace(weights=weights(model), checkpoint=checkpoint)
