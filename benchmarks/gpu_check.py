"""All the evidence that one visit to a GPU should give, in under 8 minutes and offline: `make gpu-check`.

Each part runs in a process of its own with a time limit, and writes to the report's folder as it goes, so
a part that fails or hangs costs no other. With `--device cpu` it rehearses the same steps at toy sizes.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import time
import zipfile
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path

ROOT = Path(__file__).parents[1]
KIT = ROOT / ".gpu-kit"


def parts(device, out):
    """Each part's arguments for Python, and its limit in seconds. Without "tiles" they add up to 470."""
    pattern, tests = r"mark\.gpu|kernel_device", sorted(ROOT.glob("tests/**/test_*.py"))
    files = [path for path in tests if re.search(pattern, path.read_text("utf-8"))]
    pytest = ["-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider"]
    if device == "cuda":
        parity, step = [*pytest, "-n", "12", "-m", "gpu", *files], "--batch-size 16 --frames 32 --steps 10"
    else:
        parity = [*pytest, *files, "-m", "not gpu", "-k", "stats_pool or instance_norm"]
        step = "--batch-size 1 --frames 8 --steps 2"
    common = ["--device", device]
    return {
        "parity": (parity, 190),
        "inference": (["-m", "benchmarks.inference_gpu", "--out", out, *common], 150),
        "step": (
            ["-m", "benchmarks.gan_step", "--vocoder", "--size=full", "--rounds=2", *step.split(), *common],
            45,
        ),
        "training": (["-m", "benchmarks.vocoder_training", *common], 85),
        "tiles": (["-m", "benchmarks.tiles", "--out", out], 150),
    }


def environment(device):
    """The kit fills in only what the machine lacks and what the caller has not set."""
    installed = {each.name.lower().replace("-", "_") for each in distributions() if each.name}
    for wheel in KIT.glob("wheels/*.whl"):
        if wheel.name.partition("-")[0].lower() not in installed:
            zipfile.ZipFile(wheel).extractall(KIT / "site")
    folders = {"LIGHTNING_VOCAL_WEIGHTS": KIT / "weights", "LIGHTNING_VOCAL_TEST_DATA": KIT / "data"}
    defaults = {key: str(folder) for key, folder in folders.items() if folder.is_dir()}
    paths = [str(ROOT), str(KIT / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    required = {
        "LIGHTNING_VOCAL_REQUIRE_DATA": "1",
        "LIGHTNING_VOCAL_REQUIRE_GPU": str(int(device == "cuda")),
    }
    own = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    return {"OMP_NUM_THREADS": "2"} | defaults | dict(os.environ) | required | own


def run(arguments, limit, log, variables):
    with log.open("w") as file:
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(
            command, cwd=ROOT, env=variables, stdout=file, stderr=file, process_group=0
        )
        try:
            return "failed" if process.wait(limit) else "passed"
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # pytest then prints the failures so far
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            return "ran out of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with the ranks and workers that it started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=lambda text: Path(text).resolve(), default="runs/gpu-check")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--only", nargs="+", choices=list(parts("cpu", "")), help="run just these parts")
    parser.add_argument("--sweep", action="store_true", help="then time the candidate tiles too")
    parser.add_argument("--patience", type=float, default=1, help="multiplies each part's time limit")
    args = parser.parse_args()
    variables = environment(args.device)
    probe = "import torch, lightning_vocal.training; raise SystemExit(0 if torch.cuda.is_available() else 3)"
    status = subprocess.run([sys.executable, "-c", probe], env=variables).returncode
    if status not in (0, 3):
        sys.exit("The package does not import here. Did `make gpu-kit` pack wheels for this Python?")
    if status and args.device == "cuda":
        sys.exit("PyTorch sees no CUDA device. To rehearse without one, run `make gpu-check DEVICE=cpu`.")
    args.out.mkdir(parents=True, exist_ok=True)
    chosen = (args.only or ["parity", "inference", "step", "training"]) + ["tiles"] * args.sweep
    lines, deadline = [], time.monotonic()
    for name, (arguments, limit) in parts(args.device, args.out).items():
        if name in chosen:
            start = time.monotonic()
            deadline += limit * args.patience  # so a part also has the time that those before it left
            outcome = run(arguments, deadline - start, args.out / f"{name}.txt", variables)
            lines.append(f"{name} on {args.device}: {outcome} after {time.monotonic() - start:.0f} s\n")
            (args.out / "summary.txt").write_text("".join(lines))
            print(lines[-1], end="", flush=True)
    sys.exit(not all(": passed" in line for line in lines))


if __name__ == "__main__":
    main()
