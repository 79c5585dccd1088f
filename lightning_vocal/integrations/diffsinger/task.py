"""DiffSinger's acoustic task, with `SVSValidation` added."""

import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from jsonargparse import ArgumentError, ArgumentParser
from modules.vocoders.registry import get_vocoder_cls
from torch import Tensor
from training import acoustic_task
from utils.hparams import hparams

from lightning_vocal.audio import Clip
from lightning_vocal.callbacks import SVSValidation
from lightning_vocal.distributed import forked_randomness, reseed
from lightning_vocal.errors import UsageError
from lightning_vocal.evaluation import Item
from lightning_vocal.integrations.diffsinger.raw_data import find_original

Batch = dict[str, Any]

_METRICS = [
    {"class_path": "lightning_vocal.metrics.PitchAccuracy", "init_args": {"align": "none"}},
    {"class_path": "lightning_vocal.metrics.MelCepstralDistortion", "init_args": {"align": "none"}},
    {"class_path": "lightning_vocal.metrics.ScoreAccuracy"},
]


class AcousticTask(acoustic_task.AcousticTask):
    """DiffSinger's `task_cls`, which also logs exact losses, and sings and scores the validation set.

    The config's optional `lightning_vocal` section holds the arguments of `SVSValidation`, as a LightningCLI
    config would. DiffSinger's own losses, plots, checkpoints and weights stay as they are.
    """

    def __init__(self) -> None:
        super().__init__()
        self._validation = _configured_validation(self.use_vocoder)

    def configure_callbacks(self) -> SVSValidation:
        return self._validation

    def validation_step(self, sample: Batch, batch_idx: int) -> dict[str, float]:
        """Run DiffSinger's own step, and then return the losses as means over the real frames.

        Its losses count a batch's padding and draw new noise each time. For ours, each item goes through
        alone with noise of its own, so they depend only on the weights.
        """
        super().validation_step(sample, batch_idx)
        if self.skip_immediate_validation or not self._validation.losses:
            return {}
        sums, frames = Counter[str](), 0
        with forked_randomness(self.device), torch.autocast(self.device.type, enabled=False):
            for index, item in self._unpadded(sample):
                reseed(self.device, "loss", index)
                length = item["mel"].shape[1]
                sums.update({name: float(loss) * length for name, loss in self.run_model(item).items()})
                frames += length
        return {f"loss/{name}": total / frames for name, total in sums.items()} | {
            f"weight/{name}": frames for name in sums
        }

    def synthesize(self, sample: Batch, decoder: Any = None) -> list[Clip]:
        """Sing each item from its phones, durations and pitch, through the config's vocoder."""
        vocoder = decoder or self.vocoder
        vocoder.to_device(self.device)
        with torch.autocast(self.device.type, enabled=False):
            return [self._sing(index, item, vocoder) for index, item in self._unpadded(sample)]

    def _sing(self, index: int, item: Batch, vocoder: Any) -> Clip:
        metadata = self.valid_dataset.metadata
        speaker, name = metadata["spk_names"][index], metadata["names"][index]
        audio = vocoder.spec2wav_torch(self.run_model(item, infer=True).diff_out, f0=item["f0"])
        if (original := find_original(speaker, name, item["mel"][0].cpu())) is None:
            warnings.warn(
                "Some recordings are not in their raw_data_dir as they were binarized. Their references are "
                "the true mels through the vocoder, so their scores leave out the vocoder's own errors.",
                stacklevel=1,
            )
        reference, row = original or (vocoder.spec2wav_torch(item["mel"], f0=item["f0"]), Item())
        return Clip(
            audio,
            hparams["audio_sample_rate"],
            reference[: len(audio)].to(audio.device),
            f"{speaker}/{name}" if len(set(metadata["spk_names"])) > 1 else name,
            notes=None if row.notes is None else torch.tensor(row.notes, dtype=torch.float64),
            lyrics=row.lyrics,
            language=row.language,
        )

    def _unpadded(self, sample: Batch) -> Iterator[tuple[int, Batch]]:
        """Each item's index, and the item as a batch of one. The binarizer noted each array's length."""
        lengths = self.valid_dataset.metadata
        for row, index in enumerate(sample["indices"].tolist()):
            item = {key: value[row : row + 1] for key, value in sample.items() if isinstance(value, Tensor)}
            cut = {
                key: x[:, : lengths[key][index]] for key, x in item.items() if x.ndim > 1 and key in lengths
            }
            yield index, item | cut | {"size": 1}


def _configured_validation(has_vocoder: bool) -> SVSValidation:
    """The callback. Without `val_with_vocoder` it sings only if asked, and then builds a vocoder."""
    given = hparams.get("lightning_vocal") or {}
    if not isinstance(given, dict):
        raise UsageError(f"The config's lightning_vocal must hold SVSValidation's arguments, not {given!r}.")
    sings = has_vocoder or given.keys() & {"audio_samples", "metrics", "output_dir"}
    defaults = {"audio_samples": 8, "metrics": _METRICS} if sings else {"audio_samples": 0}
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(SVSValidation, "lightning_vocal")
    try:
        config = parser.parse_object({"lightning_vocal": defaults | given})
    except ArgumentError as error:
        raise UsageError(f"The config's lightning_vocal section is wrong: {error}") from None
    validation = parser.instantiate(config).lightning_vocal
    if sings and not has_vocoder:
        validation.decoder = validation.decoder or get_vocoder_cls(hparams)
    return validation
