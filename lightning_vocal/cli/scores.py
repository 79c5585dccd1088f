"""What `evaluate` and `compare` share: their flags as the function's arguments, and the terminal's view."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jsonargparse import ArgumentError, ArgumentParser
from rich.console import Console

from lightning_vocal.cli.arguments import (
    allow_local_imports,
    check_flag,
    check_folder,
    choose_device,
    pitch_options,
    read_yaml,
)
from lightning_vocal.cli.messages import parser_complaint, printable
from lightning_vocal.errors import UsageError, require_readable

if TYPE_CHECKING:
    from lightning_vocal.metrics import ClipMetric

FORMAT_VERSION = 1  # of a file of metrics
_MAX_LISTED = 20  # of each kind in the terminal; summary.json and the report have them all


def score(
    systems: dict[str, str] | str,
    *,
    metrics: Sequence[str],
    config: Path | None,
    tracker: str,
    f0_range: tuple[float, float] | None,
    device: str | None,
    **options: Any,
) -> dict[str, Any]:
    """Check the flags, score, write the files and return the summary."""
    check_folder(options["out"])
    rate = options["sample_rate"]
    check_flag(
        rate is None or 8000 <= rate <= 192000, f"--sample-rate must be from 8000 to 192000 Hz, not {rate}"
    )

    from lightning_vocal.evaluation import METRIC_NAMES, compare

    names = " ".join(metrics).lower().replace(",", " ").split()
    known = bool(names) and set(names) <= {*METRIC_NAMES, "none"}
    check_flag(known, f"--metrics takes any of {', '.join(METRIC_NAMES)} or none, not {names}")
    wanted: list[str | ClipMetric] = [
        *(name for name in names if name != "none"),
        *(_read_metrics(config) if config else []),
    ]
    check_flag(bool(wanted), "--metrics none needs a -c file of metrics")
    options |= pitch_options(tracker, f0_range)
    return compare(systems, metrics=wanted, device=choose_device(device), **options).summary


def show_skipped(console: Console, skipped: list[dict[str, str]], whose: str = "") -> None:
    by_reason = defaultdict(list)
    for entry in skipped:
        by_reason[entry["reason"]].append(entry)
    for reason, entries in sorted(by_reason.items()):
        console.print(printable(f"Skipped as {reason}{whose}: {len(entries)}"), style="yellow")
        for entry in entries[:_MAX_LISTED]:
            console.print(printable(f"  {entry['name']}: {entry['detail']}"), soft_wrap=True)
        if len(entries) > _MAX_LISTED:
            console.print(f"  and {len(entries) - _MAX_LISTED} more")


def _read_metrics(path: Path) -> list["ClipMetric"]:
    from lightning_vocal.metrics import ClipMetric

    allow_local_imports()
    content = read_yaml(path)
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--format_version", type=int, default=FORMAT_VERSION)
    parser.add_argument("--metrics", type=list[ClipMetric], required=True)
    try:
        config = parser.parse_object(content if isinstance(content, dict) else {"metrics": content})
        require_readable(str(path), config.format_version, FORMAT_VERSION)
        return parser.instantiate_classes(config).metrics
    except (ArgumentError, ValueError) as error:
        raise UsageError(f"{path} must list metrics by class_path. {parser_complaint(str(error))}") from None
