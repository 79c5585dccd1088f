"""The table as LaTeX that fits a two-column paper, with no package but booktabs."""

import math
import textwrap

from rich.cells import cell_len

from lightning_vocal.evaluation.display import Cell, Grid, heading

# Widths in points, of 8-point Computer Modern, which is wider than the Times of most templates.
_PAGE, _COLUMN, _GAP = 452, 215, 3
_DIGIT, _SMALL_DIGIT, _LETTER, _CAPITAL = 4.6, 3.7, 4.2, 6.6
_NAME_LETTERS, _HEADING_LETTERS = 24, 9  # longer ones take several lines
_ESCAPES = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}", "`": r"\textasciigrave{}",
    "↑": r"$\uparrow$", "↓": r"$\downarrow$", "±": r"$\pm$", "ρ": r"$\rho$", "–": "--", "\xa0": "~",
}  # fmt: skip


def to_latex(table: Grid) -> str:
    """It takes one column of the page, or else both. What is wider still goes into further blocks."""
    rows = [*table.rows, *table.footer]
    names = [textwrap.wrap(name, _NAME_LETTERS) for name in ("System", *(name for name, _ in rows))]
    headings = [
        textwrap.wrap(heading(info), _HEADING_LETTERS, break_long_words=False, break_on_hyphens=False)
        for info in table.columns.values()
    ]
    first = max(_text_width(line) for lines in names for line in lines)
    widths = [
        _GAP + max([*map(_text_width, lines), *(_cell_width(cells[place]) for _, cells in rows)])
        for place, lines in enumerate(headings)
    ]
    blocks = []
    for block in _blocks(widths, _PAGE - first):
        cells = [map(_stacked, headings[block]), *(map(_cell, cells[block]) for _, cells in rows)]
        named = ([_stacked(name, "l"), *row] for name, row in zip(names, cells, strict=True))
        header, *body = (" & ".join(row) + r" \\" for row in named)
        body.insert(len(table.rows), r"\midrule")
        begin = r"\begin{tabular*}{\linewidth}{@{\extracolsep{\fill}}l" + "r" * len(widths[block]) + "@{}}"
        lines = [begin, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular*}"]
        blocks.append("\n".join(lines))
    kind = "table" if first + sum(widths) <= _COLUMN else "table*"
    head = [
        r"% Needs \usepackage{booktabs}.",
        rf"\begin{{{kind}}}",
        rf"\caption{{{_escaped(table.caption.format(best='in bold', tied='underlined'))}}}",
        rf"\smallskip\centering\fontsize{{8}}{{10}}\selectfont\setlength{{\tabcolsep}}{{{_GAP / 2}pt}}",
    ]
    notes = [r"\par\smallskip\raggedright", *map(_escaped, table.notes)] if table.notes else []
    return "\n".join([*head, "\n\n\\medskip\n".join(blocks), *notes, rf"\end{{{kind}}}", ""])


def _blocks(widths: list[float], room: float) -> list[slice]:
    """The fewest blocks, of about equally many columns, that fit."""
    blocks = []
    for count in range(1, len(widths) + 1):
        size = math.ceil(len(widths) / count)
        blocks = [slice(start, start + size) for start in range(0, len(widths), size)]
        if all(sum(widths[block]) <= room for block in blocks):
            break
    return blocks


def _text_width(line: str) -> float:
    wide = sum(char.isupper() or char in "mw%&@" for char in line)
    return _LETTER * cell_len(line) + (_CAPITAL - _LETTER) * wide


def _cell_width(cell: Cell) -> float:
    return _DIGIT * len(cell.text) + _SMALL_DIGIT * len(_spread(cell))


def _spread(cell: Cell) -> str:
    return cell.spread.replace(" ", "").replace("±0.", "±.")


def _escaped(text: str) -> str:
    return "".join(_ESCAPES.get(char, char if char.isprintable() else " ") for char in text)


def _stacked(lines: list[str], side: str = "r") -> str:
    text = r"\\".join(map(_escaped, lines))
    return rf"\begin{{tabular}}[b]{{@{{}}{side}@{{}}}}{text}\end{{tabular}}" if lines[1:] else text


def _cell(cell: Cell) -> str:
    form = {"best": r"\textbf{%s}", "tied": r"\underline{%s}", "": "%s"}[cell.mark]
    spread = cell.spread and f"$_{{{_spread(cell)}}}$".replace("±", r"\pm")
    return form % _escaped(cell.text).replace("-", "$-$") + spread
