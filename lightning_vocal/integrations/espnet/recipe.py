"""The model, options and loaders that an ESPnet config describes. Only this file imports ESPnet."""

import inspect
import os
from argparse import Namespace
from collections.abc import Iterator, Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_vocal.audio import Clip
from lightning_vocal.distributed import forked_randomness
from lightning_vocal.errors import MissingExtraError, UsageError

_TASKS = {"svs": "GANSVSTask", "tts": "GANTTSTask", "codec": "GANCodecTask"}  # by the model's key in a config
_UNSUPPORTED = {
    "use_adapter": "Build the model, add the adapter, and pass it to ESPnetGANModule.",
    "grad_noise": "Add the noise in on_before_optimizer_step.",
}


def read_config(path: str | os.PathLike[str]) -> Namespace:
    """The config, over the defaults of its task, so that one from an older ESPnet has every option."""
    try:
        config = yaml.safe_load(Path(path).read_bytes())
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not a YAML file: {error}") from None
    if not isinstance(config, dict) or "optim2" not in config or not _TASKS.keys() & config.keys():
        raise UsageError(f"{path} is not the config.yaml of an ESPnet GAN-SVS, GAN-TTS or GAN codec run.")
    for option, advice in _UNSUPPORTED.items():
        if config.get(option):
            raise UsageError(f"{path} sets {option}, which from_recipe does not support. {advice}")
    return Namespace(**vars(_task(config).get_parser().parse_args([])) | config)


def build_model(recipe: Namespace) -> nn.Module:
    with forked_randomness(torch.device("cpu")):
        _seed(recipe.seed)
        model = _task(vars(recipe)).build_model(recipe)
    for name, parameter in model.named_parameters():
        if any(name == frozen or name.startswith(f"{frozen}.") for frozen in recipe.freeze_param):
            parameter.requires_grad_(False)
    return model


def module_options(recipe: Namespace) -> dict[str, Any]:
    """ESPnetGANModule's arguments for the same training."""
    classes, kinds = _espnet("tasks.abs_task"), _espnet("schedulers.abs_scheduler")
    options: dict[str, Any] = {
        "generator_first": recipe.generator_first,
        "skip_discriminator_prob": recipe.skip_discriminator_prob,
        "accumulate_batches": recipe.accum_grad,
        "max_grad_norm": recipe.grad_clip if recipe.grad_clip > 0 else None,
        "grad_norm_type": recipe.grad_clip_type,
        "clip_whole_model": recipe.grad_clip > 0,
    }
    config, intervals = vars(recipe), set()
    for network, suffix in (("generator", ""), ("discriminator", "2")):
        optimizer = classes.optim_classes[config[f"optim{suffix}"]]
        options[f"{network}_optimizer"] = partial(optimizer, **config[f"optim{suffix}_conf"])
        if name := config[f"scheduler{suffix}"]:
            scheduler = classes.scheduler_classes[name]
            options[f"{network}_scheduler"] = partial(scheduler, **config[f"scheduler{suffix}_conf"])
            if scheduler is torch.optim.lr_scheduler.ReduceLROnPlateau:
                stat = recipe.val_scheduler_criterion[1]
                owner = "discriminator" if stat.startswith("discriminator") else "generator"
                options["scheduler_monitor"] = f"val/loss/{owner}/{stat}"
            elif issubclass(scheduler, kinds.AbsValEpochStepScheduler):
                raise UsageError(
                    f"The scheduler {name} both warms up and reads a score, which is not supported."
                )
            else:
                intervals.add("step" if issubclass(scheduler, kinds.AbsBatchStepScheduler) else "epoch")
    if len(intervals) > 1:
        raise UsageError(
            "The recipe steps one scheduler by the batch and one by the epoch; here they share one."
        )
    return options | {"scheduler_interval": intervals.pop() if intervals else "epoch"}


def training_loader(recipe: Namespace, module: LightningModule) -> "EpochLoader":
    wanted = "16-mixed" if recipe.use_amp else f"{recipe.train_dtype.removeprefix('float')}-true"
    if wanted != "32-true" and module.trainer.precision == "32-true":
        rank_zero_warn(
            f'The recipe does not train in float32. For its precision, use Trainer(precision="{wanted}").'
        )
    return EpochLoader(recipe, module.trainer, "train")


class EpochLoader:
    """ESPnet's loader for the Trainer's epoch. It shares each batch among the ranks itself."""

    def __init__(self, recipe: Namespace, trainer: Trainer, mode: str) -> None:
        self._factory, self._trainer = _factory(recipe, mode, trainer.world_size > 1), trainer
        self._seed = recipe.seed if mode == "train" else None

    def __len__(self) -> int:
        return len(self._factory.build_iter(self._trainer.current_epoch + 1))

    def __iter__(self) -> Iterator[Any]:
        epoch = self._trainer.current_epoch + 1
        if self._seed is not None:  # as ESPnet does, so that the run draws the numbers that it would have
            _seed(self._seed + epoch)
        yield from self._factory.build_iter(epoch)


def validation_loader(recipe: Namespace, module: LightningModule) -> Any:
    """ESPnet's batches, as the items of a loader that Lightning or SVSValidation can share out."""
    loader = _factory(recipe, "valid", distributed=False).build_iter(1)
    if not isinstance(loader, DataLoader):  # a generator of chunks
        return EpochLoader(recipe, module.trainer, "valid")
    return DataLoader(_Batches(loader), batch_size=None, num_workers=loader.num_workers)


class _Batches(Dataset):
    def __init__(self, loader: Any) -> None:
        self._items, self._collate = loader.dataset, loader.collate_fn
        self._batches = list(loader.batch_sampler)

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: int) -> Any:
        return self._collate([self._items[key] for key in self._batches[index]])


def synthesizer_of(model: nn.Module) -> Any:
    """The part of a GAN-SVS or GAN-TTS model that makes a waveform; None for any other model."""
    part = getattr(model, "svs", None) or getattr(model, "tts", None)
    return part if hasattr(part, "inference") and hasattr(part, "fs") else None


def synthesize(model: nn.Module, names: list[str] | None, inputs: Mapping[str, Tensor]) -> list[Clip]:
    """Run ESPnet's inference on each item, from its score or text alone."""
    # ESPnet's own scripts load a GAN-TTS model's weights into its plain TTS model, which has the method.
    infer = getattr(type(model), "inference", None) or _espnet("tts.espnet_model").ESPnetTTSModel.inference
    keys = inputs.keys() & inspect.signature(infer).parameters.keys()
    clips = []
    for row in range(len(inputs["text"])):
        item = {key: inputs[key][row] for key in keys}
        item |= {k: item[k][: inputs[f"{k}_lengths"][row]] for k in keys if f"{k}_lengths" in inputs}
        audio = infer(model, **item, use_teacher_forcing=False)["wav"].flatten()
        reference, name = item.get("singing", item.get("speech")), names[row] if names else None
        clips.append(Clip(audio, synthesizer_of(model).fs, reference=reference, name=name))
    return clips


def _factory(recipe: Namespace, mode: str, distributed: bool) -> Any:
    for path, *_ in getattr(recipe, f"{mode}_data_path_and_name_and_type"):
        if not Path(path).exists():
            raise FileNotFoundError(
                f"The recipe reads {path}, which is not there. Run from the recipe's folder."
            )
    task = _task(vars(recipe))
    in_parts = recipe.multiple_iterator and mode == "train"
    build = task.build_multiple_iter_factory if in_parts else task.build_iter_factory
    return build(recipe, _espnet("train.distributed_utils").DistributedOption(distributed), mode)


def _task(config: Mapping[str, Any]) -> Any:
    kind = next(kind for kind in _TASKS if kind in config)
    return getattr(_espnet(f"tasks.gan_{kind}"), _TASKS[kind])


def _seed(seed: int) -> None:
    _espnet("torch_utils.set_all_random_seed").set_all_random_seed(seed)


def _espnet(name: str) -> Any:
    try:
        return import_module(f"espnet2.{name}")
    except ImportError as error:
        raise MissingExtraError(
            f"This needs ESPnet with all that it imports, and {error.name} is missing. Install "
            "lightning_vocal in the environment that ran the recipe."
        ) from error
