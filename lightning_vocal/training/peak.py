"""The peak of a vocoder's output, which the recipes watch."""

from collections.abc import Sequence

from lightning_vocal.audio import Clip
from lightning_vocal.metrics import ClipMetric, Row


class Peak(ClipMetric):
    """`peak`: a clip's largest sample, where 1 is full scale. `peak_reference` is its reference's."""

    def score(self, clips: Sequence[Clip]) -> list[Row]:
        sides = ({"peak": clip.audio, "peak_reference": clip.reference} for clip in clips)
        return [
            {key: audio.abs().max().item() for key, audio in side.items() if audio is not None and len(audio)}
            for side in sides
        ]
