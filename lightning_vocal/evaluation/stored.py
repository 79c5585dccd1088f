"""Reading results back: a folder that `evaluate` or `compare` wrote, or a CSV from elsewhere."""

import json
import math
import re
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from lightning_vocal.csv_writing import unguarded
from lightning_vocal.errors import UsageError, require_readable
from lightning_vocal.evaluation.choices import score_info
from lightning_vocal.evaluation.scoring import Row
from lightning_vocal.evaluation.summary import FORMAT_VERSION
from lightning_vocal.metrics import ScoreInfo, Weighted
from lightning_vocal.tables import read_table, read_text

_EMPTY = ("", "-", "–", "—", "na", "n/a", "#n/a", "nan")
_NUMBER = re.compile(r"[-+−]?[\d.,]+(e.\d+)?", re.IGNORECASE)


class Stored(NamedTuple):
    path: Path
    summary: dict[str, Any]  # in `compare`'s layout; of a CSV from elsewhere, only `systems`
    rows: dict[str, dict[str, Row]]  # by system and clip
    columns: dict[str, ScoreInfo]
    is_run: bool  # of `evaluate` or `compare`


def read_stored(path: Path, name: str | None) -> Stored:
    """The results at `path`. `name` is for their system, if they hold only one."""
    file = path / "scores.csv" if path.is_dir() else path
    beside = file.with_name("summary.json")
    is_ours = file.name in ("scores.csv", "scores_excel.csv") and beside.exists()
    summary = read_json(beside, FORMAT_VERSION) if is_ours else {}
    if not (table := read_table(file, ["system", "name"])):
        raise UsageError(f"{file} needs a header with `system`, `name` or both, and rows under it.")
    if name and len({cells.get("system") for _, cells in table}) > 1:
        raise UsageError(f"{file} holds several systems, so they cannot all be named {name}.")
    only = name or Path(summary.get("generated", "")).stem
    columns = _stored_columns(summary) if summary else _outside_columns(file, [cells for _, cells in table])
    rows: dict[str, dict[str, Row]] = defaultdict(dict)
    for line, cells in table:
        system, clip = only or unguarded(cells.get("system", "")), unguarded(cells.get("name", ""))
        if not system:
            raise UsageError(f"{file}, line {line} names no system. Give it one, or write NAME={path}.")
        if not clip and "name" in table[0][1]:
            raise UsageError(f"{file}, line {line} names no clip. Take out any row of means or totals.")
        values = {key: _number(cells.get(key.casefold(), ""), f"{file}, line {line}") for key in columns}
        row: Row = {key: value for key, value in values.items() if value is not None}
        row |= {key: cells[key] for key in ("lyrics_source",) if key in cells}
        if rows[system].setdefault(clip, row) != row:
            raise UsageError(f"{file}, line {line} gives {system} {clip} a second time, with other values.")
    entries = {name or key: entry for key, entry in summary.get("systems", {only: summary}).items()}
    systems = {system: _entry(entries.get(system, {}), own, summary) for system, own in rows.items()}
    shared = summary["skipped"] if "systems" in summary else []
    return Stored(path, summary | {"systems": systems, "skipped": shared}, rows, columns, is_ours)


def read_json(path: Path, newest: int) -> dict[str, Any]:
    """One of the package's own JSON files."""
    try:
        version = int((content := json.loads(read_text(path)))["format_version"])
    except (ValueError, TypeError, KeyError, RecursionError, OverflowError):
        raise UsageError(f"{path} is damaged, or is not a file of lightning-vocal's.") from None
    require_readable(str(path), version, newest)
    return content


def _entry(stored: dict[str, Any], rows: dict[str, Row], summary: dict[str, Any]) -> dict[str, Any]:
    """A system's entry, with only the scores of the whole set. Its rows get their weights back."""
    whole = {key: {"mean": value, "count": 0, "interval": None} for key, value in rows.pop("", {}).items()}
    for key, mean in stored.get("scores", {}).items():
        if mean["mean"] is not None and not any(key in row for row in rows.values()):
            whole[key] = mean
    rates = list(summary.get("sample_rates", ()))
    unrecorded = {"sample_rate": int(rates[0])} if len(rates) == 1 else {}  # before release 0.3.0
    details = {clip: stored.get("details", {}).get(clip, unrecorded) for clip in rows}
    for clip, row in rows.items():
        weights = details[clip].get("weights", {})
        row |= {key: Weighted(float(row[key]), weights[key]) for key in weights.keys() & row.keys()}
    lists = {key: stored.get(key, []) for key in ("skipped", "unequal_lengths")}
    return {"scores": whole, "details": details, **lists}


def _stored_columns(summary: dict[str, Any]) -> dict[str, ScoreInfo]:
    higher = summary.get("higher_is_better") or {key: score_info(key)[1] for key in summary.get("scores", ())}
    shown = summary.get("columns", {})
    return {
        key: score_info(key)._replace(higher_is_better=higher[key], **shown.get(key, {})) for key in higher
    }


def _outside_columns(file: Path, table: list[dict[str, str]]) -> dict[str, ScoreInfo]:
    """The columns that hold numbers. A whole system's figures keep their typed digits, up to three."""
    columns = {}
    for key in dict.fromkeys(key for cells in table for key in cells if key not in ("system", "name", "")):
        numbers = [cells[key] for cells in table if _NUMBER.fullmatch(cells.get(key, ""))]
        typed = max((len(re.sub(r"^[^.,]*.?", "", cell)) for cell in numbers), default=0)
        if numbers:
            info = score_info(key)
            columns[key] = info if "name" in table[0] else info._replace(digits=min(typed, 3))
        else:
            warnings.warn(f"{file}: the column {key} holds no numbers, and is not used.", stacklevel=1)
    return columns


def _number(cell: str, where: str) -> float | None:
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell):
        raise UsageError(
            f"{where}: the comma in {cell} could mark decimals or thousands. Use a point, or none."
        )
    try:
        value = math.nan if cell.casefold() in _EMPTY else float(cell.replace(",", ".").replace("−", "-"))
    except ValueError:
        raise UsageError(f"{where}: {cell[:40]!r} is not a number.") from None
    return value if math.isfinite(value) else None
