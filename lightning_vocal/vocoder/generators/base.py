"""What all generators share: a mel specification, a running phase and synthesis in chunks."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lightning_vocal.audio import MelSpec
from lightning_vocal.errors import UsageError
from lightning_vocal.vocoder.layers import folded_weights

_PHASE_STEPS = 2**32


class Generator(nn.Module):
    """Turns a mel spectrogram and a pitch curve into a waveform. `load_vocoder` returns one.

    A subclass writes `render`, sets `context_frames` and, if it has oscillators, writes `phases`. It then
    vocodes in chunks and exports. An export records each argument of the constructor that is passed on to
    this one by keyword, or kept as an attribute of the same name, if its value is plain JSON.

    Args:
        mel_spec: The input's specification; `MelSpec()` if None.
        **arguments: The subclass's own arguments, which build the same network again.

    Attributes:
        context_frames: How many frames to each side an input frame can change the output.
        continuous_f0: Whether the generator expects the pitch to be carried through unvoiced frames.
        mel_spec: Makes the generator's input from a waveform.
        stochastic: Set it to False to draw no random numbers, so that every call gives the same samples.
    """

    continuous_f0: ClassVar[bool] = False
    context_frames: int

    def __init__(self, mel_spec: MelSpec | None, **arguments: Any) -> None:
        super().__init__()
        self.mel_spec = mel_spec or MelSpec()
        self.arguments = arguments
        self.stochastic = True

    def forward(self, mel: Tensor, f0: Tensor) -> Tensor:
        """Map `(batch, bins, frames)` and `(batch, frames)` in Hz to `(batch, 1, frames * hop)`."""
        self._check(mel, f0)
        f0 = f0.float()
        return self.render(mel, f0, self.phases(f0))

    @torch.no_grad()
    def vocode(
        self,
        mel: Tensor,
        f0: Tensor,
        chunk_frames: int = 512,
        *,
        progress: Callable[[float], None] | None = None,
    ) -> Tensor:
        """Do what calling the generator does, in the working memory of `chunk_frames` frames.

        The inputs may stay on the CPU while the generator is on a GPU; the result is where `mel` is.
        `progress` is called after each chunk with that chunk's share of the whole.
        """
        self._check(mel, f0)
        hop, done = self.mel_spec.hop_length, 0
        audio = torch.empty(len(mel), 1, mel.shape[-1] * hop, dtype=torch.float32, device=mel.device)
        for chunk in self.stream(lambda frames: mel[..., frames], f0, chunk_frames):
            audio[..., done : done + chunk.shape[-1]] = chunk
            done += chunk.shape[-1]
            if progress is not None:
                progress(chunk.shape[-1] / audio.shape[-1])
        return audio

    @torch.no_grad()
    def stream(
        self, read_mel: Callable[[slice], Tensor], f0: Tensor, chunk_frames: int = 512
    ) -> Iterator[Tensor]:
        """Yield the waveform in chunks `(batch, 1, samples)`, for a song too long to hold in memory.

        Args:
            read_mel: Gives the mel `(batch, bins, frames)` for a slice of frames. The slices overlap, and
                none starts before the last one.
            f0: The whole song's pitch, `(batch, frames)` in Hz.
            chunk_frames: The frames in each chunk.
        """
        if chunk_frames < 1:
            raise UsageError(f"chunk_frames must be at least 1, not {chunk_frames}.")
        device, hop, frames = next(self.parameters()).device, self.mel_spec.hop_length, f0.shape[-1]
        f0 = f0.to(device, torch.float32)
        phases = self.phases(f0)
        fade, overlap = torch.linspace(0, 1, hop, dtype=torch.float32, device=device), None
        weights: dict | None = {} if device.type == "cpu" else None
        for start in range(0, frames, chunk_frames):
            stop = min(start + chunk_frames + 1, frames)
            seen = slice(max(start - self.context_frames, 0), min(stop + self.context_frames, frames))
            mel = read_mel(seen).to(device)
            self._check(mel, f0[..., seen])
            with folded_weights(weights):
                chunk = self.render(mel, f0[..., seen], phases[..., seen])
            chunk = chunk[..., (start - seen.start) * hop : (stop - seen.start) * hop].float()
            if overlap is not None:  # neighbours share a frame, and their different noise must not click
                chunk[..., :hop] = torch.lerp(overlap, chunk[..., :hop], fade)
            overlap = chunk[..., chunk_frames * hop :]
            yield chunk[..., : chunk_frames * hop]

    def phases(self, f0: Tensor) -> Tensor:
        """The source's phases at the start of each frame, in cycles: `(batch, oscillators, frames)`.

        It sees the whole song at once, so that chunks join without a click. By default there are none.
        """
        return f0.new_zeros(len(f0), 0, f0.shape[-1])

    def render(self, mel: Tensor, f0: Tensor, phases: Tensor) -> Tensor:
        """The waveform `(batch, 1, frames * hop)` for any run of frames, given the song's `phases` there."""
        raise NotImplementedError(f"{type(self).__name__} must define render(mel, f0, phases).")

    def _check(self, mel: Tensor, f0: Tensor) -> None:
        bins = self.mel_spec.n_mels
        if mel.ndim != 3 or f0.ndim != 2 or mel.shape != (len(f0), bins, f0.shape[1]) or not f0.numel():
            raise UsageError(
                f"{type(self).__name__} takes mel (batch, {bins}, frames) and f0 (batch, frames), "
                f"not {tuple(mel.shape)} and {tuple(f0.shape)}."
            )


def accumulate_phase(cycles: Tensor) -> Tensor:
    """The phase in [0, 1] at the start of each frame, from the cycles `(..., frames)` that each lasts.

    Summed as integers: float32 drifts over a song, MPS has no float64, and CUDA's floating-point
    `cumsum` is not deterministic.
    """
    steps = (cycles.frac() * _PHASE_STEPS).long()
    return ((steps.cumsum(-1) - steps) % _PHASE_STEPS).float() / _PHASE_STEPS


def full_precision(tensor: Tensor) -> torch.autocast:
    """A context in which autocast leaves the operations on `tensor`'s device alone."""
    return torch.autocast(tensor.device.type, enabled=False)
