from collections import UserDict, namedtuple
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau

from lightning_vocal import Clip, GANModule, SVSValidation
from tests.gan import toys
from tests.gan.toys import (
    SGD,
    History,
    Loader,
    Stream,
    Toy,
    assert_close,
    batches,
    fit,
    join,
    plain_loop,
    weights,
)

both_orders = pytest.mark.parametrize("generator_first", [False, True])
HALVE = partial(ExponentialLR, gamma=0.5)


def poisoned(data, *indices):
    for index in indices:
        data[index]["x"][0, 0] = torch.nan
    return data


@both_orders
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"discriminator_start_step": 3},
        {"max_grad_norm": 0.1, "optimizer": SGD},
        {"max_grad_norm": 0.05, "grad_norm_type": float("inf"), "optimizer": SGD},
    ],
)
def test_max_steps_counts_batches_and_the_weights_are_a_plain_loops(generator_first, options):
    data, module, forwards = batches([4] * 14), Toy(generator_first=generator_first, **options), []
    module.generator.register_forward_hook(lambda *_: forwards.append(1))
    trainer = fit(module, data, max_steps=10)
    assert trainer.global_step == len(forwards) == 10
    assert_close(weights(module), plain_loop(data[:10], generator_first=generator_first, **options))


def test_step_checkpoints_are_saved_after_an_odd_warm_up(tmp_path, recwarn):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4, save_top_k=-1)
    fit(Toy(discriminator_start_step=3), batches([2] * 9), callbacks=saver, enable_checkpointing=True)
    assert sorted(path.name for path in tmp_path.glob("*.ckpt")) == ["step=4.ckpt", "step=8.ckpt"]
    assert not any("pre-optimization" in str(warning.message) for warning in recwarn)


@both_orders
def test_each_turn_gives_gradients_to_its_own_network_alone(generator_first):
    seen = []

    class Watched(Toy):
        def on_after_backward(self):
            seen.append(
                (self.turn, {n.split(".")[0] for n, p in self.named_parameters() if p.grad is not None})
            )

    module = Watched(generator_first=generator_first)
    module.discriminator[0].bias.requires_grad_(False)
    fit(module, batches([3, 3]))
    assert len(seen) == 4
    assert all(networks == {turn} for turn, networks in seen)
    assert [name for name, p in module.named_parameters() if not p.requires_grad] == ["discriminator.0.bias"]


def test_fake_may_be_any_nest():
    Pair = namedtuple("Pair", "audio rate")

    @dataclass(frozen=True)
    class Output:
        parts: dict

    class Nested(Toy):
        def generate(self, batch):
            return Output({"all": [Pair(super().generate(batch), 44100), None]})

        def discriminator_loss(self, batch, fake):
            assert not fake.parts["all"][0].audio.requires_grad
            return super().discriminator_loss(batch, fake.parts["all"][0].audio)

        def generator_loss(self, batch, fake):
            return super().generator_loss(batch, fake.parts["all"][0].audio)

    data, module = batches([3] * 3), Nested()
    fit(module, data)
    assert_close(weights(module), plain_loop(data))


@both_orders
@pytest.mark.parametrize("loader", [Loader, Stream])
def test_accumulation_equals_joined_batches_through_validation_and_a_short_last_group(
    generator_first, loader
):
    data = batches([2, 5, 3, 1, 4, 6, 2, 3])
    options = {"generator_first": generator_first, "max_grad_norm": 1.0, "optimizer": SGD}
    module = Toy(accumulate_batches=3, **options)
    trainer = fit(module, loader(data), batches([2]), max_epochs=2, val_check_interval=2)
    assert trainer.global_step == 6
    assert_close(weights(module), plain_loop([join(data[i : i + 3]) for i in (0, 3, 6)] * 2, **options))


@pytest.mark.parametrize("kind", [UserDict, SimpleNamespace])
def test_fake_may_be_a_user_dict_or_a_namespace(kind):
    def audio(fake):
        return fake["audio"] if kind is UserDict else fake.audio

    class Nested(Toy):
        def generate(self, batch):
            return kind(audio=super().generate(batch))

        def discriminator_loss(self, batch, fake):
            return super().discriminator_loss(batch, audio(fake))

        def generator_loss(self, batch, fake):
            return super().generator_loss(batch, audio(fake))

    fit(module := Nested(), data := batches([2, 3]))
    assert_close(weights(module), plain_loop(data))


@pytest.mark.filterwarnings("error")
def test_the_default_weight_is_the_batch_size_whatever_else_the_batch_holds():
    batch = {"rate": torch.tensor(16000), "name": ["a", "b", "c"], "x": torch.ones(3, 4)}
    assert Toy().batch_weight(batch) == 3
    with pytest.raises(TypeError, match=r"Toy must define batch_weight"):
        Toy().batch_weight(object())


def test_a_batch_of_no_weight_does_not_cost_the_update():
    data = batches([3, 0])  # the second one's losses are means over nothing: NaN
    fit(module := Toy(accumulate_batches=2), data)
    assert_close(weights(module), plain_loop(data[:1]))


def test_a_parameter_outside_both_networks_is_warned_of():
    module = Toy()
    module.features = torch.nn.Linear(1, 1).requires_grad_(False)
    module.singers = torch.nn.Embedding(2, 4)
    with pytest.warns(UserWarning, match=r"^singers\.weight will not be trained"):
        fit(module, batches([2]))


def test_one_device_needs_no_float64():
    """Apple's GPUs have none."""

    class NoFloat64(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            assert getattr(result, "dtype", None) != torch.float64, function
            return result

    with NoFloat64():
        fit(Toy(max_grad_norm=0.1, ema_decay=0.5), batches([2]))


def test_batch_weight_weights_gradients_and_logged_means():
    class Weighted(Toy):
        def batch_weight(self, batch):
            return batch["count"].sum()

    small, large = batches([2, 2])
    data = [small | {"count": torch.tensor([1])}, large | {"count": torch.tensor([3])}]
    module, history, joined = (
        Weighted(SGD, accumulate_batches=2),
        History(),
        join([small, large, large, large]),
    )
    l1 = (module.generator(joined["x"]) - joined["y"]).abs().mean().item()
    fit(module, data, callbacks=history)
    assert_close(weights(module), plain_loop([joined], SGD))
    assert history["generator/l1"][-1] == pytest.approx(l1)


def test_logged_keys_and_their_values():
    norms, history = [], History()

    class Watched(Toy):
        def on_before_optimizer_step(self, optimizer):
            norms.append(
                torch.cat([p.grad.flatten() for p in optimizer.param_groups[0]["params"]]).norm().item()
            )

    fit(Watched(max_grad_norm=0.01), batches([3]), callbacks=history)
    common = ["total", "grad_norm", "lr", "skipped_steps"]
    assert set(history.rows[0]) == {
        *(f"train/generator/{name}" for name in ["l1", "adversarial", *common]),
        *(f"train/discriminator/{name}" for name in ["real", "fake", *common]),
    }
    total = 3 * history["generator/l1"][0] + history["generator/adversarial"][0]
    assert history["generator/total"] == [pytest.approx(total)]
    assert history["discriminator/grad_norm"] + history["generator/grad_norm"] == pytest.approx(norms)
    assert history["generator/lr"] == [pytest.approx(0.01)]


def test_loggers_count_updates_under_accumulation(tmp_path):
    rows = {}

    class Logger(CSVLogger):
        def log_metrics(self, metrics, step):
            rows.setdefault(step, set()).add(metrics["train/generator/l1"])

    history = History()
    module = Toy(accumulate_batches=3)
    fit(module, batches([2] * 12), logger=Logger(tmp_path), log_every_n_steps=2, callbacks=history)
    assert rows == {1: {history["generator/l1"][5]}, 3: {history["generator/l1"][11]}}


def test_timing_gives_each_phase_its_own_time(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("lightning_vocal.gan.update.perf_counter", lambda: clock[0])

    class Slow(Toy):
        def generate(self, batch):
            clock[0] += 1
            return super().generate(batch)

        def on_after_backward(self):
            clock[0] += 10

        def on_before_optimizer_step(self, optimizer):
            clock[0] += 100

    history = History()
    fit(Slow(log_timing=True, generator_first=True), batches([2, 2]), callbacks=history)
    for network, expected in [("generator", [1, 10, 100]), ("discriminator", [0, 10, 100])]:
        assert [history[f"{network}/{x}_seconds"][1] for x in ("forward", "backward", "step")] == expected


@both_orders
def test_a_batch_that_is_not_finite_is_skipped_and_counted(generator_first):
    data, history = poisoned(batches([3] * 5), 2), History()
    module = Toy(generator_first=generator_first)
    assert fit(module, data, callbacks=history).global_step == 5
    assert history["generator/skipped_steps"] == history["discriminator/skipped_steps"] == [0, 0, 1, 1, 1]
    assert_close(weights(module), plain_loop(data[:2] + data[3:], generator_first=generator_first))


def test_a_skipped_batch_leaves_running_statistics_finite():
    module = Toy(norm=True)
    fit(module, poisoned(batches([3] * 3), 1))
    assert all(value.isfinite().all() for value in module.state_dict().values())


def test_an_epoch_with_nothing_finite_stops_the_run():
    class Spoil(Callback):
        def on_train_epoch_end(self, *_):
            poisoned(data, 0, 1)

    data, module = batches([3, 3]), Toy()
    with pytest.raises(RuntimeError, match="no loss and gradient were finite in epoch 1"):
        fit(module, data, max_epochs=5, callbacks=Spoil())
    assert_close(weights(module), plain_loop(batches([3, 3])))


def test_an_epoch_in_which_only_the_generator_fails_warns():
    class Broken(Toy):
        def generator_loss(self, batch, fake):
            return {"l1": fake.mean() * torch.inf}

    with pytest.warns(UserWarning, match="generator's loss or gradient was never finite in epoch 0"):
        fit(Broken(), batches([2]))


def test_the_discriminator_is_skipped_at_about_the_given_rate():
    trained = []

    class Watched(Toy):
        def discriminator_loss(self, batch, fake):
            trained.append(self.global_step)
            return super().discriminator_loss(batch, fake)

    data, module = batches([2] * 100), Watched(SGD, skip_discriminator_prob=0.3)
    assert fit(module, data).global_step == 100
    assert 58 <= len(trained) <= 82
    assert_close(weights(module), plain_loop(data, SGD, skip=set(range(100)) - set(trained)), 1e-5)


def rates(history, network):
    return [None if rate is None else round(0.01 / rate) for rate in history[f"{network}/lr"]]


def test_step_schedulers_follow_their_own_optimizers_steps():
    history, schedulers = History(), {"generator_scheduler": HALVE, "discriminator_scheduler": HALVE}
    module = Toy(scheduler_interval="step", discriminator_start_step=1, **schedulers)
    fit(module, poisoned(batches([2] * 5), 2), callbacks=history)
    assert rates(history, "generator") == [1, 2, 4, 4, 8]
    assert rates(history, "discriminator") == [None, 1, 2, 2, 4]


@pytest.mark.parametrize(("loader", "limit"), [(Loader, None), (Stream, None), (Stream, 10)])
def test_epoch_schedulers_step_once_an_epoch(loader, limit):
    history = History()
    module = Toy(generator_scheduler=HALVE, discriminator_scheduler=HALVE, discriminator_start_step=2)
    fit(module, loader(batches([2, 2])), max_steps=7, limit_train_batches=limit, callbacks=history)
    assert rates(history, "generator") == [1, 1, 2, 2, 4, 4, 8]
    assert rates(history, "discriminator") == [None, None, 1, 1, 2, 2, 4]
    assert module.optimizers()[0].param_groups[0]["lr"] == 0.01 / 8


class Scored(Toy):
    def on_validation_epoch_end(self):
        self.log("score", [3.0, 2.0, 2.5, 1.0, 1.5][self.current_epoch])


PLATEAU = partial(ReduceLROnPlateau, factor=0.5, patience=0)


def test_plateau_waits_for_a_validation_that_gave_its_score():
    class Singing(Toy):
        def synthesize(self, batch):
            return [Clip(torch.ones(8), 8000) for _ in batch["x"]]

    history, module = History(), Singing(generator_scheduler=PLATEAU, scheduler_monitor="val/audio/clips")
    fit(
        module,
        batches([2]),
        batches([2]),
        max_epochs=6,
        callbacks=[history, SVSValidation(audio_every_n_runs=2)],
    )
    assert rates(history, "generator") == [1, 1, 1, 2, 2, 4]


def test_plateau_reads_each_validation_but_the_sanity_check():
    history, module = History(), Scored(generator_scheduler=PLATEAU, scheduler_monitor="score")
    fit(module, batches([2]), batches([2]), max_epochs=5, num_sanity_val_steps=1, callbacks=history)
    assert rates(history, "generator") == [1, 1, 1, 2, 2]


@pytest.mark.parametrize(
    ("monitor", "validation", "message"),
    [
        (None, [2], "needs validation"),
        ("score", None, "needs validation"),
        ("scor", [2], "not logged.*'score'"),
    ],
)
def test_plateau_says_what_it_lacks(monitor, validation, message):
    module = Scored(generator_scheduler=PLATEAU, scheduler_monitor=monitor)
    with pytest.raises(ValueError, match=message):
        fit(module, batches([2]), validation and batches(validation))


@both_orders
def test_validation_step_runs_both_turns_on_one_forward(generator_first):
    module, (batch,), forwards = Toy(generator_first=generator_first), batches([3]), []
    fake = module.generate(batch)
    module.generator.register_forward_hook(lambda *_: forwards.append(1))
    outputs = module.validation_step(batch, 0)
    assert len(forwards) == 1
    assert len(outputs) == 12  # a mean and a weight for four losses and two totals
    for network in ("generator", "discriminator"):
        for name, loss in getattr(module, f"{network}_loss")(batch, fake).items():
            assert outputs[f"loss/{network}/{name}"] == loss
            assert not outputs[f"loss/{network}/{name}"].requires_grad
            assert outputs[f"weight/{network}/{name}"] == 3


def test_validation_does_not_change_what_training_draws():
    validation = torch.utils.data.DataLoader(batches([2]), batch_size=None)
    results = []
    for loader in (None, validation):
        torch.manual_seed(5)
        results.append(Toy(noise=True))
        fit(results[-1], batches([3] * 4), loader, val_check_interval=1)
    assert_close(*map(weights, results), 0)


@pytest.mark.parametrize("in_place", [False, True])
def test_compiled_networks_train_alike_and_compile_only_at_first(in_place):
    graphs, counts = [], []

    class Count(Callback):
        def on_train_batch_end(self, *_):
            counts.append(len(graphs))

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    class Network(torch.nn.Sequential):  # Dynamo skips the frames of torch.nn's own classes
        def forward(self, x):
            for layer in self:
                x = layer(x)
            return x

    torch._dynamo.reset()
    data, module = batches([3] * 4), Toy(ema_decay=0.5)
    for name in ("generator", "discriminator"):
        network = Network(*getattr(module, name))
        if in_place:
            network.compile(backend=backend)
        setattr(module, name, network if in_place else torch.compile(network, backend=backend))
    fit(module, data, callbacks=Count())
    assert counts[0] == counts[-1] > 0
    assert_close({k.replace("_orig_mod.", ""): v for k, v in weights(module).items()}, plain_loop(data))


def test_a_trainer_can_go_on_to_another_module():
    data, trainer = batches([2, 2]), toys.make_trainer()
    trainer.validate(Toy(), Loader(data), verbose=False)
    trainer.fit(module := Toy(), Loader(data))
    assert_close(weights(module), plain_loop(data))


@pytest.mark.parametrize(
    "option",
    [
        {"scheduler_interval": "batch"},
        {"accumulate_batches": 0},
        {"accumulate_batches": 1.5},
        {"max_grad_norm": -1},
        {"grad_norm_type": 0},
        {"ema_decay": 1.0},
        {"skip_discriminator_prob": 1.5},
        {"discriminator_start_step": -1},
        {"loss_weights": {"l1": float("nan")}},
        {"generator_scheduler": "cosine"},
    ],
)
def test_a_bad_option_is_named(option):
    with pytest.raises((ValueError, TypeError), match=f"^{next(iter(option))} must be"):
        Toy(**option)


@pytest.mark.parametrize(
    ("hook", "result", "message"),
    [
        ("generator_loss", torch.ones(()), "generator_loss must return a dict.*not a Tensor"),
        ("generator_loss", {}, "an empty one"),
        ("discriminator_loss", {"real": torch.ones(3)}, r"discriminator_loss.*'real' has shape \(3,\)"),
        ("generator_loss", {"l1": 0.5}, "'l1' has type float"),
        ("generator_loss", {"total": torch.ones(())}, "cannot call a loss 'total'"),
        ("generate", None, "generate must return"),
        ("batch_weight", -1, "batch_weight must return"),
        ("configure_callbacks", [], r"super\(\).configure_callbacks"),
    ],
)
def test_a_hook_that_returns_the_wrong_thing_is_named(hook, result, message):
    module = type("Wrong", (Toy,), {hook: lambda *_: result})()
    with pytest.raises((ValueError, TypeError), match=message):
        fit(module, batches([3]))


@pytest.mark.parametrize(
    ("option", "ours"),
    [({"accumulate_grad_batches": 2}, "accumulate_batches"), ({"gradient_clip_val": 1}, "max_grad_norm")],
)
def test_trainer_options_that_cannot_work_name_ours(option, ours):
    with pytest.raises(ValueError, match=ours):
        fit(Toy(), batches([2]), **option)


def test_checkpoints_by_the_clock_are_saved(tmp_path):
    saver = ModelCheckpoint(tmp_path / "saved", train_time_interval=timedelta(microseconds=1))
    fit(Toy(), batches([2] * 3), callbacks=saver, enable_checkpointing=True)
    assert [path.name for path in tmp_path.glob("saved/*")] == ["epoch=0-step=3.ckpt"]


def test_a_misspelt_loss_weight_is_warned_of_after_the_warm_up():
    module = Toy(loss_weights={"adversarial": 2, "mel": 45}, discriminator_start_step=1)
    with pytest.warns(UserWarning, match=r"loss_weights has \['mel'\]"):
        fit(module, batches([2, 2]))


def test_networks_that_share_parameters_are_refused():
    layer = torch.nn.Linear(2, 2)
    with pytest.raises(ValueError, match="share parameters"):
        GANModule(layer, torch.nn.Sequential(layer))


def test_a_pytorch_lightning_trainer_is_refused(caplog):
    legacy = pytest.importorskip("pytorch_lightning")
    with caplog.at_level("INFO", "lightning.pytorch"), pytest.raises(TypeError):
        legacy.Trainer(accelerator="cpu", logger=False).fit(Toy(), Loader(batches([2])))
    assert "Import the Trainer" in caplog.text
