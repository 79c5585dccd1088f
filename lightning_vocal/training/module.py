"""The vocoder's training task."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_vocal.audio import Clip, MelSpec, fill_unvoiced
from lightning_vocal.errors import UsageError
from lightning_vocal.gan import GANModule
from lightning_vocal.vocoder import (
    DESCRIPTION_KEY,
    NSFHiFiGAN,
    SingingDiscriminator,
    describe,
    feature_matching,
    least_squares,
    load_vocoder,
    load_weights_into,
    require_same_generator,
    require_same_mel,
)

_LOSS_WEIGHTS = {"mel": 45.0, "feature_matching": 2.0}  # HiFi-GAN's


class SingingVocoder(GANModule):
    """Trains a vocoder on `SingingData`'s batches with mel, least-squares and feature-matching losses.

    Args:
        generator: Maps `(mel, f0)` to `(batch, 1, frames * hop)` and has a `mel_spec`. By default it is
            the network in `warm_start` or, without one, a full-size `NSFHiFiGAN`.
        discriminator: Maps `(batch, 1, samples)` to a list of feature maps for each sub-discriminator,
            the last being the scores. By default a full-size `SingingDiscriminator`.
        warm_start: Begin a new run from the generator in this checkpoint, export or openvpi folder.
            The discriminator, optimizers and step count start afresh; to resume, use `ckpt_path`.
        loss_weights: Changes to the weights `mel` 45, `feature_matching` 2, and 1 for `adversarial`
            and the discriminator's `real` and `fake`.
    """

    def __init__(
        self,
        generator: nn.Module | None = None,
        discriminator: nn.Module | None = None,
        *,
        warm_start: str | os.PathLike | None = None,
        loss_weights: Mapping[str, float] | None = None,
        **options: Any,
    ) -> None:
        if generator is None:
            generator = NSFHiFiGAN() if warm_start is None else load_vocoder(warm_start)
        elif not isinstance(getattr(generator, "mel_spec", None), MelSpec):
            raise UsageError(
                f"The generator, a {type(generator).__name__}, needs a MelSpec as its `mel_spec`."
            )
        elif warm_start is not None:
            load_weights_into(generator, warm_start)
        super().__init__(
            generator.train(),
            SingingDiscriminator() if discriminator is None else discriminator,
            loss_weights={**_LOSS_WEIGHTS, **(loss_weights or {})},
            **options,
        )
        self.mel_spec: MelSpec = generator.mel_spec  # type: ignore[assignment]
        self.description = describe(generator)  # now: sharding changes the generator's class
        # Up to the Nyquist frequency, or nothing would hold down what the input's mel leaves out.
        self.loss_mel = replace(self.mel_spec, f_max=self.mel_spec.sample_rate / 2, log_base="e", power=1)

    def generate(self, batch: dict[str, Any]) -> Tensor:
        """The waveform for a batch's `mel` and `f0`, `(batch, 1, samples)`."""
        mel, f0 = batch["mel"], batch["f0"]
        if getattr(self.generator, "continuous_f0", False):
            filled = fill_unvoiced(f0)
            if self.training:  # trackers give zeros and DiffSinger never does: learn to sing from both
                filled[1::2] = f0[1::2]
            f0 = filled
        fake = self.generator(mel, f0)
        hop = self.mel_spec.hop_length
        if fake.shape != (expected := (len(mel), 1, mel.shape[-1] * hop)):
            raise UsageError(
                f"The generator returned {tuple(fake.shape)}, not {expected}: it must return "
                f"(batch, 1, samples), upsampled by its mel_spec's hop_length of {hop}."
            )
        if "frames" in batch:  # the padding of a shorter clip is silence in the recording too
            fake = fake * (
                torch.arange(fake.shape[-1], device=fake.device) < hop * batch["frames"][:, None, None]
            )
        return fake

    def discriminator_loss(self, batch: dict[str, Any], fake: Tensor) -> dict[str, Tensor]:
        return {
            "real": least_squares(self.discriminator(batch["audio"][:, None]), 1.0),
            "fake": least_squares(self.discriminator(fake), 0.0),
        }

    def generator_loss(self, batch: dict[str, Any], fake: Tensor) -> dict[str, Tensor]:
        real = batch["audio"][:, None]
        losses = {"mel": F.l1_loss(self.loss_mel(fake), self.loss_mel(real))}
        if self.adversarial:
            maps = self.discriminator(fake)
            losses["adversarial"] = least_squares(maps, 1.0)
            losses["feature_matching"] = feature_matching(maps, self.discriminator(real))
        return losses

    def batch_weight(self, batch: dict[str, Any]) -> int:
        """Frames, so that a long validation clip counts for more than a short one."""
        return batch["f0"].numel()

    def synthesize(self, batch: dict[str, Any]) -> list[Clip]:
        """Resynthesize each item of a batch, for `SVSValidation`."""
        size, _, longest = batch["mel"].shape
        lengths = batch["frames"].tolist() if "frames" in batch else [longest] * size
        clips = []
        for item, (frames, name) in enumerate(zip(lengths, batch.get("name", [None] * size), strict=True)):
            audio = self.generate({key: batch[key][item : item + 1, ..., :frames] for key in ("mel", "f0")})
            reference = batch["audio"][item, : audio.shape[-1]]
            clips.append(Clip(audio[0, 0], self.mel_spec.sample_rate, reference=reference, name=name))
        return clips

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if self.trainer.precision in ("16-true", "bf16-true"):
            raise UsageError(
                f"precision={self.trainer.precision} would round f0 and audio. Use a -mixed one."
            )
        data_mel = getattr(getattr(self.trainer, "datamodule", None), "mel_spec", None)
        if isinstance(data_mel, MelSpec):
            require_same_mel(self.mel_spec, "the generator", data_mel, "the data")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[DESCRIPTION_KEY] = self.description

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if DESCRIPTION_KEY not in checkpoint:
            raise UsageError(
                "This is not a SingingVocoder's checkpoint. To start from its weights, use `warm_start`."
            )
        require_same_generator(self.description, checkpoint[DESCRIPTION_KEY], "the checkpoint")
        super().on_load_checkpoint(checkpoint)
