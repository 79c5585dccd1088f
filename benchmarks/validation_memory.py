"""The peak memory and time of SVSValidation's audio pass, by the number of clips.

python -m benchmarks.validation_memory [--clips 100 300 1000] [--seconds 5]

Each size runs in a process of its own, which scores and writes every clip and logs four to TensorBoard. The
metric's reference cache is bounded by itself, so every clip has the same reference and the cache stays small.
"""

import argparse
import multiprocessing
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader

from lightning_vocal import Clip, SVSValidation
from lightning_vocal.metrics import MelDistance

RATE = 44100


class Noisy(LightningModule):
    def __init__(self, seconds):
        super().__init__()
        self.tone = 0.3 * torch.sin(2 * torch.pi * 220 * torch.arange(round(seconds * RATE)) / RATE)

    def synthesize(self, batch):
        return [Clip(self.tone + 0.01 * torch.randn_like(self.tone), RATE, self.tone.clone()) for _ in batch]


def measure(clips, seconds):
    with tempfile.TemporaryDirectory() as folder:
        callback = SVSValidation(
            metrics=[MelDistance()], audio_samples=-1, output_dir=folder, on_error="raise"
        )
        trainer = Trainer(
            accelerator="cpu", callbacks=[callback], default_root_dir=folder, enable_progress_bar=False
        )
        (values,) = trainer.validate(Noisy(seconds), DataLoader(range(clips), 4), verbose=False)
    assert values["val/audio/clips"] == clips
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, values["val/audio/seconds"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, nargs="+", default=[100, 300, 1000])
    parser.add_argument("--seconds", type=float, default=5)
    args = parser.parse_args()
    rows = []
    for clips in args.clips:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peak, seconds = pool.submit(measure, clips, args.seconds).result()
        audio = 2 * 4 * clips * args.seconds * RATE / 2**20
        rows.append(f"| {clips:,} | {audio:,.0f} | {peak:,.0f} | {seconds:.1f} |")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    print("| clips | their audio, MiB | peak memory, MiB | pass, s |\n|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
