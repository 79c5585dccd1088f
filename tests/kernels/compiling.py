"""Compile the models' kernels for several GPUs, without a GPU, and print what each one uses.

    python -m tests.kernels.compiling [--all]

It is a program of its own because a process that interprets kernels cannot compile them.

Layers that differ only in their number of channels, filter size or result type are variants of one kind: the
same code and tile, with loops of other lengths. Every kind is compiled for every architecture. Every variant
is compiled for sm_90, and for one of sm_80, sm_86 and sm_89, which share Triton's code generator.
With --all, every variant is compiled for every architecture.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from lightning_vocal.inference import Embedder, Segmenter, embedder_weights, segmenter_weights
from lightning_vocal.inference.weights import Weights

# Which of a kind's variants each architecture gets.
SHARES = {80: slice(0, None, 3), 86: slice(1, None, 3), 89: slice(2, None, 3), 90: slice(None), 120: slice(1)}
OF_THE_LAYER = {"CHANNELS", "FILTERS", "TERMS", "HOP", "ABSOLUTE", "SIZE"}


def launches(capability):
    """For each kind, the distinct `(kernel, arguments, options)` that the models launch on such a GPU."""
    kinds = defaultdict(dict)

    def record(kernel, *args, grid, warmup, **options):
        shared = {key: value for key, value in options.items() if key not in OF_THE_LAYER}
        types = [x.dtype for x in args if isinstance(x, torch.Tensor)]
        kinds[str((kernel.__name__, types[0], shared))][str((types, options))] = kernel, args, options

    with (
        mock.patch.object(JITFunction, "run", record),
        mock.patch("lightning_vocal.inference.model._require_triton"),
        mock.patch("lightning_vocal.kernels.tiles._capability", return_value=divmod(capability, 10)),
    ):
        for model, shapes, batch in [
            (Segmenter, segmenter_weights.SHAPES, torch.zeros(1, 4000)),
            (Embedder, embedder_weights.SHAPES, torch.zeros(1, 16, 80)),
        ]:
            weights = Weights("", {name: torch.zeros(shape) for name, shape in shapes.items()})
            for math in model._MATHS:
                model(weights, device="cpu", math=math, backend="triton", cuda_graph=False)(batch)
    return [list(variants.values()) for variants in kinds.values()]


def compile_for(capability, kernel, args, options):
    """Specialized on its arguments as a launch would be."""
    driver = mock.Mock()
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    driver.get_current_device.return_value = capability  # Triton keeps its kernels by device
    triton.runtime.driver.set_active(driver)
    compiled = kernel.warmup(*args, grid=(1,), **options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    return {
        "capability": int(re.search(r"\.target sm_(\d+)", compiled.asm["ptx"])[1]),
        "kernel": compiled.name,
        "types": [str(x.dtype) for x in args if isinstance(x, torch.Tensor)],
        "options": options,
        "shared": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": "mma" in compiled.asm["ptx"].replace("gamma", ""),
    }


def main(everything):
    triton.knobs.compilation.disable_line_info = True  # the machine code is the same, and comes sooner
    for capability, share in SHARES.items():
        for variants in launches(capability):
            for launch in variants if everything else variants[share] or variants[-1:]:
                print(json.dumps(compile_for(capability, *launch)), flush=True)


if __name__ == "__main__":
    main(everything="--all" in sys.argv)
