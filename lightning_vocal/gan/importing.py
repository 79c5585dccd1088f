"""Turning the checkpoint of a hand-written Lightning GAN into one that a GANModule resumes from."""

import os
from collections.abc import Mapping, Sequence
from itertools import permutations
from pathlib import Path
from typing import Any

import lightning
from torch import Tensor, nn

from lightning_vocal.checkpoints import GAN_KEY, load_ignoring_objects, uncompiled
from lightning_vocal.errors import UsageError, is_users_to_mend
from lightning_vocal.gan.module import GANModule
from lightning_vocal.gan.optimization import Optimization
from lightning_vocal.gan.options import NETWORKS, Options
from lightning_vocal.gan.resume import foreign_checkpoint, schedules_by_network
from lightning_vocal.outputs import Outputs

Weights = dict[str, Tensor]


def import_checkpoint(
    source: str | os.PathLike[str],
    module: GANModule,
    out: str | os.PathLike[str],
    *,
    generator: str | Sequence[str] = "generator",
    discriminator: str | Sequence[str] = "discriminator",
) -> None:
    """Convert a checkpoint of a LightningModule with two optimizers, and print what was done.

    The weights, the optimizers' moments, the epoch and the true number of updates are taken over. The
    optimizers and schedulers get the settings of `module`, which is not changed. No code in the file runs.

    Args:
        source: The checkpoint.
        module: What will resume from the result.
        out: The file to write, for `Trainer.fit(module, ckpt_path=out)`. It may replace an earlier import.
        generator: The attribute that held the generator. For several, list them in their optimizer's order,
            and give `module` a network with children of the same names, such as an `nn.ModuleDict`.
        discriminator: The same, for the discriminator.
    """
    source, out = Path(source).expanduser(), Path(out).expanduser()
    outputs = Outputs(out.parent, "import", overwrite=True, inputs=[source])
    outputs.check([out])
    old, options = _read(source), module._gan_options  # noqa: SLF001
    names = dict(zip(NETWORKS, (generator, discriminator), strict=True))
    weights = {key: _weights(old["state_dict"], names[key], getattr(module, key), key) for key in NETWORKS}
    places, orders = _match(old["optimizer_states"], module, weights)
    states = [old["optimizer_states"][place] for place in places]
    new = _position(old, states, options)
    new["state_dict"] = module.state_dict()
    for key in NETWORKS:
        path = next(name for name, each in module.named_modules() if each is getattr(module, key))
        own = getattr(module, key).state_dict()
        new["state_dict"].update({f"{path}.{name}": weights[key][uncompiled(name)] for name in own})
    entry = new[GAN_KEY]
    module.on_save_checkpoint(new)  # for what a subclass adds
    optimizers = _optimizers(old, places, orders, module, options, entry)
    new |= optimizers | {
        GAN_KEY: new[GAN_KEY] | entry | {"ema": {}},
        "pytorch-lightning_version": lightning.__version__,
    }
    new |= {key: old[key] for key in ("MixedPrecision",) if key in old}
    outputs.write(out, new)

    for key, place in zip(NETWORKS, places, strict=True):
        print(f"The {key} has {len(weights[key])} tensors from {names[key]}, and optimizer {place}.")
    if unused := len(old["state_dict"]) - sum(map(len, weights.values())):
        print(f"{unused} tensors belong to neither, and are left out.")
    print(f"global_step {old['global_step']} is {new['global_step']} updates, in epoch {new['epoch']}.")
    print(f"Wrote {out}.")


def _read(path: Path) -> dict[str, Any]:
    try:
        old = load_ignoring_objects(path)
    except Exception as error:  # a damaged pickle can raise anything
        if is_users_to_mend(error):
            raise
        raise UsageError(f"{path} cannot be read as a checkpoint without running code from it.") from error
    if (
        not isinstance(old, dict)
        or not {"state_dict", "loops"} <= old.keys()
        or len(old.get("optimizer_states", ())) != 2
    ):
        raise UsageError(f"{path} is not a Lightning checkpoint with two optimizers.")
    if GAN_KEY in old:
        raise UsageError(f"{path} is already a GANModule's checkpoint. Resume from it as it is.")
    return old


def _weights(state: Weights, attributes: str | Sequence[str], network: nn.Module, role: str) -> Weights:
    """A network's tensors under its own names, in the order of the source."""
    state, found = {uncompiled(key): value for key, value in state.items()}, Weights()
    for name in [attributes] if isinstance(attributes, str) else attributes:
        start = len(name) + 1 if isinstance(attributes, str) else 0
        if not (own := {key[start:]: value for key, value in state.items() if key.startswith(f"{name}.")}):
            present = sorted({key.partition(".")[0] for key in state})
            raise UsageError(f"The checkpoint has no {name!r}. Give `{role}=` from {present}.")
        found |= own
    ours = {(uncompiled(key), value.shape) for key, value in network.state_dict().items()}
    if different := sorted({key for key, _ in ours ^ {(key, value.shape) for key, value in found.items()}}):
        raise UsageError(
            f"{attributes} is not this {role}: {len(different)} tensors differ, first {different[0]}."
        )
    return found


def _match(
    states: list[Any], module: GANModule, weights: Mapping[str, Weights]
) -> tuple[Sequence[int], list[Any]]:
    """Each network's optimizer by its place, and its order. If both ways fit, the generator's is first."""
    for places in permutations(range(2)):
        orders = [
            _order(states[at], getattr(module, key), weights[key])
            for at, key in zip(places, NETWORKS, strict=True)
        ]
        if all(orders):
            return places, orders
    raise UsageError(
        "The checkpoint's optimizers do not hold the parameters of these two networks, in their order. If "
        "one was given several attributes, list them all, in the order in which it got them."
    )


def _order(state: Mapping[str, Any], network: nn.Module, weights: Weights) -> list[int] | None:
    """Where each of an optimizer's parameters stands in the network, or None if its moments do not fit."""
    named = {uncompiled(key): (at, each) for at, (key, each) in enumerate(network.named_parameters())}
    held = [named[key] for key in weights if key in named]
    count = sum(len(group["params"]) for group in state["param_groups"])
    if count != len(held):
        held = [(at, parameter) for at, parameter in held if parameter.requires_grad]
    moments = (
        (index, each)
        for index, own in state["state"].items()
        for each in own.values()
        if isinstance(each, Tensor)
    )
    if count == len(held) and all(
        each.ndim == 0 or each.shape == held[index][1].shape for index, each in moments
    ):
        return [at for at, _ in held]
    return None


def _position(old: Mapping[str, Any], states: list[Any], options: Options) -> dict[str, Any]:
    """Lightning's `global_step` adds up both optimizers' steps, so the updates are counted another way."""
    loop = old["loops"]["fit_loop"]
    progress = loop["epoch_loop.batch_progress"]
    batch, batches = (progress[span]["processed"] for span in ("current", "total"))
    counted = [int(own["step"]) for state in states for own in state["state"].values() if "step" in own]
    step = (
        max(counted) if counted and options.turn_schedule is None else batches // options.accumulate_batches
    )
    epoch = max(0, loop["epoch_progress"]["current"]["ready"] - 1)
    return foreign_checkpoint(step, epoch, batch, batches, progress["is_last_batch"])


def _optimizers(
    old: Mapping[str, Any],
    places: Sequence[int],
    orders: list[Any],
    module: GANModule,
    options: Options,
    entry: dict[str, Any],
) -> dict[str, Any]:
    """The states in the layout of the module's optimizers. Their settings are added to `entry`."""
    ours = [
        Optimization(key, getattr(module, key), module.parameter_groups(key), options) for key in NETWORKS
    ]
    states, schedules = [old["optimizer_states"][at] for at in places], old.get("lr_schedulers", [])
    schedules = [schedules[at] for at in places] if len(schedules) == 2 else schedules[:1]
    epochs = entry["progress"]["epoch"] + entry["progress"]["epoch_done"]
    counts = {"epoch": epochs, "step": entry["step"], "update": entry["step"]}
    records = [{"counts": counts, "order": order} for order in orders]
    own = zip(ours, records, states, schedules_by_network(schedules, records, states, ours), strict=True)
    settled = [each.resume(record, state, schedule, "new") for each, record, state, schedule in own]
    entry["optimizers"] = {each.name: each.save() for each in ours}
    return {
        "optimizer_states": [state for state, _ in settled],
        "lr_schedulers": [schedule for _, schedule in settled if schedule is not None],
    }
