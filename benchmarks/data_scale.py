"""The memory and start-up time of `lightning-vocal fit` on one hour of audio and on ten.

    python -m benchmarks.data_scale FOLDER

FOLDER gets 3.2 GB of ten-second recordings, a pitch cache and the runs. Run again, it keeps the recordings
and the cache, and measures only the later starts. The networks are small, so that the data's share shows.
"""

import argparse
import os
import platform
import subprocess
import sys
import time
from pathlib import Path

import soundfile
import torch

from lightning_vocal.audio.synthetic import sing_phrase
from lightning_vocal.vocoder import SingingData

RATE, SECONDS, STEPS = 44100, 10, 20
CONFIG = f"""\
model:
  class_path: SingingVocoder
  init_args:
    generator: {{class_path: lightning_vocal.vocoder.HarmonicNoise, init_args: {{channels: 4}}}}
    discriminator:
      class_path: lightning_vocal.vocoder.SingingDiscriminator
      init_args: {{periods: [2], period_channels: [4, 4], resolutions: [256], resolution_channels: 4}}
data: {{class_path: SingingData, init_args: {{batch_size: 4}}}}
trainer: {{accelerator: cpu, max_steps: {STEPS}, limit_val_batches: 0}}
"""


def write_recordings(folder):
    """A folder for each hour. No two recordings are the same, or they would count once."""
    phrases = [sing_phrase(seed, RATE, SECONDS)[0] for seed in range(8)]
    for hour in range(10):
        (folder / str(hour)).mkdir(parents=True)
        for index in range(3600 // SECONDS):
            audio = phrases[index % 8].roll(3600 * hour + index)
            soundfile.write(folder / f"{hour}/{index}.wav", audio.numpy(), RATE, "PCM_16")


def fit(folder, songs, cache):
    """The seconds, CPU seconds and peak MB of one whole command."""
    command = [sys.executable, "-m", "lightning_vocal", "fit", "-c", folder / "fit.yaml", "--overwrite"]
    command += ["--out", folder / "run", "--data.paths", songs, "--data.cache_dir", cache]
    start = time.perf_counter()
    with (folder / "output.txt").open("w") as output:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=output, stderr=output).pid, 0)
    if status:
        raise SystemExit((folder / "output.txt").read_text())
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if not (folder / "songs").exists():
        write_recordings(folder / "songs")
    (folder / "fit.yaml").write_text(CONFIG)
    print(f"{platform.machine()}, {os.cpu_count()} cores, torch {torch.__version__}; fit for {STEPS} steps")
    for hours, songs in [(1, folder / "songs/0"), (10, folder / "songs")]:
        cache = folder / f"cache_{hours}"
        for start in ["later"] if cache.exists() else ["first", "later"]:
            seconds, cpu, peak = fit(folder, songs, cache)
            print(
                f"{hours:2} h, {start} start: {seconds:6.1f} s, {cpu:6.1f} CPU s, {peak:5.0f} MB", flush=True
            )
        began = time.perf_counter()
        SingingData(songs, cache_dir=cache).setup("fit")
        print(f"{hours:2} h, SingingData.setup alone: {time.perf_counter() - began:.2f} s", flush=True)


if __name__ == "__main__":
    main()
