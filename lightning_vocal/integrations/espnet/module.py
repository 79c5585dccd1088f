"""ESPnetGANModule: GANModule's loop around an unchanged ESPnet GAN model."""

import os
from argparse import Namespace
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn

from lightning_vocal.audio import Clip
from lightning_vocal.checkpoints import espnet_state, uncompiled
from lightning_vocal.distributed import whole
from lightning_vocal.errors import UsageError
from lightning_vocal.files import atomic_path
from lightning_vocal.gan import GANModule, TurnLosses
from lightning_vocal.integrations.espnet import files as espnet_files
from lightning_vocal.integrations.espnet import recipe as espnet_recipe

_OWN_WEIGHTS = "An ESPnet model weights its own losses: set its lambda_* arguments instead."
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

    recipe: Namespace | None = None  # the config that `from_recipe` read

    def __init__(self, model: nn.Module, *, clip_whole_model: bool = False, **options: Any) -> None:
        if options.get("loss_weights"):
            raise UsageError(_OWN_WEIGHTS)
        if options.get("discriminator_start_step"):
            rank_zero_warn(
                "discriminator_start_step holds the discriminator back, but an ESPnet model's generator loss "
                "keeps its adversarial terms."
            )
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
        if type(self).synthesize is ESPnetGANModule.synthesize and not espnet_recipe.synthesizer_of(model):
            self.synthesize = None  # type: ignore[assignment, method-assign]

    @classmethod
    def from_recipe(
        cls, config: str | os.PathLike[str], checkpoint: str | os.PathLike[str] | None = None, **options: Any
    ) -> "ESPnetGANModule":
        """Take over a run of ESPnet's GAN-SVS, GAN-TTS or GAN codec task. `trainer.fit(module)` resumes it.

        Args:
            config: The run's `config.yaml`, which gives the model, loaders, optimizers and schedulers.
            checkpoint: Its `checkpoint.pth`, for the weights, the optimizers, the schedulers, the epoch
                and the step. A file of weights alone starts a new run from them.
            **options: ESPnetGANModule's, in place of the recipe's.
        """
        recipe = espnet_recipe.read_config(config)
        if recipe.init_param and checkpoint is None:
            raise UsageError(
                f"{config} starts from init_param {recipe.init_param}. Pass that file as `checkpoint`."
            )
        module = cls(espnet_recipe.build_model(recipe), **espnet_recipe.module_options(recipe) | options)
        module.recipe = recipe
        # On the instance, as Lightning takes a class that has these methods to have data.
        loaders = {"train": espnet_recipe.training_loader, "val": espnet_recipe.validation_loader}
        for name, build in loaders.items():
            if not is_overridden(f"{name}_dataloader", module):
                setattr(module, f"{name}_dataloader", partial(build, recipe, module))
        if checkpoint is not None:
            saved = espnet_files.read(checkpoint)
            espnet_files.load_weights(module.model, module.generator, saved.pop("model"), checkpoint)
            if "optimizers" in saved:
                module._continue_from(espnet_files.as_lightning_checkpoint(saved))
        return module

    def load_espnet_weights(self, path: str | os.PathLike[str]) -> None:
        """Load the weights in `checkpoint.pth`, `<N>epoch.pth`, or a file of the generator's alone.

        No code from the file is run.
        """
        espnet_files.load_weights(self.model, self.generator, espnet_files.read(path)["model"], path)
        self.reset_ema()

    def save_espnet_weights(self, path: str | os.PathLike[str], ema: bool = True) -> None:
        """Write a file like ESPnet's `<N>epoch.pth`. Under FSDP2, all ranks must call it; rank 0 writes.

        Args:
            path: The file.
            ema: Take the generator's moving average, if there is one.
        """
        with self._gan.average.applied(self) if ema else self._gan.average.suspended(self.generator):
            state = {uncompiled(k): whole(v).to("cpu", copy=True) for k, v in self.model.state_dict().items()}
        if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
            with atomic_path(path) as temporary, temporary.open("wb") as file:
                torch.save(state, file)

    def synthesize(self, batch: Any) -> list[Clip]:
        """For SVSValidation: a GAN-SVS or GAN-TTS model's own inference. It is None for other models."""
        names = None if isinstance(batch, Mapping) else batch[0]
        return espnet_recipe.synthesize(self.model, names, _inputs(batch))

    def batch_weight(self, batch: Any) -> float | Tensor:
        """The batch's size. It only sets the loss's scale, as the model's own `weight` is what counts."""
        return super().batch_weight(_inputs(batch))

    def clipped_parameters(self, network: str) -> Iterable[nn.Parameter]:
        return self.model.parameters() if self._clip_whole_model else super().clipped_parameters(network)

    def turn_losses(self, turn: str, batch: Any, fake: Any, needs_graph: bool) -> TurnLosses:
        if self.loss_weights:
            raise UsageError(_OWN_WEIGHTS)
        # Each batch carries its own cache, so a skipped turn or an accumulation can never leave a stale one.
        for module, kept in zip(self._cachers, fake or [None] * len(self._cachers), strict=True):
            setattr(module, _CACHE, kept)
        output = self.model(forward_generator=turn == "generator", **_inputs(batch))
        made = [getattr(module, _CACHE) for module in self._cachers]
        for module in self._cachers:
            setattr(module, _CACHE, None)
        return _read_output(output, turn, made)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        # ESPnet looks under this key first. Finding none of its own, it would silently load nothing.
        checkpoint["module"] = espnet_state(checkpoint)

    def _continue_from(self, checkpoint: dict[str, Any]) -> None:
        self._gan.resume.imported, self._gan.resume.step = checkpoint, checkpoint["global_step"]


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
