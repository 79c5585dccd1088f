"""The figures as people read them: one grid for the terminal, the report, Markdown and `latex.py`."""

import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from lightning_vocal.evaluation.choices import BASELINE
from lightning_vocal.evaluation.statistics import LEVEL, Mean
from lightning_vocal.metrics import ScoreInfo

MEAN_COLUMNS = ("score", "mean", "95% interval", "clips")
REFERENCE = "(reference)"  # the name of its row

_MISSING = "–"
_ARROWS = {True: "↑", False: "↓", None: ""}
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$!#@]|:(?! )|(?<![^\W_])_|_(?![^\W_])")  # what it would obey


class Cell(NamedTuple):
    text: str
    spread: str = ""  # half the width of the interval
    mark: Literal["best", "tied", ""] = ""  # tied: not significantly worse than the best


class Grid(NamedTuple):
    """A column for each score that any system has."""

    columns: dict[str, ScoreInfo]
    rows: list[tuple[str, list[Cell]]]  # the systems, and the reference if it has scores of its own
    footer: list[tuple[str, list[Cell]]]  # the counts of clips, and correlations with listeners
    caption: str  # with {best} and {tied} to be filled in with the marks' names
    notes: list[str]


def number(value: float | str | None) -> str:
    if isinstance(value, str):
        return value
    return _MISSING if value is None else f"{value:.1f}" if abs(value) >= 100 else f"{value:.3f}"


def difference(value: float) -> str:
    """A difference as text. A small one keeps two significant digits, so that its sign shows."""
    return f"{value:.2g}" if 0 < abs(value) < 0.01 else number(value)


def interval(bounds: list[float] | None, show: Callable[[float], str] = number) -> str:
    return " to ".join(map(show, bounds or [])) or _MISSING


def with_direction(key: str, summary: dict[str, Any]) -> str:
    return f"{key}\xa0{_ARROWS[summary['higher_is_better'].get(key)]}".strip()


def mean_cells(summary: dict[str, Any]) -> list[list[str]]:
    """One system's rows under `MEAN_COLUMNS`."""
    return [
        [with_direction(key, summary), number(mean["mean"]), interval(mean["interval"]), str(mean["count"])]
        for key, mean in summary["scores"].items()
    ]


def heading(info: ScoreInfo) -> str:
    unit = f" ({info.unit})" if info.unit else ""
    return f"{info.heading}{unit}\xa0{_ARROWS[info.higher_is_better]}".strip()


def grid(summary: dict[str, Any]) -> Grid:
    scores = {system: entry["scores"] for system, entry in summary["systems"].items()}
    known = {key: mean for own in scores.values() for key, mean in own.items() if mean["mean"] is not None}
    columns = {
        key: ScoreInfo(**info, higher_is_better=summary["higher_is_better"][key])
        for key, info in summary["columns"].items()
        if key in known and not (key.endswith(BASELINE) and key.removesuffix(BASELINE) in known)
    }
    marks = {key: _marks(summary, key) for key in columns}
    rows = []
    for system, own in scores.items():
        cells = [_cell(own.get(key), columns[key].digits, marks[key].get(system, "")) for key in columns]
        rows.append((system, cells))
    if any(key + BASELINE in known for key in columns):
        cells = [_cell(known.get(key + BASELINE), info.digits) for key, info in columns.items()]
        rows.append((REFERENCE, cells))
    counts = (max(own[key]["count"] for own in scores.values()) for key in columns)
    footer = [("(clips)", [Cell(str(count or _MISSING)) for count in counts])]
    for name, by_key in summary.get("correlations", {}).items():
        footer.append((name, [Cell(f"{by_key[key]:.2f}" if key in by_key else _MISSING) for key in columns]))
    units = "clips" if summary["groups"] == summary["clips"] else f"{summary['groups']} groups of clips"
    caption = "Means over the clips that all systems have. The best is {best}. No difference is tested."
    if any(cell.spread for _, cells in rows for cell in cells):
        caption = (
            f"Means over the clips that all systems have, ± half the width of a 95% interval from resampling "
            f"{units}. The best is {{best}}. Those that are not significantly worse are {{tied}} (paired "
            f"t-test with Holm's correction, at {LEVEL:.0%}). A score with no interval is not tested."
        )
    return Grid(columns, rows, footer, caption, summary["notes"])


def to_markdown(table: Grid) -> str:
    def escaped(text: str) -> str:
        return _MARKDOWN.sub(r"\\\g<0>", " ".join(text.split()))

    def shown(cell: Cell) -> str:
        return {"best": "**{}**", "tied": "*{}*", "": "{}"}[cell.mark].format(cell.text) + cell.spread

    headings = [escaped(heading(info)) for info in table.columns.values()]
    lines = [["System", *headings], [":--", *["--:"] * len(headings)]]
    lines += [[escaped(name), *map(shown, cells)] for name, cells in table.rows + table.footer]
    paragraphs = [table.caption.format(best="in bold", tied="in italics"), *map(escaped, table.notes)]
    body = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return "\n\n".join([body, *paragraphs]) + "\n"


def _cell(mean: Mean | None, digits: int, mark: Any = "") -> Cell:
    if mean is None or mean["mean"] is None:
        return Cell(_MISSING)
    spread = f" ± {(bounds[1] - bounds[0]) / 2:.{digits}f}" if (bounds := mean["interval"]) else ""
    return Cell(f"{mean['mean']:z.{digits}f}", spread, mark)


def _marks(summary: dict[str, Any], key: str) -> dict[str, str]:
    """The best systems, and those that a test could not tell from them. No test is no tie."""
    higher = summary["higher_is_better"][key]
    means = {system: entry["scores"].get(key, {}).get("mean") for system, entry in summary["systems"].items()}
    if higher is None or len(found := [mean for mean in means.values() if mean is not None]) < 2:
        return {}
    best = [system for system, mean in means.items() if mean == (max if higher else min)(found)]
    marks = dict[str, str]()
    for pair in summary["pairs"]:
        if pair["score"] == key and best[0] in (pair["a"], pair["b"]) and (pair["p"] or 0) >= LEVEL:
            marks |= {pair["a"]: "tied", pair["b"]: "tied"}
    return marks | dict.fromkeys(best, "best")
