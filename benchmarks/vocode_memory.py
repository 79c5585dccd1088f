"""The peak memory and time of `lightning-vocal vocode` on a long song, with an untrained generator.

python -m benchmarks.vocode_memory [--generator light] [--minutes 10] [vocode's options]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import soundfile
import torch

from lightning_vocal.audio.synthetic import sing_phrase
from lightning_vocal.vocoder import NSFHiFiGAN, SourceFilter, export_vocoder

GENERATORS = {"nsf": NSFHiFiGAN, "light": SourceFilter}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--generator", choices=GENERATORS, default="nsf")
    parser.add_argument("--minutes", type=float, default=10)
    args, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        model, song, out = (Path(folder, name) for name in ("model.safetensors", "song.wav", "out"))
        export_vocoder(GENERATORS[args.generator](), model)
        phrases = [sing_phrase(seed, seconds=3)[0].numpy() for seed in range(5)]
        with soundfile.SoundFile(song, "w", 44100, 1) as file:
            for index in range(round(args.minutes * 20)):
                file.write(phrases[index % len(phrases)])

        start = time.perf_counter()
        command = [
            sys.executable,
            "-m",
            "lightning_vocal",
            "vocode",
            model,
            song,
            "--out",
            out,
            "--device",
            "cpu",
        ]
        _, status, usage = os.wait4(subprocess.Popen(command + options).pid, 0)
        seconds = time.perf_counter() - start
        assert status == 0 and soundfile.info(out / "song.wav").frames == soundfile.info(song).frames
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"{args.generator}, {args.minutes:g} minutes, torch {torch.__version__}, "
        f"{torch.get_num_threads()} threads: peak {peak_bytes / 1e9:.2f} GB, {seconds:.0f} s, "
        f"{usage.ru_utime + usage.ru_stime:.0f} s of CPU"
    )


if __name__ == "__main__":
    main()
