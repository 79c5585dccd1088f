"""Train the full-size vocoder on real singing for a minute, and score held-out singing before and after."""

import argparse
import time

import torch
from lightning.pytorch import Callback, Trainer, seed_everything

from benchmarks.inference_inputs import DATA
from benchmarks.mpi import hide_broken_mpi
from lightning_vocal import SVSValidation
from lightning_vocal.metrics import MelCepstralDistortion, MelDistance, MultiResolutionSTFT, PitchAccuracy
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
            losses = (each for each in logged(trainer) if "lr" not in each and not each.startswith("val/"))
            print(f"step {step}, {(step - self.last[1]) / (now - self.last[0]):.2f} a second:", *losses)
            self.last = now, step

    def on_validation_end(self, trainer, _):
        print(f"step {trainer.global_step}:", *(each for each in logged(trainer) if each.startswith("val/")))
        if not trainer.global_step:
            self.on_train_start()  # the clock is for training alone


def logged(trainer):
    return [f"{key} {value:.4g}" for key, value in trainer.callback_metrics.items()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--precision", default="32-true")
    parser.add_argument("--paths", default=DATA / "singing")
    parser.add_argument("--val-paths", default=DATA / "singing/soprano-E4.wav")
    parser.add_argument("--seconds", type=float, help="of training: by default 60 on a GPU, and 5 on the CPU")
    args = parser.parse_args()
    on_gpu = args.device == "cuda"
    hide_broken_mpi()
    seed_everything(0)
    discriminator = SingingDiscriminator(normalize_input=True, initialization="kaiming")
    data = SingingData(
        args.paths,
        val_paths=args.val_paths,
        batches_per_epoch=100_000,
        **{"batch_size": 16, "num_workers": 4} if on_gpu else {"batch_size": 1, "crop_frames": 8},
    )
    metrics = [MelDistance(), MultiResolutionSTFT(), MelCepstralDistortion(), PitchAccuracy(align="none")]
    trainer = Trainer(
        accelerator=args.device,
        devices=1,
        precision=args.precision,
        max_epochs=1,
        num_sanity_val_steps=0,
        callbacks=[
            Report(args.seconds or (60 if on_gpu else 5)),
            SVSValidation(metrics=metrics, at_start=True),
        ],
        **dict.fromkeys(
            ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
        ),
    )
    trainer.fit(SingingVocoder(NSFHiFiGAN(), discriminator, ema_decay=0.9), data)
    if on_gpu:
        print(f"{torch.cuda.get_device_name()}: at most {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
