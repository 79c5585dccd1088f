"""`fit`, `validate` and `test`: the run's folder is settled here; other options are LightningCLI's."""

import argparse
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from lightning_vocal.cli._run_folder import saved_configs

_SETTINGS = """\
settings, each of which overrides those before it:
  -c, --config FILE      a YAML config; give several to lay one over another
  --model CLASS          SingingVocoder, or the import path of any LightningModule
  --data CLASS           SingingData, or the import path of any LightningDataModule
  --model.NAME VALUE     an argument of the module; likewise --data.NAME and --trainer.NAME
  --ckpt_path FILE       the checkpoint to load
  --print_config         print the whole config and stop
  --model.help CLASS     describe a module's arguments; likewise --data.help
  --help-all             describe every setting, the Trainer's too

Modules in the working folder can be imported.
"""
_LIBRARIES = {"lightning_vocal", "lightning", "lightning_utilities", "jsonargparse", "torch", "fsspec"}


def main(argv: Sequence[str]) -> None:
    command = argv[0]
    args, settings = _parser(command).parse_known_args(argv[1:])
    settings = ["--help" if setting == "--help-all" else setting for setting in settings]
    if str(Path.cwd()) not in sys.path:  # `python -m` puts it there; the console script does not
        sys.path.insert(0, str(Path.cwd()))
    try:
        settings = _saved_settings(command, args, settings) + settings
        from lightning_vocal.cli._lightning_cli import run

        run(command, settings, args.folder, resume=args.resume, overwrite=args.overwrite)
    except (ValueError, OSError) as error:
        cause = _unwrapped(error)
        if set(_packages(cause)) - _LIBRARIES - sys.stdlib_module_names:  # the user's code needs a traceback
            raise cause from cause.__cause__
        raise SystemExit(f"lightning-vocal {command}: {cause}") from error


def _parser(command: str) -> argparse.ArgumentParser:
    fitting = command == "fit"
    options = "[--out DIR [--resume | --overwrite]]" if fitting else "[--run DIR]"
    parser = argparse.ArgumentParser(
        prog=f"lightning-vocal {command}",
        usage=f"%(prog)s {options} [SETTING ...]",
        description=f"Run Trainer.{command} on the bundled vocoder, or on your own module and data.",
        epilog=_SETTINGS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.set_defaults(resume=False, overwrite=False)
    parser.add_argument(
        "--out" if fitting else "--run",
        dest="folder",
        type=lambda text: Path(text).expanduser().resolve(),
        metavar="DIR",
        help="the folder for the run's config, checkpoints and logs (default: lightning_logs/version_N)"
        if fitting
        else "take the config and the latest checkpoint from this folder, the --out of a fit",
    )
    if fitting:
        earlier = parser.add_mutually_exclusive_group()
        earlier.add_argument(
            "--resume", action="store_true", help="go on from the latest checkpoint in DIR, if there is one"
        )
        earlier.add_argument("--overwrite", action="store_true", help="replace the run in DIR")
    return parser


def _saved_settings(command: str, args: argparse.Namespace, settings: Sequence[str]) -> list[str]:
    """The run's own config, where a run is taken up again and no model or config is named."""
    if args.folder is None:
        if args.resume:
            raise ValueError(
                "--resume needs --out, the run's folder. To name one checkpoint, use --ckpt_path."
            )
        return []
    if args.folder.is_file():
        raise NotADirectoryError(f"{args.folder} is a file, not a run's folder.")
    is_named = any(setting.split("=")[0] in ("-c", "--config", "--model") for setting in settings)
    if is_named or (command == "fit" and not args.resume):
        return []
    if not (configs := saved_configs(args.folder)):
        raise FileNotFoundError(f"{args.folder} holds no run's config.yaml. Give --config.")
    return ["--config", str(configs[-1])]


def _unwrapped(error: BaseException) -> BaseException:
    """What a constructor raised, without the pages that the parser adds for each class above it."""
    while error.__cause__ is not None and _packages(error)[-1] == "jsonargparse":
        error = error.__cause__
    return error


def _packages(error: BaseException) -> list[str]:
    """The package of each frame that an error passed through, the one that raised it last."""
    frames = traceback.walk_tb(error.__traceback__)
    return [frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames]
