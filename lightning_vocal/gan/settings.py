"""What an optimizer and its scheduler were built with, as plain values that a checkpoint can hold.

`checkpoint["gan"]["optimizers"][network]` has these `settings`; `counts`, the epochs, steps and updates that
its schedule could have followed; and `order`, where each of the optimizer's parameters stands in the network.
"""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

from torch import Tensor

IMPLEMENTATION = {"fused", "foreach", "capturable", "differentiable"}  # chosen for the device, not the run
SCHEDULERS_OWN = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "param_names"}
RUNNING = {  # what PyTorch's schedulers change as they step
    "last_epoch", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i", "_step_count", "_last_lr",
}  # fmt: skip
_SHOWN_AS = {"lr": "learning rate"}


def group_key(option: str, index: int) -> str:
    return _SHOWN_AS.get(option, option) + (f" of group {index}" if index else "")


def describe(groups: Sequence[Mapping[str, Any]], schedule: Mapping[str, Any] | None) -> dict[str, Any]:
    """The settings in an optimizer's groups and its scheduler's state, by the names that a message gives."""
    found: dict[str, Any] = {}
    for index, group in enumerate(groups):
        options = {**group, "lr": group.get("initial_lr", group["lr"])}
        left_out = IMPLEMENTATION | {"params", "param_names", "initial_lr"}
        found |= {
            group_key(key, index): _plain(value) for key, value in options.items() if key not in left_out
        }
    return found | _schedule_settings(schedule or {}, "scheduler's ")


def infer(
    groups: Sequence[Mapping[str, Any]], schedule: Mapping[str, Any] | None, present: Mapping[str, Any]
) -> dict[str, Any]:
    """As much as the states tell, for a checkpoint that holds no settings: an older one, or ESPnet's."""
    found = describe(groups, schedule)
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


def differences(before: Mapping[str, Any], now: Mapping[str, Any], keys: Iterable[str]) -> list[str]:
    return [f"{key} {before[key]} in the checkpoint, {now[key]} here" for key in keys]


def _schedule_settings(schedule: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in schedule.items():
        if key == "_schedulers":  # of SequentialLR and ChainedScheduler
            for index, inner in enumerate(value):
                found |= _schedule_settings(inner, f"{prefix}{index}.")
        elif key not in RUNNING | {"base_lrs", "verbose", "_is_initial", "_get_lr_called_within_step"}:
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
