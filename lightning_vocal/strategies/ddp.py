"""GANDDPStrategy: DDP with a gradient reducer for each network."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.overrides.distributed import prepare_for_backward
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lightning_vocal.compat import copy_state_from_rank_zero, ddp_options, wrap_in_ddp
from lightning_vocal.distributed import keep_lockstep
from lightning_vocal.errors import UsageError
from lightning_vocal.gan import GANModule


class GANDDPStrategy(DDPStrategy):
    """DDP that reduces, in each turn of a GANModule, only the gradients of the network being trained.

    It takes DDPStrategy's arguments, and is plain DDP for any other module. `find_unused_parameters=True`
    is needed only if a network has parameters that its own loss does not always reach.
    """

    reduces_by_turn = True  # so GANModule leaves `find_unused_parameters` as it was given

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Never called, and never put in the module: each is kept for its reducer's hooks on the parameters.
        self._wrappers: dict[str | None, DistributedDataParallel] = {}

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        keep_lockstep(trainer)

    def configure_ddp(self) -> None:
        module = self.model
        if not isinstance(module, GANModule):
            return super().configure_ddp()
        if self._ddp_comm_state is not None:  # PowerSGD's, for one, is keyed by the index of the bucket
            raise UsageError(
                "One ddp_comm_state cannot serve two networks. Use Lightning's DDPStrategy for it."
            )
        copy_state_from_rank_zero(module)
        if any(callable(weight) or weight == 0 for weight in module.loss_weights.values()):
            ddp_options(self).setdefault("find_unused_parameters", True)  # what only that loss reaches
        self._wrappers = {
            name: wrap_in_ddp(self, getattr(module, name)) for name in ("generator", "discriminator")
        }

    def pre_backward(self, closure_loss: Tensor) -> None:
        if not isinstance(self.model, GANModule):
            return super().pre_backward(closure_loss)
        if self.model.turn is None:
            raise RuntimeError(
                "GANDDPStrategy reduces only the backward passes of GANModule's training_step."
            )
        prepare_for_backward(self._wrappers[self.model.turn], closure_loss)

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with super().block_backward_sync(), ExitStack() as stack:
            for wrapper in self._wrappers.values():
                stack.enter_context(wrapper.no_sync())
            yield

    def on_exception(self, exception: BaseException) -> None:
        if self._wrappers and "Expected to have finished reduction" in str(exception):
            exception.args = (
                "A network has parameters that its own loss did not reach. If that is meant, use "
                "GANDDPStrategy(find_unused_parameters=True).",
            )
        super().on_exception(exception)

    def teardown(self) -> None:
        self._wrappers = {}
        super().teardown()
