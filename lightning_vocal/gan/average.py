"""The exponential moving average of the generator, which validation, test and predict use."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_vocal.checkpoints import uncompiled
from lightning_vocal.compat import lerp_each, reshard
from lightning_vocal.distributed import laid_out_like, local, whole


class MovingAverage:
    """Averages of the generator's parameters, placed and sharded as those are, in float32 at least."""

    def __init__(self, decay: float | None) -> None:
        self.decay = decay
        self._averages: dict[str, Tensor] = {}
        self._parameters: list[Tensor] = []
        self._local_averages: list[Tensor] = []
        self._training_weights: list[Tensor] | None = None  # set while the generator holds the average

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the training weights: a copy made during validation keeps the average as its own."""
        return vars(self) | {"_training_weights": None}

    def start(self, generator: nn.Module) -> None:
        """Begin at the generator's weights, or go on from the averages that were loaded."""
        if self.decay is None:
            self.load({})  # a loaded average would go stale
        else:
            self._parameters, self._local_averages = self._pair_with(generator, copy=True)

    def update(self) -> None:
        if self.decay is not None:
            pairs = zip(self._parameters, self._local_averages, strict=True)
            weights = [local(weight).to(mean.dtype) for weight, mean in pairs]
            lerp_each(self._local_averages, weights, 1 - self.decay)

    @contextmanager
    def applied(self, module: Any) -> Iterator[None]:
        """Inside, the module's generator holds the average, if there is one."""
        outermost = self._training_weights is None
        reshard(module)
        if outermost:
            self._apply(module.generator)
        try:
            yield
        finally:
            reshard(module)
            if outermost:
                self._restore(module.generator)

    @contextmanager
    def suspended(self, generator: nn.Module) -> Iterator[None]:
        """Inside, the generator holds its training weights, even during validation."""
        applied = self._training_weights is not None
        self._restore(generator)
        try:
            yield
        finally:
            if applied:
                self._apply(generator)

    def save(self, trainer: Any, generator: nn.Module, checkpoint: dict[str, Any]) -> dict[str, Tensor]:
        """Leave the training weights in `checkpoint` and return the averages. All ranks must call it."""
        if self._training_weights is not None:
            with self.suspended(generator):
                checkpoint["state_dict"] = copy.deepcopy(trainer.strategy.lightning_module_state_dict())
        left_to_strategy = trainer is not None and getattr(trainer.strategy, "saves_shards", False)
        return self.by_name(generator, gather=not left_to_strategy)

    def by_name(self, generator: nn.Module, gather: bool = True) -> dict[str, Tensor]:
        """The averages, under every name of a tied parameter. To gather them on the CPU is a collective."""
        if not self._averages:
            return {}
        averages = {weight: self._averages[uncompiled(name)] for name, weight in generator.named_parameters()}
        if gather:
            averages = {weight: whole(average).to("cpu", copy=True) for weight, average in averages.items()}
        named = generator.named_parameters(remove_duplicate=False)
        return {uncompiled(name): averages[parameter] for name, parameter in named}

    def load(self, averages: dict[str, Tensor]) -> None:
        self._averages = dict(averages)  # `start` copies them, once they are sharded

    # Evaluation may run in inference mode. What is made there cannot be used in training afterwards.
    @torch.inference_mode(False)
    def _apply(self, network: nn.Module) -> None:
        if self._averages:
            parameters, averages = self._pair_with(network)
            self._training_weights = [local(parameter).clone() for parameter in parameters]
            for parameter, average in zip(parameters, averages, strict=True):
                local(parameter).copy_(average)

    @torch.inference_mode(False)
    def _restore(self, network: nn.Module) -> None:
        if self._training_weights is not None:
            for parameter, weight in zip(network.parameters(), self._training_weights, strict=True):
                local(parameter).copy_(weight)
            self._training_weights = None

    def _pair_with(self, network: nn.Module, copy: bool = False) -> tuple[list[Tensor], list[Tensor]]:
        """Return the parameters and this rank's part of their averages."""
        parameters: list[Tensor] = []
        averages = []
        for name, parameter in network.named_parameters():
            name, weight = uncompiled(name), parameter.detach()
            average = self._averages.get(name)
            if average is None or average.shape != weight.shape:  # new, or a checkpoint was loaded loosely
                average = weight.clone()
            elif copy or type(average) is not type(weight) or average.device != weight.device:
                average = laid_out_like(average, weight)
            self._averages[name] = average.to(torch.promote_types(weight.dtype, torch.float32))
            parameters.append(parameter)
            averages.append(local(self._averages[name]))
        return parameters, averages
