"""Where the voice is and whose it is: segmentation and speaker embedding, on Triton kernels or PyTorch."""

from lightning_vocal.inference.embedder import EMBEDDER_SOURCE, Embedder
from lightning_vocal.inference.phrase_files import clips_in, rttm_text, write_clips
from lightning_vocal.inference.phrases import count_voices, find_phrases
from lightning_vocal.inference.powerset import speaker_activity
from lightning_vocal.inference.segmenter import FRAME_STEP, SEGMENTER_SOURCE, Segmenter
from lightning_vocal.inference.windows import SAMPLE_RATE, WINDOW_SAMPLES, step_samples

__all__ = ["Embedder", "Segmenter"]
