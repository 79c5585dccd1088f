"""The time of `compare` on five systems against five `evaluate` runs, and its memory at ten times the clips.

python -m benchmarks.compare_cost RECORDING
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from lightning_vocal.audio import load_audio, save_audio

SYSTEMS, CLIPS, SECONDS = "abcde", 12, 5


def cost(folder, *arguments):
    """The seconds of CPU and the peak GB of one command."""
    command = [sys.executable, "-m", "lightning_vocal", *arguments, "--device", "cpu"]
    _, status, usage = os.wait4(subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def main():
    song, rate = load_audio(sys.argv[1], 24000)
    for clips in (CLIPS, 10 * CLIPS):
        with tempfile.TemporaryDirectory() as folder:
            for clip in range(clips):
                real = song.roll(-7919 * clip)[: SECONDS * rate]
                for level, name in enumerate(["real", *SYSTEMS]):
                    save_audio(
                        Path(folder, name, f"{clip}.wav"), real + 1e-4 * level * torch.randn_like(real), rate
                    )
            systems = [f"{name}={name}" for name in SYSTEMS]
            seconds, peak = cost(folder, "compare", *systems, "--reference", "real", "--out", "out")
            print(f"compare on {clips} clips: {seconds:.0f} s of CPU, {peak:.2f} GB", flush=True)
            if clips == CLIPS:
                apart = sum(
                    cost(folder, "evaluate", name, "real", "--out", f"out_{name}")[0] for name in SYSTEMS
                )
                print(
                    f"five evaluate runs: {apart:.0f} s of CPU; the ratio is {seconds / apart:.2f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
