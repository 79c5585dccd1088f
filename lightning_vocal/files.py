"""Writing files: whole or not at all, and under names that the file system takes."""

import errno
import hashlib
import os
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote

_UNSAFE = r"""
      [\x00-\x1f\x7f\\\ud800-\udfff]                       # not printable, or a separator on Windows
    | %(?=[0-9A-Fa-f]{2}|~)                                # would read as one of our escapes
    | ^/ | /$ | /(?=/)                                     # would leave an empty part
    | (?<![^/])\. | [.\ ](?=/)                             # "..", hidden, or trimmed by Windows
    | (?<![^/])(?=(?i:con|prn|aux|nul|com\d|lpt\d)\ *([./]|$)).  # a device on Windows
"""
PART_NAME = r"(\.[0-9a-f]{16})[0-9a-f]{16}\.part"
_PUNCTUATION = '<>:"|?*'  # refused by Windows, FAT and some network shares
_MAX_PART_BYTES = 250  # file systems allow 255, with the suffix


@contextmanager
def naming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Make the system's errors name `path`: a full disk names no file, and others a temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno is None or not (error.filename is None or str(error.filename).endswith(".part")):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path to write; it replaces `path` only if the block finishes.

    The temporary name is hidden and ends in ".part", so that no search for recordings or checkpoints
    finds one that a killed process left. A writer that reads the format off the suffix must be told it.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{part_prefix(path)}{uuid.uuid4().hex[:16]}.part")
    with naming(path):
        try:
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            _replace(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)


def _replace(source: Path, target: Path) -> Path:
    """Windows refuses while another program has either file open, as a virus scanner does for a moment."""
    for _ in range(20):
        with suppress(PermissionError):
            return source.replace(target)
        time.sleep(0.1)
    raise PermissionError(errno.EACCES, "It is read-only, or open in another program", str(target))


def part_prefix(path: Path) -> str:
    """How the names of a file's temporary files start. Those of a temporary file start as its own does."""
    if re.fullmatch(PART_NAME, path.name):
        return path.name[:17]
    return f".{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}"


def require_writable(folder: str | os.PathLike[str]) -> None:
    """Raise an `OSError` that names `folder` unless it can be made and written to. Nothing is left behind."""
    existing = _nearest_existing(folder)
    if not existing.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, "It is a file, not a folder", str(existing))
    try:
        _try_writing(existing)
    except OSError as error:
        raise OSError(error.errno, f"It cannot be written to ({error.strerror})", os.fspath(folder)) from None


def _try_writing(folder: Path, name: str = "") -> None:
    """Write a file and delete it. On Windows, `tempfile` would try again two billion times."""
    path = folder / f".{name}{uuid.uuid4().hex}.part"
    try:
        path.write_bytes(bytes(4096))
    finally:
        path.unlink(missing_ok=True)


def _nearest_existing(path: str | os.PathLike[str]) -> Path:
    path = Path(path).absolute()
    return next(each for each in (path, *path.parents) if each.exists())


def safe_path(folder: str | os.PathLike[str], name: str, suffix: str) -> Path:
    """The path for `name` inside `folder`. Each "/" makes a subfolder; distinct names stay distinct.

    What its file system would refuse or act on is percent-encoded, and an overlong part ends in its hash.
    """
    keeps = not set(name) & set(_PUNCTUATION) or _takes_punctuation(_nearest_existing(folder))
    parts = [_shorten(part) for part in (_escape(name, keeps) or "%~").split("/")]
    return Path(folder, *parts[:-1], parts[-1] + suffix)


def unescaped(text: str) -> str:
    """The name that `safe_path` would have written as `text`, or else `text`."""
    name = unquote(text)
    return name if name != text and text in (_escape(name, True), _escape(name, False)) else text


def _escape(name: str, keep_punctuation: bool) -> str:
    unsafe = re.compile(_UNSAFE if keep_punctuation else f"{_UNSAFE} | [{_PUNCTUATION}]", re.VERBOSE)
    return unsafe.sub(lambda match: "%" + match[0].encode(errors="surrogatepass").hex("%").upper(), name)


@lru_cache(maxsize=64)
def _takes_punctuation(folder: Path) -> bool:
    with suppress(OSError):
        _try_writing(folder, _PUNCTUATION)
        return True
    return False


def _shorten(part: str) -> str:
    encoded = part.encode()
    if len(encoded) <= _MAX_PART_BYTES:
        return part
    digest = hashlib.sha256(encoded).hexdigest()[:16]
    return f"{encoded[: _MAX_PART_BYTES - 18].decode(errors='ignore')}%~{digest}"


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Write UTF-8 atomically. A file name's stray bytes are spelt out."""
    with atomic_path(path) as temporary:
        temporary.write_bytes(text.encode(errors="backslashreplace"))


def cache_folder() -> Path:
    """$LIGHTNING_VOCAL_CACHE, else the user's cache folder."""
    if folder := os.environ.get("LIGHTNING_VOCAL_CACHE"):
        return Path(folder).expanduser()
    from platformdirs import user_cache_path  # here, because `inference` imports without it

    return user_cache_path("lightning_vocal")
