"""A user's mistake: the one error that the commands print without a traceback."""

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

__all__ = ["UsageError"]


class UsageError(ValueError, TypeError):
    """A setting, an input or a file is wrong. The message says which, and what to do.

    A file that is missing or cannot be written raises the system's own `OSError` instead.
    """


class HookError(UsageError):
    """A hook returned the wrong kind of thing. It would for every clip, so validation never skips it."""


class MissingExtraError(UsageError, ImportError):
    """An optional dependency is not installed."""


def require(name: str, value: object, holds: bool, expected: str) -> None:
    """Refuse a setting for which `holds` is false."""
    if not holds:
        raise UsageError(f"{name} must be {expected}, not {value!r}.")


def require_count(name: str, value: object, least: int) -> None:
    require(name, value, isinstance(value, int) and value >= least, f"a whole number, {least} or more")


def require_choice(name: str, value: object, choices: Sequence[object]) -> None:
    require(name, value, value in choices, f"one of {', '.join(map(repr, choices))}")


def require_readable(subject: str, version: int, newest: int) -> None:
    """Refuse what a later release stored."""
    if version > newest:
        raise UsageError(
            f"{subject} has format {version}, and this release reads up to {newest}. Upgrade lightning-vocal."
        )


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that comes with one of the package's extras."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module}, which comes with the `{extra}` extra. "
            f"In your copy of lightning_vocal, run: pip install '.[{extra}]'"
        ) from error


def is_out_of_memory(error: BaseException) -> bool:
    """Whether memory ran out. PyTorch raises a RuntimeError for it, which only its text tells apart."""
    texts = ("can't allocate memory", "not enough memory", "out of memory", "std::bad_alloc")
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(text in str(error) for text in texts)
    )


def is_users_to_mend(error: BaseException) -> bool:
    """Whether a message serves better than a traceback: the fault is in a setting, a file or the machine."""
    return isinstance(error, UsageError | OSError) or is_out_of_memory(error)


def explain(error: BaseException) -> str:
    """An error as a sentence for the user, without a number or a class's name."""
    if is_out_of_memory(error):
        return "There is not enough memory."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return str(error)
