"""GANModule: the hooks that a user writes, and the adversarial training step that calls them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
from lightning.pytorch import Callback, LightningModule
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from lightning_vocal import compat
from lightning_vocal.checkpoints import FORMAT_VERSION, GAN_KEY, read_entry, uncompiled
from lightning_vocal.errors import UsageError, require_choice
from lightning_vocal.gan.callback import GANCallback
from lightning_vocal.gan.losses import TurnLosses, detach, weigh, weights_at, without_gradients_if_possible
from lightning_vocal.gan.options import (
    NETWORKS,
    MakeOptimizer,
    MakeScheduler,
    Options,
    explain_mixed_imports,
    refuse_trainer_options,
    require_networks,
)
from lightning_vocal.gan.resume import RESUME_SETTINGS
from lightning_vocal.gan.update import Buffers, NetworkUpdate, Replay, Report, frozen
from lightning_vocal.means import count_items

_SPAWNED_KEY = "_gan_spawned"  # in the state dict that `ddp_spawn` hands back


@dataclass
class _Batch:
    """A batch of the coming update, its weight, and what its first turn generated, if that was kept."""

    data: Any
    weight: float
    fake: Any = None
    replay: Replay | None = None  # if it was not


class GANModule(LightningModule):
    """Trains a generator against a discriminator. Write `generate` and the two loss hooks.

    Args:
        generator: The network that `generate` runs.
        discriminator: The network that scores its output; for several, a module that holds them all.
        generator_optimizer: Builds an optimizer from parameters. By default AdamW, with a learning rate of
            2e-4 and betas of 0.8 and 0.99.
        discriminator_optimizer: The same, for the discriminator.
        generator_scheduler: Builds a learning-rate scheduler from the optimizer.
        discriminator_scheduler: The same; it starts when the discriminator does.
        scheduler_interval: Schedulers step after each "epoch", after each "step" that their optimizer takes,
            or after each "update", which follows `global_step` whatever was skipped or held back.
        scheduler_monitor: The logged key that a ReduceLROnPlateau reads, after each validation.
        loss_weights: By `"mel"` or `"generator/mel"`: a number, or a function of the step. The other losses
            have weight 1, and one of weight 0 is only logged. The attribute may be edited between updates.
        generator_first: Update the generator before the discriminator.
        discriminator_start_step: Until this step, `adversarial` is false and only the generator trains.
        skip_discriminator_prob: The chance that an update leaves the discriminator out.
        accumulate_batches: How many batches make one update.
        max_grad_norm: Clips each network's gradient by itself. A dict gives a limit by network, or by
            submodule, as in `"discriminator.duration"`.
        grad_norm_type: The p of that norm.
        ema_decay: Keeps a moving average of the generator, which validation, test and predict use.
        log_timing: Logs the seconds of each turn's forward, backward and step. It waits for the device.
        resume_settings: Where the optimizers' or schedulers' settings differ from a checkpoint's: keep those
            of the "checkpoint" and warn, or take the "new" ones, at the resumed step with the saved moments.
            The default is "checkpoint", but "new" under `lightning-vocal fit --resume`.
        turn_schedule: From the step to the networks that train in it, in order. By default both do.

    Examples:
        >>> from lightning.pytorch import Trainer
        >>> class MyGAN(GANModule):
        ...     def generate(self, batch):
        ...         return self.generator(batch)
        ...     def discriminator_loss(self, batch, fake):
        ...         return {"margin": (self.discriminator(fake) - self.discriminator(batch)).mean()}
        ...     def generator_loss(self, batch, fake):
        ...         return {"adversarial": -self.discriminator(fake).mean()}
        >>> gan = MyGAN(nn.Linear(4, 4), nn.Linear(4, 1), accumulate_batches=2)
        >>> Trainer(max_epochs=1, barebones=True).fit(gan, torch.utils.data.DataLoader(torch.randn(6, 4)))
        >>> gan.global_step
        3
    """

    generator: nn.Module
    discriminator: nn.Module
    turn: str | None  # "generator" or "discriminator" during that network's turn of an update

    def __init__(
        self,
        generator: nn.Module,
        discriminator: nn.Module,
        *,
        generator_optimizer: MakeOptimizer | None = None,
        discriminator_optimizer: MakeOptimizer | None = None,
        generator_scheduler: MakeScheduler | None = None,
        discriminator_scheduler: MakeScheduler | None = None,
        scheduler_interval: Literal["epoch", "step", "update"] = "epoch",
        scheduler_monitor: str | None = None,
        loss_weights: dict[str, float | Callable[[int], float]] | None = None,
        generator_first: bool = False,
        discriminator_start_step: int = 0,
        skip_discriminator_prob: float = 0.0,
        accumulate_batches: int = 1,
        max_grad_norm: float | dict[str, float | None] | None = None,
        grad_norm_type: float = 2.0,
        ema_decay: float | None = None,
        log_timing: bool = False,
        resume_settings: Literal["checkpoint", "new"] | None = None,
        turn_schedule: Callable[[int], Sequence[str]] | None = None,
    ) -> None:
        super().__init__()
        require_networks(generator, discriminator)
        resume_settings = "checkpoint" if resume_settings is None else resume_settings
        require_choice("resume_settings", resume_settings, RESUME_SETTINGS)
        explain_mixed_imports()
        self.loss_weights, self.resume_settings = dict(loss_weights or {}), resume_settings
        weights_at({key: weight for key, weight in self.loss_weights.items() if not callable(weight)}, 0)
        self.automatic_optimization = False
        self.generator, self.discriminator, self.turn = generator, discriminator, None
        self._gan_options = Options(
            optimizers={"generator": generator_optimizer, "discriminator": discriminator_optimizer},
            schedulers={"generator": generator_scheduler, "discriminator": discriminator_scheduler},
            scheduler_interval=scheduler_interval,
            scheduler_monitor=scheduler_monitor,
            generator_first=generator_first,
            discriminator_start_step=discriminator_start_step,
            skip_discriminator_prob=skip_discriminator_prob,
            accumulate_batches=accumulate_batches,
            max_grad_norm=max_grad_norm,
            grad_norm_type=grad_norm_type,
            ema_decay=ema_decay,
            log_timing=log_timing,
            turn_schedule=turn_schedule,
        )
        # The prefix keeps these apart from a subclass's own attributes.
        self._gan_group: list[_Batch] = []
        self._gan_weights: dict[str, float] | None = None  # `loss_weights`, for the length of an update
        self._gan = GANCallback(self._gan_options)

    def generate(self, batch: Any) -> Any:
        """Run the generator. Return a tensor or any nest of tensors: the loss hooks get it as `fake`."""
        raise NotImplementedError(f"{type(self).__name__} must define generate(batch).")

    def discriminator_loss(self, batch: Any, fake: Any) -> Mapping[str, Tensor]:
        """Return scalar losses by name, each a mean over the batch. `fake` is detached."""
        raise NotImplementedError(f"{type(self).__name__} must define discriminator_loss(batch, fake).")

    def generator_loss(self, batch: Any, fake: Any) -> Mapping[str, Tensor]:
        """Return scalar losses by name; see `adversarial`. The discriminator is frozen."""
        raise NotImplementedError(f"{type(self).__name__} must define generator_loss(batch, fake).")

    def batch_weight(self, batch: Any) -> float | Tensor:
        """What the batch's losses are means over; by default, the length of its first tensor or names."""
        if (size := count_items(batch)) is None:
            raise UsageError(
                f"{type(self).__name__} must define batch_weight(batch): there is no telling the size of "
                f"this {type(batch).__name__}."
            )
        return size

    def turn_losses(self, turn: str, batch: Any, fake: Any, needs_graph: bool) -> TurnLosses:
        """Call the three hooks above. Override this instead of them for a model that sums its own losses.

        Args:
            turn: "generator" or "discriminator".
            batch: One batch of the loader.
            fake: The `fake` that this batch's earlier turn returned, or None if it must be generated.
            needs_graph: Whether a generator's loss will be computed from what is generated now.
        """
        if fake is None:
            with nullcontext() if needs_graph else torch.no_grad():
                fake = self.generate(batch)
            if fake is None:
                raise UsageError("generate must return what the generator made, not None.")
        if turn == "generator":
            named = self.generator_loss(batch, fake)
        else:
            named = self.discriminator_loss(batch, detach(fake))
        weights = self._gan_weights if self.turn else None
        return TurnLosses(
            *weigh(named, weights or weights_at(self.loss_weights, self.global_step), turn), fake
        )

    def parameter_groups(self, network: str) -> Iterable[nn.Parameter] | Iterable[dict[str, Any]]:
        """What the optimizer of "generator" or "discriminator" is built from; by default, its parameters."""
        return getattr(self, network).parameters()

    def clipped_parameters(self, network: str) -> Iterable[nn.Parameter]:
        """The parameters whose gradients make up the norm in a network's turn; by default, its own."""
        return getattr(self, network).parameters()

    @property
    def global_step(self) -> int:
        """The updates that the weights have had. Outside `fit` too, it is that of a loaded checkpoint."""
        return self._gan.resume.step

    @property
    def adversarial(self) -> bool:
        """Whether the discriminator has started, which it does at `discriminator_start_step`."""
        return self.global_step >= self._gan_options.discriminator_start_step

    def ema_weights(self) -> AbstractContextManager[None]:
        """A context in which the generator holds its moving average, if there is one."""
        return self._gan.average.applied(self)

    def training_step(self, batch: Any, batch_idx: int) -> None:
        # Batches wait until their group is whole. So the second turn meets the first network already
        # updated, as it would on one large batch, and no gradient has to outlive a training_step.
        trainer, options, group = self.trainer, self._gan_options, self._gan_group
        group.append(self._weighted(batch))
        if len(group) == options.accumulate_batches or trainer.is_last_batch:
            if torch.is_autocast_enabled(self.device.type):
                # Before Lightning 2.6, the second turn would meet the cached weights from before the first.
                torch.set_autocast_cache_enabled(False)  # until Lightning's autocast block ends
            turns = options.turns_at(self.global_step)
            self._gan_weights = weights_at(self.loss_weights, self.global_step)
            self._gan_buffers.save()
            stepped = []
            for self.turn in turns:
                report = self._train_turn(self.turn, last_turn=self.turn == turns[-1])
                self._record_turn(self.turn, report)
                stepped.append(report.stepped)
                group.reverse()  # the batch whose graph was kept goes first, and frees it
            self.turn = None
            if not all(stepped):
                self._gan_buffers.repair()
            if trainer.world_size > 1:
                self._gan_buffers.synchronize(trainer)
            group.clear()
            self._gan.end_update(trainer)
        compat.set_logger_step(trainer, max(self.global_step - 1, 0))

    def _train_turn(self, turn: str, last_turn: bool) -> Report:
        update, group = self._gan.updates[turn], self._gan_group
        update.begin(sum(batch.weight for batch in group))
        # Only the discriminator is ever frozen: the generator's graph is made in one turn for the next.
        with frozen(self._gan_frozen if turn == "generator" else ()):
            for batch in group:
                last = batch is group[-1]
                again = batch.replay.rewound() if batch.replay else nullcontext()
                if turn == "discriminator" and not last_turn and not last:
                    batch.replay = Replay(self.generator, self.device)
                with update.timed("forward"), again:
                    losses, weight = self._run_turn(turn, batch, keep_graph=last and not last_turn)
                update.backward(losses, weight, sync=last)
        if (turn == "generator" or last_turn) and self._gan_sharded:
            compat.reshard(self)  # a network that no backward reached is still gathered, and frozen
        report = update.step()
        for each in self._gan.updates.values():
            each.zero_grad()
        return report

    def _run_turn(self, turn: str, batch: _Batch, keep_graph: bool) -> tuple[TurnLosses, float]:
        """Compute a turn's losses and their weight, and leave in `batch.fake` what the other turn can use."""
        losses = self.turn_losses(turn, batch.data, batch.fake, turn == "generator" or keep_graph)
        batch.fake = detach(losses.fake) if turn == "generator" else losses.fake if keep_graph else None
        return losses, batch.weight if losses.weight is None else losses.weight

    def _record_turn(self, turn: str, report: Report) -> None:
        skipped = self._gan.end_turn(turn, report, self.current_epoch)
        for name, value in (report.values | {"skipped_steps": skipped}).items():
            # Given a number, `log` would copy it to the device, and the progress bar would wait to read it.
            on_host = torch.tensor(float(value), device="cpu")
            self.log(f"train/{turn}/{name}", on_host, prog_bar=name == "total", batch_size=1)

    def _weighted(self, batch: Any) -> _Batch:
        weight = float(self.batch_weight(batch))
        if not 0 <= weight < math.inf:
            raise UsageError(f"batch_weight must return a finite number, 0 or more, not {weight}.")
        return _Batch(batch, weight)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        """Run both turns. Return `loss/<network>/<name>` and `weight/<network>/<name>`, with `total`s."""
        return without_gradients_if_possible(self._validate, batch)

    def _validate(self, batch: Any) -> dict[str, Any]:
        weighted, outputs = self._weighted(batch), dict[str, Any]()
        for turn in self._gan_options.turns(self.adversarial):
            losses, weight = self._run_turn(turn, weighted, keep_graph=True)
            for name, loss in (losses.named | {"total": losses.total}).items():
                outputs |= {f"loss/{turn}/{name}": loss.detach(), f"weight/{turn}/{name}": weight}
        return outputs

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        return GANModule.validation_step(self, batch, batch_idx)

    def configure_callbacks(self) -> list[Callback]:
        """Return the callback that the module needs. An override must return it too."""
        refuse_trainer_options(self.trainer)
        return [] if self._gan in compat.callbacks_of(self.trainer) else [self._gan]

    def configure_optimizers(self) -> Any:
        if self._gan not in compat.callbacks_of(self.trainer):
            raise UsageError("configure_callbacks must also return what super().configure_callbacks() does.")
        for name in NETWORKS:
            parameters = self.parameter_groups(name), self.clipped_parameters(name)
            self._gan.updates[name] = NetworkUpdate(
                name, getattr(self, name), *parameters, self.trainer, self._gan_options
            )
        self._gan_group.clear()
        self.turn, self._gan_buffers = None, Buffers(self)
        self._gan_sharded = any(isinstance(module, FSDPModule) for module in self.modules())
        self._gan_frozen = set(self.discriminator.parameters()) - set(self._gan.updates["generator"].clipped)
        compat.Patches().apply("return from spawn", self.trainer, self._state_for_parent)
        ours = self._gan.optimizations
        return [each.optimizer for each in ours], [each.scheduler for each in ours if each.scheduler]

    def _state_for_parent(self) -> dict[str, Any]:
        return {_SPAWNED_KEY: (self.global_step, self._gan.average.by_name(self.generator))}

    def on_validation_model_zero_grad(self) -> None:
        # The only hook before the validation loader draws its seed.
        self._gan.resume.hold_random_state(self.device)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add the step, the moving average and the state for resuming. An override must call this."""
        path = next(name for name, module in self.named_modules() if module is self.generator)
        checkpoint[GAN_KEY] = {
            "format_version": FORMAT_VERSION,
            "generator_prefix": uncompiled(f"{path}."),
            "step": self.global_step,
            "ema": self._gan.average.save(self._trainer, self.generator, checkpoint),
        }
        if checkpoint.get("optimizer_states"):
            checkpoint[GAN_KEY] |= self._gan.resume.save(self.trainer, inside_group=bool(self._gan_group))
            checkpoint[GAN_KEY]["optimizers"] = {each.name: each.save() for each in self._gan.optimizations}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Take back what `on_save_checkpoint` added. An override must call this."""
        entry = read_entry(checkpoint)
        fitting = self._trainer is not None and self.trainer.state.fn == "fit"
        if fitting and not entry and checkpoint.get("optimizer_states"):
            raise UsageError(
                f"No GANModule wrote {self.trainer.ckpt_path}, so its global_step may count both optimizers' "
                "steps, and their order is unknown. Convert it with lightning_vocal.gan.import_checkpoint."
            )
        self._gan.average.load(entry.get("ema", {}))
        self._gan.resume.load(checkpoint, entry, fitting)
        if fitting and self._gan.updates:  # a strategy may load after it has built the optimizers
            self._gan.resume.settle_optimizers(self.trainer, self._gan.optimizations, self.resume_settings)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        if _SPAWNED_KEY in state_dict:
            self._gan.resume.step, averages = state_dict[_SPAWNED_KEY]
            self._gan.average.load(averages)
        return super().load_state_dict(state_dict, strict, assign)

    def reset_ema(self) -> None:
        """Forget the moving average, after loading other weights. Training starts a new one from them."""
        self._gan.average.load({})
