"""ESPnetGANModule: GANModule's loop around an unchanged ESPnet GAN model."""

import datetime
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_vocal.errors import UsageError
from lightning_vocal.gan.losses import TurnLosses
from lightning_vocal.gan.module import GANModule

_OPTIM_IDX = {"generator": 0, "discriminator": 1}
_CACHE = "_cache"  # where ESPnet's models keep the generator's output from one turn for the next


class ESPnetGANModule(GANModule):
    """Trains an unchanged ESPnet GAN model.

    `model(forward_generator=..., **batch)` must give `loss`, `stats`, `weight` and `optim_idx`.
    A batch is a dict, or ESPnet's pair of utterance ids and a dict.

    Args:
        model: It, or one module inside it, has a `generator` and a `discriminator`.
        clip_whole_model: Take the gradient norm as ESPnet does, over both networks, with what the
            generator's loss leaks into the discriminator.
        **options: GANModule's. The model weights its own losses, so `loss_weights` is not among them.
    """

    def __init__(self, model: nn.Module, *, clip_whole_model: bool = False, **options: Any) -> None:
        if options.get("loss_weights"):
            raise UsageError("An ESPnet model weights its own losses: set its lambda_* arguments instead.")
        owners = [
            module
            for module in model.modules()
            if all(isinstance(getattr(module, name, None), nn.Module) for name in _OPTIM_IDX)
        ]
        if not owners:
            raise UsageError(f"No module in {type(model).__name__} has a `generator` and a `discriminator`.")
        super().__init__(
            owners[0].get_submodule("generator"), owners[0].get_submodule("discriminator"), **options
        )
        # Registered only inside `model`, so `state_dict` has each weight once, as `model.<ESPnet's key>`.
        for name in _OPTIM_IDX:
            network = getattr(self, name)
            delattr(self, name)
            vars(self)[name] = network
        self.model = model
        self._clip_whole_model = clip_whole_model
        self._cachers = [m for m in model.modules() if hasattr(m, _CACHE) and owners[0] in m.modules()]

    def load_espnet_weights(self, path: str | os.PathLike[str]) -> None:
        """Load the weights in ESPnet's `checkpoint.pth` or `<N>epoch.pth`, without running any code."""
        try:
            with torch.serialization.safe_globals(_reporter_types()):
                state = torch.load(path, map_location="cpu", weights_only=True)
            state = state["model"] if "optimizers" in state else state
            shapes = {key: value.shape for key, value in state.items()}
        except OSError:
            raise
        except Exception as error:  # the unpickler raises whatever a foreign file's bytes lead it to
            raise UsageError(
                f"{path} is not an ESPnet checkpoint that loads without running code."
            ) from error
        expected = {key: value.shape for key, value in self.model.state_dict().items()}
        if different := sorted({key for key, _ in shapes.items() ^ expected.items()}):
            raise UsageError(
                f"{path} is for another model: {len(different)} weights differ, first {different[0]}."
            )
        self.model.load_state_dict(state)
        self.reset_ema()

    def batch_weight(self, batch: Any) -> float | Tensor:
        """A first guess that only keeps the loss's scale; the model's own `weight` is what counts."""
        return super().batch_weight(_inputs(batch))

    def clipped_parameters(self, network: str) -> Iterable[nn.Parameter]:
        return self.model.parameters() if self._clip_whole_model else super().clipped_parameters(network)

    def turn_losses(self, turn: str, batch: Any, fake: Any, needs_graph: bool) -> TurnLosses:
        # Each batch carries its own cache, so a skipped turn or an accumulation can never leave a stale one.
        for module, kept in zip(self._cachers, fake or [None] * len(self._cachers), strict=True):
            setattr(module, _CACHE, kept)
        output = self.model(forward_generator=turn == "generator", **_inputs(batch))
        made = [getattr(module, _CACHE) for module in self._cachers]
        for module in self._cachers:
            setattr(module, _CACHE, None)
        return _read_output(output, turn, made)


def _inputs(batch: Any) -> Mapping[str, Any]:
    inputs = batch[1] if isinstance(batch, tuple | list) and len(batch) == 2 else batch
    if not isinstance(inputs, Mapping):
        raise UsageError(
            f"An ESPnet batch is a dict, or (utterance ids, dict), not a {type(batch).__name__}."
        )
    return inputs


def _read_output(output: object, turn: str, fake: Any) -> TurnLosses:
    if not isinstance(output, Mapping) or not {"loss", "stats", "weight"} <= output.keys():
        got = f"the keys {sorted(output)}" if isinstance(output, Mapping) else f"a {type(output).__name__}"
        raise UsageError(f"The model must return a dict with loss, stats, weight and optim_idx, not {got}.")
    index, expected = output.get("optim_idx"), _OPTIM_IDX[turn]
    indices = set(index.reshape(-1).tolist()) if isinstance(index, Tensor) and index.dim() <= 1 else None
    if not (indices == {expected} or (isinstance(index, int) and index == expected)):
        raise UsageError(
            f"In the {turn}'s turn, optim_idx must be {expected}, as an int or a tensor of at most one "
            f"dimension, not {index!r}."
        )
    stats = {name: torch.as_tensor(value) for name, value in output["stats"].items() if value is not None}
    for name, value in {**stats, "loss": output["loss"]}.items():
        if value.numel() != 1:
            raise UsageError(f"The model's {name!r} must be one number, but has shape {tuple(value.shape)}.")
    loss = output["loss"].reshape(())
    named = {name: value.detach().reshape(()).float() for name, value in stats.items()}
    return TurnLosses(
        loss.to(torch.promote_types(loss.dtype, torch.float32)), named, fake, float(output["weight"])
    )


def _reporter_types() -> list[Any]:
    """The plain values, besides tensors, in the reporter's part of `checkpoint.pth`."""
    scalar = np.float64().__reduce__()[0]
    scalars = [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]  # NumPy 1 and 2
    return [datetime.timedelta, np.dtype, *scalars, *(type(np.dtype(kind)) for kind in ("f4", "f8", "i8"))]
