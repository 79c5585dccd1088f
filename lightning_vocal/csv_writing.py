"""Writing tables that spreadsheets open rightly. Users' text stays text."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from lightning_vocal.files import write_text

_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r\n])")  # such text gets a leading apostrophe


def write_csv(path: str | os.PathLike[str], rows: Iterable[Mapping[str, object]]) -> None:
    for each, text in csv_files(Path(path), rows).items():
        write_text(each, text)


def csv_files(path: Path, rows: Iterable[Mapping[str, object]]) -> dict[Path, str]:
    """A table's text, and unless it is all ASCII, that of a copy for Excel.

    Excel needs a byte order mark to read UTF-8, and other programs take one for part of the first heading.
    """
    text = _csv_text(rows)
    return {path: text} | ({} if text.isascii() else {path.with_stem(f"{path.stem}_excel"): f"\ufeff{text}"})


def unguarded(cell: str) -> str:
    """A cell's text without the apostrophe that kept a spreadsheet from running it."""
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def _csv_text(rows: Iterable[Mapping[str, object]]) -> str:
    """Dicts as a table, with columns in order of first use and missing cells empty."""
    rows = list(rows)
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines: list[Iterable[object]] = [columns, *([row.get(key) for key in columns] for row in rows)]
    return "".join((",".join(map(_cell, line)) or '""') + "\r\n" for line in lines)


def _cell(value: object) -> str:
    """A value as a cell. It is quoted for ";" and tabs too, at which a spreadsheet may split."""
    if not isinstance(value, str):
        return "" if value is None else str(value)
    text = f"'{value}" if _FORMULA.match(value) else value
    return '"' + text.replace('"', '""') + '"' if re.search(r'[,;\t"\r\n]', text) else text
