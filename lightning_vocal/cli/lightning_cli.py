"""LightningCLI builds the module, data and Trainer; this gives them a run's folder and starts them."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.exceptions import MisconfigurationException

import lightning_vocal.training  # noqa: F401 (a class that has been imported can be named without its path)
from lightning_vocal import strategies
from lightning_vocal.cli.checkpoints import AtomicCheckpointIO, is_url, latest_checkpoint
from lightning_vocal.cli.run_folder import FORMAT_VERSION, save_config, saved_configs
from lightning_vocal.errors import UsageError


def run(command: str, settings: list[str], folder: Path | None, *, resume: bool, overwrite: bool) -> None:
    """Fit, validate or test. Under DDP, every rank runs this and comes to the same checkpoint."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "LightningCLI's args parameter")
            cli = _CLI(command, settings, folder)
        trainer, start, weights_only = cli.trainer, cli.config.ckpt_path, cli.config.weights_only is not False
        homes = _prepare_checkpointing(trainer, folder)
        checkpoints = _files_in(homes, "*.ckpt")

        if command != "fit":
            if start is None and folder is not None:
                if not checkpoints:
                    raise FileNotFoundError(f"{folder} holds no checkpoint.")
                start = latest_checkpoint(checkpoints, weights_only=weights_only)
            elif start is None:
                rank_zero_warn("With no --run or --ckpt_path, the module is scored as its config builds it.")
        else:
            if resume and checkpoints:
                start = latest_checkpoint(checkpoints, weights_only=weights_only)
            elif resume and start is None:
                rank_zero_info(f"{folder} holds no checkpoint yet, so training starts from the beginning.")
            if not cli.config.trainer.fast_dev_run:
                stale = _files_to_replace(homes, folder, start, overwrite)
                trainer.callbacks.append(_OpenRun(cli.dump(), folder, stale))  # type: ignore[attr-defined]
        getattr(trainer, command)(
            cli.model, datamodule=cli.datamodule, ckpt_path=start, weights_only=weights_only
        )
    except MisconfigurationException as error:
        raise UsageError(str(error)) from error


class _CLI(LightningCLI):
    """It does not run the command: doing so, LightningCLI would build whatever classes a checkpoint names."""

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
        try:
            super().instantiate_classes()
        except ValueError as error:
            cause: BaseException = error
            while cause.__cause__ is not None and not isinstance(cause, UsageError | OSError):
                cause = cause.__cause__
            raise cause from cause.__cause__

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        name = self.config.trainer.strategy  # the parser leaves any string as one of Lightning's own names
        if isinstance(name, str) and (name := name.rpartition(".")[2]) in strategies.__all__:
            kwargs["strategy"] = getattr(strategies, name)()
        if self.folder is not None:
            kwargs["default_root_dir"] = self.folder
            if self.config.trainer.logger in (None, True):
                name, version = ("logs", "") if self.command == "fit" else (self.command, None)
                kwargs["logger"] = TensorBoardLogger(self.folder, name, version, default_hp_metric=False)
        try:
            return super().instantiate_trainer(**kwargs)
        except (ValueError, TypeError) as error:  # the Trainer's constructor only checks its settings
            raise UsageError(str(error)) from error

    def dump(self) -> str:
        """The whole config, without what holds for this start only."""
        config = self.config.clone()
        config.ckpt_path, config.weights_only = None, True
        return self.parser.dump(config, skip_none=False)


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
        default = Path(trainer.logger.log_dir)  # new each time, unless the config fixes the version
    else:  # other loggers name each run themselves
        default = None if trainer.logger else Path(trainer.default_root_dir)
    homes = [] if default is None else [default / "checkpoints"]
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, ModelCheckpoint):
            if callback.dirpath is None and folder is not None:
                callback.dirpath = str(homes[0])
            elif callback.dirpath is not None and not is_url(callback.dirpath):
                homes.append(Path(callback.dirpath))
    return homes


def _files_in(folders: list[Path], pattern: str) -> list[Path]:
    return sorted({path for folder in folders for path in folder.glob(pattern)})


def _files_to_replace(
    homes: list[Path], folder: Path | None, start: str | Path | None, overwrite: bool
) -> list[Path]:
    """What this fit will delete. An earlier run that it neither continues nor may replace is an error."""
    checkpoints, unfinished = _files_in(homes, "*.ckpt"), _files_in(homes, ".*.part")
    if start is not None and (start == "last" or Path(start).resolve() in map(Path.resolve, checkpoints)):
        if overwrite:
            raise UsageError(f"--overwrite would delete {start}, which the run starts from.")
        return unfinished
    if overwrite:
        records = (
            [] if folder is None else [*saved_configs(folder), *folder.glob("logs/events.out.tfevents.*")]
        )
        return unfinished + checkpoints + records
    if checkpoints:
        how = "--ckpt_path" if folder is None else "--resume"
        raise FileExistsError(
            f"{checkpoints[0].parent} holds an earlier run. Go on with it ({how}), replace it (--overwrite), "
            "or choose another folder."
        )
    return unfinished


@dataclass(eq=False)
class _OpenRun(Callback):
    """Touches the run's folder only once the data has been checked and the module set up."""

    config: str
    folder: Path | None
    stale: list[Path]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        folder = self.folder or trainer.log_dir  # which every rank must ask for
        if trainer.is_global_zero:
            for path in self.stale:
                path.unlink(missing_ok=True)
            if folder is not None and not is_url(folder):
                save_config(Path(folder), self.config)
