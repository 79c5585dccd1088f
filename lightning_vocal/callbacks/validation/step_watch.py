"""What SVSValidation learns of a module's step by watching it, so as to leave it undisturbed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lightning_vocal.validation import names_losses


@dataclass
class StepWatch:
    """Follows `validation_step` or `test_step` through one call of the Trainer.

    Attributes:
        draws: It has drawn random numbers while fitting.
        skipped: In this run, it has so far returned only empty dicts, or None where it used to return more.
    """

    draws: bool = False
    skipped: bool = True
    _returns: bool = False
    _names_losses: bool | None = None  # until it has been seen

    def see(self, outputs: Any) -> None:
        self.skipped &= not outputs if isinstance(outputs, Mapping) else outputs is None and self._returns
        self._returns |= outputs is not None
        self._names_losses = self._names_losses or names_losses(outputs)

    def allows_smaller_batches(self) -> bool:
        """Whether padding may be taken out of its batches: only if it asks for exact means by `loss/` keys.

        Another step may count on equal batches on all ranks. And one that draws random numbers would draw
        fewer, which would change those of training.
        """
        return self._names_losses is not False and not self.draws
