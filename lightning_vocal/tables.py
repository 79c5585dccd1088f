"""Writing tables in which users' text stays text."""

import csv
import os
import re
from collections.abc import Iterable, Mapping

from lightning_vocal.files import atomic_path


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
