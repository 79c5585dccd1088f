"""Whether a clip lasts as long as it should."""

from collections.abc import Sequence
from typing import ClassVar

from lightning_vocal.audio import Clip
from lightning_vocal.metrics.base import ClipMetric, ScoreInfo


class Duration(ClipMetric):
    """`duration_error`: how much longer or shorter a clip is than its reference, in seconds."""

    score_info: ClassVar = {"duration_error": ScoreInfo("Duration error", False, "s", 2)}

    def score(self, clips: Sequence[Clip]) -> list[dict[str, float]]:
        return [
            {}
            if clip.reference is None
            else {"duration_error": abs(len(clip.audio) - len(clip.reference)) / clip.sample_rate}
            for clip in clips
        ]
