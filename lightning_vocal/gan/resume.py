"""Resuming exactly: the place in the epoch, optimizer settings, each rank's random numbers and loaders."""

import copy
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_vocal import compat
from lightning_vocal.checkpoints import FORMAT_VERSION, GAN_KEY
from lightning_vocal.distributed import Ranks, random_state, set_random_state
from lightning_vocal.errors import require_choice
from lightning_vocal.gan.optimization import Optimization
from lightning_vocal.gan.options import NETWORKS

RESUME_SETTINGS = ("checkpoint", "new")


@dataclass
class Progress:
    """Where the last update left the run, as checkpoints hold it."""

    epoch: int = 0
    batch: int = 0  # batches complete in this epoch
    batches: int = 0  # and in all
    epoch_done: bool = False
    validated_at: int = 0  # the batches fetched before the last validation
    finite_at: dict[str, int] = field(default_factory=dict)  # by network, the last epoch with a finite turn
    skipped_steps: dict[str, int] = field(default_factory=dict)


class ResumeState:
    """Saves and restores what Lightning's checkpoint leaves out.

    Attributes:
        step: The module's `global_step`, which Lightning restores only to fit.
        imported: A checkpoint without weights, made in memory, that the next `fit` resumes from.
    """

    def __init__(self, accumulates: bool) -> None:
        self.progress, self.step, self.accumulates = Progress(), 0, accumulates
        self.imported: dict[str, Any] = {}
        self._loaded: dict[str, Any] = {}
        self._unsettled: dict[str, Any] = {}  # the checkpoint of a fit, until the optimizers exist
        self._before_group: dict[str, Any] = {}  # this rank's state before an accumulation's first batch
        self._random: dict[str, Any] = {}  # as training left the generators, while validation uses them

    def begin_fit(self, trainer: Trainer) -> None:
        """Forget the last fit. Call it before a checkpoint is loaded."""
        self.step, self._loaded, self._unsettled, self._random = trainer.global_step, {}, {}, {}
        if self.imported:
            compat.resume_from(trainer, self.imported | {"state_dict": trainer.lightning_module.state_dict()})
            self.imported = {}

    def begin_training(self, trainer: Trainer) -> None:
        """Go back to the loaded checkpoint's place in its epoch, if there is one."""
        self.step = trainer.global_step
        if "progress" in self._loaded:
            self._resume(trainer)
        elif trainer.global_step == 0:
            self.progress = Progress()
        self._loaded = {}
        self._mark(trainer)

    def record_update(self, trainer: Trainer) -> None:
        progress, loop = self.progress, trainer.fit_loop
        progress.epoch, progress.epoch_done = trainer.current_epoch, False
        progress.batch, progress.batches = loop.batch_idx + 1, loop.total_batch_idx + 1
        self._mark(trainer)

    def _mark(self, trainer: Trainer) -> None:
        """Remember the point from which a checkpoint saved inside the next accumulation resumes."""
        self.step, self._random = trainer.global_step, {}
        if self.accumulates:
            self._before_group = self._rank_state(trainer)

    def hold_random_state(self, device: torch.device) -> None:
        """Keep validation from changing what training draws, until `restore_random_state`."""
        self._random = random_state(device)

    def restore_random_state(self, device: torch.device) -> None:
        if self._random:
            set_random_state(self._random, device)
        self._random = {}

    def save(self, trainer: Trainer, inside_group: bool) -> dict[str, Any]:
        """The `progress` of a checkpoint and, on rank 0, its `ranks`. All ranks must call it."""
        state = self._before_group if inside_group and self.accumulates else self._rank_state(trainer)
        # After an error, this rank may be alone.
        ranks = [state] if trainer.interrupted else Ranks.of(trainer).collect([state])
        # What was loaded is still here if the run was already over, and so never started.
        return {"progress": asdict(self.progress), "ranks": self._loaded.get("ranks", ranks)}

    def load(self, checkpoint: dict[str, Any], entry: dict[str, Any], fitting: bool) -> None:
        self._loaded = entry
        self.step = entry.get("step", checkpoint.get("global_step", 0))
        if "progress" in entry and "loops" in checkpoint:
            self.progress = at = Progress(**entry["progress"])
            compat.write_loop_position(checkpoint, at.epoch, at.batch, at.batches, at.epoch_done)
        if fitting and checkpoint.get("optimizer_states"):
            self._unsettled = checkpoint

    def settle_optimizers(self, trainer: Trainer, ours: Sequence[Optimization], mode: str) -> None:
        """Rewrite the states that Lightning is about to load, as `resume_settings` says."""
        require_choice("resume_settings", mode, RESUME_SETTINGS)
        checkpoint, self._unsettled = self._unsettled, {}
        if not checkpoint:
            return
        epochs = self.progress.epoch + self.progress.epoch_done
        guessed = {"counts": {"epoch": epochs, "step": self.step, "update": self.step}}
        records = [self._loaded.get("optimizers", {}).get(each.name, guessed) for each in ours]
        states = checkpoint["optimizer_states"]
        schedules = schedules_by_network(checkpoint["lr_schedulers"], records, states, ours)
        settled = [
            each.resume(record, state, schedule, mode)
            for each, record, state, schedule in zip(ours, records, states, schedules, strict=True)
        ]
        checkpoint["optimizer_states"] = [state for state, _ in settled]
        checkpoint["lr_schedulers"] = [schedule for _, schedule in settled if schedule is not None]
        configs = trainer.lr_scheduler_configs
        configs[:] = [
            config for config in configs if any(config.scheduler is each.scheduler for each in ours)
        ]

    def _resume(self, trainer: Trainer) -> None:
        progress, ranks = self.progress, self._loaded["ranks"]
        same_ranks = len(ranks) == trainer.world_size
        state = ranks[trainer.global_rank if same_ranks else 0]
        if progress.validated_at < progress.batches:  # saved between a batch and its validation
            compat.set_logger_step(trainer, self.step - 1)
            compat.validate_if_due(trainer)
        compat.set_logger_step(trainer, self.step)
        for loader, saved in zip(_resumable_loaders(trainer), state["loaders"], strict=False):
            loader.load_state_dict(copy.deepcopy(saved))
            # From an epoch's end, some loaders go on to the next epoch and some first give an empty one.
            if progress.epoch_done and any(True for _ in loader):
                loader.load_state_dict(saved)
        if progress.epoch_done:
            compat.leave_resumed_epoch(trainer)
        else:
            compat.restart_train_loaders(trainer)
            compat.Patches().apply("resume without validating", trainer)  # it undoes itself
        if same_ranks:
            set_random_state(state["random"], trainer.strategy.root_device)

    def _rank_state(self, trainer: Trainer) -> dict[str, Any]:
        return {
            "random": self._random or random_state(trainer.strategy.root_device),
            "loaders": [copy.deepcopy(loader.state_dict()) for loader in _resumable_loaders(trainer)],
        }


def foreign_checkpoint(step: int, epoch: int, batch: int, batches: int, epoch_done: bool) -> dict[str, Any]:
    """The counts of a checkpoint for a run that another trainer has brought this far and has validated."""
    progress = Progress(epoch, batch, batches, epoch_done, batches, dict.fromkeys(NETWORKS, epoch))
    ranks = [{"random": random_state(torch.device("cpu")), "loaders": []}]
    entry = {"format_version": FORMAT_VERSION, "step": step, "progress": asdict(progress), "ranks": ranks}
    return {"epoch": epoch, "global_step": step, "loops": compat.loops_at_step(step), GAN_KEY: entry}


def schedules_by_network(
    schedules: list[Any], records: list[Any], states: list[Any], ours: Sequence[Any]
) -> list[Any]:
    """Each network's scheduler state, or None. Of a single one, Lightning does not say whose it is."""
    if len(schedules) != 1:
        return schedules or [None, None]
    signs = [
        (
            bool(record.get("settings", {}).get("scheduler")),
            "initial_lr" in state["param_groups"][0],
            bool(own.scheduler),
        )
        for record, state, own in zip(records, states, ours, strict=True)
    ]
    return [*schedules, None] if signs[0] >= signs[1] else [None, *schedules]


def _resumable_loaders(trainer: Trainer) -> list[Any]:
    return [loader for loader in compat.train_loaders(trainer) if hasattr(loader, "load_state_dict")]
