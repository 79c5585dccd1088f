"""How a command tells of what went wrong: in a few lines that name the file or the setting."""

import io
import re
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from lightning_vocal.errors import UsageError, explain, is_users_to_mend

_INTERRUPTED = 130
_SCAFFOLDING = ("Does not validate", "Subtypes:", "Errors:", "Problem with given", "Expected a path but")


@contextmanager
def plain_messages(command: str) -> Iterator[None]:
    """Inside, a warning is one line, and a user's mistake or Ctrl-C ends the program without a traceback."""

    def warning_line(message: Warning | str, *_: Any, **__: Any) -> str:
        return f"Warning: {printable(str(message))}\n"

    def thread_failed(failure: Any) -> None:
        """Hide a logger thread's failure on a full disk, which the main thread reports as well."""
        if not isinstance(failure.exc_value, OSError):
            hook(failure)

    if isinstance(sys.stdout, io.TextIOWrapper):  # redirected on Windows, it has a code page that lacks "↓"
        sys.stdout.reconfigure(errors="backslashreplace")
    hook, threading.excepthook = threading.excepthook, thread_failed
    formatter, warnings.formatwarning = warnings.formatwarning, warning_line
    try:
        yield
    except KeyboardInterrupt:
        print(f"lightning-vocal {command}: Interrupted.", file=sys.stderr)
        raise SystemExit(_INTERRUPTED) from None
    except Exception as error:
        if not is_users_to_mend(error):
            raise
        raise SystemExit(f"lightning-vocal {command}: {printable(explain(error))}") from error
    finally:
        warnings.formatwarning, threading.excepthook = formatter, hook


def config_error(command: str, message: str) -> NoReturn:
    print(f"lightning-vocal {command}: error: {printable(parser_complaint(message))}", file=sys.stderr)
    raise SystemExit(2)


def parser_complaint(message: str) -> str:
    """The setting and its fault, out of the tree of every type that jsonargparse tried."""
    setting = ".".join(dict.fromkeys(re.findall(r'Parser key "(.*?)"', message)))
    lines = (re.sub(r'^(.*Parser key ".*?":|- )', "", line.strip()).strip() for line in message.splitlines())
    fault = next((line for line in lines if line and not line.startswith(_SCAFFOLDING)), message)
    if missing := re.fullmatch(r"the following arguments are required: (\w+)", fault):
        name = f"{setting}.{missing[1]}".lstrip(".")
        return f"--{name} is missing. Give it on the command line or in a config, or see --help."
    if number := re.search(r"PathLike object, not (?:int|float|bool)\s.*?Given value: (\S+)", message, re.S):
        fault = f"YAML reads this path as the value {number[1]}. Put quotation marks around it."
    return f"{setting}: {fault}" if setting else fault


class Failures(list[str]):
    """Why some of a command's files failed. One file's failure costs only that file."""

    @contextmanager
    def of(self, source: Any) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not is_users_to_mend(error):
                raise
            reason = explain(error)
            self.append(reason if str(source.path) in reason else f"{source}: {reason}")

    def report(self, total: int) -> None:
        if self:
            raise UsageError("\n  ".join([f"{len(self)} of {total} failed:", *self]))


def printable(text: str) -> str:
    """Spell out the characters of a file name that a terminal would obey."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
