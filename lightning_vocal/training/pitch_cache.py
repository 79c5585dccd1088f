"""What is worked out once for each recording and kept on disk: its pitch, its length and its fingerprint."""

import hashlib
import os
import warnings
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import astuple, dataclass, field
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from lightning_vocal.audio import AudioReader, MelSpec, PitchTracker, Recording, audio_writer, stream_pitch
from lightning_vocal.errors import UsageError, explain
from lightning_vocal.files import atomic_path, cache_folder, require_writable, safe_path
from lightning_vocal.training.given_features import read_features

FORMAT_VERSION = 2  # names the cache's subfolder
MAX_GB = 20.0

_MAX_THREADS = 8
_MAX_PEAK = 32.0  # far above a hot mix, far below 16-bit integers that were saved as floats
_SILENCE = 1e-4  # a 16-bit file's dither stays below this peak


@dataclass(frozen=True, slots=True)
class Entry:
    """A recording that has been checked, and where its audio and pitch are read from."""

    recording: Recording
    audio: Recording  # the recording itself, or its decoded copy in the cache
    pitch_path: Path
    frames: int
    digest: str  # of the samples, so a copy under another name or in another lossless format has the same
    is_silent: bool
    mel_distance: float | None  # of the user's mel from the audio's, if one was given
    stamp: tuple[int, ...]
    cache: "PitchCache" = field(compare=False, repr=False)

    def pitch(self, start: int, stop: int) -> Tensor:
        """The f0 of frames `start` to `stop`, with 0 beyond the end."""
        f0 = torch.zeros(stop - start)
        if (stop := min(stop, self.frames)) > start:
            with safe_open(self.pitch_path, "pt") as file:
                f0[: stop - start] = file.get_slice("f0")[start:stop]
        return f0

    def given_mel(self, start: int, stop: int) -> Tensor:
        """The user's mel `(bins, stop - start)`, within the recording."""
        with safe_open(self.pitch_path, "pt") as file:
            return file.get_slice("mel")[start:stop].T.clone()

    def refreshed(self) -> "Entry":
        """The entry as it can be read now: made again if it has left the cache or its file was touched."""
        is_copy = self.audio != self.recording
        is_intact = self.audio.path.exists() if is_copy else _stamp(self.audio.path) == self.stamp
        if is_intact and self.pitch_path.exists():
            return self
        entry = self.cache.look_up(self.recording) or self.cache.analyse(self.recording)
        if isinstance(entry, str) or entry.digest != self.digest:
            raise UsageError(
                f"{self.recording} was changed or removed during the run, so it no longer matches its pitch. "
                "Resume from the latest checkpoint, which reads the recordings again."
            )
        return entry


class PitchCache:
    """One file for each recording and setting. Writes are atomic, so any number of processes may share it."""

    def __init__(
        self,
        folder: str | Path | None,
        mel_spec: MelSpec,
        tracker: PitchTracker,
        features: Path | None = None,
        max_gb: float = MAX_GB,
    ) -> None:
        self.folder = Path(folder or cache_folder()).expanduser().absolute() / f"pitch-v{FORMAT_VERSION}"
        self.mel_spec, self.tracker, self.features, self.max_gb = mel_spec, tracker, features, max_gb
        framing = astuple(mel_spec) if features else (mel_spec.sample_rate, mel_spec.hop_length)
        self._settings = framing, tuple(map(float, tracker.f0_range)), tracker.identity(mel_spec.sample_rate)

    def entries(self, recordings: Sequence[Recording], *, progress: bool) -> dict[Recording, Entry | str]:
        """Each recording's entry, or what is wrong with it. Those not yet cached are analysed in parallel."""
        results: dict[Recording, Entry | str | None] = {each: self.look_up(each) for each in recordings}
        if new := [recording for recording, result in results.items() if result is None]:
            threads = 1 if self.tracker.is_function else min(_MAX_THREADS, os.cpu_count() or 1)
            with ThreadPoolExecutor(threads) as pool:
                analysed = pool.map(self.analyse, new)
                shown = track(
                    analysed, "Tracking pitch", len(new), console=Console(stderr=True), disable=not progress
                )
                try:
                    results.update(zip(new, shown, strict=True))
                finally:
                    pool.shutdown(cancel_futures=True)
        if made := [entry for entry in map(results.get, new) if isinstance(entry, Entry)]:
            self._trim({entry.pitch_path.stem for entry in results.values() if isinstance(entry, Entry)})
            if not self.features:
                f0 = torch.cat([entry.pitch(0, entry.frames) for entry in made])
                self.tracker.warn_at_range_edge(f0, "the recordings")
        return {recording: result for recording, result in results.items() if result is not None}

    def look_up(self, recording: Recording) -> Entry | None:
        """The entry, or None if it is absent or damaged."""
        stamp = _stamp(recording.path)
        with suppress(OSError, SafetensorError, KeyError):
            entry = self._entry(recording, stamp)
            with suppress(OSError):  # a cache that is complete may be read-only
                os.utime(entry.pitch_path)
            return entry if entry.audio.path.exists() else None
        return None

    def analyse(self, recording: Recording) -> Entry | str:
        """Write a recording's entry. A fault of the recording is returned; one of the cache is raised."""
        stamp = _stamp(recording.path)
        path, features = self._pitch_path(recording, stamp), self._features_path(recording)
        try:
            with AudioReader(recording) as reader:
                require_writable(self.folder)
                audio = recording if reader.seeks_exactly else Recording("", path.with_suffix(".decoded"))
                facts, samples = _check(reader, recording, None if reader.seeks_exactly else audio.path)
            spec, tensors = self.mel_spec, dict[str, Tensor]()
            frames = max(1, samples * spec.sample_rate // (reader.sample_rate * spec.hop_length))
            if features:
                tensors, distance = read_features(features, audio, frames, spec)
                facts |= {"mel_distance": str(distance)} if "mel" in tensors else {}
        except ValueError as error:
            return str(error)
        except OSError as error:
            if error.filename not in (None, str(recording.path), str(features)):
                raise self._unwritable(error) from error
            return f"{error.filename or recording} cannot be opened: {error.strerror}."
        if "f0" not in tensors:
            tensors["f0"] = self._track(audio, frames)
        try:
            with atomic_path(path) as temporary:
                temporary.write_bytes(save(tensors, facts))
        except OSError as error:
            raise self._unwritable(error) from error
        return self._entry(recording, stamp)

    def _unwritable(self, error: OSError) -> OSError:
        return OSError(
            f"The pitch cache in {self.folder.parent} cannot be written. {explain(error)} "
            "Choose another folder with cache_dir or LIGHTNING_VOCAL_CACHE."
        )

    def _features_path(self, recording: Recording) -> Path | None:
        if self.features is None:
            return None
        beside = self.features / f"{recording.name}.npz"
        is_plain = ".." not in beside.parts and beside.is_relative_to(self.features)
        return beside if is_plain and _stamp(beside) else safe_path(self.features, recording.name, ".npz")

    def _pitch_path(self, recording: Recording, stamp: tuple[int, ...]) -> Path:
        features = self._features_path(recording)
        given = features and (os.path.realpath(features), _stamp(features))
        key = ascii((os.path.realpath(recording.path), stamp, recording.segment, given, self._settings))
        name = hashlib.sha256(key.encode()).hexdigest()[:32]
        return self.folder / name[:2] / f"{name[2:]}.safetensors"

    def _entry(self, recording: Recording, stamp: tuple[int, ...]) -> Entry:
        path = self._pitch_path(recording, stamp)
        with safe_open(path, "pt") as file:
            facts, (frames,) = file.metadata(), file.get_slice("f0").get_shape()
        audio = Recording("", path.with_suffix(".decoded")) if facts["audio"] == "decoded" else recording
        distance = float(facts["mel_distance"]) if "mel_distance" in facts else None
        is_silent = float(facts["peak"]) < _SILENCE
        return Entry(recording, audio, path, frames, facts["digest"], is_silent, distance, stamp, self)

    def _track(self, audio: Recording, frames: int) -> Tensor:
        with AudioReader(audio, self.mel_spec.sample_rate) as reader:
            f0, _ = stream_pitch(reader.read, self.mel_spec, self.tracker)
        return f0[:frames]

    def _trim(self, in_use: Collection[str]) -> None:
        """Delete what was used longest ago, by any release, until the cache is within its limit."""
        sizes, used = dict[Path, int](), dict[str, int]()
        for path in self.folder.parent.glob(f"pitch-v*/??/{'[0-9a-f]' * 30}.*"):
            if stamp := _stamp(path):
                sizes[path], used[path.stem] = stamp[0], max(stamp[1], used.get(path.stem, 0))
        excess = sum(sizes.values()) - self.max_gb * 1e9
        for path in sorted(sizes, key=lambda path: (used[path.stem], path)):
            if excess > 0 and path.stem not in in_use:
                with suppress(OSError):  # it may be another user's
                    path.unlink()
                    excess -= sizes[path]
        if excess > 0:
            warnings.warn(
                f"These recordings need {excess / 1e9 + self.max_gb:.3g} GB in {self.folder.parent}, "
                f"more than max_cache_gb ({self.max_gb:g}). WAV and FLAC files need no decoded copy there.",
                stacklevel=1,
            )


def _stamp(path: Path) -> tuple[int, ...]:
    """A file's size and time of change, or nothing if it is not there."""
    with suppress(OSError):
        status = path.stat()
        return status.st_size, status.st_mtime_ns
    return ()


def _check(reader: AudioReader, recording: Recording, copy: Path | None) -> tuple[dict[str, str], int]:
    """Read all of a recording, into `copy` if it cannot be cropped in place. Return its facts and length."""
    digest, samples, peak = hashlib.sha256(str(reader.sample_rate).encode()), 0, 0.0
    with audio_writer(copy, reader.sample_rate, 2**30) if copy else nullcontext(lambda _: None) as write:
        for block in reader:
            if (peak := max(peak, float(block.abs().max()))) > _MAX_PEAK:
                raise UsageError(f"{recording} has a sample of {peak:g}, where full scale is 1. Rescale it.")
            digest.update(block.numpy().data)
            samples += len(block)
            write(block)
    facts = {"digest": digest.hexdigest()[:32], "peak": str(peak), "audio": "decoded" if copy else "original"}
    return facts, samples
