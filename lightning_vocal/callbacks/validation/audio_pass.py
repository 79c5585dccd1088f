"""The audio pass across the ranks: each samples its own items, and then they publish the results together."""

import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from lightning.pytorch.utilities import rank_zero_warn

from lightning_vocal.audio import Clip
from lightning_vocal.callbacks.validation.eval_set import Item, Job
from lightning_vocal.callbacks.validation.media import MediaLog
from lightning_vocal.callbacks.validation.progress import progress
from lightning_vocal.callbacks.validation.results import failure_warnings, in_order, pass_values
from lightning_vocal.callbacks.validation.sampling import Result, Sampling
from lightning_vocal.callbacks.validation.step_folder import StepFolder, step_folder
from lightning_vocal.compat import unsharded
from lightning_vocal.distributed import Ranks
from lightning_vocal.validation import ValidationLog


@dataclass
class AudioPass:
    sampling: Sampling
    ranks: Ranks
    log: ValidationLog
    media: MediaLog
    prefix: str | None

    def run(self, jobs: Sequence[Job], loaders: int, output_dir: Path | None) -> None:
        """Sample this rank's jobs, then publish everyone's results. All ranks must call it."""
        sampling, ranks, started = self.sampling, self.ranks, time.perf_counter()
        trainer = sampling.trainer
        with step_folder(output_dir, self.log.step, ranks) as folder:
            sampling.write = folder.write if folder and ranks.is_leader else None
            with (
                unsharded(trainer.lightning_module),
                ranks.failing_together(),
                progress(trainer, jobs) as shown,
            ):
                if jobs:
                    sampling.run(shown)
            parts, retries = zip(*ranks.share((sampling.results, sampling.retries)), strict=True)
            results = in_order(parts, several_loaders=loaders > 1)
            clips = dict(ranks.collect(sampling.logged))
            with ranks.failing_together():
                for message in failure_warnings(results, retries):
                    rank_zero_warn(f"SVSValidation at step {self.log.step}: {message}")
                self._publish(folder, results, clips)
        pooled, per_loader = pass_values(
            sampling.runner, results, ranks.share(sampling.runner.states), loaders
        )
        seconds = max(ranks.share(time.perf_counter() - started))
        self.log.record(self.prefix, pooled | {"audio/seconds": seconds}, per_loader)

    def _publish(self, folder: StepFolder | None, results: list[Result], clips: dict[Item, Clip]) -> None:
        if folder and self.ranks.rank == 0:
            with self._attempt("write scores.csv"):
                folder.write_scores(results)
        for result in results:
            if folder:
                with self._attempt(f"name the file of {result.name}"):
                    folder.name_clip(result)
            if clip := clips.get(result.item):
                with self._attempt(f"log {result.name}"):
                    self.media.log(self.log.key(self.prefix, result.name), clip, self.log.logger_step())

    @contextmanager
    def _attempt(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.sampling.runner.strict:
                raise
            warnings.warn(f"SVSValidation could not {action}: {type(error).__name__}: {error}", stacklevel=3)
