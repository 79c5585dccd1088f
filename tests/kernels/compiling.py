"""Compile every kernel that the models can launch for one GPU, without a GPU, and print what each uses.

    python -m tests.kernels.compiling 90 SEGMENTATION_WEIGHTS EMBEDDING_WEIGHTS

It is a program of its own because a process that interprets kernels cannot compile them.
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from lightning_vocal.inference import Embedder, Segmenter


def compile_only(capability, compiled):
    """A context in which a launch compiles its kernel, specialized as usual, and runs nothing."""
    driver = mock.Mock()
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    driver.get_current_device.return_value = driver.get_current_stream.return_value = 0
    triton.runtime.driver.set_active(driver)

    def launcher(function, grid):
        def warm_up(*args, **options):
            kernel = function.warmup(*args, grid=grid, **options)
            compiled[kernel.hash] = kernel, options

        return warm_up

    return mock.patch.object(JITFunction, "__getitem__", launcher)


def describe(kernel, options):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {
        "kernel": kernel.name,
        "options": options,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": "mma" in kernel.asm["ptx"].replace("gamma", ""),
    }


def main(capability, segmentation, embedding):
    compiled = {}
    with (
        compile_only(capability, compiled),
        mock.patch("lightning_vocal.inference.model._require_triton"),
        mock.patch("lightning_vocal.kernels.tiles._capability", return_value=divmod(capability, 10)),
    ):
        for model, source, shape in [
            (Segmenter, segmentation, (1, 4000)),
            (Embedder, embedding, (1, 16, 80)),
        ]:
            for math in model._MATHS:
                model.from_pretrained(source, math=math, backend="triton")(torch.zeros(shape))
    print(json.dumps([describe(*entry) for entry in compiled.values()]))


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
