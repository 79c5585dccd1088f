"""Made-up songs: each is sung in one voice and cut into segments of a few beats."""

import random

import torch
from lightning.pytorch import LightningDataModule
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from examples.singer.voice import BEAT_SECONDS, FEATURES, FORMANTS, LOWEST, PATCH, PITCHES, encode
from lightning_vocal.audio import WithPrompts

END = PITCHES * len(FORMANTS)  # the tokens below it are a pitch and a vowel, one a beat
SING = END + 1
MAX_BEATS = 10
PROMPT_BEATS = 2


def segment(song, part):
    brightness = random.Random(song).uniform(-1, 1)
    draw = random.Random(f"{song} {part}")
    beats, tokens, notes = draw.randint(4, MAX_BEATS), [], []
    while len(tokens) < beats:
        token, held = draw.randrange(END), min(draw.randint(1, 2), beats - len(tokens))
        notes.append(
            [len(tokens) * BEAT_SECONDS, (len(tokens) + held) * BEAT_SECONDS, LOWEST + token % PITCHES]
        )
        tokens += [token] * held
    frames = torch.tensor(tokens).repeat_interleave(PATCH)
    vibrato = 0.15 * torch.sin(2 * torch.pi * (torch.arange(len(frames)) / PATCH + draw.random()))
    latents = encode(LOWEST + frames % PITCHES + vibrato, frames // PITCHES, brightness)
    patches = latents.reshape(beats, PATCH * FEATURES)
    return {
        "name": f"song{song}_part{part}",
        "score": torch.tensor(tokens),
        "patches": patches,
        "notes": notes,
    }


def sequence(prompt, score, patches):
    """Lay out one item as `prompt, score, END, SING, patches`, in tensors that are `(steps, ...)`.

    A beat's token has the position of the step that must predict its patch, so attention finds it quickly.
    """
    text = torch.cat([score, torch.tensor([END, SING], device=score.device)])
    counts = torch.tensor([len(prompt), len(text), len(patches)])
    part = torch.arange(3).repeat_interleave(counts).to(score.device)
    positions = [MAX_BEATS + 1] * len(prompt) + [*range(len(score) + 1), *range(len(patches) + 1)]
    return {
        "tokens": torch.cat([text.new_zeros(len(prompt)), text, text.new_zeros(len(patches))]),
        "patches": torch.cat([prompt, prompt.new_zeros(len(text), PATCH * FEATURES), patches]),
        "positions": torch.tensor(positions, device=score.device),
        "text_mask": part == 1,
        "audio_mask": part != 1,
        "loss_mask": part == 2,
    }


def collate(items):
    rows = [sequence(item["prompt"], item["score"], item["patches"]) for item in items]
    padded = {key: pad_sequence([row[key] for row in rows], batch_first=True) for key in rows[0]}
    return padded | {key: [item[key] for item in items] for key in ("name", "notes")}


class Songs(LightningDataModule):
    """The last segment of each of the first `held_out` songs is for validation."""

    def __init__(self, songs: int = 500, held_out: int = 25, batch_size: int = 32):
        super().__init__()
        self.songs, self.held_out, self.batch_size = songs, held_out, batch_size

    def setup(self, stage):
        val_names = [(song, 3) for song in range(self.held_out)]
        names = [(song, part) for song in range(self.songs) for part in range(4)]
        train_names = [name for name in names if name not in val_names]
        train, val = ([segment(*name) for name in each] for each in (train_names, val_names))
        crop = {"key": "patches", "dim": 0, "max_length": PROMPT_BEATS}
        self.train = WithPrompts(train, train_names, **crop)
        self.val = WithPrompts(val, val_names, pool=train, pool_segments=train_names, **crop)

    def train_dataloader(self):
        return DataLoader(self.train, self.batch_size, shuffle=True, collate_fn=collate)

    def val_dataloader(self):
        return DataLoader(self.val, 8, collate_fn=collate)

    test_dataloader = val_dataloader
