"""What saving and loading add to a rank's memory under FSDP2, and what a kill during a save leaves.

python -m benchmarks.sharded_checkpoints  (Linux, four CPU ranks)
"""

import argparse
import os
import random
import re
import tempfile
import threading
import time
from itertools import count
from pathlib import Path

import torch
from lightning.pytorch import Callback
from torch import nn
from torch.distributed.tensor import DTensor

from lightning_vocal import FSDP2Strategy, GANModule
from lightning_vocal.outputs.checkpoint_io import AtomicCheckpointIO
from tests.gan.toys import Block, fit
from tests.ranks import run_ranks

RANKS, WIDTH, DEPTH = 4, 1536, 16
STATE_BYTES = 4 * 4 * DEPTH * WIDTH * (WIDTH + 1)  # weights, their average and Adam's two moments


class Large(GANModule):
    def __init__(self, width=WIDTH):
        with torch.device("meta"):
            networks = nn.Sequential(*(Block(width) for _ in range(DEPTH))), nn.Linear(width, 1)
        super().__init__(*networks, ema_decay=0.9)

    def generate(self, batch):
        return self.generator(batch)

    def discriminator_loss(self, batch, fake):
        return {"fake": self.discriminator(fake).square().mean()}

    def generator_loss(self, batch, fake):
        return {"adversarial": (1 - self.discriminator(fake)).square().mean()}


def trained(sharded, width=WIDTH, **options):
    strategy = FSDP2Strategy([Block], sharded_checkpoints=sharded)
    return fit(Large(width), [torch.ones(1, width)], strategy=strategy, **options)


def memory(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


class Peak(Callback):
    """The most that the process has held, less what it held at the start, as a share of the whole state."""

    def setup(self, *_, **__):
        Path("/proc/self/clear_refs").write_text("5")  # forgets this process's earlier peak
        self.before = memory("VmRSS")

    def on_train_start(self, *_):
        self.added = (memory("VmHWM") - self.before) / STATE_BYTES


def save_and_load(folder, sharded):
    trained(sharded, 8).save_checkpoint(folder / "small.ckpt")  # so that no import is counted below
    trained(sharded, 8, ckpt_path=folder / "small.ckpt", max_steps=2)
    trainer, saving, loading = trained(sharded), Peak(), Peak()
    saving.setup()
    trainer.save_checkpoint(folder / "large.ckpt")
    saving.on_train_start()
    trained(sharded, ckpt_path=folder / "large.ckpt", max_steps=2, callbacks=loading)
    return saving.added, loading.added


def save_until_killed(path, delay):
    """Save over `path` again and again, with the save's number in every weight. Returning brings SIGKILL."""
    trainer, saved = trained(True, 256), threading.Event()

    @torch.no_grad()
    def save():
        for number in count():
            for weight in trainer.model.parameters():
                DTensor.to_local(weight).fill_(number)
            trainer.strategy.save_checkpoint(
                {"state_dict": trainer.model.state_dict(), "number": number}, path
            )
            saved.set()

    threading.Thread(target=save, daemon=True).start()
    saved.wait()
    time.sleep(delay)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=10)
    kills = parser.parse_args().kills
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # or freed memory would hide what is allocated next
    print(f"The whole state is {STATE_BYTES / 2**20:.0f} MiB. The most that any of {RANKS} ranks adds:")
    for sharded in (True, False):
        with tempfile.TemporaryDirectory() as folder:
            saving, loading = map(
                max, zip(*run_ranks(save_and_load, RANKS, Path(folder), sharded), strict=True)
            )
        print(
            f"{'a folder' if sharded else 'one file'}: saving {saving:.2f}, loading {loading:.2f}", flush=True
        )
    whole = inside = 0
    for seed in range(kills):
        with tempfile.TemporaryDirectory() as folder:
            run_ranks(
                save_until_killed, RANKS, path := Path(folder, "last.ckpt"), random.Random(seed).random()
            )
            checkpoint = AtomicCheckpointIO().load_checkpoint(path)
            whole += all((each == checkpoint["number"]).all() for each in checkpoint["state_dict"].values())
            inside += len(list(Path(folder).rglob("shards-*"))) > 1
    print(f"After {kills} kills, {whole} checkpoints are whole. {inside} kills left a second set of shards.")


if __name__ == "__main__":
    main()
