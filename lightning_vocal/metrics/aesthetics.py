"""Audiobox Aesthetics, a model's prediction of how listeners would rate a sound."""

import warnings
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_vocal.errors import UsageError, import_extra
from lightning_vocal.metrics.base import ScoreInfo
from lightning_vocal.metrics.models import NoReference

_SOURCE, _REVISION = "facebook/audiobox-aesthetics", "9b1dd8e5df9af7216e836a98974fe3b82c56ded6"
_RATE = 16000
_WINDOW = 10 * _RATE


class Aesthetics(NoReference):
    """Audiobox Aesthetics' four ratings from 1 to 10, each with the reference's beside it as `_reference`.

    They are `aesthetics_ce` (enjoyment), `aesthetics_cu` (usefulness), `aesthetics_pc` (complexity) and
    `aesthetics_pq` (production quality). It hears nothing above 8 kHz, and needs the `aesthetics` extra.

    Args:
        source: The model's name on the Hugging Face hub, or a folder with its `config.json` and
            `model.safetensors`. It is read when the metric loads.
    """

    score_info: ClassVar = {
        "aesthetics_ce": ScoreInfo("Enjoyment", True, digits=2),
        "aesthetics_cu": ScoreInfo("Usefulness", True, digits=2),
        "aesthetics_pc": ScoreInfo("Complexity", None, digits=2),
        "aesthetics_pq": ScoreInfo("Production quality", True, digits=2),
    }

    def __init__(self, source: str | Path = _SOURCE, **kwargs: Any) -> None:
        import_extra("audiobox_aesthetics", "aesthetics")
        super().__init__(partial(_Predictor, str(source)), _RATE, "aesthetics", **kwargs)
        self.source = source


class _Predictor(nn.Module):
    """Rates `(1, samples)` in windows of 10 s, which count by their length, as the model's authors do."""

    def __init__(self, source: str) -> None:
        super().__init__()
        network = import_extra("audiobox_aesthetics.model.aes", "aesthetics").AesMultiOutput
        revision = _REVISION if source == _SOURCE else None
        try:
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # about its weight norm
                self.model = network.from_pretrained(source, revision=revision)
        except (OSError, ValueError) as error:
            raise UsageError(
                f"The Audiobox model {source} cannot be loaded from the hub or from a folder: {error}"
            ) from error

    def forward(self, audio: Tensor) -> dict[str, float]:
        ratings = dict.fromkeys(self.model.axes_name, 0.0)
        for window in audio[None].split(_WINDOW, dim=-1):
            padding, share = (0, _WINDOW - window.shape[-1]), window.shape[-1] / audio.shape[-1]
            mask = F.pad(torch.ones_like(window, dtype=torch.bool), padding)
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # about its masks' types
                predicted = self.model({"wav": F.pad(window, padding), "mask": mask})
            for axis, value in predicted.items():
                scale = self.model.target_transform[axis]
                ratings[axis] += share * (value.item() * scale["std"] + scale["mean"])
        return {axis.lower(): rating for axis, rating in ratings.items()}
