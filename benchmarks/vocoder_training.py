"""A minute of the full-size vocoder's training on real singing, with its losses and pace as they come."""

import argparse
import time

import torch
from lightning.pytorch import Callback, Trainer, seed_everything

from benchmarks.inference_inputs import DATA
from lightning_vocal import SVSValidation
from lightning_vocal.compat import hide_broken_mpi
from lightning_vocal.metrics import MelDistance, PitchAccuracy
from lightning_vocal.vocoder import NSFHiFiGAN, SingingData, SingingDiscriminator, SingingVocoder


class Report(Callback):
    """Prints every five seconds, and stops in time to validate."""

    def __init__(self, seconds):
        self.seconds = seconds

    def on_train_start(self, *_):
        self.start = time.monotonic()
        self.last = self.start, 0

    def on_train_batch_end(self, trainer, *_):
        now, step = time.monotonic(), trainer.global_step
        trainer.should_stop = now - self.start > self.seconds
        if now - self.last[0] > 5 or trainer.should_stop:
            losses = (
                f"{key} {value:.4g}" for key, value in trainer.callback_metrics.items() if "lr" not in key
            )
            print(f"step {step}, {(step - self.last[1]) / (now - self.last[0]):.2f} a second:", *losses)
            self.last = now, step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--precision", default="32-true")
    args = parser.parse_args()
    on_gpu = args.device == "cuda"
    hide_broken_mpi()
    seed_everything(0)
    discriminator = SingingDiscriminator(normalize_input=True, initialization="kaiming")
    data = SingingData(
        DATA / "singing",
        val_paths=DATA / "singing/soprano-E4.wav",
        batches_per_epoch=100_000,
        **{"batch_size": 16, "num_workers": 4} if on_gpu else {"batch_size": 1, "crop_frames": 8},
    )
    trainer = Trainer(
        accelerator=args.device,
        devices=1,
        precision=args.precision,
        max_epochs=1,
        num_sanity_val_steps=0,
        callbacks=[Report(60 if on_gpu else 5), SVSValidation(metrics=[MelDistance(), PitchAccuracy()])],
        **dict.fromkeys(
            ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
        ),
    )
    trainer.fit(SingingVocoder(NSFHiFiGAN(), discriminator, ema_decay=0.9), data)
    print({key: value.item() for key, value in trainer.callback_metrics.items() if key.startswith("val/")})
    if on_gpu:
        print(f"{torch.cuda.get_device_name()}: at most {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
