"""How a command tells of what went wrong: in a few lines that name the file or the setting."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_vocal.errors import UsageError, explain, is_users_to_mend

_INTERRUPTED = 130


@contextmanager
def plain_messages(command: str) -> Iterator[None]:
    """Inside, a warning is one line, and a user's mistake or Ctrl-C ends the program without a traceback."""

    def warning_line(message: Warning | str, *_: Any, **__: Any) -> str:
        return f"Warning: {printable(str(message))}\n"

    formatter, warnings.formatwarning = warnings.formatwarning, warning_line  # type: ignore[assignment]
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
        warnings.formatwarning = formatter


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
