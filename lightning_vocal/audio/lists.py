"""Text files that name recordings: lists and tables, and Kaldi's wav.scp and segments."""

import csv
import math
import os
import re
import unicodedata
import warnings
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from lightning_vocal.errors import UsageError
from lightning_vocal.tables import QUOTE_IT, separator_of

_PATH_COLUMN = re.compile(
    r"(?i)(audio|wav|wave|recording|file|path|clip)s?([ _-]?(file|path|name|filename|filepath))?"
)
_ID_COLUMN = re.compile(r"(?i)((utt|utterance|item|clip)[ _-]?)?(id|name)|utt|key")
_MAX_SECONDS = 1e6


def read_list(source: Path, suffixes: Collection[str]) -> list[tuple[str | None, Path]]:
    """The recording on each line, with its id if a header names a column of ids."""
    extension = "|".join(map(re.escape, suffixes))
    # A path that comes first ends at its extension, so it may hold spaces and commas without quotes.
    leading = re.compile(rf"""(["']?)([^|\t]+?(?:{extension}))\1\s*(?:[|\t,;]|$)""", re.IGNORECASE)
    rows: list[tuple[str | None, Path]] = []
    headings: list[tuple[str, str]] = []
    header: list[str] = []

    def is_path(cell: str) -> bool:
        return cell.lower().endswith(tuple(suffixes))

    for where, line in _lines(source):
        cells, match = _cells(line, is_path), leading.match(line)
        texts = [match[2].replace('""', '"') if match[1] else match[2]] if match else []
        texts += filter(is_path, cells[1:])
        if line.startswith("#") and not (match and _exists(texts[0], source)):
            continue
        if texts:
            row = dict(zip(header, cells, strict=False))
            named = [cell for key, cell in row.items() if _PATH_COLUMN.fullmatch(key) and is_path(cell)]
            is_table = bool(header) and not _PATH_COLUMN.fullmatch(header[0])
            path = _choose(named[:1] if is_table and named else texts, is_table, source, where)
            ids = [key for key in row if _ID_COLUMN.fullmatch(key) and not row[key].endswith(path.name)]
            if ids and ids[0] != header[0] and any(cells[len(header) :]):
                raise UsageError(f"{where} has more cells than the header. {QUOTE_IT}")
            if not path.name.startswith("._"):
                rows.append((unicodedata.normalize("NFC", row[ids[0]]) if ids else None, path))
        elif header and sorted(map(str.casefold, cells)) == sorted(map(str.casefold, header)):
            header = cells  # of a second table, joined to the first
        elif line.endswith(".DS_Store"):
            continue
        elif rows or _may_be_a_file(cells[0], source, suffixes):
            raise _no_path(where, line)
        elif not header and any(map(_PATH_COLUMN.fullmatch, cells)):
            header, headings = cells, []  # what stands above a header is a title
        else:
            headings.append((where, line))
    if rows and headings:
        where, line = headings[0]
        if header or headings[1:]:
            raise _no_path(where, line)
        warnings.warn(f"{where}: {line[:200]!r} names no recording, and is taken as a heading.", stacklevel=1)
    return rows


def _cells(line: str, is_path: Callable[[str], bool]) -> list[str]:
    """A line is split alone and leniently, since the lyrics in a list such as `path|text` are not quoted."""
    separator = separator_of(line, is_path) or separator_of(line, _PATH_COLUMN.fullmatch) or ","
    row = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in row]


def _choose(texts: list[str], is_table: bool, source: Path, where: str) -> Path:
    """Of the paths that a line could mean, the first that exists, or else the one to report as missing."""
    if found := next(filter(os.path.exists, (_locate(text, source, where) for text in texts)), None):
        return found
    if (scp_line := re.fullmatch(r"[\w.-]+ +(.+)", texts[0])) and _exists(scp_line[1], source):
        raise _no_path(where, texts[0])
    return _locate(texts[-1 if is_table else 0], source, where)


def _may_be_a_file(text: str, source: Path, suffixes: Collection[str]) -> bool:
    """Whether a line above the first recording is an entry without a known extension, and so no heading."""
    if re.search(r"\.[A-Za-z]\w{1,3}\b", text) or re.fullmatch(r"\S*[^\d\s][/\\]\S+", text):
        return True
    return any(_exists(text + suffix, source) for suffix in suffixes)


def _exists(text: str, source: Path) -> bool:
    return os.path.exists(source.parent / text) or os.path.exists(text)  # noqa: PTH110 (Path's can raise)


def _no_path(where: str, line: str) -> UsageError:
    return UsageError(
        f"{where}: expected a recording's path with its extension, as in `path|text` or `id,path`, but found "
        f"{line[:200]!r}. Start a comment with #. A list of `id path` lines needs a name that ends in .scp."
    )


def read_scp(source: Path, distinct: bool) -> list[tuple[str, Path]]:
    """Lines of `id path`. Unless `distinct`, an id may come twice."""
    rows = []
    paths: dict[str, Path] = {}
    for where, line in _lines(source):
        if line.startswith("#"):
            continue
        name, *rest = line.split(maxsplit=1)
        name = unicodedata.normalize("NFC", name)
        if not rest:
            raise UsageError(f"{where}: expected `id path`, but found {line[:200]!r}.")
        if rest[0].endswith("|"):
            raise UsageError(
                f"{where}: {name} is a command, and commands are never run. List a file instead."
            )
        path = _locate(re.sub(r"""^(["'])(.*)\1$""", r"\2", rest[0]), source, where)
        if paths.setdefault(name, path) != path and distinct:
            raise UsageError(f"{where}: the id {name} already stands for {paths[name]}.")
        rows.append((name, path))
    return rows


def read_segments(source: Path, files: dict[str, Path]) -> list[tuple[str, Path, tuple[float, float]]]:
    """Lines of `id recording start end`, in seconds, where an end of -1 is the file's."""
    rows: dict[str, tuple[Path, tuple[float, float]]] = {}
    for where, line in _lines(source):
        if line.startswith("#"):
            continue
        try:
            name, recording, *times = unicodedata.normalize("NFC", line).split()
            start, end = map(float, times)
        except ValueError:
            raise UsageError(
                f"{where}: expected `id recording start end`, with times like 1.5, but found {line[:200]!r}."
            ) from None
        if not (0 <= start < _MAX_SECONDS and (end == -1 or start < end < _MAX_SECONDS)):
            raise UsageError(f"{where}: {name} cannot run from {start:g} to {end:g} s.")
        if recording not in files:
            raise UsageError(f"{where}: the wav.scp beside it has no recording {recording}.")
        row = files[recording], (start, math.inf if end == -1 else end)
        if rows.setdefault(name, row) != row:
            raise UsageError(f"{where}: the id {name} already stands for another segment.")
    return [(name, *row) for name, row in rows.items()]


def _lines(source: Path) -> Iterator[tuple[str, str]]:
    """Yield where each line is, for messages, and its text. Blank lines and empty rows are left out."""
    try:
        with source.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if "\0" in line:
                    raise UnicodeError
                if re.search(r'[^\s|,;"]', line):
                    yield f"{source}, line {number}", line.strip()
    except UnicodeError:
        raise UsageError(
            f"{source} has no recording's extension and is not UTF-8 text. If it is a list, save it as UTF-8."
        ) from None


def _locate(text: str, source: Path, where: str) -> Path:
    """The file that a list means. People write it relative to the list, Kaldi to the working folder."""
    if re.match(r"\w\w+://", text):
        raise UsageError(
            f"{where}: {text[:200]} is a URL, and only local files are opened. Download it first."
        )
    portable = text.replace("\\", "/")
    spellings = [text, portable, *(unicodedata.normalize(form, portable) for form in ("NFC", "NFD"))]
    for spelling in dict.fromkeys(spellings):
        candidates = dict.fromkeys([absolute(source.parent / spelling), absolute(spelling)])
        existing = [path for path in candidates if os.path.exists(path)]  # noqa: PTH110 (never raises)
        if len(existing) == 2 and not existing[0].samefile(existing[1]):
            raise UsageError(f"{where}: {text} could be {existing[0]} or {existing[1]}. Give its full path.")
        if existing:
            return existing[0]
    if len(portable.encode()) > 2048 or any(len(part.encode()) > 255 for part in portable.split("/")):
        raise UsageError(f"{where}: {text[:200]!r}... is too long for a file's name.")
    return absolute(source.parent / portable)


def absolute(path: str | os.PathLike[str]) -> Path:
    """An absolute path without "..". Links are otherwise kept, since users name files by them."""
    path = Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (Path's raises on a name like "~take.wav")
    return path.parent.resolve().joinpath(path.name) if ".." in path.parent.parts else path
