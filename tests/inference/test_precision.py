"""PyTorch's precision switches inherit from one another and cannot be unset, so this needs a new process."""

import subprocess
import sys

from tests.manual import ROOT

PROGRAM = """
import torch
from lightning_vocal.inference.precision import float32_precision

b = torch.backends
CUDA, CPU = [b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn], [b.mkldnn.matmul, b.mkldnn.conv, b.mkldnn.rnn]

def read(switches):
    return [switch.fp32_precision for switch in switches]

def behaviour():
    '''What each switch reads now, and once the user has changed the topmost.'''
    top, found = b.fp32_precision, []
    for b.fp32_precision in ("none", "ieee", "tf32", top):
        found.append(read([b, b.cudnn, *CUDA, *CPU]))
    return found

for choice in [
    "pass",
    "b.fp32_precision = 'tf32'",
    "b.cudnn.fp32_precision = 'ieee'",
    "b.cudnn.rnn.fp32_precision = 'tf32'",
    "torch.set_float32_matmul_precision('medium')",
]:
    exec(choice)
    before = behaviour()
    for tf32 in (False, True):
        with float32_precision(torch.device("cuda"), tf32):
            with float32_precision(torch.device("cuda"), False):
                assert read(CUDA) == ["ieee"] * 3, choice
            assert read(CUDA) == ["tf32" if tf32 else "ieee"] * 3, choice
        with float32_precision(torch.device("cpu"), tf32):
            assert set(read(CPU)) <= {"ieee", "none"}, choice
        assert behaviour() == before, choice
"""


def test_switches_that_followed_their_parents_still_do():
    result = subprocess.run([sys.executable, "-c", PROGRAM], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
