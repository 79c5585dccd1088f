"""Writing tables that spreadsheets open rightly. Users' text stays text."""

import os
import re
from collections.abc import Iterable, Mapping

from lightning_vocal.files import write_text


def write_csv(path: str | os.PathLike[str], rows: Iterable[Mapping[str, object]]) -> None:
    write_text(path, csv_text(rows))


def csv_text(rows: Iterable[Mapping[str, object]]) -> str:
    """Dicts as a table, with columns in order of first use and missing cells empty.

    Text that a spreadsheet would run as a formula gets a leading apostrophe. A table that is not all ASCII
    starts with a byte order mark, without which Excel reads it in the local code page.
    """
    rows = list(rows)
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines: list[Iterable[object]] = [columns, *([row.get(key) for key in columns] for row in rows)]
    text = "".join((",".join(map(_cell, line)) or '""') + "\r\n" for line in lines)
    return text if text.isascii() else f"\ufeff{text}"


def _cell(value: object) -> str:
    """A value as a cell. It is quoted for ";" and tabs too, at which a spreadsheet may split."""
    if not isinstance(value, str):
        return "" if value is None else str(value)
    text = f"'{value}" if re.match(r"'*(\s*[=+\-@]|[\t\r\n])", value) else value
    return '"' + text.replace('"', '""') + '"' if re.search(r'[,;\t"\r\n]', text) else text
