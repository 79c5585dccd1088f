"""One bidirectional layer on PyTorch's own LSTM: cuDNN on CUDA, and a direction a thread on the CPU."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lightning_vocal.inference.threads import both


def library_lstm(input_weight: Tensor, hidden_weight: Tensor, bias: Tensor) -> Callable[[Tensor], Tensor]:
    """A map from `(batch, steps, features)` to `(batch, steps, 2 * hidden)`, in the weights' type.

    The arguments are `nn.LSTM`'s, stacked by direction, with its two biases summed.
    """
    directions = list(zip(input_weight, hidden_weight, bias, torch.zeros_like(bias), strict=True))
    if input_weight.device.type != "cpu":
        module = _module(*directions)
        return lambda x: module(x.transpose(0, 1))[0].transpose(0, 1)
    # In float16 the CPU would round the cell state too, which moves the log-probabilities by 0.7.
    forward, backward = (_module(direction).float() for direction in directions)

    def layer(x: Tensor) -> Tensor:
        steps = x.transpose(0, 1).float().contiguous()
        halves = both(lambda: forward(steps)[0], lambda: backward(steps.flip(0))[0].flip(0))
        return torch.cat(halves, -1).transpose(0, 1).to(x.dtype)

    return layer


def _module(*directions: tuple[Tensor, ...]) -> nn.LSTM:
    weight = directions[0][0]
    # Made on "meta", because initializing it would draw from the random generator that training uses.
    module = nn.LSTM(weight.shape[1], len(weight) // 4, bidirectional=len(directions) == 2, device="meta")
    module = module.to(weight.dtype).to_empty(device=weight.device).eval().requires_grad_(False)
    for parameter, value in zip(module.parameters(), sum(directions, ()), strict=True):
        parameter.copy_(value)
    module.flatten_parameters()
    return module
