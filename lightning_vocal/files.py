"""Writing files: whole or not at all, and under names that every file system takes."""

import hashlib
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_UNSAFE = re.compile(
    r"""
      [\x00-\x1f\x7f<>:"\\|?*\ud800-\udfff]                # refused by some file system
    | %(?=[0-9A-Fa-f]{2}|~)                                # would read as one of our escapes
    | ^/ | /$ | /(?=/)                                     # would leave an empty part
    | (?<![^/])\. | [.\ ](?=/)                             # "..", hidden, or trimmed by Windows
    | (?<![^/])(?=(?i:con|prn|aux|nul|com\d|lpt\d)([./]|$)).  # a device on Windows
    """,
    re.VERBOSE,
)
_MAX_PART_BYTES = 240  # file systems allow 255, with the suffix


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path to write; it replaces `path` only if the block finishes.

    The temporary name is hidden and ends in ".part", so that no search for recordings or checkpoints
    finds one that a killed process left. A writer that reads the format off the suffix must be told it.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def safe_path(folder: str | os.PathLike[str], name: str, suffix: str) -> Path:
    """The path for `name` inside `folder`. Each "/" makes a subfolder; distinct names stay distinct.

    What a file system would refuse or act on is percent-encoded, and an overlong part ends in its hash.
    """
    escaped = _UNSAFE.sub(lambda match: "".join(f"%{byte:02X}" for byte in _bytes(match[0])), name)
    parts = [_shorten(part) for part in (escaped or "%~").split("/")]
    return Path(folder, *parts[:-1], parts[-1] + suffix)


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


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
