"""Reading, writing and resampling recordings."""

import errno
import math
import os
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_vocal.audio.decoders import BLOCK_VALUES, Decoder, for_libsndfile, open_decoder
from lightning_vocal.audio.sources import Recording
from lightning_vocal.errors import UsageError
from lightning_vocal.files import atomic_path

Source = str | os.PathLike[str] | Recording

_FILTER_REACH = 256  # how far the resampler looks to each side, in samples at the lower rate
_CANCELLED = 0.1  # the energy of the channels' sum over the sum of their energies: 1 if unrelated, 2 if equal
_MAX_OVERSHOOT = 0.5  # the seconds by which a segment may end after its file, as in Kaldi


def load_audio(path: Source, sample_rate: int | None = None) -> tuple[Tensor, int]:
    """Read a WAV, FLAC, AIFF, MP3, Ogg, M4A or other audio file as the mean of its channels.

    Args:
        path: The file.
        sample_rate: Resample to this rate. By default the file's own is kept.

    Returns:
        The waveform, `(samples,)` in float32, and its rate.

    Raises:
        OSError: The file cannot be opened.
        ValueError: It is not audio, is empty or cut short, holds NaN or infinity, has channels that cancel,
            or is past a limit: 6 hours, 4 to 384 kHz, 64 channels.

    Examples:
        >>> save_audio("take.wav", torch.zeros(48000), 48000)
        >>> audio, rate = load_audio("take.wav", 16000)
        >>> len(audio), rate
        (16000, 16000)
    """
    audio = bytearray()  # it grows in place, so a long file is in memory once, and only at the rate asked for
    with AudioReader(path, sample_rate) as reader:
        for block in reader:
            audio += block.numpy().data
    return torch.from_numpy(np.frombuffer(audio, np.float32)), reader.sample_rate


class AudioReader:
    """A recording read from start to end as mono float32, in memory that does not grow with its length.

    A fault that the header does not show is raised when it is reached, which may be after the last sample.

    Args:
        source: A path, or a `Recording`, of which only its segment is read.
        sample_rate: Resample to this rate. By default the file's own is kept.

    Attributes:
        seeks_exactly: Whether `load_excerpt` can read a part without decoding all that comes before it.
    """

    def __init__(self, source: Source, sample_rate: int | None = None) -> None:
        if sample_rate is not None and sample_rate <= 0:
            raise UsageError(f"sample_rate must be positive, not {sample_rate}.")
        self._recording = _as_recording(source)
        with open_decoder(self._recording.path) as decoder:
            self._file_rate, self._file_samples = decoder.sample_rate, decoder.samples
        self.sample_rate = sample_rate or self._file_rate
        self.seeks_exactly = self._file_samples is not None
        self._blocks, self._rest = _stream(self._recording, self.sample_rate), torch.empty(0)

    def __enter__(self) -> "AudioReader":
        return self

    def __exit__(self, *_: object) -> None:
        self._blocks.close()

    @cached_property
    def samples(self) -> int:
        """The exact length. A compressed file is decoded once to find it."""
        start, stop = _bounds(self._recording, self._file_rate)
        if self._file_samples is None:
            samples = sum(map(len, _stream(self._recording, self._file_rate)))
        else:
            samples = max(0, min(stop, self._file_samples) - start)
        return int(samples / (self._file_rate / self.sample_rate) + 0.5)  # as soxr rounds

    def __iter__(self) -> Iterator[Tensor]:
        """What is left, in blocks of any size."""
        while len(block := self.read(BLOCK_VALUES)):
            yield block

    def read(self, samples: int) -> Tensor:
        """The next `samples`, or as many as are left."""
        parts, held = [self._rest], len(self._rest)
        # One sample more is fetched, so that whoever reads exactly to the end also meets the last checks.
        while held <= samples and (block := next(self._blocks, None)) is not None:
            parts.append(torch.from_numpy(block))
            held += len(block)
        audio = torch.cat(parts) if parts[1:] else self._rest
        self._rest = audio[samples:]
        return audio[:samples]

    def skip(self, samples: int) -> None:
        for done in range(0, samples, BLOCK_VALUES):
            self.read(min(BLOCK_VALUES, samples - done))


def load_excerpt(path: Source, sample_rate: int, start: int, samples: int) -> Tensor:
    """`load_audio(path, sample_rate)[0][start : start + samples]` with zeros beyond the file's ends.

    Of PCM and FLAC, only that part is read.
    """
    recording = _as_recording(path)
    with open_decoder(recording.path) as decoder:
        rate = decoder.sample_rate
        margin = 0 if rate == sample_rate else _FILTER_REACH * math.ceil(sample_rate / rate)
        period = sample_rate // math.gcd(rate, sample_rate)  # this often, the two rates' samples coincide
        first = max(0, start - margin) // period * period
        begin, stop = _bounds(recording, rate)
        begin += first * rate // sample_rate
        stop = min(stop, begin + max(0, math.ceil((start + samples + margin - first) * rate / sample_rate)))
        block = np.concatenate([np.empty(0, np.float32), *map(_mean, decoder.blocks(begin, stop))])
    audio = resample(torch.from_numpy(block), rate, sample_rate)[max(0, start - first) :]
    audio = F.pad(audio, (max(0, -start), 0))[:samples]
    return F.pad(audio, (0, samples - len(audio)))


def _as_recording(source: Source) -> Recording:
    return source if isinstance(source, Recording) else Recording("", Path(source))


def _bounds(recording: Recording, rate: int) -> tuple[int, int]:
    """The file's samples from which and up to which the recording runs."""
    start, end = recording.segment or (0, math.inf)
    return round(start * rate), round(end * rate) if end < math.inf else sys.maxsize


def _mean(block: np.ndarray) -> np.ndarray:
    channels = block.shape[1]
    return block[:, 0] if channels == 1 else np.einsum("sc->s", block) / np.float32(channels)


def _stream(recording: Recording, sample_rate: int) -> Generator[np.ndarray, None, None]:
    import soxr

    with open_decoder(recording.path) as decoder:
        if decoder.sample_rate == sample_rate:
            yield from _checked_blocks(decoder, recording)
        else:
            resampler = soxr.ResampleStream(decoder.sample_rate, sample_rate, 1)
            yield from map(resampler.resample_chunk, _checked_blocks(decoder, recording))
            yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


def _checked_blocks(decoder: Decoder, recording: Recording) -> Iterator[np.ndarray]:
    start, stop = _bounds(recording, decoder.sample_rate)
    done, together, apart = 0, 0.0, 0.0
    for block in decoder.blocks(start, stop):
        if not np.isfinite(mono := _mean(block)).all():
            raise UsageError(f"{recording} holds samples that are NaN or infinite.")
        if (channels := block.shape[1]) > 1:
            together += float(np.einsum("s,s->", mono, mono)) * channels**2
            apart += float(np.einsum("sc,sc->", block, block))
        done += len(mono)
        yield mono
    if recording.segment and (
        not done or (stop < sys.maxsize and stop - start - done > _MAX_OVERSHOOT * decoder.sample_rate)
    ):
        raise UsageError(f"{recording} runs from {recording.segment[0]:g} s to beyond the end of its file.")
    if not done:
        raise UsageError(f"{recording} holds no audio.")
    if together < _CANCELLED * apart:
        raise UsageError(
            f"{recording} has channels of opposite polarity, which cancel when they are mixed to mono. "
            "Invert one of them, or keep the first with `ffmpeg -i IN -af 'pan=mono|c0=c0' OUT.wav`."
        )


def save_audio(path: str | os.PathLike[str], audio: Tensor, sample_rate: int) -> None:
    """Write `(samples,)` atomically as a 32-bit float WAV, which neither clips nor rounds."""
    if audio.ndim != 1:
        raise UsageError(f"Audio for {path} must have the shape (samples,), not {tuple(audio.shape)}.")
    with audio_writer(path, sample_rate, len(audio)) as write:
        write(audio)


@contextmanager
def audio_writer(
    path: str | os.PathLike[str], sample_rate: int, samples: int = 0
) -> Iterator[Callable[[Tensor], None]]:
    """Yield a function that appends `(samples,)` to a float WAV, which appears only if the block finishes.

    Give the expected `samples` if they may pass a WAV's 4 GiB; the file is then an RF64.
    """
    import soundfile

    kind = "WAV" if samples < 2**30 - 2**20 else "RF64"
    with atomic_path(path) as temporary, temporary.open("wb", buffering=0) as raw:
        try:
            with soundfile.SoundFile(for_libsndfile(raw), "w", sample_rate, 1, "FLOAT", format=kind) as file:
                yield lambda block: file.write(block.detach().float().cpu().numpy())
        except soundfile.LibsndfileError as error:
            raw.write(bytes(1 << 16))  # libsndfile says only "System error"; this raises the system's reason
            raise OSError(errno.EIO, error.error_string.rstrip(".")) from None


def resample(audio: Tensor, from_rate: float, to_rate: float) -> Tensor:
    """Resample `(..., samples)`, without gradients. The result is float32, on the device of `audio`."""
    if from_rate == to_rate:
        return audio.detach().float()
    import soxr

    rows = audio.detach().float().cpu().reshape(audio.shape[:-1].numel(), audio.shape[-1])
    resampled = np.stack([soxr.resample(row, from_rate, to_rate) for row in rows.numpy()])
    return torch.from_numpy(resampled).reshape(*audio.shape[:-1], resampled.shape[-1]).to(audio.device)
