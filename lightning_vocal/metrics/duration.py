"""Whether a clip lasts as long as it should."""

from collections.abc import Sequence

from lightning_vocal.audio import Clip
from lightning_vocal.metrics.base import ClipMetric


class Duration(ClipMetric):
    """`duration_error`: how much longer or shorter a clip is than its reference, in seconds."""

    def score(self, clips: Sequence[Clip]) -> list[dict[str, float]]:
        return [
            {}
            if clip.reference is None
            else {"duration_error": abs(len(clip.audio) - len(clip.reference)) / clip.sample_rate}
            for clip in clips
        ]
