"""Where the voice is and whose it is: segmentation and speaker embedding, on Triton kernels or PyTorch."""

from lightning_vocal.inference._embedder import Embedder
from lightning_vocal.inference._segmenter import Segmenter

__all__ = ["Embedder", "Segmenter"]
