"""The validation callback: exact losses, then audio that is sampled, scored and logged."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal, SupportsFloat

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.rank_zero import WarningCache
from torch import nn

from lightning_vocal import compat
from lightning_vocal.callbacks.checks import require_lightning_trainer, require_sampling_support
from lightning_vocal.callbacks.validation.audio_pass import AudioPass
from lightning_vocal.callbacks.validation.batch_plan import batch_number, planned
from lightning_vocal.callbacks.validation.eval_set import EvalSet
from lightning_vocal.callbacks.validation.media import MediaLog
from lightning_vocal.callbacks.validation.sampling import Sampling
from lightning_vocal.distributed import (
    Ranks,
    buffers_of_rank_zero,
    forked_randomness,
    prepare_for_inference,
    reseed,
    reshard,
    unsharded,
)
from lightning_vocal.errors import UsageError, require, require_choice, require_count
from lightning_vocal.gan import TOTALS, GANModule
from lightning_vocal.metrics import ClipMetric, Runner
from lightning_vocal.validation import LossTally, ValidationLog


class SVSValidation(compat.EarlyCallback):
    """Validates any LightningModule, with the same numbers and the same audio on any number of ranks.

    It asks the module for two things, and either alone is enough:

    - `validation_step` returns `{"loss/<name>": mean, "weight/<name>": what it is a mean over}`. The weight
      defaults to the batch size.
    - `synthesize(batch)` returns one `Clip` an item.

    It logs `val/loss/<name>`, `val/loss/total`, `val/<score>`, `val/audio/clips`, `val/audio/failed` and
    `val/audio/seconds`. Under `trainer.test` it reads `test_step` and logs `test/...`.

    Args:
        loss_weights: Each loss's factor in the total, by `<name>`; 1 by default. Without any, a
            GANModule's total is its generator's, weighted as in training.
        metrics: What scores the clips, one by one or as a whole set.
        audio_samples: How many items of each loader to sample, spread evenly; -1 for all, 0 for none.
        logged_samples: How many of those reach TensorBoard and Weights & Biases; -1 for all.
        audio_batch_size: Items in one call of `synthesize`; the loader's own by default.
        audio_every_n_runs: While fitting, sample in the first validation run and then in every n-th.
            What monitors a score acts only on the runs that gave it.
        losses: Whether to reduce and log the losses.
        decoder: Builds what `synthesize(batch, decoder=...)` needs. It exists only during the audio pass.
        output_dir: `<output_dir>/step_<global_step>/` gets `<name>.wav` for each clip, and `scores.csv`.
        on_error: "warn" names and counts a clip that fails, and goes on; "raise" raises on every rank.
        seed: With its place in the set, seeds each batch. Training's random numbers are left alone.
        at_start: Validate once, in full and with audio, before the first step of a run that is not resumed.

    Examples:
        >>> from torch.utils.data import DataLoader
        >>> class MyModel(LightningModule):
        ...     def validation_step(self, batch, batch_idx):
        ...         return {"loss/mean": batch.mean()}
        >>> trainer = Trainer(accelerator="cpu", callbacks=[SVSValidation()], enable_progress_bar=False)
        >>> trainer.validate(MyModel(), DataLoader([1.0, 2.0, 6.0], batch_size=2), verbose=False)
        [{'val/loss/mean': 3.0, 'val/loss/total': 3.0}]
    """

    reduces_losses = True  # so a GANModule leaves its own to this callback

    def __init__(
        self,
        *,
        loss_weights: Mapping[str, float] | None = None,
        metrics: Sequence[ClipMetric] = (),
        audio_samples: int = 32,
        logged_samples: int = 4,
        audio_batch_size: int | None = None,
        audio_every_n_runs: int = 1,
        losses: bool = True,
        decoder: Callable[[], nn.Module] | None = None,
        output_dir: str | os.PathLike | None = None,
        on_error: Literal["warn", "raise"] = "warn",
        seed: int = 0,
        at_start: bool = False,
    ) -> None:
        require_count("audio_samples", audio_samples, -1)
        require_count("logged_samples", logged_samples, -1)
        require_count("audio_batch_size", 1 if audio_batch_size is None else audio_batch_size, 1)
        require_count("audio_every_n_runs", audio_every_n_runs, 1)
        require_choice("on_error", on_error, ("warn", "raise"))
        require_choice("losses", losses, (False, True))
        require_choice("at_start", at_start, (False, True))
        finite = all(isinstance(x, SupportsFloat) and math.isfinite(x) for x in (loss_weights or {}).values())
        require("loss_weights", loss_weights, finite, "finite numbers")
        if loss_weights and not losses:
            rank_zero_warn("SVSValidation's loss_weights do nothing with losses=False.")
        listed = isinstance(metrics, Sequence) and all(isinstance(each, ClipMetric) for each in metrics)
        require("metrics", metrics, listed, "a list of ClipMetric instances")
        if isinstance(decoder, nn.Module) or not (decoder is None or callable(decoder)):
            raise UsageError(f"decoder must be a function that builds one, not a {type(decoder).__name__}.")
        self.loss_weights = dict(loss_weights or {})
        self.metrics = list(metrics)
        self.audio_samples = audio_samples
        self.logged_samples = logged_samples
        self.audio_batch_size = audio_batch_size
        self.audio_every_n_runs = audio_every_n_runs
        self.losses = losses
        self.decoder = decoder
        self.output_dir = None if output_dir is None else Path(output_dir)
        self.on_error = on_error
        self.seed = seed
        self.at_start = at_start
        self._patches, self._added_steps = compat.Patches(), list[str]()
        self._until_run_ends, self._until_batches_end = ExitStack(), ExitStack()
        self._sets: list[EvalSet] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_until_run_ends": ExitStack(), "_until_batches_end": ExitStack()}

    def _on_attach(self, module: LightningModule) -> None:
        steps = ("validation_step", "test_step") if self._samples(module) else ()
        self._added_steps = [step for step in steps if self._patches.apply(f"add {step}", module.trainer)]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require_lightning_trainer(self, trainer)
        if self._samples(pl_module):
            require_sampling_support(self, trainer)
        elif self.audio_samples and (self.metrics or self.decoder or self.output_dir or not self.losses):
            raise UsageError(
                f"SVSValidation is set up for audio, but {type(pl_module).__name__} has no synthesize."
            )
        self._ranks = Ranks.of(trainer)
        self._media = MediaLog(trainer.loggers, self.metrics)
        self._runs, self._starting, self._warnings = 0, False, WarningCache()
        ValidationLog.of(trainer)
        self._patches.apply("share out loaders", trainer, partial(self._share_out, trainer))
        self._patches.apply("open loaders", trainer, partial(self._own_randomness, trainer))
        self._patches.apply("validate together", trainer)

    @contextmanager
    def _own_randomness(self, trainer: Trainer) -> Iterator[None]:
        with forked_randomness(trainer.strategy.root_device):
            reseed(trainer.strategy.root_device, self.seed, "loader")
            yield

    def _share_out(self, trainer: Trainer, loader: object) -> object:
        with self._own_randomness(trainer):
            return planned(loader, self._ranks, compat.splits_loaders(trainer))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.at_start and not trainer.enable_validation:
            raise UsageError(
                "SVSValidation(at_start=True) needs a validation loader, and limit_val_batches above 0."
            )
        self._starting = self.at_start and trainer.ckpt_path is None

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._starting:  # not in the hook above, where the callbacks after this one have yet to start
            compat.validate_now(trainer)
            self._runs, self._starting = 0, False

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not compat.is_sequential(trainer):
            raise UsageError(
                'SVSValidation takes one loader at a time: give the CombinedLoader mode="sequential".'
            )
        loaders = compat.eval_loaders(trainer)
        self._tally = LossTally(self.loss_weights, TOTALS if isinstance(pl_module, GANModule) else ())
        self._sets = [EvalSet(index, *loader, self._ranks) for index, loader in enumerate(loaders)]
        self._until_run_ends.enter_context(forked_randomness(pl_module.device))
        prepare_for_inference(pl_module)
        if self._ranks.world_size > 1:
            self._until_run_ends.enter_context(buffers_of_rank_zero(trainer.strategy.model or pl_module))

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        reseed(pl_module.device, self.seed, "loader")
        if self._ranks.replicas > 1 and any(each.plan is None for each in self._sets):
            self._warnings.warn(
                "SVSValidation cannot share out a loader that is iterable or that each rank has to itself. "
                "Items count as they come, which is exact only if each reaches one rank, once."
            )
            # The ranks may run out of batches at different steps, so no forward may be a collective.
            self._until_batches_end.enter_context(unsharded(pl_module))

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        reseed(pl_module.device, self.seed, "step", dataloader_idx, batch_number(batch_idx, self._ranks))

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        size = self._sets[dataloader_idx].count(batch_idx, batch)
        if self.losses and size != 0:
            self._tally.add(outputs, size, dataloader_idx, batch_number(batch_idx, self._ranks))

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._until_batches_end.close()
        reshard(pl_module)
        if trainer.sanity_checking:
            return
        if self.losses and ("test_step" if trainer.testing else "validation_step") not in self._added_steps:
            for message in self._tally.record(ValidationLog.of(trainer), self._ranks, len(self._sets)):
                self._warnings.warn(f"SVSValidation: {message}")
        if self._samples(pl_module) and self._runs % self.audio_every_n_runs == 0:
            self._sample_audio(trainer)
        self._runs += 1

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        reshard(pl_module)
        self._until_run_ends.close()
        self._sets = []

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._until_batches_end.close()
        self.on_validation_end(trainer, pl_module)
        self._patches.undo()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._patches.undo()

    on_test_start = on_validation_start
    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end

    def _sample_audio(self, trainer: Trainer) -> None:
        if self.audio_batch_size and not all(each.plan and each.plan.collated for each in self._sets):
            self._warnings.warn(
                "SVSValidation ignores audio_batch_size for a loader that gives only whole batches."
            )
        logged = self.logged_samples if self._media.loggers else 0
        jobs = [
            job for each in self._sets for job in each.jobs(self.audio_samples, logged, self.audio_batch_size)
        ]
        sampling = Sampling(
            trainer, Runner(self.metrics, self.on_error == "raise"), self.decoder, None, self.seed
        )
        audio_pass = AudioPass(sampling, self._ranks, ValidationLog.of(trainer), self._media)
        audio_pass.run(jobs, len(self._sets), self.output_dir)

    def _samples(self, module: LightningModule) -> bool:
        return self.audio_samples != 0 and callable(getattr(module, "synthesize", None))
