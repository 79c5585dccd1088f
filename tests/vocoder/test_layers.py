import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from lightning_vocal.vocoder.layers import WeightNormed, shared_weights
from tests.vocoder.networks import GENERATORS, inputs

CONVOLUTIONS = {
    "dilated": lambda: nn.Conv1d(4, 6, 3, dilation=2, padding=2),
    "grouped": lambda: nn.Conv1d(4, 6, 5, stride=2, groups=2),
    "transposed": lambda: nn.ConvTranspose1d(4, 6, 4, 2, padding=1),
    "2-D": lambda: nn.Conv2d(4, 6, (3, 5), (1, 2)),
}


@pytest.mark.parametrize("kind", CONVOLUTIONS)
def test_values_and_gradients_are_pytorchs_with_a_gradient_penalty_too(kind):
    convolution = CONVOLUTIONS[kind]().double()
    theirs, ours = weight_norm(copy.deepcopy(convolution)), copy.deepcopy(WeightNormed(convolution))
    x = torch.randn(2, 4, *[9] * (convolution.weight.ndim - 2), dtype=torch.float64, requires_grad=True)

    def gradients(layer):
        with shared_weights():
            with torch.no_grad():  # a weight without a gradient must not serve the later calls
                target = layer(x.flip(0))
            loss = (layer(x) - target).square().sum() + layer(2 * x).tanh().sum()
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return loss, *torch.autograd.grad(loss + slope.square().sum(), list(layer.parameters()))

    torch.testing.assert_close(gradients(ours), gradients(theirs))


def test_a_weight_is_shared_inside_the_context_alone(monkeypatch):
    layer, x, calls = WeightNormed(nn.Conv1d(2, 2, 1, bias=False)), torch.randn(1, 2, 5), []
    monkeypatch.setattr(layer, "normalized", lambda: calls.append(1) or WeightNormed.normalized(layer))
    with shared_weights():
        before, _ = layer(x), layer(x)
    assert len(calls) == 1
    layer.weight_g.data *= 2
    with shared_weights():
        torch.testing.assert_close(layer(x), 2 * before)


@pytest.mark.parametrize("name", ["standard-block-2", "mini-24k"])
def test_nsf_hifigan_compiles_as_one_graph(name):
    generator = GENERATORS[name]()
    mel, f0 = inputs(generator, 4)
    with shared_weights():
        torch.manual_seed(0)
        audio = torch.compile(generator, fullgraph=True, backend="eager")(mel, f0)
    torch.manual_seed(0)
    torch.testing.assert_close(audio, generator(mel, f0))
