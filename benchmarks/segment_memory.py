"""The peak memory and time of `lightning-vocal segment` on the CPU, for recordings of growing length."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.inference_inputs import markdown, recording, segmentation
from lightning_vocal.audio.io import save_audio


def measure(minutes):
    audio = recording(30)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "take.wav")
        save_audio(path, audio.repeat(2 * minutes), 16_000)
        command = ["segment", path, "--out", folder, "--weights", segmentation(), "--device", "cpu"]
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-m", "lightning_vocal", *command])
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return {
        "minutes": minutes,
        "samples MB": 2 * minutes * audio.nbytes // 10**6,
        "peak MB": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) // 10**6,
        "seconds": round(time.perf_counter() - start),
    }


if __name__ == "__main__":
    print(markdown([measure(minutes) for minutes in (10, 30, 120)]))
