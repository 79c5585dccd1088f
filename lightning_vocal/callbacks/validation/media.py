"""Audio and figures for the loggers that take them: TensorBoard and Weights & Biases."""

import hashlib
from collections.abc import Iterable
from typing import Any

from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger
from torch import Tensor

from lightning_vocal.audio import Clip, draw, to_pixels
from lightning_vocal.compat import is_instance
from lightning_vocal.metrics import ClipMetric, drawing_options


class MediaLog:
    """Logs clips as `<tag>/generated`, `/reference`, `/prompt` and `/figure`."""

    def __init__(self, loggers: Iterable[Logger], metrics: Iterable[ClipMetric] = ()) -> None:
        self._drawing = drawing_options(metrics)
        self.loggers: list[Any] = [
            logger
            for logger in loggers
            if is_instance(logger, TensorBoardLogger) or is_instance(logger, WandbLogger)
        ]
        self._digests: dict[str, bytes] = {}

    def log(self, tag: str, clip: Clip, step: int) -> None:
        self._log_audio(f"{tag}/generated", clip.audio, clip.sample_rate, step)
        for key, waveform in ((f"{tag}/reference", clip.reference), (f"{tag}/prompt", clip.prompt)):
            if waveform is None:
                continue
            digest = hashlib.sha256(waveform.numpy().tobytes()).digest()
            if self._digests.get(key) != digest:  # the same recording at every step would only fill the log
                self._log_audio(key, waveform, clip.sample_rate, step)
                self._digests[key] = digest
        pixels = to_pixels(draw(clip, **self._drawing))
        for logger in self.loggers:
            if is_instance(logger, WandbLogger):
                logger.log_image(f"{tag}/figure", [pixels], step=step)
            else:
                logger.experiment.add_image(f"{tag}/figure", pixels, step, dataformats="HWC")

    def _log_audio(self, key: str, waveform: Tensor, sample_rate: int, step: int) -> None:
        samples = (waveform / waveform.abs().max().clamp(min=1)).numpy()  # loggers store 16-bit integers
        for logger in self.loggers:
            if is_instance(logger, WandbLogger):
                logger.log_audio(key, [samples], step=step, sample_rate=[sample_rate])
            else:
                logger.experiment.add_audio(key, samples, step, sample_rate)
