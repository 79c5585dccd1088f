"""What an audio pass of 32 clips asks of a GPU: `python -m tests.second_device.audio_pass`."""

from collections import Counter

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_vocal import Clip, SVSValidation, metrics
from lightning_vocal.audio.synthetic import sing_phrase
from tests.second_device.device import counting, trainer_options

RATE = 44100
USUAL = metrics.MelDistance, metrics.MultiResolutionSTFT, metrics.MelCepstralDistortion, metrics.PitchAccuracy


class Echo(LightningModule):
    """Costs next to nothing, so that the counts are the pass's own."""

    def validation_step(self, batch, index):
        pass

    def synthesize(self, batch):
        return [Clip(audio + audio.roll(441) / 2, RATE, audio) for audio in batch]


def count_pass(clips=32, batch_size=8, seconds=2.0):
    """The counts of a first pass, in which the references are analysed too."""
    songs = torch.stack([sing_phrase(seed, RATE, seconds)[0] for seed in range(clips)])
    validation = SVSValidation(metrics=[build() for build in USUAL], audio_samples=clips, on_error="raise")
    trainer = Trainer(logger=False, callbacks=[validation], enable_progress_bar=False, **trainer_options())
    with counting() as counts:
        trainer.validate(Echo(), torch.utils.data.DataLoader(songs, batch_size), verbose=False)
    return counts


def main():
    counts = count_pass()
    packages = Counter()
    for place, count in counts.syncs.items():
        packages[place.partition(" ")[0].rpartition("/")[0]] += count
    for title, counter in {
        "host syncs by package": packages,
        "host syncs": counts.syncs,
        "operations": counts.operations,
    }.items():
        print(f"\n{counter.total()} {title}")
        print(", ".join(f"{count} {name}" for name, count in counter.most_common(25)))


if __name__ == "__main__":
    main()
