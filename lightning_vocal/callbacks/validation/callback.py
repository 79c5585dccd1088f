"""The validation callback: exact losses, then audio that is sampled, scored and logged."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, SupportsFloat

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.rank_zero import WarningCache
from torch import clone, nn

from lightning_vocal import compat
from lightning_vocal.audio import Clip
from lightning_vocal.callbacks.validation.audio_pass import AudioPass
from lightning_vocal.callbacks.validation.batch_plan import (
    batch_number,
    following,
    make_plan,
    observed,
    our_sampler,
)
from lightning_vocal.callbacks.validation.checks import require_sampling_support, synthesize_function
from lightning_vocal.callbacks.validation.eval_set import EvalSet
from lightning_vocal.callbacks.validation.media import MediaLog
from lightning_vocal.callbacks.validation.sampling import Sampling
from lightning_vocal.callbacks.validation.step_watch import StepWatch
from lightning_vocal.distributed import Ranks, forked_randomness, has_drawn_since, random_state, reseed
from lightning_vocal.errors import UsageError, require, require_choice, require_count
from lightning_vocal.gan import TOTALS, GANModule, map_tensors
from lightning_vocal.metrics import ClipMetric, Runner
from lightning_vocal.validation import LossTally, ValidationLog


class SVSValidation(compat.PortableCallback):
    """Validates any LightningModule, with exact losses and the same audio on any number of ranks.

    It asks the module for two things, and either alone is enough:

    - `validation_step` returns `{"loss/<name>": mean, "weight/<name>": what it is a mean over}`. The weight
      defaults to the batch size. A plain dict of scalars, or one tensor, is read as it is.
    - `synthesize(batch)` returns one `Clip` an item.

    The module's own metrics, steps, random numbers and weights stay as they are without it.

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
        seed: Seeds the audio, where the default is 0. If given, it also seeds each batch of the losses and
            shares the batches out whole, so that even random losses are the same on any number of ranks. The
            module's own validation then changes with it. A GANModule always gets this.
        at_start: Validate once, in full and with audio, before the first step of a run that is not resumed.
        synthesize: A function `(module, batch)`, or its import path, in place of the module's method.
        prefix: Starts the logged keys, in place of "val" or "test". A second callback needs its own.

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
        seed: int | None = None,
        at_start: bool = False,
        synthesize: Callable[..., Sequence[Clip]] | str | None = None,
        prefix: str | None = None,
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
        require(
            "prefix", prefix, prefix is None or bool(isinstance(prefix, str) and prefix), "a name or None"
        )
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
        self.synthesize = None if synthesize is None else synthesize_function(synthesize)
        self.prefix = prefix and prefix.rstrip("/")
        self._patches, self._added_steps, self._places = compat.Patches(), list[str](), list[object]()
        self._skipped: list[bool] = []  # whether the module skipped each validation so far
        self._until_run_ends, self._until_batches_end = ExitStack(), ExitStack()
        self._sets: list[EvalSet] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_until_run_ends": ExitStack(), "_until_batches_end": ExitStack()}

    def _on_attach(self, module: LightningModule) -> None:
        steps = ("validation_step", "test_step") if self._samples(module) else ()
        self._added_steps = [step for step in steps if self._patches.apply(f"add {step}", module.trainer)]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._check_trainer(trainer, pl_module)
        self._ranks = Ranks.of(trainer)
        self._media = MediaLog(trainer.loggers, self.metrics)
        self._runs, self._starting, self._warnings = 0, False, WarningCache()
        self._step = StepWatch()
        self._has_step = ("test_step" if stage == "test" else "validation_step") not in self._added_steps
        # A module with no step has no validation of its own to keep, and would have drawn nothing.
        self._seeded = self.seed is not None or isinstance(pl_module, GANModule) or not self._has_step
        ValidationLog.of(trainer)
        # Ahead of the others, so that the audio is sampled before one of them takes averaged weights back.
        self._places = list(compat.callbacks_of(trainer))
        compat.sort_callbacks(trainer, lambda each: not isinstance(each, ValidationLog | SVSValidation))
        self._patches.apply("share out loaders", trainer, partial(self._prepare_loader, trainer))
        self._patches.apply("validate together", trainer)
        if self._ranks.replicas > 1:
            self._patches.apply("gather last", trainer, self._gather_if_uneven)
        if self._seeded:
            self._patches.apply("open loaders", trainer, partial(self._own_randomness, trainer))

    @contextmanager
    def _own_randomness(self, trainer: Trainer) -> Iterator[None]:
        with forked_randomness(trainer.strategy.root_device):
            reseed(trainer.strategy.root_device, self.seed or 0, "loader")
            yield

    def _prepare_loader(self, trainer: Any, loader: object, prepare: Callable[[], object]) -> object:
        """The loader to validate on. `prepare` gives the one that Lightning would."""
        if our_sampler(loader) is not None:  # a CombinedLoader keeps what an earlier run made of its loaders
            return loader
        with self._own_randomness(trainer):
            plan = make_plan(loader, self._ranks, compat.splits_loaders(trainer))
        if plan is None:
            return prepare()
        owners = trainer.lightning_module, trainer.datamodule
        may_be_empty = any(
            getattr(each, "allow_zero_length_dataloader_with_multiple_devices", 0) for each in owners
        )
        # The plan also serves where Lightning alone would refuse: an empty rank, or a sampler of batches.
        if not self._seeded and (may_be_empty or not plan.leaves_a_rank_empty):
            with suppress(Exception):
                own = prepare()
                return observed(own, plan, self._may_trim) if our_sampler(own) is None else own
        return following(loader, plan)

    def _may_trim(self) -> bool:
        return self.losses and self._step.allows_smaller_batches()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.at_start and not trainer.enable_validation:
            raise UsageError(
                "SVSValidation(at_start=True) needs a validation loader, and limit_val_batches above 0."
            )
        self._starting = self.at_start and trainer.ckpt_path is None

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._starting:  # not in the hook above, where the callbacks after this one have yet to start
            (log := ValidationLog.of(trainer)).before_training = True
            with forked_randomness(pl_module.device):
                compat.validate_now(trainer)
            self._runs, self._starting, log.before_training = 0, False, False

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A GANModule makes up for it.
        if compat.missed_validation(trainer) and not isinstance(pl_module, GANModule):
            self._warnings.warn(
                "Lightning skips validation, as the training loader ends before the batch that it would "
                "follow. Correct or remove the loader's `__len__`, or give a lower val_check_interval."
            )

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not compat.is_sequential(trainer):
            raise UsageError(
                'SVSValidation takes one loader at a time: give the CombinedLoader mode="sequential".'
            )
        loaders = compat.eval_loaders(trainer)
        self._tally = LossTally(self.loss_weights, TOTALS if isinstance(pl_module, GANModule) else ())
        self._is_due = self._samples(pl_module) and self._runs % self.audio_every_n_runs == 0
        samples = self.audio_samples if self._is_due else 0
        self._sets = [EvalSet(index, *loader, self._ranks, samples) for index, loader in enumerate(loaders)]
        self._step.skipped = True
        compat.prepare_for_inference(pl_module)
        if self._seeded:
            self._until_run_ends.enter_context(forked_randomness(pl_module.device))
            self._until_run_ends.enter_context(compat.buffers_of_rank_zero(trainer))
        elif any(each.plan is None or not min(each.steps) for each in self._sets):
            compat.sync_buffers_now(trainer.strategy.model)  # or DDP would wait for a rank with no batch

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._seeded:
            reseed(pl_module.device, self.seed or 0, "loader")
        self._random = random_state(pl_module.device)

    def _gather_if_uneven(self, loop: Any) -> None:
        """If the ranks may run out of batches at different steps, no forward may be a collective."""
        if any(
            each.plan is None or len(set(each.steps)) > 1 or math.inf in each.steps for each in self._sets
        ):
            self._until_batches_end.enter_context(compat.unsharded(loop.trainer.lightning_module))

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        # A copy of a batch that cannot be fetched again, since the step may change it.
        self._copy = {} if self._sets[dataloader_idx].by_item else {id(batch): map_tensors(batch, clone)}
        if self._seeded:
            reseed(
                pl_module.device, self.seed or 0, "step", dataloader_idx, batch_number(batch_idx, self._ranks)
            )

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        size = self._sets[dataloader_idx].count(batch_idx, self._copy.pop(id(batch), batch))
        if self.losses and size != 0:
            self._tally.add(outputs, size, dataloader_idx, batch_number(batch_idx, self._ranks))
        self._step.see(outputs)
        if self._ranks.replicas > 1 and self._sets[dataloader_idx].is_reshared:
            compat.count_items_in_floats(trainer)
        if self._ranks.replicas > 1 and trainer.state.fn == "fit" and not (self._seeded or self._step.draws):
            self._step.draws = has_drawn_since(self._random, pl_module.device)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._until_batches_end.close()
        compat.reshard(pl_module)
        if trainer.sanity_checking:
            return
        if self.losses and self._has_step:
            self._skipped.append(all(self._ranks.share(self._step.skipped)))
            if self._skipped[-1]:
                return
            self._record_losses(trainer)
        if self._is_due:
            with forked_randomness(pl_module.device), compat.buffers_of_rank_zero(trainer):
                self._sample_audio(trainer)
        self._runs += 1

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        compat.reshard(pl_module)
        self._until_run_ends.close()
        self._sets = []

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._until_batches_end.close()
        self.on_validation_end(trainer, pl_module)
        self._skipped = []
        self.teardown(trainer, pl_module, "")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._patches.undo()
        if self in _all_in(trainer)[:1]:  # the first has the order from before any of them was moved
            places = {id(each): place for place, each in enumerate(self._places)}
            compat.sort_callbacks(trainer, lambda each: places.get(id(each), -1))
        if self._skipped and all(self._skipped):
            rank_zero_warn("SVSValidation logged nothing: the step gave only empty dicts. Try losses=False.")
        self._skipped, self._places = [], []

    on_test_start = on_validation_start
    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end

    def _sample_audio(self, trainer: Trainer) -> None:
        if self.audio_batch_size and not all(each.by_item for each in self._sets):
            self._warnings.warn(
                "SVSValidation ignores audio_batch_size for a loader that gives only whole batches."
            )
        logged = self.logged_samples if self._media.loggers else 0
        jobs = [job for each in self._sets for job in each.jobs(logged, self.audio_batch_size)]
        module: Any = trainer.lightning_module
        synthesize = partial(self.synthesize, module) if self.synthesize else module.synthesize
        runner = Runner(self.metrics, strict=self.on_error == "raise")
        sampling = Sampling(trainer, synthesize, runner, self.decoder, None, self.seed or 0)
        audio_pass = AudioPass(sampling, self._ranks, ValidationLog.of(trainer), self._media, self.prefix)
        audio_pass.run(jobs, len(self._sets), self.output_dir)

    def _record_losses(self, trainer: Trainer) -> None:
        messages: list[str] = []
        shares = [each.shares(messages.append) for each in self._sets]
        messages += self._tally.record(ValidationLog.of(trainer), self.prefix, self._ranks, shares)
        for message in messages:
            self._warnings.warn(f"SVSValidation: {message}")

    def _samples(self, module: LightningModule) -> bool:
        return self.audio_samples != 0 and callable(self.synthesize or getattr(module, "synthesize", None))

    def _check_trainer(self, trainer: Trainer, module: LightningModule) -> None:
        samples = self._samples(module)
        if (
            not samples
            and self.audio_samples
            and (self.metrics or self.decoder or self.output_dir or not self.losses)
        ):
            raise UsageError(
                f"SVSValidation is set up for audio, but {type(module).__name__} has no synthesize."
            )
        if samples:
            require_sampling_support(trainer.strategy)
        default = "test" if trainer.state.fn == "test" else "val"
        prefix, others = self.prefix or default, (each for each in _all_in(trainer) if each is not self)
        for other in (each for each in others if (each.prefix or default) == prefix):
            both_sample = samples and SVSValidation._samples(other, module)
            if both_sample or (self.losses and other.losses):
                key = f"{prefix}/{'audio/clips' if both_sample else 'loss/total'}"
                raise UsageError(f"Two SVSValidations would both log {key}. Give one of them a prefix.")


def _all_in(trainer: Trainer) -> list[SVSValidation]:
    return [each for each in compat.callbacks_of(trainer) if isinstance(each, SVSValidation)]
