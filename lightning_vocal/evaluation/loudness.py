"""Loudness as ITU-R BS.1770 measures it, and bringing sounds to the same."""

import math

from torch import Tensor

from lightning_vocal.evaluation.pairing import Sounds

TARGET_LUFS = -23.0  # where there is no reference to match


def loudness(audio: Tensor, sample_rate: int) -> float:
    """The integrated loudness in LUFS, also of a sound too short or too quiet for the meter's gate."""
    import pyloudnorm

    audio = audio - audio.mean()
    peak = audio.abs().max().item()
    repeated = (audio / peak).repeat(math.ceil(sample_rate / 2 / len(audio)))
    measured = pyloudnorm.Meter(sample_rate).integrated_loudness(repeated.numpy())
    return max(float(measured), -70.0) + 20 * math.log10(peak)


def at_loudness(audio: Tensor, sample_rate: int, lufs: float) -> Tensor:
    """The sound without its DC offset, at that loudness. Its peaks may pass full scale."""
    return (audio - audio.mean()) * 10 ** ((lufs - loudness(audio, sample_rate)) / 20)


def matched(sounds: Sounds) -> Sounds:
    """All of a clip's sounds at its reference's loudness."""
    lufs = loudness(*sounds[None]) if None in sounds else TARGET_LUFS
    return {side: (at_loudness(audio, rate, lufs), rate) for side, (audio, rate) in sounds.items()}
