"""What is worked out once for each recording and kept on disk: its pitch, its length and its fingerprint."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from platformdirs import user_cache_path
from rich.console import Console
from rich.progress import track
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from lightning_vocal.audio import MelSpec, Recording, frame_pitch, load_excerpt, open_audio, read_blocks
from lightning_vocal.errors import UsageError
from lightning_vocal.files import atomic_path

FORMAT_VERSION = 1  # names the cache's subfolder; raise it when the entries or the tracker's answers change

_CHUNK_FRAMES = 8192  # tracked at once, so that memory does not grow with a file's length
_CONTEXT_FRAMES = 64
_MAX_THREADS = 8
_MAX_PEAK = 32.0  # far above a hot mix, far below 16-bit integers that were saved as floats
_SEEKS_EXACTLY = ("PCM_", "FLOAT", "DOUBLE", "ULAW", "ALAW")  # libsndfile's subtypes; FLAC's are PCM


@dataclass(frozen=True, slots=True)
class Entry:
    """A recording that has been checked, and where its audio and pitch are read from."""

    name: str
    audio_path: str
    pitch_path: str
    frames: int
    digest: str  # of the samples, so a copy under another name or in another lossless format has the same

    def pitch(self, start: int, stop: int) -> Tensor:
        """The f0 of frames `start` to `stop`, with 0 beyond the end."""
        f0 = torch.zeros(stop - start)
        if (stop := min(stop, self.frames)) > start:
            with safe_open(self.pitch_path, "pt") as file:
                f0[: stop - start] = file.get_slice("f0")[start:stop]
        return f0


class PitchCache:
    """One file for each recording and setting. Writes are atomic, so any number of processes may share it."""

    def __init__(self, folder: str | Path | None, mel_spec: MelSpec, f0_range: tuple[float, float]) -> None:
        folder = folder or os.environ.get("LIGHTNING_VOCAL_CACHE") or user_cache_path("lightning_vocal")
        self.folder = Path(folder).expanduser().absolute() / f"pitch-v{FORMAT_VERSION}"
        self.mel_spec = mel_spec
        self.f0_range = (float(f0_range[0]), float(f0_range[1]))

    def entries(self, recordings: Sequence[Recording], *, progress: bool) -> dict[Recording, Entry | str]:
        """Each recording's entry, or what is wrong with it. Those not yet cached are analysed in parallel."""
        results: dict[Recording, Entry | str | None] = {each: self._look_up(each) for each in recordings}
        if new := [recording for recording, result in results.items() if result is None]:
            with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as pool:
                analysed = pool.map(self._analyse, new)
                shown = track(
                    analysed, "Tracking pitch", len(new), console=Console(stderr=True), disable=not progress
                )
                try:
                    results.update(zip(new, shown, strict=True))
                finally:
                    pool.shutdown(cancel_futures=True)
        return {recording: result for recording, result in results.items() if result is not None}

    def _pitch_path(self, path: Path) -> Path:
        status = path.stat()
        settings = self.mel_spec.sample_rate, self.mel_spec.hop_length, self.f0_range
        key = ascii((os.path.realpath(path), status.st_size, status.st_mtime_ns, settings))
        name = hashlib.sha256(key.encode()).hexdigest()[:32]
        return self.folder / name[:2] / f"{name[2:]}.safetensors"

    def _look_up(self, recording: Recording) -> Entry | None:
        """The entry, or None if it is absent or damaged."""
        with suppress(OSError, SafetensorError):
            pitch_path = self._pitch_path(recording.path)
            with safe_open(pitch_path, "pt") as file:
                facts, (frames,) = file.metadata(), file.get_slice("f0").get_shape()
            audio_path = pitch_path.with_suffix(".decoded") if facts["audio"] == "decoded" else recording.path
            if audio_path.exists():
                return Entry(recording.name, str(audio_path), str(pitch_path), frames, facts["digest"])
        return None

    def _analyse(self, recording: Recording) -> Entry | str:
        """Write a recording's entry. A fault of the recording is returned; one of the cache is raised."""
        try:
            pitch_path = self._pitch_path(recording.path)
            digest, frames, seeks_exactly = self._check(recording.path)
        except OSError as error:
            return f"{recording.path} cannot be opened: {error.strerror}."
        except ValueError as error:
            return str(error)
        audio_path = recording.path if seeks_exactly else pitch_path.with_suffix(".decoded")
        facts = {"digest": digest, "audio": "original" if seeks_exactly else "decoded"}
        try:
            if not seeks_exactly:
                _decode(recording.path, audio_path)
            with atomic_path(pitch_path) as temporary:
                temporary.write_bytes(save({"f0": self._track(audio_path, frames)}, facts))
        except OSError as error:
            raise OSError(
                f"The pitch cache in {self.folder} cannot be written ({error}). "
                "Choose another folder with cache_dir or LIGHTNING_VOCAL_CACHE."
            ) from error
        return Entry(recording.name, str(audio_path), str(pitch_path), frames, digest)

    def _check(self, path: Path) -> tuple[str, int, bool]:
        """Read all of a file. Return its digest, its frames, and whether it can be cropped in place."""
        with open_audio(path) as file:
            digest, samples = hashlib.sha256(str(file.samplerate).encode()), 0
            for block in read_blocks(file, path, file.samplerate):
                if (peak := abs(block).max()) > _MAX_PEAK:
                    raise UsageError(f"{path} has a sample of {peak:g}, where full scale is 1. Rescale it.")
                digest.update(block.tobytes())
                samples += len(block)
            frames = samples * self.mel_spec.sample_rate // (file.samplerate * self.mel_spec.hop_length)
            return digest.hexdigest()[:32], max(1, frames), file.subtype.startswith(_SEEKS_EXACTLY)

    def _track(self, path: Path, frames: int) -> Tensor:
        rate, hop = self.mel_spec.sample_rate, self.mel_spec.hop_length
        chunks = []
        for start in range(0, frames, _CHUNK_FRAMES):
            first, stop = max(0, start - _CONTEXT_FRAMES), min(frames, start + _CHUNK_FRAMES)
            last = min(frames + 1, stop + _CONTEXT_FRAMES)
            audio = load_excerpt(path, rate, first * hop, (last - first) * hop)
            chunks.append(frame_pitch(audio, self.mel_spec, self.f0_range)[start - first : stop - first])
        return torch.cat(chunks)


def _decode(path: Path, copy: Path) -> None:
    """Keep a lossy file as mono floats: seeking in MP3 and Vorbis is slow and lands on other samples."""
    import soundfile

    with open_audio(path) as source, atomic_path(copy) as temporary:
        try:
            with soundfile.SoundFile(temporary, "w", source.samplerate, 1, "FLOAT", format="RF64") as target:
                for block in read_blocks(source, path, source.samplerate):
                    target.write(block)
        except soundfile.LibsndfileError as error:
            raise OSError(error.error_string) from None
