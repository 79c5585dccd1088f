"""One generated recording, with what it is scored against."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_vocal.errors import HookError


@dataclass(frozen=True, eq=False)
class Clip:
    """What `synthesize` returns for one item, and what a metric scores.

    Args:
        audio: The generated waveform, `(samples,)`, float, unpadded.
        sample_rate: The rate of `audio`, `reference` and `prompt`.
        reference: What should have been sung, `(samples,)`; its length may differ.
        name: Names the clip in loggers, tables and files.
        prompt: The voice that the model was asked to imitate, `(samples,)`.
        notes: The score, `(notes, 3)`: start and end in seconds, and MIDI pitch, 0 for a rest. A list of
            rows will do.
        lyrics: The words that should be sung.
        language: Their language, as Whisper names it: a code such as "zh", or a name such as "Japanese".

    Examples:
        >>> Clip(torch.zeros(16000), 16000, notes=[(0.0, 0.5, 60), (0.5, 1.0, 62)]).notes.shape
        torch.Size([2, 3])
    """

    audio: Tensor
    sample_rate: int
    reference: Tensor | None = None
    name: str | None = None
    prompt: Tensor | None = None
    notes: Tensor | None = None
    lyrics: str | None = None
    language: str | None = None

    def __post_init__(self) -> None:
        for field in ("audio", "reference", "prompt"):
            waveform = getattr(self, field)
            if waveform is not None or field == "audio":
                _check_waveform(field, waveform)
        for field in ("lyrics", "language"):
            if not isinstance(text := getattr(self, field), str | None):
                raise HookError(f"Clip.{field} must be a string, not {type(text).__name__}.")
        if self.sample_rate != int(self.sample_rate) or self.sample_rate <= 0:
            raise HookError(f"Clip.sample_rate must be a positive whole number, not {self.sample_rate!r}.")
        object.__setattr__(self, "sample_rate", int(self.sample_rate))
        if self.notes is not None:
            notes = torch.as_tensor(self.notes, dtype=torch.float64, device="cpu")
            if notes.numel() and (notes.ndim != 2 or notes.shape[1] != 3):
                raise HookError(
                    f"Clip.notes must be rows of (start s, end s, MIDI pitch), not {tuple(notes.shape)}."
                )
            if not notes.isfinite().all():
                raise HookError("Clip.notes must be finite. Leave a rest out, or give it the pitch 0.")
            object.__setattr__(self, "notes", notes.reshape(-1, 3))


def _check_waveform(field: str, waveform: object) -> None:
    if not isinstance(waveform, Tensor):
        raise HookError(f"Clip.{field} must be a tensor, not {type(waveform).__name__}.")
    if waveform.ndim != 1 or not waveform.is_floating_point():
        raise HookError(
            f"Clip.{field} must be a 1-D float tensor, not {waveform.dtype} of shape {tuple(waveform.shape)}."
        )
