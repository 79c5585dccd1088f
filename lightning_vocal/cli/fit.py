"""`fit`, `validate` and `test`: the run's folder is settled here; other options are LightningCLI's."""

import argparse
import locale
import os
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import yaml

from lightning_vocal.cli.arguments import allow_local_imports, read_yaml
from lightning_vocal.errors import UsageError
from lightning_vocal.outputs import CONFIG_HEADER, saved_configs
from lightning_vocal.tables import read_text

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
_CONFIG_FLAGS = ("-c", "--config")
_RECIPES = Path(__file__).parents[1] / "training" / "recipes"
_OVERLAYS = {"finetune", "multi_gpu"}  # they change nsf_hifigan, or a config, and are not whole by themselves


def run_trainer(command: str, argv: Sequence[str]) -> None:
    # argparse, as jsonargparse cannot leave the other arguments for LightningCLI, which must import torch.
    args, settings = _parser(command).parse_known_args(argv)
    settings = ["--help" if setting == "--help-all" else setting for setting in settings]
    allow_local_imports()
    is_named = any(
        setting.split("=")[0].startswith(_CONFIG_FLAGS) or setting.split("=")[0] == "--model"
        for setting in settings
    )
    saved = _saved_settings(command, args, is_named or not _OVERLAYS.issuperset(args.recipe))
    if args.recipe and _OVERLAYS.issuperset(args.recipe) and not (is_named or saved):
        args.recipe.insert(0, "nsf_hifigan")
    recipes = [setting for name in args.recipe for setting in _recipe(name, args, settings, command)]

    settings = list(_with_checked_configs(saved + recipes + settings))

    from lightning_vocal.cli.lightning_cli import run

    run(command, settings, args.folder, resume=args.resume, overwrite=args.overwrite)


def _recipe(name: str, args: argparse.Namespace, settings: Sequence[str], command: str) -> list[str]:
    """A recipe's settings. `light` still serves commands from 0.2.0, when it had a discriminator."""

    def config(name: str) -> str:
        return f"--config={_RECIPES / name}.yaml"

    if name != "light":
        return [config(name)]
    saved = saved_configs(args.folder) if args.folder and (args.resume or command != "fit") else []
    if saved and not re.search(r"^ *(version: 2|consonant_prob: 0.3)$", read_text(saved[-1]), re.M):
        return [config("light_v1")]
    texts = [each.partition("=")[0] for each in settings if each.startswith("--model.")]
    files = (each.rpartition("=")[2] for each in settings if each.lower().endswith((".yaml", ".yml")))
    texts += [read_text(Path(file)) for file in filter(os.path.isfile, files)]
    if "finetune" in args.recipe or any("discriminator" in text for text in texts):
        return [config(name), config("adversarial"), "--model.discriminator_start_step=1000000"]
    return [config(name)]


def _with_checked_configs(settings: Sequence[str]) -> Iterator[str]:
    """The settings, with old configs migrated. A syntax error is named before anything slow is loaded."""
    for before, setting in pairwise(["", *settings]):
        flag, _, value = setting.partition("=")
        text = value if flag in _CONFIG_FLAGS else setting if before in _CONFIG_FLAGS else ""
        if not os.path.isfile(text):  # noqa: PTH113 (a config may be given as text too long for a path)
            yield setting
            continue
        if not isinstance(config := read_yaml(path := Path(text)), dict):
            raise UsageError(f"{path} holds no settings. A config has the keys model, data and trainer.")
        if path.read_bytes().isascii() or locale.getpreferredencoding(False).lower() == "utf-8":
            yield setting
        else:  # jsonargparse would read the file in Windows' code page, so it gets the text with escapes
            yield setting.removesuffix(text) + yaml.serialize_all(yaml.compose_all(read_text(path)))
        match config:  # format 1 saved this value whether or not it had been chosen
            case {"format_version": 1, "model": {"init_args": {"resume_settings": "checkpoint"}}}:
                if CONFIG_HEADER in read_text(path):
                    yield "--model.resume_settings=null"


def _parser(command: str) -> argparse.ArgumentParser:
    fitting = command == "fit"
    options = "[--out DIR [--resume | --overwrite]]" if fitting else "[--run DIR]"
    parser = argparse.ArgumentParser(
        prog=f"lightning-vocal {command}",
        usage=f"%(prog)s {options} [--recipe NAME] [SETTING ...]",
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
    parser.add_argument(
        "--recipe",
        action="append",
        default=[],
        choices=sorted(path.stem for path in _RECIPES.glob("*.yaml")),
        help="a bundled config, under all other settings; give several to lay one over another",
    )
    if fitting:
        earlier = parser.add_mutually_exclusive_group()
        earlier.add_argument(
            "--resume", action="store_true", help="go on from the latest checkpoint in DIR, if there is one"
        )
        earlier.add_argument("--overwrite", action="store_true", help="replace the run in DIR")
    return parser


def _saved_settings(command: str, args: argparse.Namespace, is_named: bool) -> list[str]:
    """The flag for the run's saved config, if a run is continued and no model or config is named."""
    if args.folder is None:
        if args.resume:
            raise UsageError(
                "--resume needs --out, the run's folder. To name one checkpoint, use --ckpt_path."
            )
        return []
    if args.folder.is_file():
        raise NotADirectoryError(f"{args.folder} is a file, not a run's folder.")
    if is_named or (command == "fit" and not args.resume):
        return []
    if not (configs := saved_configs(args.folder)):
        raise FileNotFoundError(f"{args.folder} holds no run's config.yaml. Give --config.")
    return ["--config", str(configs[-1])]
