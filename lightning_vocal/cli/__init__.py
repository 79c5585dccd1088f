"""The `lightning-vocal` command.

Each command is a module with `main(argv)`. It is imported only when chosen, and it imports torch only
after parsing its arguments, so that `--help` answers at once.
"""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

__all__ = ["main"]

_COMMANDS = {
    "demo": ("_demo", "train a small vocoder in a few minutes and listen to it"),
    "fit": ("_trainer", "train the bundled vocoder, or your own module, from a config"),
    "validate": ("_trainer", "run validation on a checkpoint"),
    "test": ("_trainer", "run the test set on a checkpoint"),
    "evaluate": ("_evaluate", "score generated recordings against their references"),
    "segment": ("_segment", "find the sung phrases in long recordings"),
    "vocode": ("_vocode", "resynthesize recordings, or mel and f0, with a vocoder"),
    "export": ("_export", "write a checkpoint's generator and mel specification alone"),
}


def main(argv: Sequence[str] | None = None) -> None:
    """Run one command. A problem with the user's input ends it with a message, not a traceback."""
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="lightning-vocal",
        description="Train, listen to and score singing-voice models.",
        epilog="`lightning-vocal COMMAND --help` describes a command.",
    )
    parser.add_argument("--version", action="version", version=version("lightning-vocal"))
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1]).command
    module = _COMMANDS[command][0]
    run = import_module(f"{__name__}.{module}").main
    if module == "_trainer":  # runs the user's own code, whose errors need their tracebacks
        run(argv)
        return
    try:
        run(argv[1:])
    except (ValueError, OSError, ImportError) as error:
        raise SystemExit(f"lightning-vocal {command}: {error}") from error
