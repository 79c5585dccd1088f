"""Ordinary LightningModules that know nothing of us. All draw random numbers, in validation too."""

import random

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, RichProgressBar, TQDMProgressBar
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from torchmetrics import MeanMetric

from lightning_vocal import Clip


def rows(count):
    return list(torch.randn(count, 4, generator=torch.Generator().manual_seed(count)))


def sing(module, batch):
    return [Clip(module.net(row[None] + torch.rand(4))[0], 8000) for row in batch]


class Automatic(LightningModule):
    """Its validation set does not divide among two ranks."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3))
        self.mean, self.seen = MeanMetric(), []

    def loss(self, batch):
        return self.net(batch + torch.randn_like(batch) + random.random() + np.random.rand()).square().mean()

    def training_step(self, batch, batch_idx):
        self.log("train", loss := self.loss(batch))
        return loss

    def validation_step(self, batch, batch_idx):
        self.seen.append(batch.tolist())
        self.mean(loss := self.loss(batch))
        self.log("own", loss, sync_dist=True)
        self.log("own_on_rank_zero", loss, rank_zero_only=True)
        self.log("own_metric", self.mean)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def train_dataloader(self):
        return DataLoader(rows(12), 3, shuffle=True)

    def val_dataloader(self):
        return DataLoader(rows(7), 2)

    def own_callbacks(self):
        saver = ModelCheckpoint(filename="{epoch}-{step}", monitor="own", save_top_k=2)
        return [EarlyStopping("own", min_delta=9, patience=2), saver]


class TwoOptimizers(Automatic):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.1) for part in self.net[:2]]

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        for optimizer in self.optimizers(use_pl_optimizer=not isinstance(self, RawOptimizers)):
            optimizer.step()

    def own_callbacks(self):
        return [TQDMProgressBar(refresh_rate=0), *super().own_callbacks()]


class RawOptimizers(TwoOptimizers):
    """Its `global_step` stays 0."""


class NamesItsLoss(Automatic):
    def validation_step(self, batch, batch_idx):
        return {"loss/a": super().validation_step(batch, batch_idx)}


class GathersAndDrawsNothing(Automatic):
    """It counts on Lightning's padding, which makes all ranks' batches equally large."""

    def loss(self, batch):
        return self.net(batch).square().mean()

    def validation_step(self, batch, batch_idx):
        return super().validation_step(self.all_gather(batch).view(-1, 4), batch_idx)


class OwnUnevenSplit(Automatic):
    options = (("use_distributed_sampler", False),)

    def val_dataloader(self):
        batches = [[0], [1, 2], [3], [4, 5, 6], [7]]
        return DataLoader(rows(8), batch_sampler=batches[self.global_rank :: self.trainer.world_size])


class OwnShuffledSplit(Automatic):
    def val_dataloader(self):
        return DataLoader(
            rows(9), 3, sampler=DistributedSampler(rows(9), self.trainer.world_size, self.global_rank)
        )


class OneGenerator(Automatic):
    """Both loaders shuffle with it."""

    def setup(self, stage):
        self.source = torch.Generator().manual_seed(1)

    def train_dataloader(self):
        return DataLoader(rows(12), 3, shuffle=True, generator=self.source)

    def val_dataloader(self):
        return DataLoader(rows(6), 2, shuffle=True, generator=self.source)


class Noise(IterableDataset):
    def __iter__(self):
        return (torch.randn(4) for _ in range(4))


class Streamed(Automatic):
    def val_dataloader(self):
        return DataLoader(Noise(), 2)


class ReadyBatches(Automatic):
    def val_dataloader(self):
        return DataLoader(list(torch.stack(rows(6)).split(2)), batch_size=None)


class Average(Callback):
    """Swaps an average in for validation, in the same hooks as Lightning's WeightAveraging."""

    def on_fit_start(self, trainer, module):
        self.other = module.net[0].weight.detach().clone()

    def on_train_batch_end(self, trainer, module, *_):
        self.other.lerp_(module.net[0].weight.detach(), 0.1)

    def on_validation_epoch_start(self, trainer, module):
        held = module.net[0].weight.detach().clone()
        module.net[0].weight.data.copy_(self.other)
        self.other = held

    on_validation_epoch_end = on_validation_epoch_start


class OwnAverage(Automatic):
    def own_callbacks(self):
        return [Average(), RichProgressBar(refresh_rate=0), *super().own_callbacks()]


class NeverValidates(Automatic):
    validation_step = LightningModule.validation_step

    def own_callbacks(self):
        return []


HOSTS = [
    Automatic,
    TwoOptimizers,
    RawOptimizers,
    NamesItsLoss,
    GathersAndDrawsNothing,
    OwnUnevenSplit,
    OwnShuffledSplit,
    OneGenerator,
    Streamed,
    ReadyBatches,
    OwnAverage,
    NeverValidates,
]
