"""The figures as people read them: one grid for the terminal, the report, Markdown and LaTeX."""

import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from lightning_vocal.evaluation.choices import BASELINE
from lightning_vocal.evaluation.statistics import LEVEL, Mean

MEAN_COLUMNS = ("score", "mean", "95% interval", "clips")

_MISSING = "–"
_ARROWS = {True: "↑", False: "↓", None: ""}
_LATEX_COLUMNS = 5  # as many as fit a page's width; more go into further blocks
_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}", "`": r"\textasciigrave{}",
    "↑": r"$\uparrow$", "↓": r"$\downarrow$", "±": r"$\pm$", "–": "--", "\xa0": "~",
}  # fmt: skip


class Cell(NamedTuple):
    text: str
    spread: str = ""  # half the width of the interval
    mark: Literal["best", "tied", ""] = ""  # tied: not significantly worse than the best


class Grid(NamedTuple):
    """A column for each score; a row for each system, then for the reference's scores and for the counts."""

    headings: list[str]
    rows: list[tuple[str, list[Cell]]]
    caption: str  # with {best} and {tied} to be filled in with the marks' names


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


def grid(summary: dict[str, Any]) -> Grid:
    scores = {system: entry["scores"] for system, entry in summary["systems"].items()}
    first = next(iter(scores.values()))
    keys = [key for key in first if not (key.endswith(BASELINE) and key.removesuffix(BASELINE) in first)]
    marks = {key: _marks(summary, key) for key in keys}
    rows = [
        (system, [_cell(own[key], marks[key].get(system, "")) for key in keys])
        for system, own in scores.items()
    ]
    if any(key + BASELINE in first for key in keys):
        rows.append(("(reference)", [_cell(first.get(key + BASELINE)) for key in keys]))
    rows.append(("(clips)", [Cell(str(first[key]["count"])) for key in keys]))
    units = "clips" if summary["groups"] == summary["clips"] else f"{summary['groups']} groups of clips"
    caption = (
        f"Means over the clips that all systems have, ± half the width of a 95% bootstrap interval over "
        f"{units}. The best is {{best}}. Those that are not significantly worse are {{tied}} (paired t-test "
        f"with Holm's correction, at {LEVEL:.0%}). A score with no interval is not tested."
    )
    return Grid([with_direction(key, summary) for key in keys], rows, caption)


def to_markdown(table: Grid) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&~$!#:@]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))

    def shown(cell: Cell) -> str:
        return {"best": "**{}**", "tied": "*{}*", "": "{}"}[cell.mark].format(cell.text) + cell.spread

    lines = [["system", *map(escaped, table.headings)], [":--", *["--:"] * len(table.headings)]]
    lines += [[escaped(name), *map(shown, cells)] for name, cells in table.rows]
    caption = table.caption.format(best="in bold", tied="in italics")
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{caption}\n"


def to_latex(table: Grid) -> str:
    def escaped(text: str) -> str:
        return "".join(_LATEX.get(char, char if char.isprintable() else " ") for char in text)

    def shown(cell: Cell) -> str:
        form = {"best": r"\textbf{%s}", "tied": r"\underline{%s}", "": "%s"}[cell.mark]
        return form % escaped(cell.text).replace("-", "$-$", cell.text.startswith("-")) + escaped(cell.spread)

    blocks = []
    for start in range(0, len(table.headings), _LATEX_COLUMNS):
        columns = slice(start, start + _LATEX_COLUMNS)
        rows = [" & ".join(["System", *map(escaped, table.headings[columns])]) + r" \\", r"\midrule"]
        rows += [
            " & ".join([escaped(name), *map(shown, cells[columns])]) + r" \\" for name, cells in table.rows
        ]
        rows.insert(-1, r"\midrule")
        begin = r"\begin{tabular}{l" + "r" * len(table.headings[columns]) + "}"
        blocks.append("\n".join([begin, r"\toprule", *rows, r"\bottomrule", r"\end{tabular}"]))
    caption = escaped(table.caption.format(best="in bold", tied="underlined"))
    head = [
        r"% Needs \usepackage{booktabs}.",
        r"\begin{table*}",
        r"\centering\footnotesize",
        rf"\caption{{{caption}}}",
    ]
    return "\n".join([*head, "\n\n\\medskip\n".join(blocks), r"\end{table*}", ""])


def _cell(mean: Mean | None, mark: Any = "") -> Cell:
    if mean is None:
        return Cell(_MISSING)
    bounds = mean["interval"]
    return Cell(number(mean["mean"]), f" ± {number((bounds[1] - bounds[0]) / 2)}" if bounds else "", mark)


def _marks(summary: dict[str, Any], key: str) -> dict[str, str]:
    higher = summary["higher_is_better"][key]
    means = {system: entry["scores"][key]["mean"] for system, entry in summary["systems"].items()}
    if higher is None or None in means.values() or len(means) < 2:
        return {}
    top = (max if higher else min)(means.values())
    best, marks = [system for system, mean in means.items() if mean == top], dict[str, str]()
    for pair in summary["pairs"]:
        if (
            pair["score"] == key
            and best[0] in (pair["a"], pair["b"])
            and (pair["p"] is None or pair["p"] >= LEVEL)
        ):
            marks |= {pair["a"]: "tied", pair["b"]: "tied"}
    return marks | dict.fromkeys(best, "best")
