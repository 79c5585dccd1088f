"""Reading tables as people and spreadsheets save them."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from lightning_vocal.errors import UsageError

MAX_BYTES = 32 * 2**20
_SEPARATORS = "\t|;,"
QUOTE_IT = "Put quotation marks around a cell that holds the separator."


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


def read_table(
    path: Path, headings: Iterable[str], *, with_units: bool = False, prose: str = "", open_ended: str = ""
) -> list[tuple[int, dict[str, str]]] | None:
    """The rows below the header, each with its line's number; None if there is no header.

    The header is the first line in which a cell is one of `headings`. A heading's letter case, and a unit in
    brackets after it, do not count. Empty rows and cells are left out. Joined tables each keep their header.
    `with_units` keeps the units in the keys. In the column `prose`, a comma and a space show that quotation
    marks are missing. A last heading `open_ended` stands over any number of cells, which are left out.
    """
    lines, wanted = _lines(path), set(headings)
    separators = (separator_of(line, lambda cell: _heading(cell) in wanted) for line in lines)
    above, separator = next((each for each in enumerate(separators) if each[1]), (0, None))
    if separator is None:
        return None
    table, header = [], list[str]()
    for number, cells in _split(path, lines, above, separator):
        where, shared = f"{path}, line {number}", set(map(_heading, cells)) & set(map(_heading, header))
        if not header or (shared & wanted and (len(shared) > 1 or _heading(cells[0]) == _heading(header[0]))):
            header = [_heading(cell, with_units) for cell in cells]
            if twice := [name for name, count in Counter(header).items() if name and count > 1]:
                raise UsageError(f"{path} has two columns named {twice[0]!r}.")
            continue
        if open_ended and header[-1] == open_ended:
            del cells[len(header) - 1 :]
        if len(cells) > len(header):
            raise UsageError(f"{where} has {len(cells)} cells, and the header {len(header)}. {QUOTE_IT}")
        pairs = [(key, cell) for key, cell in zip(header, cells, strict=False) if cell]
        row = {key: cell for key, cell in pairs if key}
        if unnamed := [cell for key, cell in pairs[cells[0].isdecimal() :] if not key]:  # pandas numbers rows
            raise UsageError(f"{where} has {unnamed[0][:40]!r} in a column with no heading. Name the column.")
        if prose in row and f",{row[prose]}, " in lines[number - 1] and cells[-1] != row[prose]:
            raise UsageError(f"{where}: a comma ends the {prose} after {row[prose][-40:]!r}. {QUOTE_IT}")
        table.append((number, row))
    return table


def read_rows(path: Path) -> list[tuple[int, list[str]]]:
    """The rows of a table of numbers without a header, where a comma may also be a decimal sign."""
    lines = _lines(path)
    first = next(filter(str.strip, lines), "")
    return list(_split(path, lines, 0, separator_of(first, lambda cell: cell != first.strip()) or " "))


def separator_of(line: str, is_expected: Callable[[str], object]) -> str | None:
    """The first of tab, bar, semicolon and comma at which a line splits into a cell that is expected."""
    for separator in [each for each in _SEPARATORS if each in line] or ",":
        if any(is_expected(cell.strip().strip('"')) for cell in line.split(separator)):
            return separator
    return None


def _lines(path: Path) -> list[str]:
    return io.StringIO(read_text(path), newline=None).readlines()


def _heading(cell: str, with_unit: bool = False) -> str:
    cell = unicodedata.normalize("NFKC", cell)
    return (cell if with_unit else re.split(r"[(\[]", cell)[0]).strip().strip('"#\ufeff').strip().casefold()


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
