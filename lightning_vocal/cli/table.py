"""`lightning-vocal table`."""

from collections.abc import Sequence
from pathlib import Path

from lightning_vocal.cli.arguments import check_flag, check_folder
from lightning_vocal.cli.scores import show


def table(
    results: Sequence[str],
    *,
    out: Path,
    columns: Sequence[str] = (),
    higher: Sequence[str] = (),
    lower: Sequence[str] = (),
    ratings: Sequence[Path] = (),
    overwrite: bool = False,
) -> None:
    """Make one table from stored results and listeners' ratings, with no scoring.

    Args:
        results: Folders that `evaluate`, `compare` or `listen` wrote, and CSVs with `system`, perhaps `name`,
            and columns of your own. NAME=PATH names the system of results that hold only one.
        out: The folder that gets table.md, table.tex, summary.json and report.html.
        columns: KEY or KEY=HEADING for each column, in order. By default, all.
        higher: The columns of your own in which higher is better.
        lower: Those in which lower is better.
        ratings: Folders that `listen` wrote, with the raters' files in their `ratings` folders.
        overwrite: Replace an earlier table, but no other file.
    """
    check_folder(out)
    check_flag(set(higher).isdisjoint(lower), "A column cannot be in both --higher and --lower")

    from lightning_vocal.evaluation import KEY_NAME, write_table

    split = (("", each) if Path(each).exists() or "=" not in each else each.split("=", 1) for each in results)
    named = [(name or None, Path(path).expanduser()) for name, path in split]
    tests = [path for _, path in named if (path / KEY_NAME).exists()]
    summary = write_table(
        [each for each in named if each[1] not in tests],
        out,
        dict(column.partition("=")[::2] for column in columns),
        dict.fromkeys(higher, True) | dict.fromkeys(lower, False),
        list(dict.fromkeys([*tests, *ratings])),
        overwrite,
    )
    show(summary, f"table.md, table.tex, summary.json, report.html in {out}")
