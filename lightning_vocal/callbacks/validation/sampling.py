"""One rank's part of the audio pass: make each batch of clips, score it, write it, and let it go."""

import copy
import gc
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_vocal.audio import Clip
from lightning_vocal.callbacks.validation.eval_set import Item, Job, item_names
from lightning_vocal.callbacks.validation.row_order import rows_of_items
from lightning_vocal.compat import batch_to_device, forget_forwards
from lightning_vocal.distributed import reseed
from lightning_vocal.errors import HookError, UsageError
from lightning_vocal.means import count_items
from lightning_vocal.metrics import ClipMetric, Failure, Runner, on_host, waveforms_of


@dataclass
class Result:
    """A clip's name, scores and errors, which are kept after its audio is freed."""

    item: Item
    name: str
    made: bool = False
    scores: dict[str, float | str] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)


@dataclass
class Sampling:
    """Makes, scores and writes this rank's clips. It never waits for another rank."""

    trainer: Trainer
    synthesize: Callable[..., Sequence[Clip]]  # of a batch
    runner: Runner
    build_decoder: Callable[[], Any] | None
    write: Callable[[Item, Clip], None] | None
    seed: int
    results: list[Result] = field(default_factory=list)
    logged: list[tuple[Item, Clip]] = field(default_factory=list)
    retries: list[str] = field(default_factory=list)  # why a batch was made again, item by item
    _arguments: dict[str, Any] = field(default_factory=dict)  # the decoder, while it exists
    _load_errors: dict[int, list[str]] = field(default_factory=dict)  # by a metric's place

    def run(self, jobs: Iterable[Job]) -> None:
        with self._models() as no_decoder:
            for job in jobs:
                if no_decoder:
                    self.results += [
                        Result(item, _default_name(item), errors=no_decoder) for item in job.items
                    ]
                else:
                    self._run(job)

    def _run(self, job: Job) -> None:
        results = [Result(item, _default_name(item)) for item in job.items]
        errors: list[str] = []
        clips: Sequence[Clip] = ()
        finite: list[dict[str, Tensor]] = []
        with self._attempt("synthesize", errors, results):
            clips = self._synthesize(job, results)
            finite = on_host([_finite_waveforms(clip) for clip in clips])  # one wait for the whole batch
        if errors and job.singles:  # one item may be to blame, or the size of the batch
            self.retries += errors
            for single in job.singles:
                self._run(single)
            return
        results = results[: len(clips) or None]  # a collate function may drop an item
        self.results += results
        for result in results:
            result.errors += errors

        made = []
        for result, clip, is_finite in zip(results, clips, finite, strict=False):
            result.name = str(clip.name or result.name)
            with self._attempt("synthesize", result.errors, [result]):
                made.append((result, _checked(clip, result.name, is_finite)))
                result.made = True
        for place in range(len(self.runner.metrics)) if made else ():
            self._score(place, made)
        for result, clip in made:
            if self.write:
                with self._attempt("writing", result.errors, [result]):
                    self.write(result.item, clip)
            if result.item.logged:  # copied, as a view would keep its whole batch and be sent with it
                self.logged.append((result.item, _map_waveforms(clip, lambda w: w.to("cpu", copy=True))))

    def _synthesize(self, job: Job, results: list[Result]) -> Sequence[Clip]:
        module, first = self.trainer.lightning_module, job.items[0]
        reseed(module.device, self.seed, "audio", first.loader, first.position)
        batch = job.load()
        as_loaded = copy.copy(batch)  # as the transfer hooks may move its tensors in place
        names, rows = item_names(batch), job.rows or list(range(len(results)))
        for result, row in zip(results, rows, strict=True):
            result.name = names[row] if row < len(names) else result.name
        if job.rows is None:
            batch = batch_to_device(self.trainer, batch, first.loader)
        modes = {submodule: submodule.training for submodule in module.modules()}
        try:
            with self.trainer.precision_plugin.val_step_context():
                clips = self.synthesize(batch, **self._arguments)
        finally:
            forget_forwards(module)
            for submodule, training in modes.items():
                submodule.training = training
        if not isinstance(clips, list | tuple) or not all(isinstance(clip, Clip) for clip in clips):
            raise HookError(f"synthesize must return a list of Clips, not {_describe(clips)}.")
        if (job.size is not None and len(clips) not in (job.size, count_items(as_loaded))) or not clips:
            raise HookError(f"synthesize must return one Clip an item, but gave {len(clips)} for {job.size}.")
        if job.may_reorder and job.singles and not names and not all(clip.name for clip in clips):
            rows = list(rows_of_items(as_loaded, [single.load() for single in job.singles]))
        return [clips[row] for row in rows if row < len(clips)]

    def _score(self, place: int, made: list[tuple[Result, Clip]]) -> None:
        name, results = type(self.runner.metrics[place]).__name__, [result for result, _ in made]
        if errors := self._load_errors.get(place):
            for result in results:
                result.errors += errors
            return
        with self._attempt(name, [], results):  # for its note on an error that the runner lets through
            outcomes = self.runner.score({results[0].item.loader: [clip for _, clip in made]}, [place])
            for result, outcome in zip(results, outcomes, strict=True):
                if isinstance(outcome, Failure):
                    result.errors.append(_summary(name, outcome.error))
                elif taken := outcome[0].row.keys() & {"name", "error", *result.scores}:
                    raise HookError(f"{name} gives the score {min(taken)!r}, a name that is already taken.")
                else:
                    result.scores |= outcome[0].row

    @contextmanager
    def _models(self) -> Iterator[list[str]]:
        """Build the decoder and the metrics' models for the block. Yields why there is no decoder, if so."""
        device, metrics = self.trainer.strategy.root_device, self.runner.metrics
        no_decoder: list[str] = []
        with ExitStack() as stack:
            if self.build_decoder or any(type(metric).load is not ClipMetric.load for metric in metrics):
                stack.callback(gc.collect)  # a network with hooks refers to itself
            if self.build_decoder:
                stack.callback(self._arguments.clear)
                with self._attempt("building the decoder", no_decoder):
                    reseed(device, self.seed, "decoder")
                    self._arguments["decoder"] = self.build_decoder()
                    if isinstance(self._arguments["decoder"], nn.Module):
                        self._arguments["decoder"].to(device).eval()
            for place, error in stack.enter_context(self.runner.loaded(device)).items():
                with self._attempt(
                    f"{type(metrics[place]).__name__}.load", self._load_errors.setdefault(place, [])
                ):
                    raise error
            yield no_decoder

    @contextmanager
    def _attempt(self, action: str, errors: list[str], results: Sequence[Result] = ()) -> Iterator[None]:
        """Add a failure of the block to `errors`, or raise it, as the policy says."""
        try:
            yield
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold the decoder and the batch
            if self.runner.strict or isinstance(error, HookError):
                names = ", ".join(result.name for result in results)
                error.add_note(f"SVSValidation: in {action}" + (f", on {names}" if names else ""))
                raise
            errors.append(_summary(action, error))


def _summary(action: str, error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{action}: {type(error).__name__}: {first_line[:300]}"


def _default_name(item: Item) -> str:
    return f"item_{item.position:05d}"


def _describe(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"a list of {' and '.join(sorted({type(each).__name__ for each in value}))}"
    return type(value).__name__


def _finite_waveforms(clip: Clip) -> dict[str, Tensor]:
    return {role: waveform.isfinite().all() for role, waveform in waveforms_of(clip).items()}


def _checked(clip: Clip, name: str, is_finite: dict[str, Tensor]) -> Clip:
    """`clip` as metrics and loggers want it: named, in float32, finite, and with nothing empty."""
    if not clip.audio.numel():
        raise UsageError("The audio is empty.")
    for role, finite in is_finite.items():
        if not finite:
            raise UsageError(f"The {role} holds NaN or infinity.")
    return _map_waveforms(replace(clip, name=name), lambda waveform: waveform.detach().float())


def _map_waveforms(clip: Clip, function: Callable[[Tensor], Tensor]) -> Clip:
    def optional(waveform: Tensor | None) -> Tensor | None:
        return function(waveform) if waveform is not None and waveform.numel() else None

    return replace(
        clip, audio=function(clip.audio), reference=optional(clip.reference), prompt=optional(clip.prompt)
    )
