"""Recordings as people keep them, served as batches for a vocoder."""

import os
import warnings
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from lightning_vocal.audio import F0_RANGE, MelSpec, PitchTracker, Recording, Tracker, find_recordings
from lightning_vocal.errors import UsageError
from lightning_vocal.training.crops import Augmentation, Clips, Crops
from lightning_vocal.training.loader import FORMAT_VERSION, CropLoader, require_known_format, start_worker
from lightning_vocal.training.pitch_cache import MAX_GB, Entry, PitchCache
from lightning_vocal.training.split import Span, Split, cut_into_clips, distinct_spans

Sources = list[str | Path] | str | Path

_FAR_MEL = 2.0  # in natural-log units: several times what blurring a mel gives


class SingingData(LightningDataModule):
    """Random crops of recordings for training, and whole held-out clips for validation.

    A batch holds `audio` `(batch, frames * hop)`, `mel` `(batch, bins, frames)` and `f0` `(batch, frames)`,
    in Hz and 0 where unvoiced. Validation and test batches add each clip's `name` and unpadded `frames`.

    Args:
        paths: Folders, recordings, file lists or Kaldi wav.scp files.
        mel_spec: The mel to compute, and the rate to resample to. By default the model's, else `MelSpec()`.
        batch_size: Crops in a batch, on each device.
        crop_frames: The length of a crop. Shorter recordings are padded with silence.
        batches_per_epoch: By default, as many as cover the training audio once.
        val_paths: Recordings to validate on. By default some of `paths` are held out.
        test_paths: Recordings to test on. By default those of validation.
        val_share: Without `val_paths`, roughly the share of the audio to hold out; 0 for none.
        max_val_recordings: Without `val_paths`, the most recordings to hold out.
        max_clip_seconds: Held-out recordings that are longer are cut into equal clips.
        val_batch_size: Clips in a validation or test batch.
        gain_prob: The chance that a crop's level is changed.
        gain_db: The range of that change, which stops short of clipping.
        pitch_shift_prob: The chance that a crop is played faster or slower.
        pitch_shift_semitones: The range of that change.
        f0_range: The lowest and highest pitch to look for, in Hz.
        tracker: "builtin", "swift-f0" (the `pitch` extra), or a function `tracker(audio, sample_rate)` that
            gives one value in Hz for each hop of the mel.
        features: A folder with `<name>.npz` for each recording. Its `mel`, `f0` or both are used in place of
            those computed from the audio, for example to fine-tune on an acoustic model's mels.
        skip_bad_files: Only warn of files that are missing, unreadable, cut short, empty or not finite.
        cache_dir: Where pitch is kept. By default $LIGHTNING_VOCAL_CACHE, else the user's cache folder.
        max_cache_gb: Beyond this size, the cache's entries that were used longest ago are deleted.
        num_workers: Loading processes for each device. The batches do not depend on it.
        seed: Decides the crops, their order and their augmentation, but not the split. By default it is
            a resumed checkpoint's, else the one given to `seed_everything`, else 0.
    """

    def __init__(
        self,
        paths: Sources,
        *,
        mel_spec: MelSpec | None = None,
        batch_size: int = 16,
        crop_frames: int = 32,
        batches_per_epoch: int | None = None,
        val_paths: Sources | None = None,
        test_paths: Sources | None = None,
        val_share: float = 0.1,
        max_val_recordings: int = 16,
        max_clip_seconds: float = 10.0,
        val_batch_size: int = 1,
        gain_prob: float = 0.0,
        gain_db: tuple[float, float] = (-12.0, 12.0),
        pitch_shift_prob: float = 0.0,
        pitch_shift_semitones: tuple[float, float] = (-2.0, 6.0),
        f0_range: tuple[float, float] = F0_RANGE,
        tracker: Tracker = None,
        features: str | Path | None = None,
        skip_bad_files: bool = False,
        cache_dir: str | Path | None = None,
        max_cache_gb: float = MAX_GB,
        num_workers: int = 0,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        _require_within(1, float("inf"), batch_size=batch_size, crop_frames=crop_frames)
        _require_within(1, float("inf"), batches_per_epoch=batches_per_epoch, val_batch_size=val_batch_size)
        _require_within(1, float("inf"), max_val_recordings=max_val_recordings)
        _require_within(0, float("inf"), num_workers=num_workers, seed=seed, max_cache_gb=max_cache_gb)
        _require_within(0, 1, gain_prob=gain_prob, pitch_shift_prob=pitch_shift_prob)
        _require_within(0, 0.5, val_share=val_share)
        _require_within(0.1, 3600, max_clip_seconds=max_clip_seconds)
        _require_within(-120, 120, gain_db=gain_db)
        _require_within(-24, 24, pitch_shift_semitones=pitch_shift_semitones)
        self.batch_size = batch_size
        self._sources = {"train": paths, "val": val_paths, "test": test_paths}
        self._mel_spec = mel_spec
        self._crop_frames, self._batches_per_epoch, self._seed = crop_frames, batches_per_epoch, seed
        self._split = Split(val_share, max_val_recordings)
        self._max_clip_seconds, self._val_batch_size = max_clip_seconds, val_batch_size
        self._augmentation = Augmentation(gain_prob, gain_db, pitch_shift_prob, pitch_shift_semitones)
        self._tracker = PitchTracker(tracker, f0_range)
        self._features = None if features is None else Path(features).expanduser()
        self._cache_dir, self._max_cache_gb = cache_dir, max_cache_gb
        self._skip_bad_files, self._num_workers = skip_bad_files, num_workers

    @property
    def mel_spec(self) -> MelSpec:
        """The mel specification: the one given, or else that of the module being trained or its generator."""
        module = self.trainer and self.trainer.lightning_module
        owners = module, getattr(module, "generator", None)
        specs = self._mel_spec, *(getattr(owner, "mel_spec", None) for owner in owners)
        return next((spec for spec in specs if isinstance(spec, MelSpec)), MelSpec())

    def prepare_data(self) -> None:
        """Fill the pitch cache. Lightning calls this on one rank of each machine, while the others wait."""
        _ = self._checked

    def setup(self, stage: str) -> None:
        """Check the recordings and name every bad one. They are split later, once a checkpoint is loaded."""
        _ = self._usable

    def train_dataloader(self) -> CropLoader:
        if not self._spans["train"]:
            raise UsageError(f"Nothing is left to train on: all of {self._sources['train']} is held out.")
        given = [span.name for span in self._spans["train"] if span.entry.mel_distance is not None]
        if given and self._augmentation.pitch_shift_prob:
            raise UsageError(
                f"A given mel, as {given[0]} has in {self._features}, cannot be shifted in pitch. "
                "Set pitch_shift_prob to 0."
            )
        if self._seed is None:
            self._seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        crops = Crops(self._spans["train"], self.mel_spec, self._crop_frames, self._augmentation, self._seed)
        return CropLoader(
            crops, self.batch_size, self._batches_per_epoch, self.trainer, **self._loader_options
        )

    def val_dataloader(self) -> DataLoader[Any] | list[DataLoader[Any]]:
        return self._clip_loader(self._spans["val"])

    def test_dataloader(self) -> DataLoader[Any] | list[DataLoader[Any]]:
        self._split.warn_if_trained_on(self._usable["test"])
        return self._clip_loader(self._usable["test"] or self._spans["val"])

    def state_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "seed": self._seed, "split": self._split.state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        require_known_format(state_dict)
        if self._seed is None:
            self._seed = state_dict["seed"]
        if "split" not in state_dict and self._sources["val"] is None and self._split.share:
            warnings.warn(
                "This checkpoint is from before the held-out split was stored, so it is chosen again. It may "
                "differ if recordings were added, or if some are compressed or silent.",
                stacklevel=1,
            )
        self._split = Split(self._split.share, self._split.limit, state_dict.get("split"))
        vars(self).pop("_spans", None)

    def _clip_loader(self, spans: list[Span]) -> DataLoader[Any] | list[DataLoader[Any]]:
        if not spans:
            return []
        clips = Clips(cut_into_clips(spans, self._max_clip_frames), self.mel_spec, self._crop_frames)
        return DataLoader(
            clips,
            self._val_batch_size,
            collate_fn=clips.collate,
            generator=torch.Generator(),  # or validating would change the training's random numbers
            **self._loader_options,
        )

    @property
    def _loader_options(self) -> dict[str, Any]:
        on_gpu = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        return {"num_workers": self._num_workers, "pin_memory": on_gpu, "worker_init_fn": start_worker}

    @property
    def _max_clip_frames(self) -> int:
        return max(1, int(self._max_clip_seconds * self.mel_spec.sample_rate / self.mel_spec.hop_length))

    @cached_property
    def _checked(self) -> dict[str, list[Entry | str]]:
        """For each of "train", "val" and "test", every recording's entry or what is wrong with it."""
        self._mel_spec = self.mel_spec  # the entries hold for this one, whatever module comes later
        found = {
            role: [] if paths is None else find_recordings(paths, missing_ok=True)
            for role, paths in self._sources.items()
        }
        if self._features is not None:
            if not self._features.is_dir():
                raise UsageError(f"features must be a folder of .npz files, and {self._features} is none.")
            found = _named_once(found)
        cache = PitchCache(self._cache_dir, self.mel_spec, self._tracker, self._features, self._max_cache_gb)
        results = cache.entries(
            [recording for recordings in found.values() for recording in recordings], progress=self._speaks
        )
        return {role: [results[recording] for recording in recordings] for role, recordings in found.items()}

    @cached_property
    def _usable(self) -> dict[str, list[Span]]:
        """For each role, its distinct recordings that are neither bad nor silent."""
        results = list(dict.fromkeys(result for role in self._checked.values() for result in role))
        self._report([result for result in results if isinstance(result, str)])
        entries = [result for result in results if isinstance(result, Entry)]
        self._warn_of("hold only silence, and are left out", [each for each in entries if each.is_silent])
        self._warn_of(
            f"have a mel in {self._features} that is far from their own, so check its mel_spec and scale",
            [each for each in entries if (each.mel_distance or 0) > _FAR_MEL],
        )
        spans = {}
        for role, checked in self._checked.items():
            spans[role] = distinct_spans(
                each for each in checked if isinstance(each, Entry) and not each.is_silent
            )
            if not spans[role] and self._sources[role] is not None:
                raise UsageError(f"{self._sources[role]} holds no usable recording.")
        return spans

    @cached_property
    def _spans(self) -> dict[str, list[Span]]:
        """The audio of "train", "val" and "test". What is in either of the last two is not in the first."""
        lengths = range(min(self._crop_frames, self._max_clip_frames), self._max_clip_frames + 1)
        return self._split.divide(self._usable, lengths, self.mel_spec.hop_length / self.mel_spec.sample_rate)

    @property
    def _speaks(self) -> bool:
        return self.trainer is None or self.trainer.is_global_zero

    def _warn_of(self, fault: str, entries: list[Entry]) -> None:
        if entries and self._speaks:
            names = ", ".join(str(entry.recording) for entry in entries[:5]) + ", ..." * (len(entries) > 5)
            warnings.warn(f"{len(entries)} of the recordings {fault}: {names}", stacklevel=1)

    def _report(self, problems: list[str]) -> None:
        if not problems:
            return
        message = "\n  ".join([f"{len(problems)} of the recordings cannot be used:", *problems])
        if not self._skip_bad_files:
            raise UsageError(
                f"{message}\nRepair or remove them, or set skip_bad_files to go on without them."
            )
        if self._speaks:
            warnings.warn(f"{message}\nGoing on without them.", stacklevel=1)


def _named_once(found: dict[str, list[Recording]]) -> dict[str, list[Recording]]:
    """Give a recording the name that it has in its first role, so that each name means one .npz file."""
    by_place: dict[tuple[Path, tuple[float, ...]], Recording] = {}
    by_name: dict[str, Recording] = {}
    for each in (recording for recordings in found.values() for recording in recordings):
        first = by_place.setdefault((each.path, each.segment), each)
        if (other := by_name.setdefault(first.name, first)) != first:
            raise UsageError(f"{other} and {first} would both take their features from {first.name}.npz.")
    return {
        role: [by_place[each.path, each.segment] for each in recordings] for role, recordings in found.items()
    }


def _require_within(low: float, high: float, **arguments: float | tuple[float, float] | None) -> None:
    """Check numbers, and ranges given as (from, to)."""
    for name, value in arguments.items():
        if isinstance(value, tuple | list):
            if len(value) != 2 or not low <= value[0] <= value[1] <= high:
                raise UsageError(f"{name} must be two rising numbers from {low} to {high}, not {value}.")
        elif value is not None and not low <= value <= high:
            bounds = f"at least {low}" if high == float("inf") else f"from {low} to {high}"
            raise UsageError(f"{name} must be {bounds}, not {value}.")
