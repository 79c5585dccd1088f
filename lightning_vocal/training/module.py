"""The vocoder's training task."""

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from lightning_vocal.audio import Clip, MelSpec, fill_unvoiced
from lightning_vocal.errors import UsageError, require, require_choice
from lightning_vocal.gan import GANModule
from lightning_vocal.training.augment import blur_randomly, transpose_randomly, vary_recordings
from lightning_vocal.vocoder import (
    DESCRIPTION_KEY,
    DISCRIMINATOR_KEY,
    Generator,
    NSFHiFiGAN,
    SingingDiscriminator,
    SourceFilter,
    describe,
    describe_discriminator,
    feature_matching,
    least_squares,
    load_discriminator,
    load_vocoder,
    load_weights_into,
    multi_resolution_stft,
    require_same_discriminator,
    require_same_generator,
    require_same_mel,
    shared_weights,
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
            The optimizers and step count start afresh; to resume, use `ckpt_path`.
        warm_start_discriminator: True also takes the discriminator from `warm_start`, which must be a
            training checkpoint, ours or openvpi's. With "auto", the file's network replaces
            `discriminator` if the file has one.
        discriminator_start_step: Until this step only the generator trains. None is never, and then no
            discriminator is built.
        pitch_control_prob: The share of a batch whose mel is moved to another pitch while its f0 and audio
            stay, which teaches f0 to override the mel. The generator is marked `pitch_controllable`.
        pitch_control_semitones: The furthest that such a mel is moved, up or down.
        mel_blur_prob: The share of a batch whose mel is blurred, as an acoustic model's is.
        consonant_prob: The share of a batch that gets a made-up consonant or a moment of silence.
        colour_prob: The share of a batch that is filtered, as if by another microphone.
        loss_weights: Changes to the weights `mel` 45, `feature_matching` 2, and 1 for `adversarial`
            and the discriminator's `real` and `fake`. A weight for `stft` adds a multi-resolution STFT loss.
            A `SourceFilter` of version 2 also has `voicing`, with the weight 1.
    """

    def __init__(
        self,
        generator: nn.Module | None = None,
        discriminator: nn.Module | None = None,
        *,
        warm_start: str | os.PathLike | None = None,
        warm_start_discriminator: bool | Literal["auto"] = False,
        discriminator_start_step: int | None = 0,
        pitch_control_prob: float = 0.0,
        pitch_control_semitones: float = 12.0,
        mel_blur_prob: float = 0.0,
        consonant_prob: float = 0.0,
        colour_prob: float = 0.0,
        loss_weights: Mapping[str, float | Callable[[int], float]] | None = None,
        **options: Any,
    ) -> None:
        probs = {"pitch_control_prob": pitch_control_prob, "mel_blur_prob": mel_blur_prob}
        for name, prob in (probs | {"consonant_prob": consonant_prob, "colour_prob": colour_prob}).items():
            require(name, prob, 0 <= prob <= 1, "from 0 to 1")
        semitones = pitch_control_semitones
        require("pitch_control_semitones", semitones, 0 < semitones <= 24, "above 0 and at most 24")
        generator = _starting_generator(generator, warm_start)
        if discriminator_start_step is not None:
            discriminator = _starting_discriminator(discriminator, warm_start, warm_start_discriminator)
        elif discriminator is None and not warm_start_discriminator:
            discriminator, discriminator_start_step = _NoDiscriminator(), sys.maxsize
        else:
            raise UsageError("A discriminator needs a discriminator_start_step, since None means never.")
        super().__init__(
            generator.train(),
            discriminator,
            discriminator_start_step=discriminator_start_step,
            loss_weights={**_LOSS_WEIGHTS, **(loss_weights or {})},
            **options,
        )
        self.pitch_control_prob, self.pitch_control_semitones = pitch_control_prob, semitones
        self.mel_blur_prob, self.consonant_prob, self.colour_prob = mel_blur_prob, consonant_prob, colour_prob
        if pitch_control_prob and isinstance(generator, Generator):
            generator.arguments["pitch_controllable"] = True
        self.mel_spec: MelSpec = generator.mel_spec  # type: ignore[assignment]
        # Up to the Nyquist frequency, or nothing would hold down what the input's mel leaves out.
        self.loss_mel = replace(self.mel_spec, f_max=self.mel_spec.sample_rate / 2, log_base="e", power=1)
        # These three are read now, because sharding changes the networks' classes.
        self.description = describe(generator)
        self._discriminator_description = describe_discriminator(discriminator)
        self._items_are_independent = type(discriminator) is SingingDiscriminator
        self._tells_voicing = isinstance(generator, SourceFilter) and generator.voicing is not None

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        if self.consonant_prob or self.colour_prob:
            batch = vary_recordings(batch, self.mel_spec, self.consonant_prob, self.colour_prob)
        super().training_step(batch, batch_idx)

    def generate(self, batch: dict[str, Any]) -> Tensor:
        """The waveform for a batch's `mel` and `f0`, `(batch, 1, samples)`."""
        mel, f0 = self._spoiled(batch["mel"], batch["f0"]), batch["f0"]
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
            samples = torch.arange(fake.shape[-1], device=fake.device)
            fake = fake * (samples < hop * batch["frames"][:, None, None])
        return fake

    def _spoiled(self, mel: Tensor, f0: Tensor) -> Tensor:
        """The mel as the generator gets it: in training, some items are transposed and some are blurred."""
        if self.training and self.pitch_control_prob:
            mel = transpose_randomly(
                mel, f0, self.mel_spec, self.pitch_control_prob, self.pitch_control_semitones
            )
        return blur_randomly(mel, self.mel_blur_prob) if self.training and self.mel_blur_prob else mel

    @shared_weights()
    def discriminator_loss(self, batch: dict[str, Any], fake: Tensor) -> dict[str, Tensor]:
        real = batch["audio"][:, None]
        if self._items_are_independent:  # unlike a network with batch norm, it may see both in one call
            halves = [maps[-1].chunk(2) for maps in self.discriminator(torch.cat([real, fake]))]
            on_real, on_fake = ([[scores[side]] for scores in halves] for side in (0, 1))
        else:
            on_real, on_fake = self.discriminator(real), self.discriminator(fake)
        return {"real": least_squares(on_real, 1.0), "fake": least_squares(on_fake, 0.0)}

    @shared_weights()
    def generator_loss(self, batch: dict[str, Any], fake: Tensor) -> dict[str, Tensor]:
        real = batch["audio"][:, None]
        losses = {"mel": F.l1_loss(self.loss_mel(fake), self.loss_mel(real))}
        if self.loss_weights.keys() & {"stft", "generator/stft"}:
            losses["stft"] = multi_resolution_stft(fake[:, 0], real[:, 0])
        if self._tells_voicing:
            mel, f0 = batch["mel"], batch["f0"]
            other = f0
            if self.training and self.pitch_control_prob:  # a note is voiced whatever pitch is asked of it
                other = f0 * 2 ** ((2 * torch.rand_like(f0[:, :1]) - 1) * self.pitch_control_semitones / 12)
            mel, f0 = torch.cat([mel, self._spoiled(mel, f0), mel]), torch.cat([f0, f0, other])
            odds = self.generator(mel, fill_unvoiced(f0), voicing=True)
            losses["voicing"] = F.binary_cross_entropy_with_logits(odds, (f0 > 0).float())
        if self.adversarial:  # in two calls, as one would backpropagate through the real half too
            maps = self.discriminator(fake)
            losses["adversarial"] = least_squares(maps, 1.0)
            losses["feature_matching"] = feature_matching(maps, self.discriminator(real))
        return losses

    def batch_weight(self, batch: dict[str, Any]) -> int:
        """The batch's number of frames, so that a long validation clip counts for more than a short one."""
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
        is_marked = self.description["arguments"].get("pitch_controllable")
        if stage == "fit" and is_marked and not self.pitch_control_prob:
            rank_zero_warn(
                "The generator is marked pitch_controllable, but pitch_control_prob is 0, so a long run may "
                "wear the skill away and leave the mark. openvpi fine-tunes with 0.4."
            )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[DESCRIPTION_KEY] = self.description
        checkpoint[DISCRIMINATOR_KEY] = self._discriminator_description

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if DESCRIPTION_KEY not in checkpoint:
            raise UsageError(
                "This is not a SingingVocoder's checkpoint. To start from its weights, use `warm_start`."
            )
        require_same_generator(self.description, checkpoint[DESCRIPTION_KEY], "the checkpoint")
        require_same_discriminator(self._discriminator_description, checkpoint)
        super().on_load_checkpoint(checkpoint)


class _NoDiscriminator(nn.Module):
    """Stands in for a discriminator that never trains, with the one weight that an optimizer needs."""

    def __init__(self) -> None:
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(1))


def _starting_generator(given: nn.Module | None, warm_start: str | os.PathLike | None) -> nn.Module:
    if given is None:
        return NSFHiFiGAN() if warm_start is None else load_vocoder(warm_start)
    if not isinstance(getattr(given, "mel_spec", None), MelSpec):
        raise UsageError(f"The generator, a {type(given).__name__}, needs a MelSpec as its `mel_spec`.")
    if warm_start is not None and type(given) is SourceFilter and given.version > 1:
        stored = load_vocoder(warm_start, mel_spec=given.mel_spec)
        if isinstance(stored, SourceFilter) and stored.version == 1:
            rank_zero_warn(
                f"{warm_start} is a SourceFilter of version 1, and goes on as one. A new run gets 2."
            )
            arguments: dict[str, Any] = given.arguments | {"version": 1}
            given = SourceFilter(given.mel_spec, **arguments)
    if warm_start is not None:
        load_weights_into(given, warm_start)
    return given


def _starting_discriminator(
    given: nn.Module | None, warm_start: str | os.PathLike | None, wanted: bool | str
) -> nn.Module:
    require_choice("warm_start_discriminator", wanted, (False, True, "auto"))
    if wanted:
        if warm_start is None:
            raise UsageError("warm_start_discriminator needs `warm_start`, the checkpoint to take it from.")
        if (stored := load_discriminator(warm_start, given, rebuild=wanted == "auto")) is not None:
            return stored
        lack = f"{warm_start} holds a generator alone, and only a training checkpoint has a discriminator"
        if wanted != "auto":
            raise UsageError(f"warm_start_discriminator is set, but {lack}.")
        rank_zero_warn(f"{lack}. A new one starts, which needs a learning rate of about 2e-4.")
    return SingingDiscriminator() if given is None else given
