"""The table that says what each clip should hold: its lyrics, notes, prompt and group."""

import os
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from lightning_vocal.audio import AUDIO_SUFFIXES, load_notes, score_lyrics, sequence_notes
from lightning_vocal.errors import UsageError
from lightning_vocal.tables import read_table

_COLUMNS = ("name", "lyrics", "language", "notes", "prompt", "group")
_DIFFSINGERS = {"note_seq", "note_dur", "note_slur", "note_glide", "ph_seq", "ph_dur", "ph_num"}


@dataclass(frozen=True)
class Item:
    lyrics: str | None = None
    language: str | None = None
    notes: Sequence[Sequence[float]] | None = None
    prompt: Path | None = None
    group: str | None = None


def read_items(path: Path, names: Collection[str] = ()) -> dict[str, Item]:
    """The table's rows, each under the one of `names` that it means, or else under its own name."""
    if (table := read_table(path, ["name"], prose="lyrics")) is None:
        raise UsageError(f"{path} needs a header with `name`, and any of {', '.join(_COLUMNS[1:])}.")
    if others := sorted({key for _, row in table for key in row} - {*_COLUMNS, *_DIFFSINGERS}):
        warnings.warn(
            f"{path}: the columns {', '.join(others)} are not used, only {', '.join(_COLUMNS)}.", stacklevel=1
        )
    alike = defaultdict(list)
    for name in names:
        alike[_plain(name)].append(name)
    items: dict[str, Item] = {}
    for line, row in table:
        if "name" not in row:
            raise UsageError(f"{path}, line {line} has no name.")
        name, item = row["name"], _item(row, path, line)
        if name not in names and len(meant := alike[_plain(name)]) == 1:
            name = meant[0]
        if items.setdefault(name, item) != item:
            raise UsageError(f"{path}, line {line} gives {name} a second time, with other values.")
    if not items:
        raise UsageError(f"{path} has no rows under its header.")
    if names and items.keys().isdisjoint(names):
        raise UsageError(
            f"No name in {path} ({min(items)!r}, ...) is a recording's ({min(names)!r}, ...). A name is the "
            "path within the folder, or the id in a wav.scp."
        )
    return items


def _item(row: dict[str, str], table: Path, line: int) -> Item:
    paths = {
        key: table.parent / os.path.expanduser(row[key].replace("\\", "/"))  # noqa: PTH111 (never raises)
        for key in ("notes", "prompt")
        if key in row
    }
    for key, path in paths.items():
        if not os.path.isfile(path):  # noqa: PTH113 (Path's raises on a long name)
            raise UsageError(
                f"{table}, line {line}: the {key} file {path} does not exist. The column holds paths, "
                "from the table's folder."
            )
    notes = load_notes(paths["notes"]).tolist() if "notes" in paths else _own_notes(row, table, line)
    group = unicodedata.normalize("NFC", row["group"]).casefold() if "group" in row else None
    lyrics = score_lyrics(row["lyrics"], table.parent) if "lyrics" in row else None
    return Item(lyrics, row.get("language"), notes, paths.get("prompt"), group)


def _own_notes(row: dict[str, str], table: Path, line: int) -> Sequence[Sequence[float]] | None:
    """The notes in a row of DiffSinger's transcriptions.csv."""
    try:
        return sequence_notes(row.get("note_seq", ""), row.get("note_dur", "")) or None
    except ValueError as error:
        raise UsageError(f"{table}, line {line}: note_seq and note_dur cannot be read, as {error}.") from None


def _plain(name: str) -> str:
    """A name without what spreadsheets and people change: case, slashes, extension and leading zeros."""
    path = PurePosixPath(unicodedata.normalize("NFC", name).casefold().replace("\\", "/").lstrip("'"))
    text = str(path.with_suffix("") if path.suffix in AUDIO_SUFFIXES else path)
    return text.lstrip("0") if text.isdecimal() else text
