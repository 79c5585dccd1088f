"""Resuming exactly: the place in the epoch, optimizer settings, each rank's random numbers and loaders."""

import copy
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer

from lightning_vocal import compat
from lightning_vocal.distributed import random_state, set_random_state
from lightning_vocal.errors import require_choice
from lightning_vocal.gan.progress import ModuleCallback, Progress
from lightning_vocal.gan.update import Updates

RESUME_SETTINGS = ("checkpoint", "new")


class ResumeState(ModuleCallback):
    """Saves and restores what Lightning's checkpoint leaves out."""

    def __init__(self, updates: Updates, progress: Progress, accumulates: bool) -> None:
        self.updates, self.progress, self.accumulates = updates, progress, accumulates
        self.step = 0  # `global_step`, which Lightning restores only to fit
        self._loaded: dict[str, Any] = {}
        self._unsettled: dict[str, Any] = {}  # the checkpoint of a fit, until the optimizers exist
        self._before_group: dict[str, Any] = {}  # this rank's state before an accumulation's first batch
        self._random: dict[str, Any] = {}  # as training left the generators, while validation uses them

    def setup_fit(self, trainer: Trainer) -> None:
        self.updates.clear()
        self.step, self._loaded, self._unsettled, self._random = trainer.global_step, {}, {}, {}

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._settle_optimizers(trainer, pl_module.resume_settings)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.step = trainer.global_step
        if "progress" in self._loaded:
            self._resume(trainer)
        elif trainer.global_step == 0:
            self.progress.set_to(Progress())
        self._loaded = {}
        self.record_update(trainer)

    def record_update(self, trainer: Trainer) -> None:
        """A checkpoint saved inside the next accumulation resumes here, and fetches its batches again."""
        self.step, self._random = trainer.global_step, {}
        if self.accumulates:
            self._before_group = self._rank_state(trainer)

    def hold_random_state(self, device: torch.device) -> None:
        """Keep validation from changing what training draws, until `on_validation_end`."""
        self._random = random_state(device)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._random and trainer.state.fn == "fit" and not trainer.sanity_checking:
            set_random_state(self._random, pl_module.device)
            self._random = {}

    def save(self, trainer: Trainer, inside_group: bool) -> dict[str, Any]:
        """The `progress` and `ranks` of a checkpoint. All ranks must call it."""
        state = self._before_group if inside_group and self.accumulates else self._rank_state(trainer)
        ranks = [state]
        if trainer.world_size > 1 and not trainer.interrupted:  # after an error, this rank may be alone
            ranks *= trainer.world_size
            dist.all_gather_object(ranks, state)
        # What was loaded is still here if the run was already over, and so never started.
        return {
            "progress": asdict(self.progress),
            "ranks": self._loaded.get("ranks", ranks),
            "optimizers": {name: update.optimization.save() for name, update in self.updates.items()},
        }

    def load(
        self, checkpoint: dict[str, Any], entry: dict[str, Any], trainer: Trainer | None, mode: str
    ) -> None:
        self._loaded = entry
        self.step = entry.get("step", checkpoint.get("global_step", 0))
        if "progress" in entry and "loops" in checkpoint:
            self.progress.set_to(at := Progress(**entry["progress"]))
            compat.write_loop_position(checkpoint, at.epoch, at.batch, at.batches, at.epoch_done)
        if trainer is not None and trainer.state.fn == "fit" and checkpoint.get("optimizer_states"):
            self._unsettled = checkpoint
            if self.updates:  # a strategy may load after it has built them
                self._settle_optimizers(trainer, mode)

    def _settle_optimizers(self, trainer: Trainer, mode: str) -> None:
        """Rewrite the states that Lightning is about to load, as `resume_settings` says."""
        require_choice("resume_settings", mode, RESUME_SETTINGS)
        checkpoint, self._unsettled = self._unsettled, {}
        if not checkpoint:
            return
        epochs = self.progress.epoch + self.progress.epoch_done
        guessed = {"counts": {"epoch": epochs, "step": self.step, "update": self.step}}
        records = [self._loaded.get("optimizers", {}).get(name, guessed) for name in self.updates]
        ours = [update.optimization for update in self.updates.values()]
        states = checkpoint["optimizer_states"]
        schedules = _by_network(checkpoint["lr_schedulers"], records, states, ours)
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
        if same_ranks:
            set_random_state(state["random"], trainer.strategy.root_device)

    def _rank_state(self, trainer: Trainer) -> dict[str, Any]:
        return {
            "random": self._random or random_state(trainer.strategy.root_device),
            "loaders": [copy.deepcopy(loader.state_dict()) for loader in _resumable_loaders(trainer)],
        }


def _by_network(schedules: list[Any], records: list[Any], states: list[Any], ours: list[Any]) -> list[Any]:
    """Lightning lists the schedulers that exist, and does not say whose a single one is."""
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
