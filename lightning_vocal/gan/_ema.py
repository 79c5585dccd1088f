"""An exponential moving average of a network's parameters."""

import torch
from torch import Tensor, nn

from lightning_vocal.distributed._shards import laid_out_like, local, whole
from lightning_vocal.distributed._torch import lerp_each


def uncompiled(name: str) -> str:
    """A parameter's name without the level that `torch.compile` adds."""
    return name.replace("_orig_mod.", "")


class EMA:
    """The averages follow their parameters' device and sharding, and are kept in float32 at least."""

    def __init__(self) -> None:
        self._averages: dict[str, Tensor] = {}
        self._parameters: list[Tensor] = []
        self._local_averages: list[Tensor] = []
        self._training_weights: list[Tensor] | None = None

    def __bool__(self) -> bool:
        return bool(self._averages)

    @property
    def applied(self) -> bool:
        return self._training_weights is not None

    def start(self, network: nn.Module) -> None:
        """Begin at the network's weights, or go on from the averages already here."""
        if not self:
            for name, parameter in network.named_parameters():
                dtype = torch.promote_types(parameter.dtype, torch.float32)
                self._averages[uncompiled(name)] = parameter.detach().to(dtype, copy=True)
        self._parameters, self._local_averages = self._pair_with(network)

    def update(self, decay: float) -> None:
        pairs = zip(self._parameters, self._local_averages, strict=True)
        lerp_each(self._local_averages, [local(weight).to(mean.dtype) for weight, mean in pairs], 1 - decay)

    # Evaluation may run in inference mode. What is made there cannot be used in training afterwards.
    @torch.inference_mode(False)
    def apply(self, network: nn.Module) -> None:
        """Put the averages into the network until `restore`."""
        if self and not self.applied:
            parameters, averages = self._pair_with(network)
            self._training_weights = [local(parameter).clone() for parameter in parameters]
            for parameter, average in zip(parameters, averages, strict=True):
                local(parameter).copy_(average)

    @torch.inference_mode(False)
    def restore(self, network: nn.Module) -> None:
        if self._training_weights is not None:
            for parameter, weight in zip(network.parameters(), self._training_weights, strict=True):
                local(parameter).copy_(weight)
            self._training_weights = None

    def state_dict(self, network: nn.Module) -> dict[str, Tensor]:
        """Whole tensors on the CPU, under every name of a tied parameter. All ranks must call it."""
        if not self:
            return {}
        averages = {
            parameter: whole(self._averages[uncompiled(name)]).to("cpu", copy=True)
            for name, parameter in network.named_parameters()
        }
        named = network.named_parameters(remove_duplicate=False)
        return {uncompiled(name): averages[parameter] for name, parameter in named}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._averages = {name: average.clone() for name, average in state.items()}

    def _pair_with(self, network: nn.Module) -> tuple[list[Tensor], list[Tensor]]:
        """Return the parameters and this rank's part of their averages."""
        parameters: list[Tensor] = []
        averages = []
        for name, parameter in network.named_parameters():
            name, weight = uncompiled(name), parameter.detach()
            average = self._averages.get(name)
            if average is None or average.shape != weight.shape:  # new since a checkpoint loaded loosely
                average = weight.clone()
            elif type(average) is not type(weight) or average.device != weight.device:
                average = laid_out_like(whole(average), weight)
            self._averages[name] = average.to(torch.promote_types(weight.dtype, torch.float32))
            parameters.append(parameter)
            averages.append(local(self._averages[name]))
        return parameters, averages
