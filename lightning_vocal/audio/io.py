"""Reading, writing and resampling recordings."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_vocal.audio.sources import Recording
from lightning_vocal.errors import UsageError
from lightning_vocal.files import atomic_path

if TYPE_CHECKING:
    from soundfile import SoundFile

MAX_HOURS = 6
MIN_SAMPLE_RATE = 4_000
MAX_SAMPLE_RATE = 384_000
MAX_CHANNELS = 64

_BLOCK_VALUES = 1 << 20
_FILTER_REACH = 256  # how far the resampler looks to each side, in samples at the lower rate


class AudioReader:
    """A recording read from start to end as mono float32, in memory that does not grow with its length.

    Args:
        source: A path, or a `Recording`, of which only its segment is read.
        sample_rate: Resample to this rate. By default the file's own is kept.
    """

    def __init__(self, source: str | os.PathLike[str] | Recording, sample_rate: int | None = None) -> None:
        self._path = source.path if isinstance(source, Recording) else source
        with open_audio(self._path) as file:
            self.sample_rate: int = sample_rate or file.samplerate
        self._blocks, self._rest = self._stream(), torch.empty(0)

    def __enter__(self) -> "AudioReader":
        return self

    def __exit__(self, *_: object) -> None:
        self._blocks.close()

    @cached_property
    def samples(self) -> int:
        """The exact length."""
        with closing(self._stream()) as blocks:
            return sum(map(len, blocks))

    def __iter__(self) -> Iterator[Tensor]:
        """What is left, in blocks of any size."""
        while len(block := self.read(_BLOCK_VALUES)):
            yield block

    def read(self, samples: int) -> Tensor:
        """The next `samples`, or as many as are left."""
        parts, held = [self._rest], len(self._rest)
        while held < samples and (block := next(self._blocks, None)) is not None:
            parts.append(block)
            held += len(block)
        audio = torch.cat(parts) if parts[1:] else self._rest
        self._rest = audio[samples:]
        return audio[:samples]

    def skip(self, samples: int) -> None:
        for done in range(0, samples, _BLOCK_VALUES):
            self.read(min(_BLOCK_VALUES, samples - done))

    def _stream(self):  # type: ignore[no-untyped-def]
        with open_audio(self._path) as file:
            yield from map(torch.from_numpy, read_blocks(file, self._path, self.sample_rate))


@contextmanager
def audio_writer(
    path: str | os.PathLike[str], sample_rate: int, samples: int = 0
) -> Iterator[Callable[[Tensor], None]]:
    """Yield a function that appends `(samples,)` to a float WAV, which appears only if the block finishes.

    Give the expected `samples` if they may pass a WAV's 4 GiB; the file is then an RF64.
    """
    import soundfile

    with atomic_path(path) as temporary:
        kind = "WAV" if samples < 2**30 - 2**20 else "RF64"
        with soundfile.SoundFile(temporary, "w", sample_rate, 1, "FLOAT", format=kind) as file:
            yield lambda block: file.write(block.detach().float().cpu().numpy())


def load_audio(
    path: str | os.PathLike[str] | Recording, sample_rate: int | None = None
) -> tuple[Tensor, int]:
    """Read a WAV, FLAC, OGG, MP3 or AIFF file as the mean of its channels.

    Args:
        path: The file.
        sample_rate: Resample to this rate. By default the file's own is kept.

    Returns:
        The waveform, `(samples,)` in float32, and its rate.

    Raises:
        OSError: The file cannot be opened.
        ValueError: It is not audio, is empty, holds NaN or infinity, or is past a limit: 6 hours,
            4 to 384 kHz, 64 channels.
    """
    if sample_rate is not None and sample_rate <= 0:
        raise UsageError(f"sample_rate must be positive, not {sample_rate}.")
    path = path.path if isinstance(path, Recording) else path
    with open_audio(path) as file:
        sample_rate = sample_rate or file.samplerate
        # Filled in place, so that a long file is in memory once, and only at the rate asked for.
        audio = np.empty(file.frames * sample_rate // file.samplerate + 1, np.float32)
        filled = 0
        for block in read_blocks(file, path, sample_rate):
            audio[filled : filled + len(block)] = block
            filled += len(block)
    return torch.from_numpy(audio[:filled]), sample_rate


def load_excerpt(path: str | os.PathLike[str], sample_rate: int, start: int, samples: int) -> Tensor:
    """`load_audio(path, sample_rate)[0][start : start + samples]` with zeros beyond the file's ends.

    Only that part is read. Seeking is exact in PCM and FLAC, and not in lossy formats.
    """
    with open_audio(path) as file:
        rate = file.samplerate
        margin = 0 if rate == sample_rate else _FILTER_REACH * math.ceil(sample_rate / rate)
        period = sample_rate // math.gcd(rate, sample_rate)  # this often, the two rates' samples coincide
        first = max(0, start - margin) // period * period
        file.seek(min(first * rate // sample_rate, file.frames))
        block = read_mono(file, max(0, math.ceil((start + samples + margin - first) * rate / sample_rate)))
    audio = resample(torch.from_numpy(block), rate, sample_rate)[max(0, start - first) :]
    audio = F.pad(audio, (max(0, -start), 0))[:samples]
    return F.pad(audio, (0, samples - len(audio)))


@contextmanager
def open_audio(path: str | os.PathLike[str]) -> Iterator["SoundFile"]:
    """Open a recording whose header is within the limits. Decoding errors become ValueErrors that name it."""
    import soundfile

    class Stream(soundfile.SoundFile):
        def seekable(self) -> bool:
            return False  # or soundfile seeks after every read, which puts clicks in an MP3

    with Path(path).open("rb", buffering=0) as raw:
        try:
            with Stream(os.dup(raw.fileno())) as file:
                _check_header(file, path)
                yield file
        except soundfile.LibsndfileError as error:
            raise UsageError(
                f"{path} cannot be read as WAV, FLAC, OGG, MP3 or AIFF audio: {error.error_string}"
            ) from None


def _check_header(file: "SoundFile", path: str | os.PathLike[str]) -> None:
    if not MIN_SAMPLE_RATE <= file.samplerate <= MAX_SAMPLE_RATE:
        raise UsageError(
            f"{path} has a rate of {file.samplerate} Hz; "
            f"the limits are {MIN_SAMPLE_RATE} and {MAX_SAMPLE_RATE}."
        )
    if file.channels > MAX_CHANNELS:
        raise UsageError(f"{path} has {file.channels} channels; the limit is {MAX_CHANNELS}.")
    if file.frames == np.iinfo(np.int64).max:
        raise UsageError(f"{path} does not state its length: it was cut short, or written to a pipe.")
    if (hours := file.frames / file.samplerate / 3600) > MAX_HOURS:
        raise UsageError(f"{path} lasts {hours:.1f} hours; the limit is {MAX_HOURS}. Cut it into parts.")


def read_blocks(file: "SoundFile", path: str | os.PathLike[str], sample_rate: int) -> Iterator[np.ndarray]:
    """Yield the whole of a newly opened file as mono float32 blocks at `sample_rate`."""
    import soxr

    resampler = soxr.ResampleStream(file.samplerate, sample_rate, 1)
    done = 0
    while len(block := read_mono(file, min(_BLOCK_VALUES // file.channels, file.frames - done))):
        if not np.isfinite(block).all():
            raise UsageError(f"{path} holds samples that are NaN or infinite.")
        done += len(block)
        yield block if file.samplerate == sample_rate else resampler.resample_chunk(block)
    if not done:
        raise UsageError(f"{path} holds no audio.")
    if file.samplerate != sample_rate:
        yield resampler.resample_chunk(block, last=True)


def read_mono(file: "SoundFile", samples: int) -> np.ndarray:
    """The next `samples` of an open file, or as many as are left, as the mean of its channels."""
    block = file.read(samples, dtype="float32", always_2d=True)
    return block[:, 0] if file.channels == 1 else np.einsum("sc->s", block) / np.float32(file.channels)


def save_audio(path: str | os.PathLike[str], audio: Tensor, sample_rate: int) -> None:
    """Write `(samples,)` atomically as a 32-bit float WAV, which neither clips nor rounds."""
    import soundfile

    if audio.ndim != 1:
        raise UsageError(f"Audio for {path} must have the shape (samples,), not {tuple(audio.shape)}.")
    samples = audio.detach().float().cpu().numpy()
    with atomic_path(path) as temporary:
        try:
            soundfile.write(temporary, samples, sample_rate, subtype="FLOAT", format="WAV")
        except soundfile.LibsndfileError as error:
            raise OSError(f"{path} cannot be written: {error.error_string}") from None


def resample(audio: Tensor, from_rate: float, to_rate: float) -> Tensor:
    """Resample `(..., samples)`, without gradients. The result is float32, on the device of `audio`."""
    if from_rate == to_rate:
        return audio.detach().float()
    import soxr

    rows = audio.detach().float().cpu().reshape(audio.shape[:-1].numel(), audio.shape[-1])
    resampled = np.stack([soxr.resample(row, from_rate, to_rate) for row in rows.numpy()])
    return torch.from_numpy(resampled).reshape(*audio.shape[:-1], resampled.shape[-1]).to(audio.device)
