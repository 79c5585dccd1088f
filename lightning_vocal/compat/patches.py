"""Every method of Lightning that the package replaces, in one table, and the means to apply and undo them.

A patch is set on one object and never on a class. It can be pickled, and with it the Trainer.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher

from lightning_vocal.compat.packages import defines, is_instance


class Patch(NamedTuple):
    """A row of the table. `replacement` gets the `_Applied` patch, and then the method's own arguments."""

    owners: Callable[[Any], Iterable[Any]]  # from the Trainer, the objects that need the patch
    method: str
    guarantee: str
    replacement: Callable[..., Any]


def _due_on_any_rank(patch: "_Applied", *args: Any) -> bool:
    return patch.owner.trainer.strategy.reduce_boolean_decision(patch.original(*args), all=False)


def _offer_to_helper(patch: "_Applied", dataloader: object, shuffle: bool, mode: Any) -> object:
    prepare = partial(patch.original, dataloader, shuffle, mode)
    return patch.helper(dataloader, prepare) if mode.evaluating else prepare()


def _inside_helper(patch: "_Applied", *args: Any) -> None:
    with patch.helper():
        patch.original(*args)


def _if_helper_agrees(patch: "_Applied", *args: Any) -> None:
    if patch.helper(patch.owner):
        patch.original(*args)


def _then_helper(patch: "_Applied", *args: Any) -> None:
    patch.original(*args)
    patch.helper(patch.owner)


def _helper_instead(patch: "_Applied", *args: Any) -> None:
    patch.helper()


def _as_if_not_resumed(patch: "_Applied", *args: Any) -> None:
    patch.undo()
    patch.owner.restarting = False
    patch.original(*args)


def _do_nothing(patch: "_Applied", *args: Any, **kwargs: Any) -> None:
    return None


def _with_helpers_entries(patch: "_Applied", trainer: Trainer, results: Any) -> Any:
    patch.undo()  # this is the last thing that a spawned process does, after every hook
    entries = patch.helper()
    with trainer.lightning_module.register_state_dict_post_hook(lambda _, state, *__: state.update(entries)):
        return patch.original(trainer, results)


def _loops_with_a_clock(trainer: Any) -> list[Any]:
    loop, has_clocks = (
        trainer.fit_loop.epoch_loop,
        getattr(trainer, "_val_check_time_interval", None) and trainer.world_size > 1,
    )
    return [loop] if has_clocks and "_should_check_val_fx" not in vars(loop) else []


def _evaluation_loops(trainer: Any) -> list[Any]:
    return [trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop]


def _spawning_launchers(trainer: Any) -> list[Any]:
    return [launcher] if isinstance(launcher := trainer.strategy.launcher, _MultiProcessingLauncher) else []


def _module_without(step: str) -> Callable[[Any], list[Any]]:
    return lambda trainer: [] if defines(trainer.lightning_module, step) else [trainer.lightning_module]


def _monitors(kind: type[EarlyStopping | ModelCheckpoint]) -> Callable[[Any], list[Any]]:
    return lambda trainer: [each for each in trainer.callbacks if is_instance(each, kind) and each.monitor]


PATCHES = {
    "validate together": Patch(
        _loops_with_a_clock,
        "_should_check_val_fx",
        "All ranks validate after the same batch. With an interval of time, each would go by its own clock.",
        _due_on_any_rank,
    ),
    "share out loaders": Patch(
        lambda trainer: [trainer._data_connector],
        "_prepare_dataloader",
        "Each item counts once. By `Strategy.process_dataloader`, the sampler has been split and padded.",
        _offer_to_helper,
    ),
    "open loaders": Patch(
        _evaluation_loops,
        "reset",
        "A seeded validation draws none of training's random numbers. Loaders start before any hook.",
        _inside_helper,
    ),
    "gather last": Patch(
        _evaluation_loops,
        "on_run_start",
        "Shards are gathered after every hook that may swap an average into them. No hook comes later.",
        _then_helper,
    ),
    "log at the right step": Patch(
        lambda trainer: [trainer._logger_connector],
        "log_eval_end_metrics",
        "Our keys join the module's curves. No hook comes between its last `self.log` and the loggers.",
        _inside_helper,
    ),
    "stop on new scores": Patch(
        _monitors(EarlyStopping),
        "_run_early_stopping_check",
        "EarlyStopping counts a score once. Lightning keeps a key's last value for ever.",
        _if_helper_agrees,
    ),
    "save scored weights": Patch(
        _monitors(ModelCheckpoint),
        "_save_topk_checkpoint",
        "ModelCheckpoint never ranks weights by the score of earlier ones.",
        _if_helper_agrees,
    ),
    "save once scored": Patch(
        _monitors(ModelCheckpoint),
        "on_validation_end",
        "A save that had to wait for a score is made after the next validation that gives one.",
        _then_helper,
    ),
    "resume without validating": Patch(
        lambda trainer: [] if hasattr(loop := trainer.fit_loop.epoch_loop, "restarted_on_last") else [loop],
        "advance",
        "A resumed run does not repeat its last validation, as it would before Lightning 2.5.",
        _as_if_not_resumed,
    ),
    "put off SIGTERM": Patch(
        lambda trainer: [trainer._signal_connector],
        "_sigterm_notifier_fn",
        "All ranks stop after the same batch. Lightning's handler runs a collective on one of them.",
        _helper_instead,
    ),
    "put off a requeue": Patch(
        lambda trainer: [trainer._signal_connector],
        "_slurm_sigusr_handler_fn",
        "SLURM's checkpoint is saved between two batches, by all ranks. Lightning saves inside the handler.",
        _helper_instead,
    ),
    "start from nothing": Patch(
        lambda trainer: [trainer._checkpoint_connector],
        "_select_ckpt_path",
        "A run that begins afresh does so under SLURM too, where Lightning takes up any `hpc_ckpt_N.ckpt`.",
        _do_nothing,
    ),
    "return from spawn": Patch(
        _spawning_launchers,
        "_collect_rank_zero_results",
        "The step and the moving average come back from `ddp_spawn`, which returns only the state dict.",
        _with_helpers_entries,
    ),
    **{
        f"add {step}": Patch(
            _module_without(step),
            step,
            "A module that has only `synthesize` is evaluated. Lightning passes over one with no step.",
            _do_nothing,
        )
        for step in ("validation_step", "test_step")
    },
}


class Patches:
    """The patches that one callback has applied, so that it can undo them."""

    def __init__(self) -> None:
        self._applied: list[_Applied] = []

    def apply(self, name: str, trainer: Trainer, helper: Any = None) -> bool:
        """Apply a row of `PATCHES`, and say whether any object needed it. `helper` must be picklable."""
        owners, method, _, replacement = PATCHES[name]
        new = [
            _Applied(each, method, vars(each).get(method), replacement, helper) for each in owners(trainer)
        ]
        for patch in new:
            setattr(patch.owner, method, patch.call)
        self._applied += new
        return bool(new)

    def undo(self) -> None:
        while self._applied:
            self._applied.pop().undo()


@dataclass(eq=False, repr=False)
class _Applied:
    owner: Any
    method: str
    before: Any  # what the object itself held under that name, if anything
    replacement: Callable[..., Any]
    helper: Any
    undone: bool = False

    @property
    def original(self) -> Callable[..., Any]:
        return self.before or getattr(type(self.owner), self.method).__get__(self.owner)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return self.original(*args, **kwargs) if self.undone else self.replacement(self, *args, **kwargs)

    def undo(self) -> None:
        """Put back what was there. Under a later patch, this one passes calls on until that is undone too."""
        self.undone, attributes = True, vars(self.owner)
        while (
            isinstance(top := getattr(attributes.get(self.method), "__self__", None), _Applied) and top.undone
        ):
            del attributes[self.method]
            if top.before is not None:
                attributes[self.method] = top.before
