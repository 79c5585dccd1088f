"""Reading tables as people and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

from lightning_vocal.errors import UsageError

MAX_BYTES = 32 * 2**20
_SEPARATORS = ",;\t|"


def read_bytes(path: Path) -> bytes:
    """The content of a table or a score. One that is too large to be either is refused unread."""
    if (size := path.stat().st_size) > MAX_BYTES:
        raise UsageError(f"{path} has {size / 2**20:.0f} MiB; the limit is {MAX_BYTES // 2**20}.")
    return path.read_bytes()


def read_text(path: Path) -> str:
    try:
        text = read_bytes(path).decode("utf-8-sig")
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(f'{path} is not UTF-8 text. Save it as UTF-8; a spreadsheet calls that "CSV UTF-8".')
    return text


def read_table(path: Path, headings: Iterable[str]) -> list[tuple[int, dict[str, str]]] | None:
    """The rows below the header, each with its line's number; None if there is no header.

    The header is the first line in which a cell is one of `headings`, and its separator is the table's. A
    heading's letter case, and a unit in brackets after it, do not count. Empty rows and cells are left out.
    """
    lines, wanted = io.StringIO(read_text(path), newline=None).readlines(), set(headings)
    for above, line in enumerate(lines):
        for separator in sorted(_SEPARATORS, key=line.count, reverse=True):
            if not wanted.isdisjoint(map(_heading, line.split(separator))):
                return _rows_under_header(path, _split(path, lines, above, separator))
    return None


def read_rows(path: Path) -> list[tuple[int, list[str]]]:
    """The rows of a table of numbers without a header, where a comma may also be a decimal sign."""
    text = read_text(path)
    separator = next((each for each in ";\t|," if each in text), " ")
    return list(_split(path, io.StringIO(text, newline=None).readlines(), 0, separator))


def _heading(cell: str) -> str:
    return re.split(r"[(\[]", cell)[0].strip().strip('"#').strip().casefold()


def _split(path: Path, lines: list[str], above: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    # Spaces after a closing quote would fail the strict reader, without which an open quote swallows rows.
    padding = re.compile(rf'" +(?={re.escape(separator)}|$)' if separator != " " else r'" +$')
    rest = (padding.sub('"', line) for line in lines[above:])
    reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
    number = above + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield number, cells
            number = above + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {number}: {error}. A cell that starts with a quotation mark must end with one."
        ) from None


def _rows_under_header(path: Path, rows: Iterator[tuple[int, list[str]]]) -> list[tuple[int, dict[str, str]]]:
    header = [_heading(cell) for cell in next(rows, (0, []))[1]]
    named = sorted(filter(None, header))
    if twice := [one for one, other in pairwise(named) if one == other]:
        raise UsageError(f"{path} has two columns named {twice[0]!r}.")
    table = []
    for number, cells in rows:
        if len(cells) > len(header):
            raise UsageError(
                f"{path}, line {number} has {len(cells)} cells, and the header {len(header)}. "
                "Put quotation marks around a cell that holds the separator."
            )
        if [_heading(cell) for cell in cells] != header:  # joined files repeat it
            table.append((number, {key: cell for key, cell in zip(header, cells, strict=False) if cell}))
    return table
