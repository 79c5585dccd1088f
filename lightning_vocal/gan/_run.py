"""Everything around a GANModule's updates: epochs, validation, checkpoints and resuming."""

import copy
import math
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_vocal.distributed import _lightning as lightning
from lightning_vocal.distributed._lockstep import keep_lockstep, was_stopped
from lightning_vocal.distributed._random import random_state, set_random_state
from lightning_vocal.gan._checkpoint import FORMAT_VERSION, KEY, Progress, read_entry
from lightning_vocal.gan._ema import EMA, uncompiled
from lightning_vocal.gan._learner import Learner
from lightning_vocal.gan._options import Options, prepare_trainer

if TYPE_CHECKING:
    from lightning_vocal.gan._module import GANModule


@dataclass
class Waiting:
    """A batch of the coming update, its weight, and what its first turn generated, if that was kept."""

    batch: Any
    weight: float
    fake: Any = None


class Run(Callback):
    """A callback, so that subclasses of GANModule can override Lightning's hooks without calling ours.

    Lightning calls it after the user's callbacks and before ModelCheckpoint.
    """

    def __init__(self, module: "GANModule", options: Options) -> None:
        self.module, self.options = module, options
        self.learners: dict[str, Learner] = {}
        self.waiting: list[Waiting] = []
        self.progress = Progress()
        self.step = 0  # `global_step`, which Lightning restores only to fit
        self.ema = EMA()
        self._loaded: dict[str, Any] = {}
        self._bookmark: dict[str, Any] = {}
        self._random: dict[str, Any] = {}  # as training left the generators, while validation uses them
        self._evaluation = ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if pl_module is not self.module:  # the Trainer has gone on to another module
            lightning.drop_callback(trainer, self)
        elif stage == "fit":
            self._loaded, self._random = {}, {}
            prepare_trainer(trainer)
            keep_lockstep(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if any(learner.plateau for learner in self.learners.values()) and not (
            self.options.scheduler_monitor and trainer.enable_validation
        ):
            raise ValueError("ReduceLROnPlateau needs validation, and a scheduler_monitor that it logs.")
        self.waiting.clear()
        self.step = trainer.global_step
        if self.options.ema_decay is None:
            self.ema = EMA()  # a loaded average would go stale
        else:
            self.ema.start(self.module.generator)
        if "progress" in self._loaded:
            self._resume(trainer)
        elif trainer.global_step == 0:
            self.progress = Progress()
        self._loaded = {}
        self._place_bookmark(trainer)

    def _resume(self, trainer: Trainer) -> None:
        progress, ranks = self.progress, self._loaded["ranks"]
        same_ranks = len(ranks) == trainer.world_size
        state = ranks[trainer.global_rank if same_ranks else 0]
        if progress.validated_at < progress.batches:  # saved between a batch and its validation
            lightning.set_logger_step(trainer, self.step - 1)
            lightning.validate_if_due(trainer)
        lightning.set_logger_step(trainer, self.step)
        for loader, saved in zip(_resumable_loaders(trainer), state["loaders"], strict=False):
            loader.load_state_dict(copy.deepcopy(saved))
            # From an epoch's end, some loaders go on to the next epoch and some first give an empty one.
            if progress.epoch_done and any(True for _ in loader):
                loader.load_state_dict(saved)
        if progress.epoch_done:
            lightning.leave_resumed_epoch(trainer)
        else:
            lightning.restart_train_loaders(trainer)
        if same_ranks:
            set_random_state(state["random"], self.module.device)

    def record_turn(self, trainer: Trainer, name: str, stepped: bool, report: dict[str, float]) -> None:
        """Count a turn that was skipped, and add the count to its report."""
        skipped = self.progress.skipped_steps
        report["skipped_steps"] = skipped[name] = skipped.get(name, 0) + (not stepped)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        # A GradScaler overflows on purpose while it looks for its scale.
        if stepped or (scaler is not None and math.isfinite(report["total"]) and scaler.get_scale() > 1):
            self.progress.finite_at[name] = trainer.current_epoch
        if stepped and name == "generator" and self.options.ema_decay is not None:
            self.ema.update(self.options.ema_decay)

    def record_update(self, trainer: Trainer) -> None:
        """Called inside `training_step`, so that a checkpoint of this batch has all that follows from it."""
        loop, progress = trainer.fit_loop, self.progress
        self.waiting, self._random = [], {}
        progress.epoch, progress.epoch_done = trainer.current_epoch, False
        progress.batch, progress.batches = loop.batch_idx + 1, loop.total_batch_idx + 1
        lightning.count_update(trainer)
        self.step = trainer.global_step
        if trainer.is_last_batch:
            self._end_epoch(trainer)
        self._place_bookmark(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        progress = self.progress
        updated = progress.batch > 0 and progress.epoch == trainer.current_epoch
        if updated and not progress.epoch_done and not was_stopped(trainer):  # it ended unannounced
            self._end_epoch(trainer)

    def _end_epoch(self, trainer: Trainer) -> None:
        self.progress.epoch_done = True
        epoch, finite_at = trainer.current_epoch, self.progress.finite_at
        if epoch not in finite_at.values():
            raise RuntimeError(
                f"Training stopped: no loss and gradient were finite in epoch {epoch}, so every step was "
                "skipped. Look for NaN in the data, and for a learning rate that is too high."
            )
        if finite_at.get("generator") != epoch:
            rank_zero_warn(f"The generator's loss or gradient was never finite in epoch {epoch}.")
        for learner in self._started_learners():
            learner.step_scheduler("epoch")

    def _started_learners(self) -> list[Learner]:
        """A schedule waits until its network has had a turn: the discriminator's, for the warm-up."""
        return [learner for name, learner in self.learners.items() if name in self.progress.finite_at]

    def _start_evaluation(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evaluation.enter_context(self.module.ema_weights())

    def _end_evaluation(self, *_: Any) -> None:
        self._evaluation.close()

    on_validation_start = on_test_start = on_predict_start = _start_evaluation
    on_test_end = on_predict_end = on_exception = _end_evaluation  # type: ignore[assignment]

    def hold_random_state(self) -> None:
        """Keep validation from changing what training draws, until `on_validation_end`."""
        self._random = random_state(self.module.device)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_evaluation()
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        if self._random:
            set_random_state(self._random, self.module.device)
            self._random = {}
        batches = trainer.fit_loop.total_batch_idx + 1
        if batches > self.progress.validated_at:
            self.progress.validated_at = batches
            for learner in self._started_learners():
                if learner.plateau:
                    learner.plateau.step(self._monitored(trainer))

    def _monitored(self, trainer: Trainer) -> float:
        monitor, metrics = self.options.scheduler_monitor, trainer.callback_metrics
        if monitor not in metrics:
            raise ValueError(f"scheduler_monitor {monitor!r} was not logged. These were: {sorted(metrics)}.")
        return trainer.strategy.broadcast(float(metrics[monitor]))

    def _rank_state(self, trainer: Trainer) -> dict[str, Any]:
        return {
            "random": self._random or random_state(trainer.strategy.root_device),
            "loaders": [copy.deepcopy(loader.state_dict()) for loader in _resumable_loaders(trainer)],
        }

    def _place_bookmark(self, trainer: Trainer) -> None:
        """A checkpoint saved inside an accumulation resumes from here, and fetches its batches again."""
        if self.options.accumulate_batches > 1:
            self._bookmark = self._rank_state(trainer)

    def save(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        generator = self.module.generator
        path = next(name for name, module in self.module.named_modules() if module is generator)
        checkpoint[KEY] = entry = {
            "format_version": FORMAT_VERSION,
            "generator_prefix": uncompiled(f"{path}."),
            "step": self.step,
            "ema": self.ema.state_dict(generator),
        }
        if self.ema.applied:
            self.ema.restore(generator)
            checkpoint["state_dict"] = copy.deepcopy(trainer.strategy.lightning_module_state_dict())
            self.ema.apply(generator)
        if checkpoint.get("optimizer_states"):
            state = (self.waiting and self._bookmark) or self._rank_state(trainer)
            ranks = [state]
            if trainer.world_size > 1 and not trainer.interrupted:  # after an error, this rank may be alone
                ranks *= trainer.world_size
                dist.all_gather_object(ranks, state)
            # What was loaded is still here if the run was already over, and so never started.
            entry |= {"progress": asdict(self.progress), "ranks": self._loaded.get("ranks", ranks)}

    def load(self, checkpoint: dict[str, Any]) -> None:
        self._loaded = entry = read_entry(checkpoint)
        self.step = entry.get("step", checkpoint.get("global_step", 0))
        self.ema.load_state_dict(entry.get("ema", {}))
        if "progress" in entry and "loops" in checkpoint:
            self.progress = at = Progress(**entry["progress"])
            lightning.write_loop_position(checkpoint, at.epoch, at.batch, at.batches, at.epoch_done)


def _resumable_loaders(trainer: Trainer) -> list[Any]:
    return [loader for loader in lightning.train_loaders(trainer) if hasattr(loader, "load_state_dict")]
