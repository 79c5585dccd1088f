"""The validation callback: exact losses, then audio that is sampled, scored and logged."""

import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn

from lightning_vocal import compat
from lightning_vocal.audio import Clip
from lightning_vocal.callbacks.checks import require_lightning_trainer, require_sampling_support
from lightning_vocal.callbacks.validation.batch_plan import batch_number, planned
from lightning_vocal.callbacks.validation.eval_set import EvalSet, Item
from lightning_vocal.callbacks.validation.losses import loss_values, loss_warnings
from lightning_vocal.callbacks.validation.media import MediaLog
from lightning_vocal.callbacks.validation.progress import progress
from lightning_vocal.callbacks.validation.results import audio_values, failure_warnings, in_order
from lightning_vocal.callbacks.validation.sampling import Result, Sampling
from lightning_vocal.callbacks.validation.step_folder import StepFolder, step_folder
from lightning_vocal.compat import buffers_of_rank_zero
from lightning_vocal.distributed import (
    Ranks,
    forked_randomness,
    prepare_for_inference,
    reseed,
    reshard,
    unsharded,
)
from lightning_vocal.errors import UsageError, require, require_choice, require_count
from lightning_vocal.metrics import ClipMetric


class SVSValidation(compat.EarlyCallback):
    """Validates any LightningModule, with the same numbers and the same audio on any number of ranks.

    It asks the module for two things, and either alone is enough:

    - `validation_step` returns `{"loss/<name>": mean, "weight/<name>": what it is a mean over}`. The weight
      defaults to the batch size.
    - `synthesize(batch)` returns one `Clip` an item.

    It logs `val/loss/<name>`, `val/loss/total`, `val/<score>`, `val/audio/clips`, `val/audio/failed` and
    `val/audio/seconds`. Under `trainer.test` it reads `test_step` and logs `test/...`.

    Args:
        loss_weights: Each loss's factor in the total, by `<name>`; 1 by default.
        metrics: What scores the clips.
        audio_samples: How many items of each loader to sample, spread evenly; -1 for all, 0 for none.
        logged_samples: How many of those reach TensorBoard and Weights & Biases; -1 for all.
        audio_batch_size: Items in one call of `synthesize`; the loader's own by default.
        audio_every_n_runs: While fitting, sample in the first validation run and then in every n-th.
        losses: Whether to reduce and log the losses.
        decoder: Builds what `synthesize(batch, decoder=...)` needs. It exists only during the audio pass.
        output_dir: `<output_dir>/step_<global_step>/` gets `<name>.wav` for each clip, and `scores.csv`.
        on_error: "warn" names and counts a clip that fails, and goes on; "raise" raises on every rank.
        seed: With its place in the set, seeds each batch. Training's random numbers are left alone.
    """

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
    ) -> None:
        require_count("audio_samples", audio_samples, -1)
        require_count("logged_samples", logged_samples, -1)
        require_count("audio_batch_size", 1 if audio_batch_size is None else audio_batch_size, 1)
        require_count("audio_every_n_runs", audio_every_n_runs, 1)
        require_choice("on_error", on_error, ("warn", "raise"))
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
        self._until_teardown = ExitStack()
        self._until_run_ends = ExitStack()
        self._until_batches_end = ExitStack()
        self._sets: list[EvalSet] = []

    def _on_attach(self, module: LightningModule) -> None:
        # Lightning evaluates only a module that has the step, so lend one to a module that only sings.
        for step in ("validation_step", "test_step"):
            if self._samples(module) and not is_overridden(step, module):
                self._until_teardown.enter_context(compat.overriding(module, step, _no_step))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require_lightning_trainer(self, trainer)
        if self._samples(pl_module):
            require_sampling_support(self, trainer)
        elif self.audio_samples and (self.metrics or self.decoder or self.output_dir or not self.losses):
            raise UsageError(
                f"SVSValidation is set up for audio, but {type(pl_module).__name__} has no synthesize."
            )
        self._ranks = Ranks.of(trainer)
        self._media = MediaLog(trainer.loggers)
        self._runs = 0
        self._warned: set[str] = set()

        @contextmanager
        def own_randomness() -> Iterator[None]:
            with forked_randomness(trainer.strategy.root_device):
                reseed(trainer.strategy.root_device, self.seed, "loader")
                yield

        @own_randomness()
        def plan(loader: object) -> object:
            return planned(loader, self._ranks, compat.splits_loaders(trainer))

        self._until_teardown.enter_context(compat.preparing_eval_loaders(trainer, plan))
        self._until_teardown.enter_context(compat.opening_eval_loaders_in(trainer, own_randomness))
        self._until_teardown.enter_context(compat.validating_together(trainer))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loaders = compat.eval_loaders(trainer)
        self._sets = [EvalSet(index, *loader, self._ranks) for index, loader in enumerate(loaders)]
        self._until_run_ends.enter_context(forked_randomness(pl_module.device))
        prepare_for_inference(pl_module)
        if self._ranks.world_size > 1:
            self._until_run_ends.enter_context(buffers_of_rank_zero(trainer.strategy.model or pl_module))

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        reseed(pl_module.device, self.seed, "loader")
        if self._ranks.replicas > 1 and any(each.plan is None for each in self._sets):
            self._warn_once(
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
        current = self._sets[dataloader_idx]
        size = current.count(batch_idx, batch)
        if self.losses and size != 0:
            name = f"batch {batch_number(batch_idx, self._ranks)} of loader {dataloader_idx}"
            current.losses.add(outputs, size, name)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._until_batches_end.close()
        reshard(pl_module)
        if trainer.sanity_checking:
            return
        step = pl_module.test_step if trainer.testing else pl_module.validation_step
        if self.losses and step is not _no_step:
            self._reduce_losses(trainer)
        if self._samples(pl_module) and self._runs % self.audio_every_n_runs == 0:
            self._sample_audio(trainer, pl_module)
        self._runs += 1

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        reshard(pl_module)
        self._until_run_ends.close()
        self._sets = []

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._until_batches_end.close()
        self.on_validation_end(trainer, pl_module)
        self._until_teardown.close()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._until_teardown.close()

    on_test_start = on_validation_start
    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end

    def _reduce_losses(self, trainer: Trainer) -> None:
        by_loader = list(zip(*self._ranks.share([each.losses for each in self._sets]), strict=True))
        everything = [tally for tallies in by_loader for tally in tallies]
        for message in loss_warnings(everything, self.loss_weights):
            self._warn_once(f"SVSValidation: {message}")
        per_loader = [loss_values(tallies, self.loss_weights) for tallies in by_loader]
        _log(trainer, loss_values(everything, self.loss_weights), per_loader)

    def _sample_audio(self, trainer: Trainer, module: LightningModule) -> None:
        ranks, started = self._ranks, time.perf_counter()
        logged = self.logged_samples if self._media.loggers else 0
        jobs = [
            job for each in self._sets for job in each.jobs(self.audio_samples, logged, self.audio_batch_size)
        ]
        with step_folder(self.output_dir, trainer.global_step, ranks) as folder:
            write = folder.write if folder else None
            sampling = Sampling(
                trainer, self.metrics, self.decoder, write, self.on_error == "raise", self.seed
            )
            with unsharded(module), ranks.failing_together(), progress(trainer, jobs) as shown_jobs:
                if jobs:
                    sampling.run(shown_jobs)
            parts, retries = zip(*ranks.share((sampling.results, sampling.retries)), strict=True)
            results = in_order(parts, several_loaders=len(self._sets) > 1)
            clips = dict(ranks.collect(sampling.logged))
            with ranks.failing_together():
                for message in failure_warnings(results, retries):
                    rank_zero_warn(f"SVSValidation at step {trainer.global_step}: {message}")
                self._publish(trainer, folder, results, clips)
        seconds = max(ranks.share(time.perf_counter() - started))
        per_loader = [
            audio_values([r for r in results if r.item.loader == each.index]) for each in self._sets
        ]
        _log(trainer, audio_values(results) | {"audio/seconds": seconds}, per_loader)

    def _publish(
        self, trainer: Trainer, folder: StepFolder | None, results: list[Result], clips: dict[Item, Clip]
    ) -> None:
        if folder and trainer.is_global_zero:
            with self._attempt("write scores.csv"):
                folder.write_scores(results)
        for result in results:
            if folder:
                with self._attempt(f"name the file of {result.name}"):
                    folder.name_clip(result)
            if clip := clips.get(result.item):
                with self._attempt(f"log {result.name}"):
                    self._media.log(f"{_prefix(trainer)}/{result.name}", clip, compat.logger_step(trainer))

    @contextmanager
    def _attempt(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.on_error == "raise":
                raise
            warnings.warn(f"SVSValidation could not {action}: {type(error).__name__}: {error}", stacklevel=3)

    def _samples(self, module: LightningModule) -> bool:
        return self.audio_samples != 0 and callable(getattr(module, "synthesize", None))

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            rank_zero_warn(message)


def _no_step(batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
    return None


def _prefix(trainer: Trainer) -> str:
    return "test" if trainer.testing else "val"


def _log(trainer: Trainer, pooled: dict[str, float], per_loader: list[dict[str, float]]) -> None:
    values = dict(pooled)
    for index, own in enumerate(per_loader if len(per_loader) > 1 else ()):
        values |= {f"{key}/dataloader_idx_{index}": value for key, value in own.items()}
    for key, value in values.items():
        compat.log_reduced(trainer, f"{_prefix(trainer)}/{key}", value)
