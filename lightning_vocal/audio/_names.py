"""Users' names, kept as text in paths and spreadsheets."""

import csv
import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from lightning_vocal._files import atomic_path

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


def write_csv(path: str | os.PathLike[str], rows: Iterable[Mapping[str, object]]) -> None:
    """Write dicts atomically as a UTF-8 table, with columns in order of first use and missing cells empty.

    Text that a spreadsheet would run as a formula gets a leading apostrophe.
    """
    table = [{_as_text(key): _as_text(value) for key, value in row.items()} for row in rows]
    columns = list(dict.fromkeys(key for row in table for key in row))
    with (
        atomic_path(path) as temporary,
        temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows(table)


def _as_text(cell: object) -> object:
    is_formula = isinstance(cell, str) and re.match(r"'*(\s*[=+\-@]|[\t\r\n])", cell)
    return f"'{cell}" if is_formula else cell
