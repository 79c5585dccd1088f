"""The peak memory and time of `lightning-vocal evaluate`, report included, on one long pair at 44.1 kHz.

    python -m benchmarks.evaluate_memory RECORDING [--minutes 5]

The recording is repeated, and scored against a noisy copy of the same length, so that every score is defined.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from lightning_vocal.audio import load_audio
from lightning_vocal.audio.io import save_audio

RATE = 44100


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recording")
    parser.add_argument("--minutes", type=float, default=5)
    args = parser.parse_args()
    audio, samples = load_audio(args.recording, RATE)[0], round(args.minutes * 60 * RATE)
    audio = audio.repeat(samples // len(audio) + 1)[:samples]
    with tempfile.TemporaryDirectory() as folder:
        pair = [Path(folder, name) for name in ("generated.wav", "reference.wav")]
        save_audio(pair[0], audio.roll(RATE // 2) + 1e-4 * torch.randn_like(audio), RATE)
        save_audio(pair[1], audio, RATE)
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "lightning_vocal", "evaluate", *pair, "--out", folder], check=True
        )
        seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{args.minutes:g} minutes, torch {torch.__version__}: peak {peak / 1e9:.2f} GB, {seconds:.0f} s")


if __name__ == "__main__":
    main()
