"""LightningCLI builds the module, data and Trainer; this gives them a run's folder and starts them."""

import os
import pkgutil
import signal
import warnings
from contextlib import ExitStack
from inspect import signature
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins import ClusterEnvironment
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

import lightning_vocal.training  # noqa: F401 (a class that has been imported can be named without its path)
from lightning_vocal import strategies
from lightning_vocal.cli.messages import config_error
from lightning_vocal.cli.progress_bar import CompactProgressBar
from lightning_vocal.compat import Patches
from lightning_vocal.distributed import SaveOnSignal, cluster_plugins
from lightning_vocal.errors import UsageError
from lightning_vocal.gan import GANModule
from lightning_vocal.outputs import RunFolder, locked
from lightning_vocal.outputs.checkpoint_io import AtomicCheckpointIO, is_url
from lightning_vocal.outputs.fit import OpenRun, Plan, plan_fit

FORMAT_VERSION = 2  # in which a saved `resume_settings` is null unless it was chosen


def run(command: str, settings: list[str], folder: Path | None, *, resume: bool, overwrite: bool) -> None:
    """Fit, validate or test."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "LightningCLI's args parameter")
            cli = _CLI(command, settings, folder)
        trainer, start, weights_only = cli.trainer, cli.config.ckpt_path, cli.config.weights_only is not False
        homes = _prepare_checkpointing(trainer, folder)
        with ExitStack() as stack:
            if command == "fit":
                start = _prepare_fit(cli, stack, homes, resume, overwrite)
                chosen = any(key.endswith(".resume_settings") and value for key, value in cli.config.items())
                if resume and not chosen and isinstance(cli.model, GANModule):
                    cli.model.resume_settings = "new"
            elif start is None and folder is None:
                rank_zero_warn("With no --run or --ckpt_path, the module is scored as its config builds it.")
            elif start is None and folder and not (start := RunFolder(folder, homes).current(weights_only)):
                raise FileNotFoundError(f"{folder} holds no checkpoint.")
            method, io = getattr(trainer, command), trainer.strategy.checkpoint_io
            options = {"weights_only": weights_only} if "weights_only" in signature(method).parameters else {}
            if isinstance(io, AtomicCheckpointIO):
                io.weights_only = weights_only
            elif not (weights_only or options):
                raise UsageError("With a CheckpointIO of your own, --weights_only false needs Lightning 2.6.")
            method(cli.model, datamodule=cli.datamodule, ckpt_path=start, **options)
            if trainer.interrupted:  # Lightning 2.3 returns from Ctrl-C as if the run had ended
                raise KeyboardInterrupt
    except MisconfigurationException as error:
        raise UsageError(str(error)) from error
    except ValueError as error:  # Lightning checks this one setting late, and with no type of its own
        if "`val_check_interval`" not in str(error):
            raise
        raise UsageError(str(error).strip()) from error
    except SIGTERMException:  # Lightning kills the process that the user started if a child of it fails
        raise SystemExit(0 if trainer.local_rank else 128 + signal.SIGTERM) from None
    except SystemExit as stop:  # the Trainer turns Ctrl-C into an exit with 1
        if isinstance(stop.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise


def _prepare_fit(cli: "_CLI", stack: ExitStack, homes: list[Path], resume: bool, overwrite: bool) -> Any:
    """Lock the run's folder, add the callbacks that keep it, and return the checkpoint to start from."""
    trainer: Any = cli.trainer
    named, safe = cli.config.ckpt_path, cli.config.weights_only is not False
    if cli.config.trainer.fast_dev_run:  # it writes nothing
        return (resume and cli.folder and RunFolder(cli.folder, homes).current(safe)) or named
    plan, run = Plan(named), None
    if root := cli.folder or (homes[-1] if homes and trainer.checkpoint_callbacks else None):
        if trainer.is_global_zero:
            stack.enter_context(locked(root))
        run = RunFolder(root, homes)
        plan = plan_fit(run, named, cli.model_paths(), resume, overwrite, safe)
    if isinstance(trainer.strategy.checkpoint_io, AtomicCheckpointIO):
        trainer.strategy.checkpoint_io.run = run
    trainer.callbacks.append(OpenRun(cli.dump(), cli.folder, run, plan))
    trainer.callbacks.append(SaveOnSignal(run.homes[-1] if run else trainer.default_root_dir))
    if plan.start is None and (cli.folder or overwrite):
        Patches().apply("start from nothing", trainer)
    return plan.start


class _CLI(LightningCLI):
    """Only builds. Running the command, LightningCLI would build whatever classes a checkpoint names."""

    def __init__(self, command: str, settings: list[str], folder: Path | None) -> None:
        self.command, self.folder = command, folder
        parser = {"prog": f"lightning-vocal {command}", "usage": "%(prog)s [SETTING ...] (see --help)"}
        super().__init__(
            args=settings,
            run=False,
            seed_everything_default=0,
            save_config_callback=None,
            parser_kwargs=parser,
        )

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        parser = super().init_parser(**kwargs)
        parser.error = lambda message, *_: config_error(self.command, message)  # type: ignore[method-assign]
        return parser

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--format_version", type=_format_version, default=FORMAT_VERSION, help="The config's format."
        )
        super().add_default_arguments_to_parser(parser)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--ckpt_path", type=str | None, help="The checkpoint to load.")
        parser.add_argument(
            "--weights_only", type=bool | None, default=True, help="False lets a trusted checkpoint run code."
        )

    def instantiate_classes(self) -> None:
        """Raise what a constructor raised, without the pages that the parser adds for each class above it."""
        for part in getattr(self, "config_dump", {}).values():
            if isinstance(part, dict) and "class_path" in part:  # Lightning 2.3.0 saves these as the hparams
                part |= {"_class_path": part.pop("class_path"), **part.pop("init_args", {})}
        try:
            super().instantiate_classes()
        except ValueError as error:
            cause: BaseException = error
            while cause.__cause__ is not None and not isinstance(cause, UsageError | OSError):
                cause = cause.__cause__
            raise cause from cause.__cause__

    def before_instantiate_classes(self) -> None:
        for key in filter(self.config.get, ("optimizer", "lr_scheduler")):
            if issubclass(pkgutil.resolve_name(self.config.model.class_path), GANModule):
                own = key.removeprefix("lr_")
                raise UsageError(
                    f"--{key} is for a module with one network. A GAN takes --model.generator_{own} and "
                    f"--model.discriminator_{own}."
                )

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        name = self.config.trainer.strategy  # the parser leaves any string as one of Lightning's own names
        if isinstance(name, str) and (name := name.rpartition(".")[2]) in strategies.__all__:
            kwargs["strategy"] = getattr(strategies, name)()
        if self.folder is not None:
            kwargs["default_root_dir"] = self.folder
            if self.config.trainer.logger in (None, True):
                name, version = ("logs", "") if self.command == "fit" else (self.command, None)
                kwargs["logger"] = TensorBoardLogger(self.folder, name, version, default_hp_metric=False)
        given = self.config_init.trainer
        if not (
            _holds(given.plugins, ClusterEnvironment) or getattr(given.strategy, "cluster_environment", None)
        ):
            kwargs["plugins"] = [*_listed(given.plugins), *cluster_plugins()]
        if given.enable_progress_bar is not False and not (
            given.barebones or _holds(given.callbacks, ProgressBar)
        ):
            kwargs["callbacks"] = [*_listed(given.callbacks), CompactProgressBar()]
        try:
            return super().instantiate_trainer(**kwargs)
        except (ValueError, TypeError) as error:  # the Trainer's constructor only checks its settings
            raise UsageError(str(error)) from error

    def model_paths(self) -> list[Path]:
        """The files and folders that the model's settings name, such as a `warm_start`."""
        values = (value for key, value in self.config.items() if key.startswith("model."))
        texts = (os.path.expanduser(value) for value in values if isinstance(value, str | Path))  # noqa: PTH111
        return [Path(text).resolve() for text in filter(os.path.exists, texts)]

    def dump(self) -> str:
        """The whole config, without what holds for this start only."""
        config = self.config.clone()
        config.ckpt_path, config.weights_only, config.format_version = None, True, FORMAT_VERSION
        return self.parser.dump(config, skip_none=False)


def _listed(setting: Any) -> list[Any]:
    return setting if isinstance(setting, list) else [setting] if setting else []


def _holds(setting: Any, kind: type) -> bool:
    return any(isinstance(each, kind) for each in _listed(setting))


def _format_version(text: str | int) -> int:
    if int(text) > FORMAT_VERSION:
        raise SystemExit(  # the parser would reword any other error
            f"The config has format {text}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade lightning-vocal."
        )
    return int(text)


def _prepare_checkpointing(trainer: Trainer, folder: Path | None) -> list[Path]:
    """Make checkpoints atomic and send them to the run's folder. Return the folders that they will be in."""
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = AtomicCheckpointIO()
    default: Path | None
    if folder is not None:
        default = folder
    elif isinstance(trainer.logger, TensorBoardLogger | CSVLogger):
        default = Path(trainer.logger.log_dir).resolve()  # new each time, unless the config fixes the version
    else:  # other loggers name each run themselves
        default = None if trainer.logger else Path(trainer.default_root_dir).resolve()
    homes = [] if default is None else [default / "checkpoints"]
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, ModelCheckpoint):
            if callback.dirpath is None and folder is not None:
                callback.dirpath = str(homes[0])
            elif callback.dirpath is not None and not is_url(callback.dirpath):
                homes.append(Path(callback.dirpath))
    return homes
