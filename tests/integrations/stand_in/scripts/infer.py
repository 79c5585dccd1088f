"""acoustic SONG.ds --exp EXP [--mel]. Unlike training, it takes only a vocoder that is already registered."""

import json
import sys
from pathlib import Path

import torch
from modules.vocoders.registry import VOCODERS
from training.acoustic_task import AcousticTask
from utils.hparams import hparams, set_hparams

from lightning_vocal.audio import save_audio

song = Path(sys.argv[2])
set_hparams(f"checkpoints/{sys.argv[4]}/config.yaml")
hparams["val_with_vocoder"] = False
(segment,) = json.loads(song.read_text())
f0 = torch.tensor([[float(value) for value in segment["f0_seq"].split()]])
mel = AcousticTask().run_model({"f0": f0}, infer=True).diff_out.detach()
if "--mel" in sys.argv:
    torch.save([{"offset": segment["offset"], "mel": mel, "f0": f0}], song.with_suffix(".mel.pt"))
else:
    audio = VOCODERS[hparams["vocoder"].split(".")[-1]]().spec2wav_torch(mel, f0=f0)
    silence = torch.zeros(round(segment["offset"] * 44100))
    save_audio(song.with_suffix(".wav"), torch.cat([silence, audio]), 44100)
