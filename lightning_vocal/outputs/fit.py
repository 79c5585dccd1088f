"""What a fit does to its folder: where it starts from, what it replaces, and when."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_vocal.errors import UsageError
from lightning_vocal.outputs.checkpoint_io import AtomicCheckpointIO, is_url
from lightning_vocal.outputs.record import delete
from lightning_vocal.outputs.run import RunFolder, checkpoint_steps, save_config, saved_configs


@dataclass
class Plan:
    """What a fit starts from and replaces. All ranks agree, as the folder changes only after a step."""

    start: str | Path | None = None
    afresh: bool = True  # the run begins here, though perhaps from a checkpoint of another
    keeps: list[Path] = field(default_factory=list)  # the earlier checkpoints that this fit descends from
    adopts: list[Path] = field(default_factory=list)  # those of a release that kept no record
    replaces: list[Path] = field(default_factory=list)


def plan_fit(
    run: RunFolder, named: str | None, inputs: Collection[Path], resume: bool, overwrite: bool, safe: bool
) -> Plan:
    """Plan a fit. `named` is `--ckpt_path`, `safe` is `--weights_only`, and the config reads `inputs`."""
    start = (
        None if named in (None, "last", "best", "hpc") or is_url(named or "") else Path(named or "").resolve()
    )
    if start is not None and not start.exists():
        raise FileNotFoundError(f"The checkpoint {named} does not exist.")
    own = [path for path in run.branch() if path.exists()]
    if overwrite:
        if own and int(os.environ.get("SLURM_RESTART_COUNT", 0)):
            raise UsageError("This job was requeued, and --overwrite would discard its run. Use --resume.")
        return Plan(named, replaces=_replaced(run, named, {*inputs, start}))
    continues = named == "last" or (start is not None and start.parent in run.homes)
    if own and not (resume or continues):
        raise FileExistsError(
            f"{own[0].parent} holds an earlier run. Go on with it (--resume or --ckpt_path), replace it "
            "(--overwrite), or choose another folder."
        )
    # A scheduler repeats `--resume --ckpt_path pretrained.ckpt`, which must not throw the run away.
    if resume and (named is None or (start is None and own) or (start and run.began_from(start))):
        if (latest := run.current(safe)) is None:
            rank_zero_info(f"{run.folder} holds no checkpoint yet, so training starts from the beginning.")
            return Plan(named)
        was_ours = not run.starts and bool(saved_configs(run.folder))
        return Plan(latest, False, own, [latest] * was_ours + _first_release_checkpoints(run))
    if start is None or not own:
        return Plan(named, not own, own)
    steps = checkpoint_steps([start, *own], safe)
    keeps = [path for path in own if continues and steps.get(path, 0) < steps.get(start, 0)]
    if later := [path for path in own if steps.get(path, 0) > steps.get(start, 0)]:
        rank_zero_info(f"Going back to {named}. From now on --resume passes over {later[-1].name}.")
    return Plan(start, False, keeps, _first_release_checkpoints(run))


def _first_release_checkpoints(run: RunFolder) -> list[Path]:
    return [] if run.starts else list(filter(run.owns, run.files()))


def _replaced(run: RunFolder, named: str | None, inputs: Collection[Path | None]) -> list[Path]:
    ours = {*filter(run.owns, [*run.files(), *saved_configs(run.folder)]), *run.earlier()}
    for path in sorted(path for path in ours if path.suffix == ".ckpt"):
        if named == "last" or {path.resolve(), path.parent, run.folder} & set(inputs):
            raise UsageError(
                f"--overwrite would delete {path}, which the new run starts from. Copy it out of the folder "
                "first, or choose another --out."
            )
    links = [
        path for path in run.files() if path.is_symlink() and path.stem == "last" and path.resolve() in ours
    ]
    events = run.folder.glob("logs/events.out.tfevents.*") if saved_configs(run.folder) else ()
    return [*links, *ours, *events]


@dataclass(eq=False)
class OpenRun(Callback):
    """Carries out a plan once the first batch has been trained on, and not before."""

    config: str
    folder: Path | None  # `--out`
    run: RunFolder | None
    plan: Plan
    _opened: bool = False
    _new_config: Path | None = None

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self._opened:
            return
        self._opened, folder = True, self.folder or trainer.log_dir  # which every rank must ask for
        if trainer.is_global_zero:
            self._open(trainer, None if folder is None or is_url(folder) else Path(folder))
        trainer.strategy.barrier()

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: Any) -> None:
        """If the run has moved, move ModelCheckpoint's paths too. It would forget its best scores."""
        for saver in () if self.plan.afresh else trainer.checkpoint_callbacks:
            state = checkpoint.get("callbacks", {}).get(saver.state_key, {})
            if state.get("best_model_path") and (folder := getattr(saver, "dirpath", None)):
                moved = _with_folder(state, state["dirpath"], folder)
                if Path(moved["best_model_path"]).exists():
                    checkpoint["callbacks"][saver.state_key] = moved

    def on_train_end(self, *_: Any) -> None:
        self._new_config = None

    on_save_checkpoint = on_train_end  # type: ignore[assignment]

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Delete a new config that failed before any checkpoint, so that `--resume` does not use it."""
        if self._new_config and not self.plan.afresh and isinstance(exception, Exception):
            self._new_config.unlink(missing_ok=True)

    def _open(self, trainer: Trainer, folder: Path | None) -> None:
        run, plan = self.run, self.plan
        if run is not None:
            for path in plan.adopts:
                run.add(path)
            if isinstance(trainer.strategy.checkpoint_io, AtomicCheckpointIO):  # no other keeps the record
                start = Path(plan.start) if plan.start and Path(plan.start).exists() else None
                run.note_start(start, plan.keeps, plan.afresh)
            for path in (*plan.replaces, *run.files(".*.part")):
                delete(path)
        self._new_config = folder and save_config(folder, self.config)
        if self._new_config and run is not None:
            run.add(self._new_config)


def _with_folder(value: Any, old: str, new: str) -> Any:
    """`value`, with `new` for `old` at the start of every path in it, also of those that are keys."""
    if isinstance(value, dict):
        return {_with_folder(key, old, new): _with_folder(each, old, new) for key, each in value.items()}
    return new + value.removeprefix(old) if isinstance(value, str) and value.startswith(old) else value
