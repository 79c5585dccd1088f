"""A bar for the audio pass, in the style of the Trainer's own."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm

from lightning_vocal.compat import is_instance

T = TypeVar("T")

_TITLE = "Sampling audio"


@contextmanager
def progress(trainer: Trainer, steps: Sequence[T]) -> Iterator[Iterator[T]]:
    """Yield an iterator over `steps` that shows its progress, if this rank has a bar."""
    bar = trainer.progress_bar_callback
    if is_instance(bar, RichProgressBar) and bar.is_enabled and (display := bar.progress) is not None:
        task = display.add_task(_TITLE, total=len(steps))

        def tracked() -> Iterator[T]:
            for step in steps:
                yield step
                display.update(task, advance=1, refresh=True)

        try:
            yield tracked()
        finally:
            display.update(task, visible=False)  # not removed, as Lightning 2.3 finds its bars by position
    elif is_instance(bar, TQDMProgressBar) and bar.is_enabled:
        with Tqdm(steps, desc=_TITLE, leave=False, dynamic_ncols=True, file=sys.stdout) as tqdm:
            yield iter(tqdm)
    else:
        yield iter(steps)
