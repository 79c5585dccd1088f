"""The check, before every export, that a generator does not turn a quiet input into a dangerous noise."""

import math
import warnings

import torch
from torch.func import functional_call

from lightning_vocal.errors import UsageError
from lightning_vocal.vocoder.generators.base import Generator

_FRAMES = 64
_PITCHES = (0.0, 110.0, 440.0)
_FLAT_AMPLITUDE = 1e-3  # in each bin: noise at about -60 dB
_MAX_PEAK = 100.0  # times full scale. Untrained networks reach 10 or so, and may be exported with a warning.


def check_quiet_input(generator: Generator) -> None:
    """Run silence and a flat mel through a generator. Warn if it passes full scale, and refuse a blast."""
    spec, name = generator.mel_spec, type(generator).__name__
    flat = math.log(_FLAT_AMPLITUDE**spec.power, math.e if spec.log_base == "e" else 10)
    silence = spec(torch.zeros(_FRAMES * spec.hop_length))[None]
    peaks = {
        "silence": _peak(generator, silence),
        "a quiet, flat mel": _peak(generator, torch.full_like(silence, flat)),
    }
    given, peak = max(peaks.items(), key=lambda item: item[1])
    outcome = f"a peak of {peak:.3g} times full scale" if peak < math.inf else "NaN or infinity"
    if peak > _MAX_PEAK:
        raise UsageError(
            f"Nothing was written: this {name} turns {given} into {outcome}, which could hurt a listener. "
            "Train it on recordings that hold silence, or export an earlier checkpoint."
        )
    if peak > 1:
        warnings.warn(f"This {name} turns {given} into {outcome}. Listen to it with care.", stacklevel=3)


@torch.no_grad()
def _peak(generator: Generator, mel: torch.Tensor) -> float:
    """The peak in eval mode. It runs on copies of the tensors, and leaves the random state as it was."""
    tensors = {
        key: tensor.to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)
        for key, tensor in (*generator.named_parameters(), *generator.named_buffers())
    }
    modes = {module: module.training for module in generator.modules()}
    try:
        with torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
            generator.eval()
            sung = [
                functional_call(generator, tensors, (mel, torch.full((1, _FRAMES), f0))) for f0 in _PITCHES
            ]
    finally:
        for module, training in modes.items():
            module.training = training
    return torch.cat(sung).abs().nan_to_num(math.inf, math.inf).max().item()
