import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# The most that one block may ask for, by the CUDA programming guide: 163, 99 and 227 KiB.
SHARED_MEMORY = {80: 166_912, 86: 101_376, 90: 232_448}
PRODUCTS = {"_conv2d", "_conv_pool", "_classify", "_lstm_float16"}


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_every_configuration_compiles_and_fits(capability, segmentation_onnx, embedding_weights):
    run = subprocess.run(
        [
            sys.executable,
            "-m",
            "tests.kernels.compiling",
            str(capability),
            segmentation_onnx,
            embedding_weights,
        ],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    kernels = json.loads(run.stdout)
    assert {k["kernel"] for k in kernels} == PRODUCTS | {"_instance_norm", "_stats_pool", "_lstm_float32"}
    assert [k for k in kernels if k["shared"] > SHARED_MEMORY[capability]] == []
    assert [k for k in kernels if k["kernel"] in PRODUCTS and not k["tensor_cores"]] == []
    assert [k for k in kernels if k["spilled"]] == []
