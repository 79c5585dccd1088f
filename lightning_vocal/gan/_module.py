"""GANModule: the adversarial training loop."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, Literal

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from lightning_vocal.distributed._batches import count_items
from lightning_vocal.distributed._fsdp import reshard
from lightning_vocal.distributed._lightning import callbacks_of, set_logger_step
from lightning_vocal.gan._buffers import Buffers
from lightning_vocal.gan._learner import Learner
from lightning_vocal.gan._losses import Losses, detach, weigh
from lightning_vocal.gan._options import MakeOptimizer, MakeScheduler, Options, refuse_trainer_options
from lightning_vocal.gan._run import Run, Waiting


class GANModule(LightningModule):
    """Trains a generator against a discriminator. Write `generate` and the two loss hooks.

    Args:
        generator: The network that `generate` runs.
        discriminator: The network that judges it; for several, a module that holds them all.
        generator_optimizer: Builds an optimizer from parameters. By default AdamW, with a learning rate of
            2e-4 and betas of 0.8 and 0.99.
        discriminator_optimizer: The same, for the discriminator.
        generator_scheduler: Builds a learning-rate scheduler from the optimizer.
        discriminator_scheduler: The same; it starts when the discriminator does.
        scheduler_interval: Whether schedulers step after each epoch or after each step of their optimizer.
        scheduler_monitor: The logged key that a ReduceLROnPlateau reads, after each validation.
        loss_weights: By the name of the loss; the others have weight 1.
        generator_first: Update the generator before the discriminator.
        discriminator_start_step: Until this step, `adversarial` is false and only the generator trains.
        skip_discriminator_prob: The chance that an update leaves the discriminator out.
        accumulate_batches: How many batches make one update.
        max_grad_norm: Clips each network's gradient by itself.
        grad_norm_type: The p of that norm.
        ema_decay: Keeps a moving average of the generator, which validation, test and predict use.
        log_timing: Logs the seconds of each turn's forward, backward and step. It waits for the device.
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
        scheduler_interval: Literal["epoch", "step"] = "epoch",
        scheduler_monitor: str | None = None,
        loss_weights: dict[str, float] | None = None,
        generator_first: bool = False,
        discriminator_start_step: int = 0,
        skip_discriminator_prob: float = 0.0,
        accumulate_batches: int = 1,
        max_grad_norm: float | None = None,
        grad_norm_type: float = 2.0,
        ema_decay: float | None = None,
        log_timing: bool = False,
    ) -> None:
        super().__init__()
        if set(generator.parameters()) & set(discriminator.parameters()):
            raise ValueError("The generator and the discriminator must not share parameters.")
        self.automatic_optimization = False
        self.generator, self.discriminator, self.turn = generator, discriminator, None
        self._gan_options = Options(
            optimizers={"generator": generator_optimizer, "discriminator": discriminator_optimizer},
            schedulers={"generator": generator_scheduler, "discriminator": discriminator_scheduler},
            scheduler_interval=scheduler_interval,
            scheduler_monitor=scheduler_monitor,
            loss_weights=dict(loss_weights or {}),
            generator_first=generator_first,
            discriminator_start_step=discriminator_start_step,
            skip_discriminator_prob=skip_discriminator_prob,
            accumulate_batches=accumulate_batches,
            max_grad_norm=max_grad_norm,
            grad_norm_type=grad_norm_type,
            ema_decay=ema_decay,
            log_timing=log_timing,
        )
        self._gan_run = Run(self, self._gan_options)
        self._unmatched_weights = set(self._gan_options.loss_weights)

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
            raise TypeError(
                f"{type(self).__name__} must define batch_weight(batch): there is no telling the size of "
                f"this {type(batch).__name__}."
            )
        return size

    @property
    def adversarial(self) -> bool:
        """False until `discriminator_start_step`."""
        return self._gan_run.step >= self._gan_options.discriminator_start_step

    @contextmanager
    def ema_weights(self) -> Iterator[None]:
        """Inside, the generator holds its moving average, if there is one."""
        ema, nested = self._gan_run.ema, self._gan_run.ema.applied
        reshard(self)
        ema.apply(self.generator)
        try:
            yield
        finally:
            reshard(self)
            if not nested:
                ema.restore(self.generator)

    def training_step(self, batch: Any, batch_idx: int) -> None:
        # Batches wait until their group is whole. So the second turn meets the first network already
        # updated, as it would on one large batch, and no gradient has to outlive a training_step.
        run = self._gan_run
        run.waiting.append(self._waiting(batch))
        if len(run.waiting) == self._gan_options.accumulate_batches or self.trainer.is_last_batch:
            self._update_pair(list(run.waiting))
            run.record_update(self.trainer)
        set_logger_step(self.trainer, max(self.global_step - 1, 0))

    def _update_pair(self, group: list[Waiting]) -> None:
        weight = self._total_weight(group)
        turns = self._turns(skip_discriminator=self._gan_options.skips_discriminator(self.global_step))
        self._running_buffers.save()
        stepped = []
        for self.turn in turns:
            learner = self._gan_run.learners[self.turn]
            with self._frozen_opponent(self.turn):
                for item in group:
                    last = item is group[-1]
                    with learner.timed("forward"):
                        losses = self._turn_losses(
                            self.turn, item, keep_graph=last and self.turn != turns[-1]
                        )
                    learner.backward(losses, weight, sync=last)
            stepped.append(self._finish_turn(learner, weight))
            group.reverse()  # the batch whose graph was kept goes first, and frees it
        self.turn = None
        if not all(stepped):
            self._running_buffers.repair()
        self._running_buffers.synchronize(self.trainer)
        if self._unmatched_weights and len(turns) == 2:
            rank_zero_warn(
                f"loss_weights has {sorted(self._unmatched_weights)}, but no loss has such a name."
            )
            self._unmatched_weights.clear()

    def _turn_losses(self, turn: str, item: Waiting, keep_graph: bool) -> Losses:
        """Compute a turn's losses, and leave in `item.fake` what the other turn can use."""
        fake = item.fake
        if fake is None:
            with nullcontext() if turn == "generator" or keep_graph else torch.no_grad():
                fake = self.generate(item.batch)
            if fake is None:
                raise TypeError("generate must return what the generator made, not None.")
        if turn == "generator":
            item.fake = detach(fake)
            named = self.generator_loss(item.batch, fake)
        else:
            item.fake = fake if keep_graph else None
            named = self.discriminator_loss(item.batch, detach(fake))
        return weigh(named, self._gan_options.loss_weights, item.weight, f"{turn}_loss")

    def _finish_turn(self, learner: Learner, weight: float) -> bool:
        stepped, report = learner.step(weight)
        for each in self._gan_run.learners.values():
            each.zero_grad()
        self._gan_run.record_turn(self.trainer, learner.name, stepped, report)
        self._unmatched_weights -= report.keys()
        for name, value in report.items():
            self.log(f"train/{learner.name}/{name}", float(value), prog_bar=name == "total", batch_size=1)
        return stepped

    @contextmanager
    def _frozen_opponent(self, turn: str) -> Iterator[None]:
        """Only the discriminator is ever frozen: the generator's graph is made in one turn for the next."""
        if turn == "discriminator":
            yield
            return
        with self._gan_run.learners["discriminator"].frozen():
            yield
        if self._sharded:
            reshard(self)  # a network that no backward reached is still gathered, and frozen

    def _turns(self, skip_discriminator: bool = False) -> list[str]:
        if skip_discriminator or not self.adversarial:
            return ["generator"]
        turns = ["generator", "discriminator"]
        return turns if self._gan_options.generator_first else turns[::-1]

    def _waiting(self, batch: Any) -> Waiting:
        weight = float(self.batch_weight(batch))
        if not 0 <= weight < math.inf:
            raise ValueError(f"batch_weight must return a finite number, 0 or more, not {weight}.")
        return Waiting(batch, weight)

    def _total_weight(self, group: list[Waiting]) -> float:
        weight = sum(item.weight for item in group)
        if self.trainer.world_size == 1:
            return weight
        total = torch.tensor(weight, dtype=torch.float64, device=self.device)
        torch.distributed.all_reduce(total)
        return total.item()

    @torch.no_grad()
    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        """Run both turns. Return `loss/<network>/<name>` and `weight/<network>/<name>`, for SVSValidation."""
        item, outputs = self._waiting(batch), dict[str, Any]()
        for turn in self._turns():
            losses = self._turn_losses(turn, item, keep_graph=True)
            for name, loss in losses.named.items():
                outputs |= {f"loss/{turn}/{name}": loss, f"weight/{turn}/{name}": losses.weight}
        return outputs

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        return GANModule.validation_step(self, batch, batch_idx)

    def configure_callbacks(self) -> list[Callback]:
        """An override must return these too."""
        refuse_trainer_options(self.trainer)
        return [] if self._gan_run in callbacks_of(self.trainer) else [self._gan_run]

    def configure_optimizers(self) -> Any:
        if self._gan_run not in callbacks_of(self.trainer):
            raise TypeError("configure_callbacks must also return what super().configure_callbacks() does.")
        networks = {"generator": self.generator, "discriminator": self.discriminator}
        self._gan_run.learners = {
            name: Learner(name, net, self, self._gan_options) for name, net in networks.items()
        }
        self._running_buffers = Buffers(self)
        self._sharded = any(isinstance(module, FSDPModule) for module in self.modules())
        learners = self._gan_run.learners.values()
        trained = {parameter for each in learners for parameter in each.parameters}
        if stray := [name for name, p in self.named_parameters() if p.requires_grad and p not in trained]:
            rank_zero_warn(
                f"{stray[0]} will not be trained, as it is in neither the generator nor the discriminator. "
                "Move its module into one of them, or freeze it with requires_grad_(False)."
            )
        return [each.optimizer for each in learners], [each.scheduler for each in learners if each.scheduler]

    def on_validation_model_zero_grad(self) -> None:
        self._gan_run.hold_random_state()  # the only hook before the validation loader draws its seed

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """An override must call this."""
        self._gan_run.save(self.trainer, checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """An override must call this."""
        self._gan_run.load(checkpoint)
