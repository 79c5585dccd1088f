"""A lock between processes, which a kill frees."""

import os
import warnings
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from tempfile import TemporaryFile


def acquire(path: Path, seconds: float = -1) -> AbstractContextManager[object]:
    """Lock `path`, or raise TimeoutError. On a file system that has no locks, warn and go without."""
    from filelock import FileLock  # here, because `inference` imports without it

    path.parent.mkdir(parents=True, exist_ok=True)
    if os.name == "posix":
        import fcntl

        with TemporaryFile(dir=path.parent) as trial:
            try:
                fcntl.flock(trial, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:  # filelock would fail, or use a marker file that outlives a killed process
                message = f"{path.parent} cannot be locked, so see that only one job uses it at a time."
                warnings.warn(message, stacklevel=1)
                return nullcontext()
    return FileLock(path).acquire(timeout=seconds)
