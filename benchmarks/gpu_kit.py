"""Pack the wheels, weights and data that `make gpu-check` needs offline into .gpu-kit: `make gpu-kit`."""

import argparse
import shutil
import subprocess
import sys

from benchmarks.gpu_check import KIT
from benchmarks.inference_inputs import DATA, segmentation

# What an image with PyTorch, Triton, Lightning, onnx, SciPy, Matplotlib and pytest still lacks.
WHEELS = ["cachetools", "cffi", "platformdirs", "pycparser", "soundfile", "soxr"]
PLATFORMS = [
    "manylinux_2_28_x86_64",
    "manylinux_2_27_x86_64",
    "manylinux_2_17_x86_64",
    "manylinux2014_x86_64",
]
MAX_MIB = 60


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="the GPU machine's version")
    python = parser.parse_args().python
    shutil.rmtree(KIT, ignore_errors=True)
    target = [
        "--only-binary=:all:",
        f"--python-version={python}",
        *(f"--platform={each}" for each in PLATFORMS),
    ]
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", KIT / "wheels"]
    subprocess.run([*download, *target, *WHEELS], check=True)
    files = {path: KIT / "data" / path.relative_to(DATA) for path in DATA.rglob("*") if path.is_file()}
    for source, copy in (files | {segmentation(): KIT / "weights/model.onnx"}).items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)
    size = sum(path.stat().st_size for path in KIT.rglob("*") if path.is_file()) / 2**20
    print(f"{KIT.name} holds {size:.0f} MiB.")
    sys.exit(f"That is over {MAX_MIB}." if size > MAX_MIB else 0)


if __name__ == "__main__":
    main()
