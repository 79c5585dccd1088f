"""`mel_l1`, `mstft`, `mcd` and the pitch scores: their time and their means, beside another checkout's.

    python -m benchmarks.scoring_speed FOLDER --against CHECKOUT

Each recording is scored against a copy with an echo and hiss. The checkouts take turns, each in a new
process, and a time is the least of the turns. With pysptk, four clips' MCD is compared with SPTK's.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from lightning_vocal import metrics
from lightning_vocal.audio import Clip, load_audio

METRICS = "MelDistance", "MultiResolutionSTFT", "MelCepstralDistortion", "PitchAccuracy"
RATE, ORDER, ALPHA = 48000, 39, 0.55


def read_clips(folder, count):
    torch.manual_seed(0)
    paths = sorted(path for path in Path(folder).iterdir() if path.suffix in (".wav", ".flac"))
    songs = [load_audio(path, RATE)[0] for path in paths[:count]]
    return [Clip(0.8 * x + 0.4 * x.roll(441) + 1e-3 * torch.randn_like(x), RATE, x) for x in songs]


def measure(clips):
    seconds, rows = {}, [{} for _ in clips]
    for name in METRICS:
        start = time.perf_counter()
        found = getattr(metrics, name)().score(clips)
        seconds[name] = time.perf_counter() - start
        rows = [row | new for row, new in zip(rows, found, strict=True)]
    means = {key: statistics.mean(row[key] for row in rows if key in row) for key in rows[0]}
    return {"seconds": seconds | {"all four": sum(seconds.values())}, "means": means}


def sptk_mcd(clip, **stopping):
    import pysptk

    def cepstra(audio):
        frames = (32768 * audio.double()).unfold(0, 1024, 256).numpy() * pysptk.sptk.hamming(1024)
        return np.stack([pysptk.mcep(x, ORDER, ALPHA, eps=1e-6, etype=1, **stopping)[1:] for x in frames])

    distances = np.linalg.norm(cepstra(clip.audio) - cepstra(clip.reference), axis=1)
    return 10 / math.log(10) * math.sqrt(2) * distances.mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--against", help="without it, print this checkout's figures as JSON")
    parser.add_argument("--songs", type=int, default=10)
    parser.add_argument("--turns", type=int, default=2)
    args = parser.parse_args()
    clips = read_clips(args.folder, args.songs)
    if not args.against:
        print(json.dumps(measure(clips)))
        return
    ours, theirs = [], []
    for _ in range(args.turns):
        for results, checkout in [(ours, Path(__file__).parents[1]), (theirs, args.against)]:
            command = [sys.executable, "-B", __file__, args.folder, f"--songs={args.songs}"]
            output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(checkout)})
            results.append(json.loads(output))
    print(f"{sum(len(clip.audio) for clip in clips) / RATE:.0f} s, {torch.get_num_threads()} threads")
    for name in ours[0]["seconds"]:
        here, there = (min(turn["seconds"][name] for turn in side) for side in (ours, theirs))
        print(f"{name}: {here:.2f} s against {there:.2f} s, {there / here:.2f} times as fast")
    for key, mean in theirs[0]["means"].items():
        print(f"{key}: {ours[0]['means'][key]:.6f} against {mean:.6f}")
    if find_spec("pysptk"):
        for clip in clips[:4]:
            (row,) = metrics.MelCepstralDistortion(align="none").score([clip])
            usual, converged = sptk_mcd(clip), sptk_mcd(clip, threshold=1e-9, maxiter=200)
            print(f"MCD by time {row['mcd']:.6f} dB; SPTK {usual:.6f}, and run to its end {converged:.6f}")


if __name__ == "__main__":
    main()
