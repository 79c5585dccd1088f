"""The `lightning-vocal` command.

Each command is a function of its name. It imports torch only once it runs, so that `--help` answers at once.
"""

import sys
from collections.abc import Sequence
from importlib.metadata import version

from jsonargparse import ArgumentParser

from lightning_vocal.cli.arguments import run_command
from lightning_vocal.cli.demo import demo
from lightning_vocal.cli.export import export
from lightning_vocal.cli.fit import run_trainer
from lightning_vocal.cli.listen import listen
from lightning_vocal.cli.messages import plain_messages
from lightning_vocal.cli.scores import ScoringFlags, compare, evaluate
from lightning_vocal.cli.segment import segment
from lightning_vocal.cli.table import table
from lightning_vocal.cli.vocode import vocode

__all__ = ["main"]

_COMMANDS = {
    "demo": (demo, "train a small vocoder in a few minutes and listen to it"),
    "fit": (None, "train the bundled vocoder, or your own module, from a recipe or a config"),
    "validate": (None, "run validation on a checkpoint"),
    "test": (None, "run the test set on a checkpoint"),
    "evaluate": (evaluate, "score generated recordings against their references, lyrics or notes"),
    "compare": (compare, "compare several systems, and write a table of results"),
    "listen": (listen, "make a blind listening test as a static site"),
    "table": (table, "make one table from stored results and listeners' ratings"),
    "segment": (segment, "find the sung phrases in long recordings"),
    "vocode": (vocode, "resynthesize recordings, or mel and f0, with a vocoder"),
    "export": (export, "write a checkpoint's generator and mel specification alone"),
}


def main(argv: Sequence[str] | None = None) -> None:
    """Run one command. A user's mistake, or a file that cannot be read or written, ends it with a message."""
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = ArgumentParser(
        prog="lightning-vocal",
        usage="%(prog)s COMMAND ...",
        description="Train, listen to and score singing-voice models.",
        epilog="`lightning-vocal COMMAND --help` describes a command.",
        version=version("lightning-vocal"),
    )
    commands = parser.add_subcommands(dest="command")
    for name, (_, summary) in _COMMANDS.items():
        commands.add_subcommand(name, ArgumentParser(), help=summary)
    command = parser.parse_args(argv[:1]).command
    with plain_messages(command):
        if function := _COMMANDS[command][0]:
            run_command(function, argv[1:], ScoringFlags if function in (compare, evaluate) else None)
        else:
            run_trainer(command, argv[1:])
