"""Opening a file's samples: seekable formats with libsndfile, compressed ones with FFmpeg's libraries."""

import os
import re
import warnings
from bisect import bisect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain, groupby
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from lightning_vocal.errors import UsageError

SEEKABLE_SUFFIXES = (
    *(".wav", ".wave", ".bwf", ".rf64", ".w64", ".flac"),
    *(".aif", ".aiff", ".aifc", ".caf", ".au", ".snd"),
)
COMPRESSED_SUFFIXES = (
    *(".mp3", ".mp2", ".ogg", ".oga", ".opus", ".m4a", ".m4b", ".mp4", ".mov", ".3gp", ".aac"),
    *(".webm", ".weba", ".mka", ".mkv", ".wma", ".wv", ".ape", ".amr"),
)
MAX_HOURS = 6
MIN_SAMPLE_RATE = 4_000
MAX_SAMPLE_RATE = 384_000
MAX_CHANNELS = 64
BLOCK_VALUES = 1 << 18

_IS_WINDOWS = os.name == "nt"
_SEEKS_EXACTLY = ("PCM_", "FLOAT", "DOUBLE", "ULAW", "ALAW")  # libsndfile's subtypes; FLAC's are PCM
# FFmpeg goes by a file's content, and its other demuxers would open the files and URLs that a playlist names.
_DEMUXERS = "mp3,ogg,mov,aac,matroska,asf,wv,ape,amr,wav,flac,aiff"
_TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICS", b"\0")  # what lies between joined MP3s
_SEEKS_BY_BYTE = ("mp3", "aac")  # they have no index, so FFmpeg would look for a time from their start
_MARK_SECONDS = 1  # between the places that are noted to seek to: enough for any decoder to settle
_SLACK_SECONDS = 0.25  # a container's duration may include the codec's delay and padding


class Decoder(NamedTuple):
    """An open file. `blocks(start, stop)` yields those samples as `(samples, channels)`. Call it once."""

    sample_rate: int
    samples: int | None  # None unless it can be read exactly from any sample
    blocks: Callable[[int, int], Iterator[np.ndarray]]


@contextmanager
def open_decoder(path: Path) -> Iterator[Decoder]:
    """Open a recording whose header is within the limits. Its faults are UsageErrors that name it."""
    with path.open("rb", buffering=0) as raw:
        opener = _open_compressed if path.suffix.lower() in COMPRESSED_SUFFIXES else _open_seekable
        with opener(raw, path) as decoder:
            yield decoder


def for_libsndfile(raw: BinaryIO) -> int | str:
    """An open file's descriptor or, on Windows, where a library may have descriptors of its own, its name."""
    return raw.name if _IS_WINDOWS else os.dup(raw.fileno())


@contextmanager
def _open_seekable(raw: BinaryIO, path: Path) -> Iterator[Decoder]:
    import soundfile

    class Stream(soundfile.SoundFile):
        def seekable(self) -> bool:
            return False  # or soundfile seeks after every read, which some codecs cannot

    def read(start: int, stop: int) -> Iterator[np.ndarray]:
        stop, size = min(stop, file.frames), BLOCK_VALUES // file.channels
        if 0 < start < stop:
            file.seek(start)
        for position in range(start, stop, size):
            block = file.read(wanted := min(size, stop - position), dtype="float32", always_2d=True)
            if len(block) < wanted:
                raise _cut_short(path, (position + len(block)) / file.frames)
            yield block

    try:
        with Stream(for_libsndfile(raw)) as file:
            # libsndfile reads these only in part: an MP3 or Ogg under another extension, a FLAC of no length.
            if file.format == "OGG" or file.subtype.startswith("MPEG") or file.frames == 2**63 - 1:
                raw.seek(0)
                with _open_compressed(raw, path) as decoder:
                    yield decoder
                return
            _check_limits(path, file.samplerate, file.channels, file.frames / file.samplerate)
            _check_size(file.extra_info, path)
            if file.subtype.startswith(_SEEKS_EXACTLY):
                yield Decoder(file.samplerate, file.frames, read)
            else:
                yield Decoder(file.samplerate, None, lambda start, stop: _part(read(0, stop), start, stop))
    except soundfile.LibsndfileError as error:
        raise _unreadable(path, error.error_string) from None


def _check_size(log: str, path: Path) -> None:
    """Refuse a file that is shorter than its header states, which libsndfile notes only in its log."""
    is_whole = "\nriff" not in log and re.search(r"^ ?(data|SSND) : \d+$", log, re.MULTILINE)
    sizes = re.findall(r"(?i)^ *(?:data|ssnd|riff|form)(?: size)? *: (\d+) \(should be (\d+)\)", log, re.M)
    for stated, found in [] if is_whole else [map(int, pair) for pair in sizes]:
        is_unknown = min(abs(stated - 2**31), abs(stated - 2**32)) <= 2**24  # as written to a pipe
        if stated > found + 8 and not is_unknown:
            raise _cut_short(path, found / stated)
    riff = re.search(r"^Length : (\d+)\nRIFF : (\d+)$", log, re.MULTILINE)
    if riff and int(riff[1]) > 1.1 * int(riff[2]) + 4096:
        warnings.warn(
            f"{path} has {riff[1]} bytes, of which its header states {riff[2]}, and only those are read. "
            "Its recorder may have been interrupted: `ffmpeg -ignore_length 1 -i IN OUT.wav` reads on.",
            stacklevel=1,
        )


@contextmanager
def _open_compressed(raw: BinaryIO, path: Path) -> Iterator[Decoder]:
    import av

    def read_part(start: int, stop: int) -> Iterator[np.ndarray]:
        marks = _marks(path, size, path.stat().st_mtime_ns) if start > 30 * rate else []
        if (at := bisect(marks, start, key=lambda mark: mark[0]) - 1) < 2:
            return _part(read(chain([first], (frame for _, frame in rest)), 0), start, stop)
        (_, earlier), (done, place) = marks[at - 1 : at + 1]
        if marks[-1][0] > (stated - _SLACK_SECONDS) * rate:  # or it is cut short, which reading on will show
            stop = min(stop, marks[-1][0])  # after a seek, FFmpeg keeps an MP3's padding
        by_byte = container.format.name in _SEEKS_BY_BYTE
        container.seek(earlier, stream=container.streams.audio[0], unsupported_byte_offset=by_byte)
        frames = (frame for each, frame in _frames(container, path) if each >= place)
        return _part(read(frames, done), start - done, stop - done)

    def read(frames: Iterator[Any], done: int) -> Iterator[np.ndarray]:
        end = 0.0
        # Joined files may differ in rate or channels, and a resampler takes one kind of frame.
        for _, alike in groupby(frames, lambda each: (each.sample_rate, each.layout.name, each.format.name)):
            # Packed, since planar frames of 8 channels crash av up to 18.1.0.
            converter = av.AudioResampler("flt", rate=rate, frame_size=1 << 14)
            for frame in alike:
                end = max(end, (frame.time or 0) + frame.samples / frame.sample_rate)
                for block in converter.resample(frame):
                    done += block.samples
                    _check_limits(path, rate, block.layout.nb_channels, done / rate)
                    yield block.to_ndarray().reshape(block.samples, -1)
            for block in converter.resample(None):
                done += block.samples
                yield block.to_ndarray().reshape(block.samples, -1)
        if (end := max(end, done / rate)) < stated - _SLACK_SECONDS:
            raise _cut_short(path, end / stated)
        if container.streams.audio[0].name == "vorbis" and (missing := round(stated * rate) - done) > 0:
            yield np.zeros((missing, 1), np.float32)  # FFmpeg trims a file of one page by 3 ms too much

    size = os.fstat(raw.fileno()).st_size
    if not size:
        raise _unreadable(path, "it is empty")
    _check_ogg_end(raw, size, path)
    try:
        with _container(raw) as container:
            if not container.streams.audio or container.streams.audio[0].codec_context is None:
                raise UsageError(f"{path} holds no audio.")
            stated, rest = _stated_seconds(container, size), _frames(container, path)
            if (first := next(rest, (0, None))[1]) is None:
                raise UsageError(f"{path} holds no audio.")
            rate = first.sample_rate
            _check_limits(path, rate, first.layout.nb_channels, stated)
            yield Decoder(rate, None, read_part)
    except av.error.PatchWelcomeError:
        raise _unreadable(path, "it joins streams of different kinds") from None
    except av.FFmpegError as error:
        raise _unreadable(path, error.strerror) from None


def _container(raw: BinaryIO) -> Any:
    import av

    options = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "none"}
    return av.open(raw, "r", container_options=options, metadata_errors="ignore")


@lru_cache(maxsize=256)
def _marks(path: Path, *version: int) -> list[tuple[int, int]]:
    """Samples of a compressed file and their places, found by decoding it once. Empty if it joins streams."""
    marks, done, rate, before = list[tuple[int, int]](), 0, 0, -(2**63)
    with path.open("rb", buffering=0) as raw, _container(raw) as container:
        for place, frame in _frames(container, path):
            if place < before or frame.sample_rate != (rate := rate or frame.sample_rate):
                return []
            if place > before and (not marks or done >= marks[-1][0] + _MARK_SECONDS * rate):
                marks.append((done, place))
            done, before = done + frame.samples, place
    return [*marks, (done, before + 1)]


def _frames(container: Any, path: Path) -> Iterator[tuple[int, Any]]:
    """The first audio stream's frames, each after its place to seek to. Damaged packets are passed over."""
    import av

    seconds, damaged, place, by_byte = 0.0, [], 0, container.format.name in _SEEKS_BY_BYTE
    for packet in container.demux(audio=0):
        place = (packet.pos if by_byte else packet.pts) or place
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            frames = []
            if not bytes(packet).startswith(_TAGS):
                damaged.append(seconds)
        for frame in frames:
            seconds += frame.samples / frame.sample_rate
            yield place, frame
    if damaged and seconds:
        message = f"{path} is damaged at {damaged[0]:.1f} s. Packets that are left out: {len(damaged)}."
        warnings.warn(message, stacklevel=1)


def _stated_seconds(container: Any, size: int) -> float:
    """The audio's duration if the header states it, else 0."""
    stream = container.streams.audio[0]
    if stream.duration is None:
        return (container.duration or 0) / 1e6 if len(container.streams) == 1 else 0
    seconds = float(stream.duration * stream.time_base)
    if container.format.name in ("mp3", "aac", "asf", "amr", "wav"):
        # FFmpeg may have guessed it from the size and the first frames' bit rate. A guess fits the size.
        return seconds if seconds * (stream.bit_rate or 0) / 8 > 1.02 * size else 0
    return seconds


def _check_ogg_end(raw: BinaryIO, size: int, path: Path) -> None:
    """Refuse an Ogg file that is cut short. It states no duration, but flags its last page."""
    if raw.read(4) == b"OggS":
        raw.seek(max(0, size - 2**16))
        flags = raw.read().rpartition(b"OggS\0")[2][:1]
        if not flags or not flags[0] & 4:
            raise _cut_short(path, None)
    raw.seek(0)


def _part(blocks: Iterator[np.ndarray], start: int, stop: int) -> Iterator[np.ndarray]:
    position = 0
    for block in blocks:
        if len(part := block[max(0, start - position) : stop - position]):
            yield part
        if (position := position + len(block)) >= stop:
            return


def _check_limits(path: Path, rate: int, channels: int, seconds: float) -> None:
    if not MIN_SAMPLE_RATE <= rate <= MAX_SAMPLE_RATE:
        raise UsageError(
            f"{path} has a rate of {rate} Hz; the limits are {MIN_SAMPLE_RATE} and {MAX_SAMPLE_RATE}."
        )
    if channels > MAX_CHANNELS:
        raise UsageError(f"{path} has {channels} channels; the limit is {MAX_CHANNELS}.")
    if (hours := seconds / 3600) > MAX_HOURS:
        raise UsageError(
            f"{path} lasts {hours:.1f} hours or more; the limit is {MAX_HOURS}. Cut it into parts."
        )


def _cut_short(path: Path, share: float | None) -> UsageError:
    held = (
        "its last page is missing" if share is None else f"it holds {int(100 * share)}% of its stated length"
    )
    return UsageError(
        f"{path} was cut short: {held}. Copy it again, or keep what is there with `ffmpeg -i IN OUT.wav`."
    )


def _unreadable(path: Path, reason: str | None) -> UsageError:
    return UsageError(
        f"{path} cannot be read as audio ({str(reason).rstrip('.')}). It may be damaged or cut short, "
        "or in another format than its extension says."
    )
