"""A network's optimizer and scheduler: building them, stepping the schedule, and resuming them.

`checkpoint["gan"]["optimizers"][network]` has `settings`, what the two were built with, as plain values;
`counts`, the epochs, steps and updates that the schedule could have followed; and `order`, where each of the
optimizer's parameters stands in the network.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_vocal.checkpoints import uncompiled
from lightning_vocal.compat import step_scheduler
from lightning_vocal.errors import UsageError
from lightning_vocal.gan.options import Options

_IMPLEMENTATION = {"fused", "foreach", "capturable", "differentiable"}  # chosen for the device, not the run
_SCHEDULERS_OWN = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "param_names"}
_RUNNING = {  # what PyTorch's schedulers change as they step
    "last_epoch", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i", "_step_count", "_last_lr",
}  # fmt: skip
_SHOWN_AS = {"lr": "learning rate"}


class Optimization:
    """The optimizer and scheduler of a network that is already placed and sharded, built from `groups`."""

    def __init__(self, name: str, network: nn.Module, groups: Iterable, options: Options) -> None:
        self.name, self.interval = name, options.scheduler_interval
        if not any(parameter.requires_grad for parameter in network.parameters()):
            raise UsageError(f"The {name} has no trainable parameters.")
        make_optimizer, make_scheduler = options.optimizers[name] or _adamw, options.schedulers[name]
        self.optimizer = make_optimizer(groups)
        self._order = _parameter_order(name, network, self.optimizer)
        _fuse_on_cuda(self.optimizer)
        self.scheduler = make_scheduler(self.optimizer) if make_scheduler else None
        if make_scheduler and getattr(self.scheduler, "optimizer", None) is not self.optimizer:
            raise UsageError(f"{name}_scheduler must return a scheduler of the optimizer that it is given.")
        self._counts: Counter[str] = Counter()  # of each interval, so that a new schedule finds its place
        self._settings = _settings_in(self.optimizer.param_groups, self._schedule_state()) | {
            "optimizer": type(self.optimizer).__name__,
            "scheduler": self.scheduler and type(self.scheduler).__name__,
            "scheduler_interval": self.interval if self.scheduler and not self.plateau else None,
        }

    @property
    def plateau(self) -> ReduceLROnPlateau | None:
        return self.scheduler if isinstance(self.scheduler, ReduceLROnPlateau) else None

    def end(self, interval: str) -> None:
        """Note that an "epoch", a "step" or an "update" is over, and step a schedule that counts those."""
        self._counts[interval] += 1
        if self.scheduler and not self.plateau and interval == self.interval:
            step_scheduler(self.scheduler)

    def save(self) -> dict[str, Any]:
        return {"settings": self._settings, "counts": dict(self._counts), "order": self._order}

    def resume(
        self, saved: Mapping[str, Any], state: dict[str, Any], schedule: dict[str, Any] | None, mode: str
    ) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """Return the states for Lightning to load into the optimizer and the scheduler.

        Args:
            saved: From `save`. Only `counts` is needed: the rest can mostly be told from the states.
            state: The checkpoint's state of the optimizer.
            schedule: And of its scheduler, if it had one.
            mode: `resume_settings`.
        """
        self._counts = Counter(saved["counts"])
        if "settings" not in saved and schedule:
            self._counts[self.interval] = schedule.get("last_epoch", 0)
        before = saved.get("settings") or _inferred_settings(state["param_groups"], schedule, self._settings)
        changed = [key for key, value in self._settings.items() if before.get(key, value) != value]
        sizes = [
            [len(g["params"]) for g in each] for each in (state["param_groups"], self.optimizer.param_groups)
        ]
        order = saved.get("order", self._order if sizes[0] == sizes[1] else sorted(self._order))
        regrouped = sizes[0] != sizes[1] or order != self._order
        listed = [f"{key} {before[key]} in the checkpoint, {self._settings[key]} here" for key in changed]
        listed += ["other parameter groups"] * regrouped
        if listed and mode == "new":
            rank_zero_info(f"The {self.name} resumes with new settings: {'; '.join(listed)}.")
            return self._with_new_settings(state, schedule, order, changed, regrouped)
        if listed:
            message = f"The {self.name}'s settings differ from the checkpoint's: {'; '.join(listed)}."
            if regrouped or not self._takes_moments(state, changed):
                raise UsageError(f'{message} To go on with them, pass resume_settings="new".')
            self._keep_settings(before, changed)
            held = " Its learning rate stays where it is, with no scheduler." * ("scheduler" in changed)
            rank_zero_warn(
                f"{message} The checkpoint's stay in force.{held} To change them, "
                'pass resume_settings="new".'
            )
        for group, own in zip(state["param_groups"], self.optimizer.param_groups, strict=True):
            group |= {key: own[key] for key in _IMPLEMENTATION & own.keys()}
        return state, schedule if self.scheduler else None

    def _schedule_state(self) -> dict[str, Any] | None:
        return self.scheduler.state_dict() if self.scheduler else None

    def _keep_settings(self, before: Mapping[str, Any], changed: list[str]) -> None:
        self._settings = self._settings | dict(before)
        if "scheduler" in changed:  # the checkpoint's cannot be built again from its state
            self.scheduler = self._settings["scheduler"] = self._settings["scheduler_interval"] = None
        elif "scheduler_interval" in changed:
            self.interval = before["scheduler_interval"]

    def _takes_moments(self, state: Mapping[str, Any], changed: list[str]) -> bool:
        """Whether the saved state fits, as between classes with equal options, such as Adam and AdamW."""
        options = state["param_groups"][0].keys() - _SCHEDULERS_OWN
        return "optimizer" not in changed or options == self.optimizer.defaults.keys() | {"params"}

    def _with_new_settings(
        self,
        state: dict[str, Any],
        schedule: dict[str, Any] | None,
        order: list[int],
        changed: list[str],
        regrouped: bool,
    ) -> tuple[dict[str, Any], dict[str, Any] | None]:
        same_plateau = self.plateau and "scheduler" not in changed and not regrouped
        if self.scheduler and not self.plateau:
            for _ in range(self._counts[self.interval]):
                step_scheduler(self.scheduler)
        new, new_schedule = self.optimizer.state_dict(), self._schedule_state()
        if self._takes_moments(state, changed):
            index_of = {parameter: index for index, parameter in enumerate(self._order)}
            new["state"] = {
                index_of[order[i]]: each for i, each in state["state"].items() if order[i] in index_of
            }
        else:
            rank_zero_warn(f"The {self.name}'s optimizer is of another kind, so it starts with no moments.")
        if same_plateau and schedule and new_schedule:
            new_schedule |= {key: schedule[key] for key in _RUNNING & schedule.keys()}
            for index, (group, old) in enumerate(
                zip(new["param_groups"], state["param_groups"], strict=True)
            ):
                if _group_key("lr", index) not in changed:
                    group["lr"] = old["lr"]  # with the cuts that it has had
        return new, new_schedule


def _adamw(parameters: Iterable) -> Optimizer:
    return torch.optim.AdamW(parameters, lr=2e-4, betas=(0.8, 0.99))


def _fuse_on_cuda(optimizer: Optimizer) -> None:
    """Use the fused Adam or AdamW on CUDA, which is faster, unless the user chose an implementation."""
    if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW):
        for group in optimizer.param_groups:
            unchosen = group["fused"] is None and group["foreach"] is None and not group["differentiable"]
            if unchosen and all(p.is_cuda and p.is_floating_point() for p in group["params"]):
                group["fused"] = True


def _parameter_order(name: str, network: nn.Module, optimizer: object) -> list[int]:
    """Where each of the optimizer's parameters stands among the network's."""
    if not isinstance(optimizer, Optimizer):
        raise UsageError(f"{name}_optimizer must return an optimizer, not a {type(optimizer).__name__}.")
    places = {parameter: index for index, parameter in enumerate(network.parameters())}
    held = dict.fromkeys(parameter for group in optimizer.param_groups for parameter in group["params"])
    if held.keys() - places.keys():
        raise UsageError(
            f"The {name}'s optimizer holds a parameter that is not in the {name}. Move it there."
        )
    if left := [key for key, p in network.named_parameters() if p.requires_grad and p not in held]:
        rank_zero_warn(
            f"{name}.{uncompiled(left[0])} will not be trained, as it is in none of the optimizer's groups. "
            "Add it to one, or freeze it with requires_grad_(False)."
        )
    return [places[parameter] for parameter in held]


def _group_key(option: str, index: int) -> str:
    return _SHOWN_AS.get(option, option) + (f" of group {index}" if index else "")


def _settings_in(groups: Sequence[Mapping[str, Any]], schedule: Mapping[str, Any] | None) -> dict[str, Any]:
    """The settings in an optimizer's groups and its scheduler's state, by the names that a message gives."""
    found: dict[str, Any] = {}
    for index, group in enumerate(groups):
        options = {**group, "lr": group.get("initial_lr", group["lr"])}
        left_out = _IMPLEMENTATION | {"params", "param_names", "initial_lr"}
        found |= {
            _group_key(key, index): _plain(value) for key, value in options.items() if key not in left_out
        }
    return found | _schedule_settings(schedule or {}, "scheduler's ")


def _inferred_settings(
    groups: Sequence[Mapping[str, Any]], schedule: Mapping[str, Any] | None, present: Mapping[str, Any]
) -> dict[str, Any]:
    """The settings of a checkpoint that lists none, an older one or ESPnet's, as far as its states tell."""
    found = _settings_in(groups, schedule)
    if schedule is not None and "initial_lr" not in groups[0]:  # a plateau has cut the rates since
        found = {key: value for key, value in found.items() if not key.startswith(_SHOWN_AS["lr"])}
    if "max_momentum" in groups[0]:  # a cyclic schedule moves these too
        found = {key: value for key, value in found.items() if not key.startswith(("betas", "momentum"))}
    old, new = ({key for key in each if key.startswith("scheduler's ")} for each in (found, present))
    if schedule is None:
        found["scheduler"] = None
    elif not present["scheduler"] or not (old <= new or new <= old):
        found["scheduler"] = f"one with {', '.join(sorted(key.split()[1] for key in old))}"
    return found


def _schedule_settings(schedule: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in schedule.items():
        if key == "_schedulers":  # of SequentialLR and ChainedScheduler
            for index, inner in enumerate(value):
                found |= _schedule_settings(inner, f"{prefix}{index}.")
        elif key not in _RUNNING | {"base_lrs", "verbose", "_is_initial", "_get_lr_called_within_step"}:
            found[prefix + key.lstrip("_")] = _plain(value)
    return found


def _plain(value: Any) -> Any:
    """Numbers, text, and lists and dicts of them. Anything else, such as a function, is None."""
    if isinstance(value, Tensor):
        return value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if type(value) in (bool, int, str):
        return value
    return float(value) if isinstance(value, Real) else None
