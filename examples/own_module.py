"""SVSValidation on a LightningModule that knows nothing else of lightning_vocal: a denoiser of sung notes.

python examples/own_module.py OUT && tensorboard --logdir OUT
"""

import sys
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from lightning_vocal import Clip, SVSValidation
from lightning_vocal.metrics import MelDistance, PitchAccuracy

RATE = 16000


class Denoiser(LightningModule):
    def __init__(self):
        super().__init__()
        self.filter = nn.Conv1d(1, 1, 31, padding="same", bias=False)

    def forward(self, noisy):
        return self.filter(noisy[:, None])[:, 0]

    def validation_step(self, batch, batch_idx):
        errors = (self(batch["noisy"]) - batch["clean"])[batch["mask"]]
        return {"loss/squared": errors.square().mean(), "weight/squared": len(errors)}  # a mean over samples

    def synthesize(self, batch):
        rows = zip(self(batch["noisy"]), batch["clean"], batch["mask"], batch["name"], strict=True)
        return [
            Clip(audio[mask], RATE, reference=clean[mask], name=name) for audio, clean, mask, name in rows
        ]

    def training_step(self, batch, batch_idx):
        return self.validation_step(batch, batch_idx)["loss/squared"]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def note(pitch):
    """A note with vibrato and three harmonics; their lengths differ."""
    seconds = torch.arange(RATE // 2 + 500 * (pitch % 7)) / RATE
    hertz = 440 * 2 ** ((pitch - 69 + 0.3 * torch.sin(35 * seconds)) / 12)
    phase = 2 * torch.pi * hertz.cumsum(0) / RATE
    clean = sum(0.3 * torch.sin(harmonic * phase) / harmonic for harmonic in (1, 2, 3))
    return {"name": f"midi_{pitch}", "clean": clean, "noisy": clean + 0.05 * torch.randn_like(clean)}


def collate(items):
    batch = {key: pad_sequence([item[key] for item in items], batch_first=True) for key in ("clean", "noisy")}
    masks = [torch.ones(len(item["clean"]), dtype=torch.bool) for item in items]
    return batch | {"mask": pad_sequence(masks, batch_first=True), "name": [item["name"] for item in items]}


def main(out):
    seed_everything(0)
    train = DataLoader([note(pitch) for pitch in range(48, 72, 2)] * 8, 4, shuffle=True, collate_fn=collate)
    held_out = DataLoader([note(pitch) for pitch in range(49, 72, 4)], 4, collate_fn=collate)
    validation = SVSValidation(
        metrics=[MelDistance(), PitchAccuracy()], logged_samples=1, output_dir=Path(out, "clips")
    )
    best = ModelCheckpoint(monitor="val/mel_l1")
    trainer = Trainer(max_epochs=3, default_root_dir=out, callbacks=[validation, best], log_every_n_steps=8)
    trainer.fit(Denoiser(), train, held_out)
    trainer.print(f"The best val/mel_l1, {best.best_model_score:.2f}, is in {best.best_model_path}")
    return trainer


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "denoiser")
