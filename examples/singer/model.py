"""A score-conditioned autoregressive singer: a causal transformer, a diffusion head and a stop head."""

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import nn

from examples.singer.data import MAX_BEATS, SING, sequence
from examples.singer.voice import FEATURES, PATCH, SAMPLE_RATE
from lightning_vocal import Clip

SIZE = PATCH * FEATURES


class Block(nn.Module):
    def __init__(self, width, heads=4):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Backbone(nn.Module):
    """Maps a batch of sequences to `(batch, steps, width)`. Padding comes last, so no step attends to it."""

    def __init__(self, width, layers):
        super().__init__()
        self.text = nn.Embedding(SING + 1, width)
        self.audio = nn.Linear(SIZE, width)
        self.position = nn.Embedding(MAX_BEATS + 2, width)
        self.blocks = nn.Sequential(*[Block(width) for _ in range(layers)], nn.LayerNorm(width))

    def forward(self, batch):
        text = self.text(batch["tokens"]) * batch["text_mask"][..., None]
        audio = self.audio(batch["patches"]) * batch["audio_mask"][..., None]
        return self.blocks(text + audio + self.position(batch["positions"]))


class Singer(LightningModule):
    def __init__(
        self, width: int = 64, layers: int = 2, learning_rate: float = 5e-3, sampling_steps: int = 4
    ):
        super().__init__()
        self.learning_rate, self.sampling_steps = learning_rate, sampling_steps
        self.backbone = Backbone(width, layers)
        self.denoiser = nn.Sequential(nn.Linear(width + SIZE + 1, 128), nn.GELU(), nn.Linear(128, SIZE))
        self.stop = nn.Linear(width, 1)

    def denoise(self, hidden, noisy, time):
        """Guess the clean patch from one that is `time` of the way from noise to it."""
        return self.denoiser(torch.cat([hidden, noisy, time], dim=-1))

    def losses(self, batch):
        mask = batch["loss_mask"][:, 1:]
        is_last = mask & ~F.pad(mask[:, 1:], (0, 1))
        hidden, patches = self.backbone(batch)[:, :-1][mask], batch["patches"][:, 1:][mask]
        time = torch.rand_like(patches[:, :1])
        clean = self.denoise(hidden, torch.randn_like(patches).lerp(patches, time), time)
        return {
            "loss/diff": F.mse_loss(clean, patches),
            "weight/diff": mask.sum() * PATCH,
            "loss/stop": F.binary_cross_entropy_with_logits(self.stop(hidden)[:, 0], is_last[mask].float()),
            "weight/stop": mask.sum(),
        }

    def training_step(self, batch, batch_idx):
        losses = self.losses(batch)
        loss = losses["loss/diff"] + losses["loss/stop"]
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        return self.losses(batch)

    test_step = validation_step

    def sing(self, prompt, score):
        """Make patches `(beats, SIZE)` until the stop head fires: each clip takes its own number of steps."""
        patches = prompt[:0]
        while len(patches) <= MAX_BEATS:
            row = sequence(prompt, score, patches)
            hidden = self.backbone({key: value[None] for key, value in row.items()})[:, -1]
            patch = torch.randn(1, SIZE, device=self.device)
            for step in range(self.sampling_steps):
                clean = self.denoise(hidden, patch, torch.full_like(patch[:, :1], step / self.sampling_steps))
                patch = patch + (clean - patch) / (self.sampling_steps - step)
            patches = torch.cat([patches, patch])
            if self.stop(hidden).item() > 0:
                break
        return patches

    def synthesize(self, batch, decoder):
        def decode(patches):
            return decoder(patches.reshape(-1, FEATURES)) if len(patches) else None

        clips = []
        for row, (patches, target) in enumerate(zip(batch["patches"], batch["loss_mask"], strict=True)):
            prompt = patches[batch["audio_mask"][row] & ~target]
            score = batch["tokens"][row][batch["text_mask"][row]][:-2]
            audio, reference = decode(self.sing(prompt, score)), decode(patches[target])
            clips.append(
                Clip(audio, SAMPLE_RATE, reference, prompt=decode(prompt), notes=batch["notes"][row])
            )
        return clips

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.learning_rate, betas=(0.9, 0.98))
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, self.learning_rate, self.trainer.estimated_stepping_batches, cycle_momentum=False
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
