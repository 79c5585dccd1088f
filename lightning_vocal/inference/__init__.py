"""Where the voice is and whose it is: segmentation and speaker embedding, on Triton kernels or PyTorch."""

from lightning_vocal.inference.embedder import EMBEDDER_SOURCE, Embedder
from lightning_vocal.inference.phrase_files import check_phrase_files, write_phrase_files
from lightning_vocal.inference.phrases import Phrase, find_phrases
from lightning_vocal.inference.precision import float32_precision
from lightning_vocal.inference.segmenter import SEGMENTER_SOURCE, Segmenter
from lightning_vocal.inference.voice import Activity
from lightning_vocal.inference.windows import (
    FRAME_STEP,
    SAMPLE_RATE,
    WINDOW_SAMPLES,
    step_samples,
    window_starts,
)

__all__ = ["Activity", "Embedder", "Phrase", "Segmenter", "find_phrases"]
