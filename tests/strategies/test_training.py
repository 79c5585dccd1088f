"""Every strategy against one process on the joined batches. Each launch of ranks runs many cases."""

import functools
import inspect
import itertools
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import ExponentialLR

from lightning_vocal import FSDP2Strategy, GANDDPStrategy, SVSValidation
from tests.conftest import LIGHTNING
from tests.gan.toys import (
    SGD,
    Block,
    History,
    Loader,
    Stream,
    Toy,
    assert_close,
    batches,
    discriminator_losses,
    fit,
    generator_losses,
    join,
    make_trainer,
    networks,
    plain_loop,
    weights,
)
from tests.ranks import run_ranks

STRATEGIES = {"auto": lambda: "auto", "gan_ddp": GANDDPStrategy, "fsdp2": lambda: FSDP2Strategy(wrap=[Block])}
OPTIONS = {"optimizer": SGD, "max_grad_norm": 1.5, "discriminator_start_step": 1}
BUFFER_OPTIONS = sorted(
    {"broadcast_buffers", "forward_sync_buffers"} & set(inspect.signature(DistributedDataParallel).parameters)
)
each_strategy = pytest.mark.parametrize("strategy", STRATEGIES)


def share(rank, count=5):
    return batches([1 + (2 * rank + 3 * index) % 5 for index in range(count)], seed=rank)


def joined(world_size, count=5, accumulate=1):
    steps = [join(group) for group in zip(*(share(rank, count) for rank in range(world_size)), strict=True)]
    return [join(steps[start : start + accumulate]) for start in range(0, count, accumulate)]


def unequal_sizes(strategy, generator_first, accumulate):
    module = Toy(generator_first=generator_first, accumulate_batches=accumulate, ema_decay=0.6, **OPTIONS)
    with torch.no_grad():
        module.generator[0].weight.add_(dist.get_rank())  # rank 0's weights are the ones that count
    data, history = share(dist.get_rank()), History()
    options = {"val_check_interval": 1, "num_sanity_val_steps": 1, "callbacks": history}
    made = []
    module.generator.register_forward_hook(lambda _, __, output: made.append(output.detach()))
    fit(module, data, share(0, 1), strategy=strategy, **options)
    with module.ema_weights():
        average = weights(module.generator)
    return weights(module), average, made[-1], history.rows


def nan_on_one_rank(strategy):
    data, history = share(dist.get_rank()), History()
    if dist.get_rank() == 1:
        data[2]["x"][0, 0] = torch.nan
    module = Toy(SGD, skip_discriminator_prob=0.5, grad_norm_type=float("inf"), max_grad_norm=0.5)
    fit(module, data, strategy=strategy, callbacks=history)
    return weights(module), history["generator/skipped_steps"]


def uneven(strategy, kind):
    """Rank 0 has five batches and rank 1 three."""
    data, validations = share(dist.get_rank(), 5)[: 5 - 2 * dist.get_rank()], []

    class Count(Callback):
        def on_validation_end(self, trainer, _):
            validations.append(trainer.global_step)

    module = Toy(
        SGD,
        accumulate_batches=2 if kind != "limited" else 1,
        generator_scheduler=lambda o: ExponentialLR(o, 1.0),
    )
    loader, limit = (Loader if kind == "sized" else Stream)(data), 4 if kind == "limited" else None
    fit(
        module,
        loader,
        data[:1],
        strategy=strategy,
        max_epochs=2,
        limit_train_batches=limit,
        callbacks=Count(),
    )
    return weights(module), validations, module.lr_schedulers().last_epoch


def with_batch_norm(strategy):
    seen = []

    class Record(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            seen.append({name: buffer.clone() for name, buffer in module.named_buffers()})

    fit(Toy(norm=True), batches([3] * 4, dist.get_rank()), strategy=strategy, callbacks=Record())
    return seen


def with_own_loss_names(strategy):
    class Choosy(Toy):
        def generator_loss(self, batch, fake):
            extra = {f"only_{self.global_rank}": 0 * fake.sum() + 10 + self.global_rank}
            losses = super().generator_loss(batch, fake)
            return extra | losses if self.global_rank else losses | extra

    fit(Choosy(), share(dist.get_rank(), 2), strategy=strategy, callbacks=(history := History()))
    return history["generator/only_0"], history["generator/only_1"]


@contextmanager
def counting_bytes():
    """Count what every DDP reducer made in the block sends."""
    sent, construct = [], DistributedDataParallel.__init__

    def hook(state, bucket):
        sent.append(bucket.buffer().nbytes)
        return allreduce_hook(state, bucket)

    def counted(self, *args, **kwargs):
        construct(self, *args, **kwargs)
        self.register_comm_hook(None, hook)

    with mock.patch.object(DistributedDataParallel, "__init__", counted):
        yield sent


def bytes_sent(strategy, accumulate):
    with counting_bytes() as sent:
        fit(Toy(accumulate_batches=accumulate), share(dist.get_rank(), 6), strategy=strategy)
    return sum(sent)


def with_a_spare_parameter(**options):
    module = Toy(SGD)
    module.generator.spare = torch.nn.Parameter(torch.ones(1))
    try:
        fit(module, share(dist.get_rank()), strategy=GANDDPStrategy(**options))
    except RuntimeError as error:
        return str(error)
    return {key: value for key, value in weights(module).items() if "spare" not in key}


class Regressor(LightningModule):
    """Not a GANModule, and with a container among its children."""

    def __init__(self):
        super().__init__()
        first, second = networks()
        self.first, self.rest = first, torch.nn.ModuleDict({"second": second})

    def training_step(self, batch):
        return (self.rest.second(self.first(batch["x"])) - batch["y"]).square().mean()

    def validation_step(self, batch):
        return {"loss/squared": self.training_step(batch)}

    def configure_optimizers(self):
        return SGD(self.parameters())


def another_module(strategy):
    rank = dist.get_rank()
    data = batches([2] * 4, rank)[: 4 - rank * (strategy != "auto")]
    fit(module := Regressor(), data, strategy=strategy, gradient_clip_val=0.5, max_epochs=2)
    return weights(module)


class TwoJudges(Toy):
    """The generator's turn only reads the second sub-discriminator, so no backward passes through it."""

    def __init__(self):
        super().__init__(SGD, generator_first=True)
        self.discriminator = torch.nn.ModuleList([self.discriminator, networks()[1]])

    def discriminator_loss(self, batch, fake):
        losses = [discriminator_losses(each, batch, fake) for each in self.discriminator]
        return {name: losses[0][name] + losses[1][name] for name in losses[0]}

    def generator_loss(self, batch, fake):
        with torch.no_grad():
            self.discriminator[1](fake)
        return generator_losses(self.discriminator[0], batch, fake)


def two_judges(strategy):
    fit(module := TwoJudges(), share(dist.get_rank()), strategy=strategy)
    return weights(module)


def after_inference_mode(make_strategy):
    """Lightning validates in inference mode under NCCL, but not under Gloo."""
    module, data, modes = Toy(SGD, ema_decay=0.5), share(dist.get_rank()), []
    module.generator.register_forward_hook(lambda *_: modes.append(torch.is_inference_mode_enabled()))
    for _ in range(2):  # the second time, with an average to swap in
        with mock.patch("lightning.pytorch.loops.utilities._distributed_is_initialized", return_value=False):
            make_trainer(strategy=make_strategy()).validate(module, Loader(data[:1]), verbose=False)
        assert modes[-1]
        fit(module, data[:1], strategy=make_strategy())
    return weights(module)


def by_the_clock(strategy, module, *callbacks):
    """Only rank 1's clock ever says that it is time to validate: after the second batch."""
    validations = []

    class Clock(Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_rank == 1 and trainer.global_step == 2:
                trainer._last_val_time -= 3600

        def on_validation_end(self, trainer, _):
            validations.append(trainer.global_step)

    if LIGHTNING < (2, 6):
        return None
    options = {"val_check_interval": {"hours": 1}, "callbacks": [Clock(), *callbacks]}
    fit(module, share(0, 3), share(0, 1), strategy=strategy, **options)
    return validations


def thawed(strategy, frozen_before_fit):
    class Thaw(Callback):
        def on_train_epoch_start(self, trainer, module):
            module.generator[0].requires_grad_(trainer.current_epoch > 0)

    module = Toy()
    module.generator[0].requires_grad_(not frozen_before_fit)
    try:
        fit(module, share(dist.get_rank(), 1), strategy=strategy, max_epochs=2, callbacks=Thaw())
    except RuntimeError as error:
        return str(error)
    return weights(module)


def an_empty_rank():
    try:
        fit(Toy(), Stream(batches([2] * 2 * dist.get_rank())), strategy="ddp")
    except RuntimeError as error:
        return str(error)


def all_cases():
    results = {}
    for name, make in STRATEGIES.items():
        for case in itertools.product([False, True], [1, 2]):
            results["sizes", name, *case] = unequal_sizes(make(), *case)
        if dist.get_world_size() == 2:
            results |= {
                ("uneven", name, kind): uneven(make(), kind) for kind in ("sized", "stream", "limited")
            }
            for case in (nan_on_one_rank, with_batch_norm, with_own_loss_names, another_module, two_judges):
                results[case.__name__, name] = case(make())
            results["inference", name] = after_inference_mode(make)
            results["clock", name] = by_the_clock(make(), Toy())
            results["thawed", name] = thawed(make(), frozen_before_fit=True)
    if dist.get_world_size() == 2:
        results["clock", "callback"] = by_the_clock("ddp", Regressor(), SVSValidation())
        results["clock", "both"] = by_the_clock(GANDDPStrategy(), Toy(), SVSValidation())
        results["thawed", "remedy"] = thawed(GANDDPStrategy(find_unused_parameters=True), False)
        for option in BUFFER_OPTIONS:
            results["own buffers", option] = with_batch_norm(GANDDPStrategy(**{option: False}))
        results["bytes", "stock"] = bytes_sent("ddp_find_unused_parameters_true", 1)
        results |= {("bytes", accumulate): bytes_sent(GANDDPStrategy(), accumulate) for accumulate in (1, 3)}
        results["spare"] = with_a_spare_parameter(find_unused_parameters=True), with_a_spare_parameter()
    return results


@functools.cache
def on_ranks(world_size):
    return run_ranks(all_cases, world_size)


def results(*key, world_size=2):
    return [rank[key if len(key) > 1 else key[0]] for rank in on_ranks(world_size)]


@each_strategy
@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.parametrize("generator_first", [False, True])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_ranks_with_unequal_batch_sizes_equal_one_process(strategy, world_size, generator_first, accumulate):
    data, options = joined(world_size, accumulate=accumulate), OPTIONS | {"generator_first": generator_first}
    fit(Toy(**options), data, callbacks=(history := History()))
    for trained, average, last_validated, rows in results(
        "sizes", strategy, generator_first, accumulate, world_size=world_size
    ):
        assert_close(trained, plain_loop(data, **options))
        assert_close(average, plain_loop(data, ema_decay=0.6, **options))
        assert_close(last_validated, torch.func.functional_call(networks()[0], average, share(0, 1)[0]["x"]))
        training = {key: value for key, value in rows[-1].items() if key.startswith("train/")}
        assert training == pytest.approx(history.rows[-1], rel=1e-5)


@each_strategy
def test_all_ranks_make_the_same_skips(strategy):
    data = joined(2)
    skip = {
        index
        for index, step in enumerate([0, 1, 3, 4])
        if Toy(skip_discriminator_prob=0.5)._gan_options.skips_discriminator(step)
    }
    assert 0 < len(skip) < 4
    expected = plain_loop(data[:2] + data[3:], SGD, skip=skip, grad_norm_type=float("inf"), max_grad_norm=0.5)
    for trained, skipped in results("nan_on_one_rank", strategy):
        assert_close(trained, expected)
        assert skipped == [0, 0, 1, 1, 1]


@each_strategy
@pytest.mark.parametrize("kind", ["sized", "stream", "limited"])
def test_ranks_with_unequal_numbers_of_batches_stop_together(strategy, kind):
    steps = joined(2)[:3]
    epoch = steps if kind == "limited" else [join(steps[:2]), steps[2]]
    for trained, validations, scheduler_steps in results("uneven", strategy, kind):
        assert_close(trained, plain_loop(epoch * 2, SGD))
        assert validations == ([3, 6] if kind == "limited" else [2, 4])
        assert scheduler_steps == 2


def test_a_rank_with_no_batch_is_an_error_and_not_a_hang():
    assert "empty on another rank" in run_ranks(an_empty_rank, 2, timeout=30)[1]


@each_strategy
def test_buffers_are_equal_after_every_batch(strategy):
    first, second = results("with_batch_norm", strategy)
    assert_close(first, second, 0)
    assert not torch.equal(first[0]["generator.2.running_mean"], first[1]["generator.2.running_mean"])


@pytest.mark.parametrize("option", BUFFER_OPTIONS)
def test_ranks_keep_their_own_buffers_if_ddp_is_told_so(option):
    first, second = (seen[-1]["generator.2.running_mean"] for seen in results("own buffers", option))
    assert not torch.equal(first, second)


@pytest.mark.parametrize("strategy", [*STRATEGIES, "callback", "both"])
@pytest.mark.skipif(LIGHTNING < (2, 6), reason="an interval of time needs Lightning 2.6")
def test_ranks_validate_together_when_their_clocks_differ(strategy):
    assert results("clock", strategy) == [[2], [2]]


def test_a_parameter_that_ddp_found_frozen_cannot_let_the_ranks_drift_apart():
    for message in results("thawed", "auto") + results("thawed", "gan_ddp"):
        assert "generator.0.weight was frozen" in message
    for trained in results("thawed", "remedy"):
        assert_close(trained, results("thawed", "fsdp2")[0])


@each_strategy
def test_ranks_may_return_different_losses_in_different_orders(strategy):
    assert results("with_own_loss_names", strategy) == [([10, 10], [11, 11])] * 2


@pytest.mark.parametrize(("strategy", "count"), [("gan_ddp", 3), ("fsdp2", 3)])
def test_any_other_module_trains_too(strategy, count):
    data = [join(pair) for pair in zip(batches([2] * 4, 0), batches([2] * 4, 1), strict=True)][:count]
    fit(expected := Regressor(), data, gradient_clip_val=0.5, max_epochs=2)
    assert_close(results("another_module", strategy), [weights(expected)] * 2)


@each_strategy
def test_a_discriminator_may_be_a_list_of_judges(strategy):
    fit(expected := TwoJudges(), joined(2))
    assert_close(results("two_judges", strategy), [weights(expected)] * 2)


@each_strategy
def test_training_can_follow_validation_in_inference_mode(strategy):
    expected = plain_loop(joined(2)[:1] * 2, functools.partial(SGD, momentum=0))  # each fit starts afresh
    assert_close(results("inference", strategy), [expected] * 2)


def test_each_gradient_crosses_the_wire_once_an_update():
    once = sum(parameter.nbytes for parameter in Toy().parameters())
    assert results("bytes", "stock") == [6 * 2 * once] * 2
    assert results("bytes", 1) == [6 * once] * 2
    assert results("bytes", 3) == [2 * once] * 2


def test_a_parameter_that_no_loss_reaches_needs_find_unused_parameters():
    for trained, message in results("spare"):
        assert_close(trained, plain_loop(joined(2), SGD))
        assert "GANDDPStrategy(find_unused_parameters=True)" in message


def refusals():
    loose, tied, messages = Regressor(), Regressor(), []
    loose.gain = torch.nn.Parameter(torch.ones(1))
    tied.rest.second[1][0].bias = tied.first[0].bias
    for module, strategy in [
        (Toy(), DDPStrategy(static_graph=True)),
        (Toy(), ModelParallelStrategy()),
        (Toy(), GANDDPStrategy(ddp_comm_state=object())),
        (loose, FSDP2Strategy()),
        (tied, FSDP2Strategy()),
    ]:
        with pytest.raises(ValueError) as caught:
            fit(module, share(0), strategy=strategy)
        messages.append(str(caught.value))
    return messages


def test_what_cannot_work_is_refused_by_name():
    causes = [
        "static_graph",
        "ModelParallelStrategy",
        "ddp_comm_state",
        "cannot train gain",
        "cannot shard first.0.bias",
    ]
    for cause, message in zip(causes, run_ranks(refusals, 2)[0], strict=True):
        assert cause in message
    with pytest.raises(TypeError, match="wrap must list classes"):
        FSDP2Strategy(wrap=["Block"])
