"""One bidirectional layer on PyTorch's own LSTM: cuDNN on CUDA, and a direction a thread on the CPU."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lightning_vocal.inference.threads import both

_LSTM_MODE = 2  # among oneDNN's kinds of recurrent layer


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
        halves = both(lambda: _run(forward, steps, False), lambda: _run(backward, steps, True))
        return torch.cat(halves, -1).transpose(0, 1).to(x.dtype)

    return layer


def _run(module: nn.LSTM, steps: Tensor, reverse: bool) -> Tensor:
    """One direction on the CPU, over `(steps, batch, features)`."""
    batch, hidden = steps.shape[1], module.hidden_size
    if batch > 2 or not torch.backends.mkldnn.is_available():
        return module(steps.flip(0))[0].flip(0) if reverse else module(steps)[0]
    # For so few windows oneDNN's training kernel is faster than the one for inference, and grad mode selects
    # it. Nothing here requires a gradient, so no graph is made.
    w_ih, w_hh, b_ih, b_hh = module.parameters()
    zeros = steps.new_zeros(batch, hidden)
    with torch.enable_grad():
        return torch.mkldnn_rnn_layer(
            *(steps, w_ih, w_hh, b_ih, b_hh, zeros, zeros),
            reverse=reverse,
            batch_sizes=[],
            mode=_LSTM_MODE,
            hidden_size=hidden,
            num_layers=1,
            has_biases=True,
            bidirectional=False,
            batch_first=False,
            train=False,
        )[0]


def _module(*directions: tuple[Tensor, ...]) -> nn.LSTM:
    weight = directions[0][0]
    # Made on "meta", because initializing it would draw from the random generator that training uses.
    module = nn.LSTM(weight.shape[1], len(weight) // 4, bidirectional=len(directions) == 2, device="meta")
    module = module.to(weight.dtype).to_empty(device=weight.device).eval().requires_grad_(False)
    for parameter, value in zip(module.parameters(), sum(directions, ()), strict=True):
        parameter.copy_(value)
    module.flatten_parameters()
    return module
