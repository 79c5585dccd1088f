"""MCD and the pitch scores, against pysptk, pyworld and fastdtw used as ESPnet's scripts use them.

    pip install -e '.[benchmark]'
    python -m benchmarks.metrics_speed FOLDER

Recordings are cut into pieces of at most 5 s, and each is scored against a noisy copy 3% slower.
The baseline gets a process a core, as in ESPnet, and runs WORLD once where ESPnet's three pitch scripts
run it once each.
"""

import argparse
import multiprocessing
import os
import time
from importlib.metadata import version

import numpy as np
import pysptk
import pyworld
import torch
from fastdtw import fastdtw
from scipy.spatial.distance import euclidean

from lightning_vocal.audio import Clip, load_audio
from lightning_vocal.audio.io import resample
from lightning_vocal.audio.sources import find_recordings
from lightning_vocal.metrics import MelCepstralDistortion, PitchAccuracy

RATE, ORDER, ALPHA, FRAME, HOP = 44100, 39, 0.53, 1024, 256


def sptk_cepstra(samples):
    frames = np.lib.stride_tricks.sliding_window_view(samples, FRAME)[::HOP] * pysptk.sptk.hamming(FRAME)
    return np.stack([pysptk.mcep(frame, ORDER, ALPHA, eps=1e-6, etype=1) for frame in frames])


def world_features(samples):
    f0, times = pyworld.harvest(samples, RATE, f0_floor=40, f0_ceil=800, frame_period=1000 * HOP / RATE)
    return f0, pysptk.sp2mc(pyworld.cheaptrick(samples, f0, times, RATE, fft_size=FRAME), ORDER, ALPHA)


def fast_path(x, y):
    return np.array(fastdtw(x, y, dist=euclidean)[1]).T


def baseline(pair):
    x, y = map(sptk_cepstra, pair)
    i, j = fast_path(x, y)
    mcd = 10 / np.log(10) * np.sqrt(2) * np.linalg.norm(x[i] - y[j], axis=1).mean()
    (f0, x), (target, y) = map(world_features, pair)
    i, j = fast_path(x, y)
    both = (f0[i] > 0) & (target[j] > 0)
    return {"mcd_c0": mcd, "log_f0_rmse": np.sqrt(np.mean(np.log(f0[i][both] / target[j][both]) ** 2))}


def ours(clips):
    mcd, pitch = MelCepstralDistortion(include_c0=True).score(clips), PitchAccuracy().score(clips)
    return [a | b for a, b in zip(mcd, pitch, strict=True)]


def timed(label, function, *args):
    start = time.perf_counter()
    rows = function(*args)
    seconds = time.perf_counter() - start
    means = (
        f"{name} {np.nanmean([row.get(name, np.nan) for row in rows]):.4f}"
        for name in ("mcd_c0", "log_f0_rmse")
    )
    print(f"{label}: {seconds:.2f} s, {', '.join(means)}")
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    torch.manual_seed(0)
    clips = []
    for path in find_recordings(parser.parse_args().folder):
        for phrase in load_audio(path, RATE)[0].split(5 * RATE):
            slower = resample(phrase, RATE, 1.03 * RATE)
            if len(phrase) >= RATE:
                clips.append(Clip(slower + 1e-4 * torch.randn_like(slower), RATE, phrase))
    clips.sort(key=lambda clip: -len(clip.audio))  # so that the processes finish together
    pairs = [[32768 * audio.double().numpy() for audio in (clip.audio, clip.reference)] for clip in clips]

    cores = torch.get_num_threads()
    print(f"{len(clips)} pairs, {sum(len(clip.reference) for clip in clips) / RATE:.0f} s, {cores} cores")
    print(", ".join(f"{name} {version(name)}" for name in ("torch", "pysptk", "pyworld", "fastdtw")))
    fast = timed("lightning_vocal, first run", ours, clips)
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with multiprocessing.get_context("spawn").Pool(cores) as pool:
        pool.map(time.sleep, [5] * cores, 1)  # start-up is not timed
        slow = timed("baseline", pool.map, baseline, pairs, 1)
    print(f"{slow / fast:.1f} times as fast")


if __name__ == "__main__":
    main()
