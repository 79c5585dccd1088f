"""No offset overflows at the largest sizes, and both checks of `hazards.py` catch a planted fault.

The check for races runs in every test that takes `kernel_device`.
"""

from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from torch._subclasses import FakeTensorMode
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import InterpretedFunction

from lightning_vocal.inference import Embedder, Segmenter, embedder, embedder_weights, segmenter_weights
from lightning_vocal.inference.weights import Weights
from lightning_vocal.inference.windows import MAX_SAMPLES
from lightning_vocal.kernels import INTERPRETED, conv2d
from tests.kernels.hazards import Race, refuse_races, run_last_program

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="kernels are compiled for the GPU here")


@triton.jit
def copy(source, target, read_step, write_step):
    lanes = tl.arange(0, 4)
    values = tl.load(source + tl.program_id(0) * read_step + lanes)
    tl.store(target + tl.program_id(0) * write_step + lanes, values)


def test_programs_that_share_one_element_are_refused(monkeypatch):
    refuse_races(monkeypatch)
    x, y = torch.zeros(2, 8)
    copy[(2,)](x, y, 0, 4)  # both may read an element,
    copy[(2,)](x, x, 4, 4)  # and each may replace its own
    with pytest.raises(Race, match="write one element"):
        copy[(2,)](x, y, 4, 3)
    with pytest.raises(Race, match="reads what another writes"):
        copy[(2,)](x, x, 3, 4)


def test_a_convolution_into_its_own_input_is_refused(monkeypatch):
    refuse_races(monkeypatch)
    x, weight, bias = torch.randn(1, 12, 12, 16), torch.randn(16, 3, 3, 16), torch.zeros(16)
    with pytest.raises(Race, match="_conv2d reads"):
        conv2d.kernel(x, weight, bias, new=lambda *_: x, tf32=False)


def run_largest(model, math):
    """Run the last program of each launch for the largest batch and window. Returns the kernels' names."""
    batch, launches = model._CLASSES[-1], {}
    shapes, inputs = {
        Segmenter: (segmenter_weights.SHAPES, [(batch, MAX_SAMPLES)]),
        Embedder: (
            embedder_weights.SHAPES,
            [(batch, MAX_SAMPLES // 160, 80), (batch, embedder._MAX_MASKS, 1)],
        ),
    }[model]

    def record(kernel, *args, grid, warmup, **options):
        sizes = [x for x in args if not isinstance(x, torch.Tensor)]
        launches[str((kernel.__name__, grid, sizes, options))] = kernel, grid, args, options

    with FakeTensorMode(), mock.patch.object(InterpretedFunction, "run", record):
        weights = Weights("", {name: torch.empty(shape) for name, shape in shapes.items()})
        model(weights, device="cpu", math=math, backend="triton", cuda_graph=False)(*map(torch.empty, inputs))
    for launch in launches.values():
        run_last_program(*launch)
    return {kernel.__name__ for kernel, *_ in launches.values()}


@pytest.mark.parametrize(
    ("model", "math", "kernels"),
    [
        (Segmenter, "fp32", {"_instance_norm", "_conv_pool", "_conv2d", "_lstm_float32"}),
        (Segmenter, "fp16", {"_instance_norm", "_conv_pool", "_conv2d", "_lstm_float16"}),
        (Embedder, "fp16", {"_conv2d", "_stats_pool"}),
    ],
)
def test_no_offset_overflows_at_the_largest_sizes(model, math, kernels):
    assert run_largest(model, math) == kernels


def test_a_batch_class_that_is_too_large_overflows(monkeypatch):
    monkeypatch.setattr(Segmenter, "_CLASSES", (1024,))
    with pytest.raises(InterpreterError, match="An offset of _conv_pool passes 32 bits"):
        run_largest(Segmenter, "fp32")


def test_more_masks_than_the_offsets_allow_are_refused():
    weights = Weights("", {name: torch.zeros(shape) for name, shape in embedder_weights.SHAPES.items()})
    model = Embedder(weights, device="cpu", math="fp32", backend="triton", cuda_graph=False)
    with pytest.raises(ValueError, match="at most 4,096 masks"):
        model(torch.zeros(1, 8, 80), torch.zeros(1, 4097, 1))
