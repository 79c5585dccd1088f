"""A LightningModule that knows nothing of the callbacks, with all that makes validation hard."""

import random
import warnings
from contextlib import contextmanager

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, IterableDataset

from lightning_vocal import Clip, FSDP2Strategy
from lightning_vocal.metrics import ClipMetric

RATE = 8000


def items(count):
    """Each has a loss `value` that is a mean over very unequal numbers of `tokens`."""
    generator = torch.Generator().manual_seed(1)
    return [
        {
            "x": torch.randn(4, generator=generator),
            "index": index,
            "name": f"clip{index}",
            "value": 10 * torch.rand((), dtype=torch.float64, generator=generator),
            "tokens": 1 + 40 * (index % 3) ** 2,
        }
        for index in range(count)
    ]


def loader(count, batch_size=2, **options):
    return DataLoader(items(count), batch_size, **options)


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        for row in self.rows:
            yield row | {"x": row["x"] + torch.rand(4)}


def exact_losses(rows):
    values, tokens = (np.array([float(row[key]) for row in rows]) for key in ("value", "tokens"))
    return {"tokens": np.average(values, weights=tokens), "items": values.mean()}


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.blocks, self.last = nn.Linear(4, 8), nn.Sequential(Block(), Block()), nn.Linear(8, 4)

    def forward(self, x):
        return self.last(self.blocks(self.first(x)))

    def generate(self, x, steps):
        """Never calls `forward`, so FSDP2's hook on the root does not run."""
        outputs = []
        for _ in range(steps):
            noise = torch.randn_like(x) + random.random() + np.random.rand()
            outputs.append(x := self.last(self.blocks(self.first(x + noise))))
        return torch.cat(outputs).flatten().repeat(100)


class Toy(LightningModule):
    """`faults` maps an item's index to what `synthesize` does about it: an exception, or "nan"."""

    def __init__(self, faults=None):
        super().__init__()
        torch.manual_seed(0)
        self.network = Network()
        self.faults = faults or {}
        self.sampled, self.statistics = [], []

    def training_step(self, batch, batch_idx):
        noise = torch.randn_like(batch["x"]) + random.random() + np.random.rand()
        return self.network(batch["x"] + noise).square().mean() * 2

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        tokens = batch["tokens"].sum()
        return {
            "loss/tokens": (batch["value"] * batch["tokens"]).sum() / tokens,
            "weight/tokens": tokens,
            "loss/items": batch["value"].mean(),
            "loss/noisy": self.network(batch["x"] + torch.randn_like(batch["x"])).square().mean(),
        }

    def on_validation_epoch_end(self):
        self.statistics.append(self.network.blocks[0][1].running_mean.tolist())

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        return self.validation_step(batch, batch_idx)

    def predict_step(self, batch, batch_idx):
        return self.network(batch["x"])

    def synthesize(self, batch, decoder=None):
        clips = []
        for x, index in zip(batch["x"], batch["index"].tolist(), strict=True):
            fault = self.faults.get(index)
            if isinstance(fault, type):
                self.fail_inside_a_block(fault, x)
            audio = self.network.generate(x[None], steps=1 + index % 4)
            audio = decoder(audio) if decoder else audio
            clips.append(Clip(audio * (torch.nan if fault == "nan" else 1), RATE, reference=x.repeat(100)))
        self.sampled += batch["index"].tolist()
        return clips

    def fail_inside_a_block(self, kind, x):
        def fail(*_):
            raise kind("it broke")

        with self.network.blocks[1][2].register_forward_hook(fail):
            self.network(x[None])


class SelfSharding(Toy):
    def configure_model(self):
        if not isinstance(self.network, FSDPModule):
            for module in (*self.network.blocks, self.network):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])


class Level(ClipMetric):
    def score(self, clips):
        return [{"level": clip.audio.double().abs().mean().item()} for clip in clips]


def trainer(*callbacks, **options):
    defaults = {
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "max_epochs": 2,
    }
    return Trainer(callbacks=list(callbacks), **defaults | options)


def validate(callback, loaders, module=None, **options):
    run = trainer(callback, **options)
    run.validate(module or Toy(), loaders, verbose=False)
    return logged(run)


def logged(run):
    return {key: value.item() for key, value in run.callback_metrics.items() if "seconds" not in key}


def on_ranks(strategy):
    """The module's class and the Trainer's options, for a process that `run_ranks` started."""
    devices = torch.distributed.get_world_size()
    kind, strategy = {
        "ddp": lambda: (Toy, "ddp"),
        "fsdp2": lambda: (Toy, FSDP2Strategy(wrap=[Block])),
        "fully_shard": lambda: (SelfSharding, ModelParallelStrategy(devices, 1)),
        "one_replica": lambda: (SelfSharding, ModelParallelStrategy(1, devices)),
    }[strategy]()
    return kind, {"strategy": strategy, "devices": devices}


def is_sharded(module):
    return all(isinstance(parameter, DTensor) for parameter in module.parameters())


def local_state(module):
    state = module.state_dict()
    return {k: (v.to_local() if isinstance(v, DTensor) else v).tolist() for k, v in state.items()}


@contextmanager
def warned():
    """Yield a list that, after the block, holds the text of its warnings."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(warning.message) for warning in caught]
