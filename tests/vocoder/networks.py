"""Small networks and in-memory singing, shared by the vocoder's tests."""

import torch

from lightning_vocal.audio import MelSpec
from lightning_vocal.audio.synthetic import sing_phrase
from lightning_vocal.vocoder import HarmonicNoise, NSFHiFiGAN, SingingDiscriminator, SourceFilter

GENERATORS = {
    "standard": lambda: NSFHiFiGAN(channels=32),
    "mini": lambda: NSFHiFiGAN(channels=32, source="mini"),
    "standard-block-2": lambda: NSFHiFiGAN(
        channels=32, block_type=2, block_dilations=[[1, 2], [2, 6], [3, 12]]
    ),
    "mini-24k": lambda: NSFHiFiGAN(
        MelSpec(sample_rate=24000, n_fft=1024, win_length=1024, hop_length=120, n_mels=80, f_max=12000),
        source="mini",
        channels=32,
        upsample_rates=[2, 4, 5, 3],
        upsample_kernels=[4, 8, 11, 7],
    ),
    "source-filter": lambda: stirred(SourceFilter(channels=4, layers=2, rounds=2)),
    "source-filter-2": lambda: stirred(SourceFilter(channels=4, layers=2, rounds=2, version=2)),
    "light": lambda: HarmonicNoise(channels=8),
    "light-odd-hop": lambda: HarmonicNoise(
        MelSpec(22050, 1024, 1024, 275, 80, 0, 8000, log_base=10, power=2), channels=8, layers=1
    ),
}


def stirred(generator):
    """As it is built, its network has no effect."""
    torch.nn.init.normal_(generator.last.weight, std=0.05)
    if generator.voicing is not None:
        torch.nn.init.normal_(generator.voicing.last.weight, std=0.05)
    return generator


def small_discriminator():
    return SingingDiscriminator(
        periods=(2, 3), period_channels=(4, 8), resolutions=(256,), resolution_channels=4
    )


def phrase(seed, frames, spec=None):
    """One item as `SingingData` would give it, with the true pitch."""
    spec = spec or MelSpec()
    audio, f0 = sing_phrase(seed, spec.sample_rate, frames * spec.hop_length / spec.sample_rate)
    return {"audio": audio, "mel": spec(audio), "f0": f0[:: spec.hop_length].clone()}


def inputs(generator, frames, batch=1):
    """A batch of mel and f0 for `generator`."""
    items = [phrase(seed, frames, generator.mel_spec) for seed in range(batch)]
    return torch.stack([item["mel"] for item in items]), torch.stack([item["f0"] for item in items])


def loaders(frames=32, batches=2):
    """Training and validation loaders."""
    train = [phrase(seed, frames) for seed in range(4)]
    val = [phrase(100 + seed, 48) | {"name": f"phrase {seed}", "frames": 48} for seed in range(2)]
    return torch.utils.data.DataLoader((train * batches)[: 2 * batches], 2), torch.utils.data.DataLoader(val)
