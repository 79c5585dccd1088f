"""Time every operation of both models at 32 windows on this GPU: each candidate tile, and PyTorch's own.

Prints the table for `lightning_vocal/kernels/tiles.py`, and writes every timing to OUT/tiles.json.
Compiling stops at a deadline. Triton caches what was built, so a second run gets further.
"""

import json
import multiprocessing
import os
import statistics
import time
from functools import cache
from importlib import import_module
from unittest import mock

import torch
from triton.runtime.jit import JITFunction

from benchmarks.inference_inputs import markdown, output_folder
from benchmarks.kernel_work import record, work
from lightning_vocal.inference.precision import own_math
from lightning_vocal.kernels import tiles

CUDA = torch.device("cuda", 0)
BUILD_SECONDS = 80


def candidates(key):
    op, arithmetic, shape = key
    if op == "lstm":
        if arithmetic == "fp32":
            return [(1, 1, 0, warps, 1) for warps in (8, 16)]
        return [(1, n, 0, 8, s) for n in (2, 4, 8, 16) for s in (3, 4)]
    if op == "conv_pool":
        blocks = [
            (64, 32, 4),
            (128, 32, 4),
            (128, 16, 4),
            (64, 64, 4),
            (128, 64, 8),
            (64, 128, 8),
            (128, 128, 8),
        ]
        return [(m, n, k, warps, s) for m, n, warps in blocks for k, s in [(16, 3), (32, 2), (32, 3)]]
    if op != "conv2d":
        return []
    filters, size, _, channels = shape
    if channels == 1:
        return [(m, 32, 16, warps, 1) for m, warps in [(64, 4), (128, 4), (256, 4), (256, 8)]]
    if channels == 5120:
        return [(m, n, k, 4, 3) for m in (16, 32) for n in (16, 32) for k in (64, 128)]
    blocks = [(128, 32, 4), (256, 32, 4), (256, 32, 8)] if filters == 32 else [(128, 64, 4), (256, 64, 8)]
    blocks += [(256, 64, 4)] if filters == 64 else []
    blocks += [(64, 128, 4), (128, 128, 4), (128, 128, 8), (256, 128, 8)] if filters >= 128 else []
    blocks += [(128, 256, 8)] if filters >= 256 else []
    if arithmetic != "16-bit":  # 128 sums a thread always spill beside 32-bit operands
        blocks = [(m, n, warps) for m, n, warps in blocks if m * n < 128 * 32 * warps]
    depths = [k for k in ((32, 64) if arithmetic == "16-bit" else (32,)) if k <= channels]
    stages = (2, 3) if size == 1 else (1, 2, 3, 5) if channels == 32 else (3, 4)
    return [(m, n, k, warps, s) for m, n, warps in blocks for k in depths for s in stages]


def distinct_calls():
    """The arguments' shapes and types, the options and `tf32`, by the key of the tile."""
    return {
        tiles.tile_key(name, args[1], tf32): (
            [None if x is None else (tuple(x.shape), x.dtype) for x in args],
            options,
            tf32,
        )
        for math in ("fp32", "tf32", "fp16")
        for _, name, args, options, tf32, _ in record(math, CUDA)
    }


def prepare(key, call, tile):
    """The library's version and the kernel with `tile`, bound to random arguments."""
    specs, options, tf32 = call
    op = getattr(import_module(f"lightning_vocal.kernels.ops.{key[0]}"), key[0])
    args = [spec and torch.randn(spec[0], dtype=spec[1], device=CUDA) for spec in specs]
    args[1] = args[1].abs() if key[0] == "stats_pool" else args[1] * 0.05

    def kernel():
        with (
            mock.patch.dict(tiles._HOPPER, {key: tile} if tile else {}),
            mock.patch.object(tiles, "_capability", return_value=(9, 0)),
        ):
            return op.kernel(
                *args, **options, tf32=tf32, new=lambda s, d: torch.empty(s, dtype=d, device=CUDA)
            )

    return args, lambda: op.reference(*args, **options), kernel


def build(job):
    """Compile a tile into Triton's cache, and say why it is unfit, if it is."""
    key, (specs, options, tf32), tile = job
    if key[0] == "lstm":
        specs = [((32, 20, *specs[0][0][2:]), specs[0][1]), specs[1]]
    run, compiled = JITFunction.run, []
    try:
        _, library, kernel = prepare(key, (specs, options, tf32), tile)
        with mock.patch.object(JITFunction, "run", lambda *a, **k: compiled.append(run(*a, **k))):
            result = kernel().float()
        with own_math(CUDA, tf32=False):
            expected = library().float()
        error = ((result - expected).norm() / expected.norm()).item()
    except torch.AcceleratorError as failure:
        print(key, tile, failure, flush=True)
        os._exit(1)  # the CUDA context is lost, and every later tile would take the blame
    except Exception as failure:
        return type(failure).__name__
    if not error < (1e-4 if key[1] == "fp32" else 5e-3):
        return f"wrong by {error:.1e}"
    return "spills" if compiled[0].n_spills else None


def build_all(jobs):
    """The fault of each job, in order for as long as there is time."""
    deadline = time.monotonic() + BUILD_SECONDS
    with multiprocessing.get_context("spawn").Pool(min(14, multiprocessing.cpu_count())) as workers:
        results = [workers.apply_async(build, [job]) for job in jobs]
        for result in results:
            result.wait(max(0, deadline - time.monotonic()))
        return [result.get() if result.ready() else "not built" for result in results]


@cache
def first_graph():
    """A graph whose pool the others share, and its stream. A pool cannot be joined once it has no graph."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph, stream=stream):
        torch.zeros(1, device=CUDA)
    return graph, stream


def microseconds(function, launches=4):
    function()
    graph, (first, stream) = torch.cuda.CUDAGraph(), first_graph()
    with torch.cuda.stream(stream):
        graph.capture_begin(first.pool())
        for _ in range(launches):
            function()
        graph.capture_end()
    times = []
    for _ in range(5):
        start, end = torch.cuda.Event(True), torch.cuda.Event(True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end) / launches)
    return statistics.median(times)


def main():
    out = output_folder(__doc__)
    calls = distinct_calls()
    jobs = [(key, call, tile) for key, call in calls.items() for tile in [None, *candidates(key)]]
    jobs.sort(key=lambda job: (job[2] is not None, job[0][1]))  # today's tiles; then 16-bit, fp32, tf32
    faults = build_all(jobs)
    print(f"{faults.count('not built')} of {len(jobs)} tiles were not built in time")
    trials, rows, table = [], [], ""
    for (key, call, tile), fault in zip(jobs, faults, strict=True):
        took = microseconds(prepare(key, call, tile)[2]) if fault in (None, "spills") else None
        trials.append({"key": key, "tile": tile, "fault": fault, "microseconds": took})
    (out / "tiles.json").write_text(json.dumps(trials))
    for key, call in sorted(calls.items()):
        current, *others = [trial for trial in trials if trial["key"] == key]
        fit = [trial for trial in [current, *others] if not trial["fault"]]
        best = min(fit, key=lambda trial: trial["microseconds"], default=current)
        args, library, kernel = prepare(key, call, best["tile"])
        row = {"op": key[0], "math": key[1], "weight": key[2], "now µs": current["microseconds"]}
        row["best µs"] = best["microseconds"]
        if key[0] != "lstm":  # its reference is a loop; the models' benchmark compares it with cuDNN
            with own_math(CUDA, call[2]):
                row["PyTorch µs"] = microseconds(library)
        rows.append(row | work(key[0], args, kernel()))
        table += f"    {key}: {best['tile']},\n" if best["tile"] else ""
    (out / "tiles.md").write_text(f"{markdown(rows)}\n```\n{table}```\n")
    print(table)


if __name__ == "__main__":
    main()
