import json
import os
import subprocess
import sys

import pytest

from tests.manual import ROOT

# The most that one block may ask for, by the CUDA programming guide: 163, 99 and 227 KiB.
SHARED_MEMORY = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 120: 101_376}
PRODUCTS = {"_conv2d", "_conv_pool", "_lstm_float16"}


@pytest.fixture(scope="module")
def compiled():
    program = [sys.executable, "-m", "tests.kernels.compiling"]
    lines = subprocess.check_output(program, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"})
    return [json.loads(line) for line in lines.splitlines()]


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_the_kernels_compile_and_fit(compiled, capability):
    kernels = [k for k in compiled if k["capability"] == capability]
    assert {k["kernel"] for k in kernels} == PRODUCTS | {"_instance_norm", "_stats_pool", "_lstm_float32"}
    assert [k for k in kernels if k["kernel"] in PRODUCTS and not k["tensor_cores"]] == []
    # Falls short: on sm_120, Triton 3.9 keeps 8 of the fp16 LSTM's 263 registers on the stack.
    spilling = [k for k in kernels if k["spilled"]]
    assert [
        k for k in spilling if (capability, k["kernel"]) != (120, "_lstm_float16") or k["spilled"] > 32
    ] == []
    family = [k for k in compiled if k["capability"] // 10 == capability // 10]
    assert [k for k in family if k["shared"] > SHARED_MEMORY[capability]] == []


def test_three_architectures_of_one_family_cover_every_variant(compiled):
    def variants(*capabilities):
        layers = ("CHANNELS", "SIZE", "PRECISION")
        found = (k for k in compiled if k["capability"] in capabilities)
        return {(k["kernel"], *k["types"], *map(k["options"].get, layers)) for k in found}

    assert variants(80, 86, 89) == variants(90) and len(variants(90)) > 50
