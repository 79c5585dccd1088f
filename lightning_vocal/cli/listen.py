"""`lightning-vocal listen`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from lightning_vocal.cli.arguments import check_flag, check_folder
from lightning_vocal.cli.scores import named_paths, show

_MAX_MINUTES = 15  # of audio; with the answers, a sitting takes about twice as long


def listen(
    systems: Sequence[str],
    *,
    kind: Literal["mos", "cmos", "mushra"],
    out: Path,
    reference: str | None = None,
    question: str | None = None,
    clips: int | None = None,
    overwrite: bool = False,
) -> None:
    """Make a blind listening test, as a site that works from a folder or any web host.

    Args:
        systems: NAME=PATH for each system, as for `compare`.
        kind: mos rates each sound alone, cmos each against the first system's, and mushra all of a clip's
            beside the reference.
        out: The folder that gets `site` to hand out, key.json to keep, and `ratings` for what comes back.
        reference: The real recordings, which are rated too. mushra needs them.
        question: What raters are asked. By default, about the quality of the singing.
        clips: How many clips each rater gets, drawn at random. By default, all.
        overwrite: Replace an earlier test, unless it has ratings.
    """
    check_folder(out)
    check_flag(clips is None or clips > 0, f"--clips must be 1 or more, not {clips}")

    from lightning_vocal.evaluation import write_test

    key = write_test(named_paths(systems), reference, kind, out, question, clips, overwrite)
    advice = " That tires raters; --clips gives each fewer." * (key["minutes"] > _MAX_MINUTES)
    length = f"Each rater hears {key['minutes']:.1f} minutes of audio, besides the checks.{advice}"
    files = f"{out / 'site'}. Hand out that folder alone, and put the returned files in {out / 'ratings'}."
    show(key | {"remarks": [*key["notes"], length]}, files)
