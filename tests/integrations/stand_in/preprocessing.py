import csv
from pathlib import Path

import numpy as np
import torch
from utils.hparams import hparams

from lightning_vocal.audio import MelSpec, fill_unvoiced, load_audio, track_pitch


class AcousticBinarizer:
    device = torch.device("cpu")

    def load_meta_data(self, raw_data_dir, ds_id, spk, lang):
        rows = csv.DictReader((raw_data_dir / "transcriptions.csv").read_text().splitlines())
        return {
            f"{ds_id}:{row['name']}": {
                "wav_fn": str(raw_data_dir / f"wavs/{row['name']}.wav"),
                "spk_name": spk,
            }
            for row in rows
        }

    def process_item(self, item_name, meta_data, binarization_args):
        audio, rate = load_audio(meta_data["wav_fn"], hparams["audio_sample_rate"])
        mel = MelSpec()(audio).T
        f0 = fill_unvoiced(track_pitch(audio, rate, 512 / rate)[: len(mel)])
        return meta_data | {"name": item_name, "mel": mel.numpy(), "f0": f0.numpy()}

    def process(self):
        sets = {"train": [], "valid": []}
        for number, dataset in enumerate(hparams["datasets"]):
            rows = self.load_meta_data(Path(dataset["raw_data_dir"]), number, dataset["speaker"], None)
            for name, row in rows.items():
                is_held = name.partition(":")[2].startswith(tuple(dataset["test_prefixes"]))
                sets["valid" if is_held else "train"].append(self.process_item(name, row, {}))
        Path(hparams["binary_data_dir"]).mkdir()
        for prefix, items in sets.items():
            np.save(f"{hparams['binary_data_dir']}/{prefix}.npy", items)
