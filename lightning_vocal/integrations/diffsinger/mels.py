"""An acoustic model's mels for its own recordings, on which a vocoder can be tuned."""

import pkgutil
from pathlib import Path

import numpy as np
import torch
from rich.progress import track
from training.acoustic_task import AcousticDataset, AcousticTask
from utils import load_ckpt
from utils.hparams import hparams, set_hparams

from lightning_vocal.audio import find_recordings
from lightning_vocal.distributed import reseed
from lightning_vocal.files import safe_path
from lightning_vocal.outputs import Outputs


def mels(exp: str, *, out: Path, ckpt: int | None = None, seed: int = 0, overwrite: bool = False) -> None:
    """Write OUT/<name>.npz for each recording of the raw data sets, as `fit --data.features` takes them.

    Args:
        exp: The experiment, which is a folder in checkpoints.
        out: The folder to write to.
        ckpt: The step of the checkpoint. By default the last.
        seed: The seed of the model's noise.
        overwrite: Replace this command's earlier output.
    """
    work_dir = Path("checkpoints", exp)
    set_hparams(str(work_dir / "config.yaml"), print_hparams=False)
    hparams.update(work_dir=str(work_dir), val_with_vocoder=False, finetune_enabled=False)
    # The binarized training set has lost its names and gained augmented copies, so the raw one is read again.
    binarizer = pkgutil.resolve_name(hparams["binarizer_cls"])()
    folders = [Path(dataset["raw_data_dir"]) for dataset in hparams["datasets"]]
    names = {each.path.resolve(): each.name for each in find_recordings([f / "wavs" for f in folders])}
    jobs = {
        safe_path(out, names[Path(labels["wav_fn"]).resolve()], ".npz"): (name, labels)
        for number, (folder, dataset) in enumerate(zip(folders, hparams["datasets"], strict=True))
        for name, labels in binarizer.load_meta_data(
            folder, number, dataset["speaker"], dataset["language"]
        ).items()
    }
    outputs = Outputs(out, "mels", overwrite=overwrite)
    outputs.check(jobs)

    task, collate = AcousticTask().to(binarizer.device).eval(), AcousticDataset("valid").collater
    load_ckpt(task.model, work_dir, ckpt_steps=ckpt, device=task.device)
    for target, (name, labels) in track(jobs.items(), "Singing"):
        if (item := binarizer.process_item(name, labels, hparams["binarization_args"])) is None:
            continue  # it has no pitch, and the binarizer has said so
        arrays = {
            key: torch.from_numpy(value) for key, value in item.items() if isinstance(value, np.ndarray)
        }
        batch = task.transfer_batch_to_device(collate([item | arrays | {"_idx": 0}]), task.device, 0)
        reseed(task.device, seed, name)
        with torch.no_grad(), outputs.writing(target) as temporary, temporary.open("wb") as file:
            np.savez(file, mel=task.run_model(batch, infer=True).diff_out[0].T.float().cpu().numpy())
    print(f"Tune with: --data.paths '[{', '.join(str(f / 'wavs') for f in folders)}]' --data.features {out}")
