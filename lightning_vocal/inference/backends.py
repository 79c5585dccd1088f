"""How `backend="auto"` chooses on a GPU: it times each path once, and remembers the winner."""

import hashlib
import json
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from math import prod
from pathlib import Path
from typing import Any

import torch

from lightning_vocal import kernels, locks
from lightning_vocal.files import cache_folder, write_text

FORMAT_VERSION = 1

Times = Mapping[str, Sequence[float]]
"""Each path's milliseconds, at each of the batch sizes that were timed."""


def why_not_triton(device: torch.device) -> str | None:
    """What makes the kernels not worth compiling for `device`, if anything."""
    if not kernels.INSTALLED:
        return "Triton is not installed"
    if device.type != "cuda" or torch.version.hip:
        return "the kernels are made for NVIDIA's GPUs"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "below compute capability 8.0 the kernels use no tensor cores, and compile for many minutes"
    return None


def remembered_path(settings: Mapping[str, Any], device: torch.device, measure: Callable[[], Times]) -> str:
    """The path that won for these `settings` on this kind of card, calling `measure` if none has yet.

    One process measures while the others wait for its answer, so that all ranks compute alike.
    """
    setup = {"format_version": FORMAT_VERSION, **settings, **describe_machine(device)}
    name = hashlib.sha256(json.dumps(setup, sort_keys=True).encode()).hexdigest()[:16]
    file = cache_folder() / "backends" / f"{name}.json"
    if path := _read(file):  # without the lock, which a read-only cache would refuse
        return path
    with locks.acquire(file.with_suffix(".lock")):
        if not (path := _read(file)):
            times = measure()
            path = winner(times)
            write_text(file, json.dumps(setup | {"milliseconds": times, "choice": path}, indent=1))
        return path


def winner(times: Times) -> str:
    """The fastest path, by geometric mean, of those that are at no batch size slower than PyTorch."""
    never_slower = [
        path
        for path in times
        if all(ours <= theirs for ours, theirs in zip(times[path], times["torch"], strict=True))
    ]
    return min(never_slower, key=lambda path: prod(times[path]))


def milliseconds(function: Callable[[], object], device: torch.device, repeats: int = 5) -> float:
    """The median time of a call by the wall clock, after one that compiles and captures."""
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        function()
        torch.get_device_module(device).synchronize(device)
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[1:])


def describe_machine(device: torch.device) -> dict[str, Any]:
    """All that a timing depends on, besides the model's settings."""
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),
        "triton": import_module("triton").__version__,
        "kernels": _kernels_digest(),
    }


@cache
def _kernels_digest() -> str:
    """Of their source, which also changes between the commits of one version."""
    files = sorted(Path(kernels.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def _read(file: Path) -> str | None:
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):  # a damaged file is measured again
        stored = json.loads(file.read_bytes())
        if stored["choice"] in stored["milliseconds"]:
            return stored["choice"]
    return None
