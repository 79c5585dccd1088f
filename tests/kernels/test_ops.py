"""Each kernel and each reference against torch.nn in float64, on odd shapes, into memory full of NaN."""

import pickle
from math import prod

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from lightning_vocal.inference import Embedder
from lightning_vocal.inference.precision import DTYPES, own_math
from lightning_vocal.kernels.ops.conv2d import conv2d
from lightning_vocal.kernels.ops.conv_pool import conv_pool
from lightning_vocal.kernels.ops.instance_norm import instance_norm
from lightning_vocal.kernels.ops.lstm import lstm
from lightning_vocal.kernels.ops.packed_conv2d import PackedConv2d, can_pack
from lightning_vocal.kernels.ops.stats_pool import stats_pool
from lightning_vocal.kernels.ops.winograd import WinogradConv2d

TOLERANCE = {"fp32": 1e-5, "tf32": 2e-3, "fp16": 2e-3}  # of the largest error, over the largest value
GUARD = 256
maths = pytest.mark.parametrize("math", TOLERANCE)


@pytest.fixture(autouse=True)
def truncating_products(monkeypatch):
    """Make the interpreter drop the 13 low bits of a TF32 operand, as tensor cores do."""
    exact = InterpreterBuilder.create_dot

    def dot(builder, a, b, total, precision, *rest):
        if precision.name == "TF32" and a.data.dtype == np.float32:
            a, b = (TensorHandle((x.data.view(np.int32) & -8192).view(np.float32), x.dtype) for x in (a, b))
        return exact(builder, a, b, total, precision, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)


def guarded(shape, dtype, device):
    memory = torch.full((prod(shape) + 2 * GUARD,), torch.nan, dtype=dtype, device=device)
    return memory, memory[GUARD:-GUARD].view(shape)


def check(op, device, math, expected, *args, **options):
    """NaN surrounds every tensor, so a stray read spoils the result and a stray write shows."""
    args = [x if x is None else guarded(x.shape, x.dtype, device)[1].copy_(x) for x in args]
    allocations = []

    def new(shape, dtype):
        allocations.append(guarded(shape, dtype, device))
        return allocations[-1][1]

    with own_math(device, math == "tf32"):
        plain, fast = (
            op.reference(*args, **options),
            op.kernel(*args, **options, new=new, tf32=math == "tf32"),
        )
    assert plain.dtype == fast.dtype
    bound = TOLERANCE[math] * expected.abs().max().item()
    for result in (plain, fast):
        torch.testing.assert_close(result.cpu().double(), expected, rtol=0, atol=bound)
    [(memory, _)] = allocations
    assert memory[:GUARD].isnan().all() and memory[-GUARD:].isnan().all()


@maths
@pytest.mark.parametrize(
    ("shape", "filters", "size", "stride", "residual", "slope"),
    [
        ((2, 7, 11, 1), 32, 3, 1, False, 0.0),
        ((3, 7, 9, 32), 32, 3, 1, True, 0.0),
        ((2, 9, 6, 32), 64, 3, 2, False, 0.0),
        ((2, 9, 6, 32), 64, 1, 2, False, 1.0),
        ((1, 1, 1, 5), 67, 3, 1, True, 0.01),
        ((3, 1, 47, 60), 19, 1, 1, False, 0.01),
        ((3, 1, 43, 128), 7, 1, 1, False, 1.0),
    ],
)
def test_conv2d(kernel_device, math, shape, filters, size, stride, residual, slope):
    x, weight = (torch.randn(s).to(DTYPES[math]) for s in (shape, (filters, size, size, shape[3])))
    bias = torch.randn(filters)
    y = F.conv2d(x.double().movedim(3, 1), weight.double().movedim(3, 1), bias.double(), stride, size // 2)
    y = y.movedim(1, 3)
    skip = torch.randn(y.shape).to(x.dtype) if residual else None
    expected = F.leaky_relu(y + skip if residual else y, slope)
    check(conv2d, kernel_device, math, expected, x, weight, bias, skip, stride=stride, slope=slope)


def test_tf32_does_not_shrink_the_signal_layer_by_layer(kernel_device, embedding_weights):
    fbank = 3 * torch.randn(1, 9, 80)
    expected = Embedder.from_pretrained(embedding_weights)(fbank)
    model = Embedder.from_pretrained(embedding_weights, device=kernel_device, math="tf32", backend="triton")
    assert (model(fbank).cpu() - expected).norm() < 4e-3 * expected.norm()


@maths
@pytest.mark.parametrize(
    ("shape", "filters", "taps", "stride", "absolute"),
    [((2, 2345, 1), 80, 251, 10, True), ((1, 271, 1), 80, 251, 10, True), ((3, 203, 7), 35, 5, 1, False)],
)
def test_conv_pool(kernel_device, math, shape, filters, taps, stride, absolute):
    x, weight = (torch.randn(s).to(DTYPES[math]) for s in (shape, (filters, taps, shape[2])))
    bias = torch.randn(filters)
    y = F.conv1d(x.double().mT, weight.double().mT, bias.double(), stride)
    expected = F.max_pool1d(y.abs() if absolute else y, 3).mT
    check(conv_pool, kernel_device, math, expected, x, weight, bias, stride=stride, absolute=absolute)


@pytest.mark.parametrize("math", ["fp32", "fp16"])
@pytest.mark.parametrize("shape", [(2, 17_001, 1), (3, 1237, 19), (1, 2, 64)])
def test_instance_norm(kernel_device, math, shape):
    x, weight, bias = 3 * torch.randn(shape) + 10, torch.randn(shape[2]), torch.randn(shape[2])
    expected = F.leaky_relu(F.instance_norm(x.double().mT, weight=weight.double(), bias=bias.double())).mT
    check(instance_norm, kernel_device, math, expected, x, weight, bias, slope=0.01, dtype=DTYPES[math])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_stats_pool(kernel_device, dtype):
    x, masks = (torch.randn(2, 21, 131) + 5).to(dtype), torch.rand(2, 5, 21)
    masks[0, 1], masks[1, 0, :17], masks[1, 4] = 1, 0, 0
    expected = torch.zeros(2, 5, 262, dtype=torch.float64)
    for window, mask in masks.sum(2).nonzero():
        values, weights = x[window].double(), masks[window, mask].double()
        deviation = values.T.cov(aweights=weights).diag().sqrt()
        expected[window, mask] = torch.cat([weights @ values / weights.sum(), deviation])
    check(stats_pool, kernel_device, "fp32", expected, x, masks)


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
@pytest.mark.parametrize("math", ["fp32", "fp16"])
@pytest.mark.parametrize(("batch", "steps", "scale"), [(3, 7, 1), (11, 1, 1), (1, 5, 100)])
def test_lstm(kernel_device, math, batch, steps, scale):
    """A scale of 100 saturates the gates, where a careless tanh is NaN."""
    library = torch.nn.LSTM(9, 128, batch_first=True, bidirectional=True).to(DTYPES[math]).double()
    w_ih, w_hh, b_ih, b_hh = map(torch.stack, zip(*library.requires_grad_(False).all_weights, strict=True))
    x = scale * 5 * torch.randn(batch, steps, 9, dtype=torch.float64)
    gates = F.linear(x, w_ih.flatten(0, 1), (b_ih + b_hh).flatten()).float().view(batch, steps, 2, 4, 128)
    weight = w_hh.view(2, 4, 128, 128).mT.to(DTYPES[math])
    check(lstm, kernel_device, math, library(x)[0], gates, weight, dtype=DTYPES[math])


@pytest.mark.parametrize("relu", [True, False])
@pytest.mark.parametrize(
    ("layer", "shape", "size", "stride", "dtype"),
    [
        (PackedConv2d, (2, 7, 11, 1), 3, 1, torch.float32),
        (PackedConv2d, (1, 9, 6, 32), 3, 2, torch.float32),
        (PackedConv2d, (1, 1, 6, 5), 1, 2, torch.float32),
        (PackedConv2d, (1, 9, 6, 32), 3, 1, torch.bfloat16),
        (WinogradConv2d, (1, 131, 10, 64), 3, 1, torch.float32),
        (WinogradConv2d, (1, 1, 5, 3), 3, 1, torch.float32),
    ],
)
def test_the_cpus_convolutions(layer, shape, size, stride, dtype, relu):
    if not can_pack(dtype):
        pytest.skip(f"this processor has no packed convolution in {dtype}")
    x, weight = torch.randn(shape).to(dtype), torch.randn(6, size, size, shape[3]).to(dtype)
    bias = torch.randn(6)
    convolve = pickle.loads(pickle.dumps(layer(weight, bias, *[stride] * (stride > 1))))
    linear = conv2d.reference(x.double(), weight.double(), bias, stride=stride, slope=1.0)
    first = linear.relu() if relu else linear
    second = (linear + first).relu() if relu else linear + first
    result, tolerance = convolve(x, relu=relu), 1e-5 if dtype == torch.float32 else 5e-3
    assert (result - first).norm() < tolerance * first.norm()
    assert (convolve(x, result, relu=relu) - second).norm() < tolerance * second.norm()
