"""A command's flags, made from its function's signature and docstring, and the checks that commands share."""

import sys
from argparse import ArgumentError
from collections.abc import Callable, Sequence
from inspect import Parameter, signature
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

import docstring_parser
import yaml
from jsonargparse import ArgumentParser, DefaultHelpFormatter

from lightning_vocal.errors import UsageError
from lightning_vocal.tables import read_text

if TYPE_CHECKING:
    import torch


def run_command(function: Callable[..., None], argv: Sequence[str], shared: Callable | None) -> None:
    """Call `function` with the arguments in `argv`. The flags are its keywords, and those of `shared`."""
    owners = [function] if shared is None else [function, shared]
    docs = [docstring_parser.parse(owner.__doc__ or "") for owner in owners]
    helps = {each.arg_name: each.description for doc in docs for each in doc.params}
    parameters = [each for owner in owners for each in signature(owner).parameters.values()]
    program = f"lightning-vocal {function.__name__}"
    parser = ArgumentParser(prog=program, description=docs[0].description, formatter_class=_PlainHelp)
    for parameter in (each for each in parameters if each.kind != each.VAR_KEYWORD):
        name = parameter.name
        options, required = _spelling(parameter.annotation), parameter.default is Parameter.empty
        options |= {"help": helps[name]} | ({} if required else {"default": parameter.default})
        if parameter.kind == Parameter.KEYWORD_ONLY:
            flags = ["-c"] * (name == "config") + [f"--{name.replace('_', '-')}"]
            parser.add_argument(*flags, required=required, **options)
        else:
            options.setdefault("nargs", None if required else "?")
            parser.add_argument(name, metavar=name.upper(), **options)
    try:
        function(**parser.parse_args(argv).as_dict())
    except ArgumentError as error:
        parser.error(str(error))


def _spelling(kind: Any) -> dict[str, Any]:
    """The parser's options for a type, so that `--overwrite`, `--metrics a b` and `--out 1e3` work."""
    if type(None) in get_args(kind):
        kind = get_args(kind)[0]
    if kind is bool:
        return {"action": "store_true"}
    if get_origin(kind) is Literal:
        return {"choices": get_args(kind)}
    if (origin := get_origin(kind)) in (Sequence, tuple):
        return _spelling(get_args(kind)[0]) | {"nargs": len(get_args(kind)) if origin is tuple else "+"}
    return {} if kind is str else {"type": _path if kind is Path else kind}


def _path(text: str | Path) -> Path:
    return Path(text).expanduser()  # a shell leaves the tilde in --out=~/runs


class _PlainHelp(DefaultHelpFormatter):
    def _get_help_string(self, action: Any) -> str:
        default = " ".join(map(str, action.default)) if isinstance(action.default, tuple) else action.default
        return action.help + (f" Default: {default}." if default and action.nargs != 0 else "")


def check_flag(holds: bool, message: str) -> None:
    """Refuse a flag's value as the parser does, with the usage and the exit code 2."""
    if not holds:
        raise ArgumentError(None, message)


def check_folder(out: Path) -> None:
    check_flag(out.is_dir() or not out.exists(), f"--out {out} is a file, not a folder.")


def allow_local_imports() -> None:
    """Let a config name modules in the working folder. `python -m` does so, but no console script."""
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))


class _Loader(yaml.SafeLoader):
    """Refuses a key that comes twice, of which YAML keeps the last. A date stays text."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if key.value in seen:
                problem = f"`{key.value}` comes a second time. Put its settings under the first"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
        return node


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_yaml(path: Path) -> Any:
    text = read_text(path)
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{path}, line {line}, is not valid YAML: {error.problem}.") from None
    except Exception as error:  # converting a value raises Python's own errors
        raise UsageError(f"{path} is not valid YAML: {error}") from None


def pitch_options(tracker: Any, f0_range: tuple[float, float] | None) -> dict[str, Any]:
    """`--tracker` and `--f0-range`, checked, as the keywords of whatever tracks pitch."""
    from lightning_vocal.audio import F0_RANGE, PitchTracker

    checked = PitchTracker(tracker, f0_range or F0_RANGE)
    return {"tracker": checked.method, "f0_range": tuple(checked.f0_range)}


def choose_device(name: str | None) -> "torch.device":
    import torch

    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
        raise UsageError(f"--device {name} cannot be used: {str(error).splitlines()[0]}") from None
