from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import yaml
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from modules.vocoders.registry import get_vocoder_cls
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric
from utils import last_checkpoint
from utils.hparams import hparams


class AcousticDataset:
    def __init__(self, prefix):
        self.items = np.load(f"{hparams['binary_data_dir']}/{prefix}.npy", allow_pickle=True)
        self.metadata = {key: [len(item[key]) for item in self.items] for key in ("mel", "f0")}
        if prefix == "valid":
            self.metadata["names"] = [item["name"].partition(":")[2] for item in self.items]
            self.metadata["spk_names"] = [item["spk_name"] for item in self.items]

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return {"_idx": index} | {key: torch.from_numpy(self.items[index][key]) for key in ("mel", "f0")}

    def collater(self, samples):
        batch = {"size": len(samples), "indices": torch.tensor([each["_idx"] for each in samples]).long()}
        keys = ("mel", "f0") if samples else ()
        return batch | {key: pad_sequence([each[key] for each in samples], batch_first=True) for key in keys}


class AcousticTask(LightningModule):
    """It samples and draws noise in validation, and skips the validation that comes first after a resume."""

    def __init__(self):
        super().__init__()
        self.model = torch.nn.Linear(1, hparams["audio_num_mel_bins"])
        self.use_vocoder, self.skip_immediate_validation = hparams["val_with_vocoder"], False
        if self.use_vocoder:
            self.vocoder = get_vocoder_cls(hparams)()
        self.valid_losses = {"total_loss": MeanMetric()}

    def setup(self, stage):
        self.train_dataset, self.valid_dataset = AcousticDataset("train"), AcousticDataset("valid")

    def run_model(self, sample, infer=False):
        mel = self.model(sample["f0"][..., None] / 400) - 6
        noisy = mel + 0.1 * torch.randn_like(mel)
        if infer:
            return SimpleNamespace(diff_out=noisy)
        return {
            "aux_mel_loss": (mel - sample["mel"]).abs().mean(),
            "mel_loss": (noisy - sample["mel"]).square().mean(),
        }

    def training_step(self, sample, batch_idx):
        loss = sum(self.run_model(sample).values())
        self.logger.log_metrics({"training/mel_loss": loss}, step=self.global_step)
        return loss

    def validation_step(self, sample, batch_idx):
        if sample["size"] and not self.skip_immediate_validation:
            self.valid_losses["total_loss"].update(sum(self.run_model(sample).values()), sample["size"])

    def on_validation_epoch_end(self):
        if not self.skip_immediate_validation:
            total = self.valid_losses["total_loss"].compute()
            self.log("val_loss", total, logger=False, sync_dist=True)
            self.logger.log_metrics({"validation/total_loss": total}, step=self.global_step)
            self.valid_losses["total_loss"].reset()
        self.skip_immediate_validation = False

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.1)

    def _loader(self, dataset, size):
        """Whole batches in turn, unpadded. A rank that is left with none gets an empty one."""
        batches = [batch.tolist() for batch in torch.arange(len(dataset)).split(size)]
        own = batches[self.global_rank :: self.trainer.world_size] or [[]]
        return DataLoader(dataset, batch_sampler=own, collate_fn=dataset.collater)

    def train_dataloader(self):
        return self._loader(self.train_dataset, hparams["max_batch_size"])

    def val_dataloader(self):
        return self._loader(self.valid_dataset, hparams["max_val_batch_size"])

    @classmethod
    def start(cls):
        folder = Path(hparams["work_dir"])
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.yaml").write_text(yaml.safe_dump(hparams))
        name = {"filename": "model_ckpt_steps_{step}", "auto_insert_metric_name": False}
        Trainer(
            accelerator="cpu",
            devices=hparams["pl_trainer_devices"],
            callbacks=[ModelCheckpoint(folder, monitor="step", mode="max", save_top_k=8, **name)],
            logger=TensorBoardLogger(folder, version="latest"),
            val_check_interval=hparams["val_check_interval"],
            check_val_every_n_epoch=None,
            max_steps=hparams["max_updates"],
            use_distributed_sampler=False,
            num_sanity_val_steps=1,
            log_every_n_steps=1,
        ).fit(cls(), ckpt_path=last_checkpoint(folder))

    def on_save_checkpoint(self, checkpoint):
        checkpoint["trainer_stage"] = self.trainer.state.stage.value

    def on_load_checkpoint(self, checkpoint):
        self.skip_immediate_validation = checkpoint["trainer_stage"] == "validate"
