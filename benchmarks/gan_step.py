"""Time a training step under GANModule, ESPnet's GANTrainer, and the GAN loop of Lightning's docs.

With --vocoder, it times SingingVocoder against a plain PyTorch loop with PyTorch's own weight norm instead.
The networks, batch, losses and optimizers are the same, so the loops should end with the same weights,
except that AdamW turns a gradient that is only rounding into a step of the learning rate's size.
They take turns in short rounds, so that a slow spell of the machine falls on all of them.
"""

import argparse
import copy
import dataclasses
import logging
import statistics
import time
import warnings
from functools import partial

import lightning
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn

from benchmarks.mpi import hide_broken_mpi
from lightning_vocal import ESPnetGANModule, GANModule
from lightning_vocal.vocoder import HarmonicNoise, NSFHiFiGAN, SingingDiscriminator, SingingVocoder
from lightning_vocal.vocoder.layers import WeightNormed
from lightning_vocal.vocoder.losses import feature_matching, least_squares

ADAMW = partial(torch.optim.AdamW, lr=2e-4, betas=(0.8, 0.99))
OPTIMIZERS = {"generator_optimizer": ADAMW, "discriminator_optimizer": ADAMW}
SIZES = {
    "tiny": lambda: (HarmonicNoise(), SingingDiscriminator((2, 3), (4, 8), (256,), 4)),
    "small": lambda: (
        NSFHiFiGAN(channels=64),
        SingingDiscriminator((2, 3, 5), (16, 64, 256, 256), (512,), 16),
    ),
    "full": lambda: (NSFHiFiGAN(), SingingDiscriminator()),
}


def discriminator_loss(pair, batch, fake):
    real = least_squares(pair.discriminator(batch["audio"]), 1.0)
    return {"real": real, "fake": least_squares(pair.discriminator(fake), 0.0)}


def generator_loss(pair, batch, fake):
    with torch.no_grad():  # as ESPnet's models do
        real = pair.discriminator(batch["audio"])
    maps, mel = pair.discriminator(fake), pair.generator.mel_spec
    return {
        "mel": 45 * (mel(fake) - mel(batch["audio"])).abs().mean(),
        "adversarial": least_squares(maps, 1.0),
        "feature_matching": 2 * feature_matching(maps, real),
    }


class Ours(GANModule):
    discriminator_loss, generator_loss = discriminator_loss, generator_loss

    def generate(self, batch):
        return self.generator(batch["mel"], batch["f0"])


class TwoOptimizers(LightningModule):
    """With one generator forward, and neither clipping nor a check for NaN."""

    def __init__(self, generator, discriminator):
        super().__init__()
        self.generator, self.discriminator, self.automatic_optimization = generator, discriminator, False

    def training_step(self, batch):
        fake = self.generator(batch["mel"], batch["f0"])
        turns = [("d", discriminator_loss, fake.detach()), ("g", generator_loss, fake)]
        for optimizer, (name, compute, audio) in zip(self.optimizers(), turns, strict=True):
            loss = sum(compute(self, batch, audio).values())
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()
            self.log(name, loss, prog_bar=True)

    def configure_optimizers(self):
        return [ADAMW(self.discriminator.parameters()), ADAMW(self.generator.parameters())]


class Cached(nn.Module):
    """An ESPnet model with its output cache on."""

    def __init__(self, generator, discriminator):
        super().__init__()
        self.generator, self.discriminator, self._cache = generator, discriminator, None

    def forward(self, forward_generator, **batch):
        if forward_generator:
            losses, self._cache = generator_loss(self, batch, self._cache), None
        else:
            self._cache = self.generator(batch["mel"], batch["f0"])
            losses = discriminator_loss(self, batch, self._cache.detach())
        return {
            "loss": sum(losses.values()),
            "stats": {name: loss.detach() for name, loss in losses.items()},
            "weight": torch.tensor(len(batch["mel"])),
            "optim_idx": 0 if forward_generator else 1,
        }


class Clock:
    """A loader that times the work between its batches, leaving out the first step."""

    def __init__(self, batch, steps):
        self.batch, self.steps, self.stamps = batch, steps, []

    def __len__(self):
        return self.steps + 2

    def __iter__(self):
        for _ in range(len(self)):
            torch.get_device_module(self.batch["mel"].device).synchronize()
            self.stamps.append(time.perf_counter())
            yield self.batch

    def seconds(self):
        return torch.tensor(self.stamps, dtype=torch.float64).diff()[1:].tolist()


def under_lightning(module, clock):
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    torch.manual_seed(0)
    Trainer(accelerator=clock.batch["mel"].device.type, devices=1, max_epochs=1, **quiet).fit(module, clock)


def under_espnet(model, clock):
    from espnet2.train.distributed_utils import DistributedOption
    from espnet2.train.gan_trainer import GANTrainer, GANTrainerOptions
    from espnet2.train.reporter import Reporter

    device = clock.batch["mel"].device
    options = dict.fromkeys((field.name for field in dataclasses.fields(GANTrainerOptions)), False)
    options |= {"accum_grad": 1, "grad_clip": -1, "log_interval": 1000, "ngpu": int(device.type == "cuda")}
    optimizers = [ADAMW(network.parameters()) for network in model.to(device).children()]
    torch.manual_seed(0)
    with Reporter(epoch=1).observe("train") as reporter:
        GANTrainer.train_one_epoch(
            model, (([], batch) for batch in clock), optimizers, [None, None], None, reporter, None,
            GANTrainerOptions(**options), DistributedOption(),
        )  # fmt: skip


class TorchNormed(nn.Module):
    """A `WeightNormed` layer's parameters, under `torch.nn.utils.parametrizations.weight_norm`."""

    def __init__(self, layer):
        super().__init__()
        self.convolve, self.bias, self.weight = (
            layer.convolve,
            layer.bias,
            nn.Parameter(layer.weight_v.detach()),
        )
        parts = nn.utils.parametrizations.weight_norm(self).parametrizations.weight
        parts.original0, parts.original1 = layer.weight_g, layer.weight_v

    def forward(self, x):
        return self.convolve(x, self.weight, self.bias)


def plain_loop(pair, clock):
    """The usual loop, as HiFi-GAN has it: nothing is frozen, and real audio is scored with gradients."""
    generator, discriminator = pair.to(clock.batch["mel"].device)
    layers = {name: layer for name, layer in pair.named_modules() if isinstance(layer, WeightNormed)}
    for name, layer in layers.items():
        pair.set_submodule(name, TorchNormed(layer))
    optimizers = [ADAMW(network.parameters()) for network in pair]
    mel = dataclasses.replace(generator.mel_spec, f_max=generator.mel_spec.sample_rate / 2)

    def step(optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    torch.manual_seed(0)
    for batch in clock:
        real, fake = batch["audio"], generator(batch["mel"], batch["f0"])
        step(
            optimizers[1],
            least_squares(discriminator(real), 1) + least_squares(discriminator(fake.detach()), 0),
        )
        maps, distance = discriminator(fake), (mel(fake) - mel(real)).abs().mean()
        step(
            optimizers[0],
            45 * distance + least_squares(maps, 1) + 2 * feature_matching(maps, discriminator(real)),
        )
    for name, layer in layers.items():
        pair.set_submodule(name, layer)


def singing_vocoder(pair, clock):
    clock.batch = clock.batch | {"audio": clock.batch["audio"][:, 0]}
    under_lightning(SingingVocoder(*pair, **OPTIMIZERS), clock)


VOCODER_LOOPS = {"SingingVocoder": singing_vocoder, "a plain loop": plain_loop}
LOOPS = {
    "GANModule": lambda pair, clock: under_lightning(Ours(*pair, **OPTIMIZERS), clock),
    "ESPnetGANModule": lambda pair, clock: under_lightning(
        ESPnetGANModule(Cached(*pair), **OPTIMIZERS), clock
    ),
    "ESPnet's GANTrainer": lambda pair, clock: under_espnet(Cached(*pair), clock),
    "Lightning's docs": lambda pair, clock: under_lightning(TwoOptimizers(*pair), clock),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--vocoder", action="store_true")
    for name, default in [("batch-size", 4), ("frames", 16), ("rounds", 8), ("steps", 5)]:
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    loops = VOCODER_LOOPS if args.vocoder else LOOPS
    hide_broken_mpi()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")

    torch.manual_seed(0)
    pair = nn.ModuleList(SIZES[args.size]())
    mel_spec = pair[0].mel_spec
    audio = 0.1 * torch.randn(args.batch_size, 1, args.frames * mel_spec.hop_length, device=args.device)
    batch = {
        "audio": audio,
        "mel": mel_spec(audio[:, 0]),
        "f0": audio.new_full((len(audio), args.frames), 220),
    }
    seconds, trained = {name: [] for name in loops}, {}
    for turn in range(args.rounds):
        for name in [*loops, *loops][turn % len(loops) :][: len(loops)]:
            copies, clock = copy.deepcopy(pair), Clock(batch, args.steps)
            loops[name](copies, clock)
            seconds[name] += clock.seconds()
            trained[name] = nn.utils.parameters_to_vector(copies.cpu().parameters())

    sizes = " and ".join(f"{sum(p.numel() for p in network.parameters()):,}" for network in pair)
    where = (
        torch.cuda.get_device_name() if args.device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    )
    print(f"{where}, torch {torch.__version__}, Lightning {lightning.__version__}; {sizes} parameters")
    print(f"{'loop':22}{'median ms':>10}{'quartiles':>22}{'weights differ by':>20}")
    for name, times in seconds.items():
        low, median, high = (1000 * value for value in statistics.quantiles(times, n=4))
        difference = (trained[name] - trained[next(iter(loops))]).abs().max()
        print(f"{name:22}{median:10.1f}{f'{low:.1f} to {high:.1f}':>22}{difference:20.1e}")


if __name__ == "__main__":
    main()
