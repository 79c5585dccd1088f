"""Running anyone's vocoder for OpenUtau: a `.oudep`, or a folder that holds `vocoder.yaml`."""

import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from lightning_vocal.audio import MelSpec
from lightning_vocal.errors import UsageError, import_extra, is_out_of_memory
from lightning_vocal.vocoder.formats.onnx import cpu_session
from lightning_vocal.vocoder.formats.openutau import CONFIG, MEL_KEYS, MODEL
from lightning_vocal.vocoder.generators.base import Generator

_MAX_BYTES = 2**31  # of an ONNX file
_PIECE_FRAMES = 2048


def is_package(path: Path) -> bool:
    return path.suffix.lower() == ".oudep" or (path / CONFIG).is_file()


class PackagedVocoder(Generator):
    """The package's ONNX graph on the CPU, fed as OpenUtau feeds it. It can only `vocode` and `stream`."""

    continuous_f0 = True
    context_frames = 32

    def __init__(self, path: Path) -> None:
        try:
            root: Any = path if path.is_dir() else zipfile.Path(path)
            config = yaml.safe_load(_read(root / CONFIG))
            mel = {ours: config[key] for key, ours in MEL_KEYS.items() if key in config}
            base = str(config.get("mel_base", 10))  # OpenUtau's default, as the others are MelSpec's
            mel |= {"log_base": 10 if base == "10" else base, "padding": "window"}
            super().__init__(MelSpec(**mel), pitch_controllable=config.get("pitch_controllable") is True)
            self._path, self._graph = path, _read(root / config.get("model", MODEL))
        except (zipfile.BadZipFile, yaml.YAMLError, ValueError, TypeError, AttributeError) as error:
            raise UsageError(f"{path} is not a vocoder for OpenUtau: {error}") from None
        silence = self.mel_spec(torch.zeros(1, 8 * self.mel_spec.hop_length))
        self._run(self._session(), silence, torch.full((1, 8), 220.0))

    def stream(
        self, read_mel: Callable[[slice], Tensor], f0: Tensor, chunk_frames: int = _PIECE_FRAMES
    ) -> Iterator[Tensor]:
        """Yield the waveform in pieces. Each starts its phase anew, so they join where it is quiet."""
        session, hop, frames = self._session(), self.mel_spec.hop_length, f0.shape[-1]
        start, overlap = 0, None
        while start < frames:
            first, stop = max(start - self.context_frames, 0), min(start + chunk_frames, frames)
            seen = slice(first, min(stop + self.context_frames, frames))
            mel = read_mel(seen)
            if stop < frames:
                stop -= int(mel[0, :, : stop - first + 1].amax(0).flip(0)[: (chunk_frames + 1) // 2].argmin())
            audio = self._run(session, mel, f0[:, seen])[:, None, (start - first) * hop :]
            if overlap is not None:
                audio[..., :hop] = torch.lerp(overlap, audio[..., :hop], torch.linspace(0, 1, hop))
            yield audio[..., : (stop - start) * hop]
            start, overlap = stop, audio[..., (stop - start) * hop :][..., :hop]

    def _session(self) -> Any:
        runtime = import_extra("onnxruntime", "onnx")
        runtime.set_seed(int(torch.randint(2**31, ())))  # a session reads it when it is made
        return self._trying(cpu_session, self._graph)

    def _run(self, session: Any, mel: Tensor, f0: Tensor) -> Tensor:
        feed = {"mel": mel.mT.float().contiguous().numpy(), "f0": f0.float().numpy()}
        audio = torch.from_numpy(self._trying(session.run, None, feed)[0]).reshape(1, -1)
        if audio.shape[1] != f0.shape[1] * self.mel_spec.hop_length:
            raise UsageError(f"The graph in {self._path} does not have the hop_size that {CONFIG} states.")
        return audio

    def _trying(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:  # ONNX Runtime's errors share no narrower class
            if is_out_of_memory(error):
                raise
            raise UsageError(f"ONNX Runtime cannot run the vocoder in {self._path}: {error}") from None


def _read(file: Any) -> bytes:
    if not file.is_file():
        raise UsageError(f"it holds no {file.name}.")
    if isinstance(file, zipfile.Path) and file.root.getinfo(file.at).file_size > _MAX_BYTES:
        raise UsageError(f"{file.name} is over 2 GB.")
    return file.read_bytes()
