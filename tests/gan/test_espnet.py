import copy
import inspect
import itertools
from functools import partial

import pytest
import torch
import torch.distributed as dist

from lightning_vocal import ESPnetGANModule, FSDP2Strategy, GANDDPStrategy
from lightning_vocal.checkpoints import generator_state
from tests.gan.espnet_toys import Model, adapt, espnet_batches, espnet_epoch
from tests.gan.test_precision import mixed
from tests.gan.toys import ADAM, History, Loader, assert_close, fit, join, weights
from tests.ranks import run_ranks

SIZES = [3, 2, 5, 4, 2, 3]
both = [False, True]


def against_espnet(generator_first, cache, clip, strategy="auto"):
    """Return our weights and ESPnet's. With `clip`, ESPnet's clipping is at work in every turn."""
    from espnet2.schedulers.warmup_lr import WarmupLR

    rank = dist.get_rank() if dist.is_initialized() else 0
    last_rank = not dist.is_initialized() or rank == 1
    data = espnet_batches([size + rank for size in SIZES], rank, nan_at=2 if last_rank else None)
    scheduler, clip = partial(WarmupLR, warmup_steps=3), 0.2 if clip else None
    theirs = espnet_epoch(Model(cache), data, ADAM, scheduler, generator_first, clip or 1e9)
    module = adapt(
        Model(cache),
        ADAM,
        generator_first=generator_first,
        generator_scheduler=scheduler,
        discriminator_scheduler=scheduler,
        scheduler_interval="step",
        max_grad_norm=clip,
        clip_whole_model=bool(clip),
    )
    fit(module, data, strategy=strategy)
    assert module.model.svs.forwards == len(data) * (1 if cache else 2)
    return weights(module.model), theirs.weights


@pytest.mark.parametrize(("generator_first", "cache", "clip"), list(itertools.product(both, repeat=3)))
def test_weights_are_those_of_espnets_trainer(generator_first, cache, clip):
    assert_close(*against_espnet(generator_first, cache, clip))


def on_two_ranks():
    strategies = {"ddp": lambda: "ddp", "gan_ddp": GANDDPStrategy, "fsdp2": FSDP2Strategy}
    cases = itertools.product(strategies, both, both, both)
    return {(name, *case): against_espnet(*case, strategies[name]()) for name, *case in cases}


def test_weights_are_those_of_espnets_trainer_on_two_ranks():
    for results in run_ranks(on_two_ranks, 2):
        assert_close({case: pair[0] for case, pair in results.items()}, {c: p[1] for c, p in results.items()})


def test_clipping_each_network_by_itself_is_another_thing():
    data = espnet_batches(SIZES)
    fit(module := adapt(Model(), max_grad_norm=0.2), data)
    with pytest.raises(AssertionError):
        assert_close(weights(module.model), espnet_epoch(Model(), data, grad_clip=0.2).weights, 1e-3)


def test_whole_model_clipping_unscales_what_leaked():
    data = espnet_batches(SIZES)
    fit(module := adapt(Model(), max_grad_norm=0.2, clip_whole_model=True), data, **mixed("cpu"))
    assert_close(weights(module.model), espnet_epoch(Model(), data, grad_clip=0.2).weights, 3e-4)


@pytest.mark.parametrize(("generator_first", "cache"), list(itertools.product(both, both)))
def test_accumulation_equals_espnet_on_the_joined_batches(generator_first, cache):
    data = espnet_batches(SIZES)
    joined = [([], join([inputs for _, inputs in data[i : i + 3]])) for i in (0, 3)]
    fit(module := adapt(Model(cache), generator_first=generator_first, accumulate_batches=3), data)
    expected = espnet_epoch(Model(cache), joined, generator_first=generator_first).weights
    assert_close(weights(module.model), expected)


@pytest.mark.parametrize("generator_first", both)
def test_a_skipped_turn_leaves_no_stale_cache(generator_first):
    options = {
        "generator_first": generator_first,
        "discriminator_start_step": 1,
        "skip_discriminator_prob": 0.5,
    }
    data, module = espnet_batches(SIZES), adapt(Model(), **options)
    fit(module, data, data[:1], val_check_interval=2)
    assert module.model.svs.forwards == len(data) + 2 * 3  # without a cache in the three validations
    assert module.model.svs._cache is None


def test_stats_are_logged_and_validated_with_the_models_weight():
    data, module, history = espnet_batches([2], rank=1), adapt(Model()), History()
    outputs = module.eval().validation_step(data[0], 0)
    fit(module.train(), data, callbacks=history)
    names = ["generator/l1", "generator/adversarial", "discriminator/real", "discriminator/fake"]
    names += ["generator/total", "discriminator/total"]
    assert {key: value for key, value in outputs.items() if "weight" in key} == {
        f"weight/{n}": 6 for n in names
    }
    assert history["discriminator/real"] == [pytest.approx(outputs["loss/discriminator/real"].item())]
    assert history["generator/l1"] == [pytest.approx(outputs["loss/generator/l1"].item())]
    assert history["generator/absent"] == [None]


@pytest.mark.parametrize("optim_idx", [torch.tensor, lambda index: torch.tensor([index, index])])
def test_optim_idx_may_be_a_tensor(optim_idx):
    modules = [adapt(Model(optim_idx=kind)) for kind in (int, optim_idx)]
    for module in modules:
        fit(module, espnet_batches([2]))
    assert_close(*map(weights, modules), 0)


@pytest.mark.parametrize(
    "wrong", [0, 2, None, "1", torch.tensor([0, 1]), torch.tensor([[1]]), torch.tensor([])]
)
def test_a_wrong_optim_idx_is_explained(wrong):
    with pytest.raises(ValueError, match="discriminator's turn, optim_idx must be 1"):
        fit(adapt(Model(optim_idx=lambda _: wrong)), espnet_batches([2]))


def test_what_is_not_espnets_is_explained(monkeypatch):
    with pytest.raises(ValueError, match="No module in Linear has a `generator`"):
        ESPnetGANModule(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="weights its own losses"):
        adapt(Model(), loss_weights={"l1": 2})
    with pytest.raises(TypeError, match="An ESPnet batch is a dict"):
        fit(adapt(Model()), [torch.ones(2)])
    monkeypatch.setattr(Model, "forward", lambda *_, **__: (1, {}, 1))
    with pytest.raises(TypeError, match="must return a dict with loss"):
        fit(adapt(Model()), espnet_batches([2]))


def test_espnets_checkpoints_load(tmp_path):
    theirs = espnet_epoch(Model(), espnet_batches(SIZES), ADAM)
    torch.save(theirs.checkpoint, tmp_path / "checkpoint.pth")
    torch.save(theirs.checkpoint["model"], tmp_path / "1epoch.pth")
    for name in ("checkpoint.pth", "1epoch.pth"):
        (module := adapt(Model())).load_espnet_weights(tmp_path / name)
        assert_close(weights(module), {f"model.{key}": value for key, value in theirs.weights.items()}, 0)


@pytest.mark.parametrize("content", ["object", "text", "empty", "tensor", "other model"])
def test_a_file_that_is_not_such_a_checkpoint_is_named_and_changes_nothing(tmp_path, content):
    path, module = tmp_path / "bad.pth", adapt(Model())
    other = {key: value + 1 for key, value in list(Model().state_dict().items())[1:]}
    if content in ("text", "empty"):
        path.write_text("hello" * (content == "text"))
    else:
        torch.save(
            {"object": {"model": Loader([])}, "tensor": torch.ones(2), "other model": other}[content], path
        )
    with pytest.raises(ValueError, match=r"bad\.pth"):
        module.load_espnet_weights(path)
    assert_close(weights(module.model), weights(Model()), 0)


def test_a_copy_trains_by_itself_and_its_generator_is_read_from_its_checkpoint(tmp_path):
    original = adapt(Model(), ema_decay=0.5)
    fit(module := copy.deepcopy(original), espnet_batches(SIZES)).save_checkpoint(path := tmp_path / "a.ckpt")
    with module.ema_weights():
        assert_close(
            generator_state(torch.load(path, weights_only=True)), weights(module.model.svs.generator), 0
        )
    assert_close(weights(original.model), weights(Model()), 0)


def small_visinger():
    from espnet2.gan_svs.espnet_model import ESPnetGANSVSModel
    from espnet2.gan_svs.vits.vits import VITS
    from espnet2.svs.feats_extract.score_feats_extract import SyllableScoreFeats
    from espnet2.tts.feats_extract.linear_spectrogram import LinearSpectrogram

    sizes = {name: copy.deepcopy(p.default) for name, p in inspect.signature(VITS).parameters.items()}
    generator = sizes["generator_params"] | {
        "hidden_channels": 8, "segment_size": 8, "text_encoder_blocks": 1, "decoder_channels": 16,
        "decoder_upsample_scales": [4, 4], "decoder_upsample_kernel_sizes": [8, 8],
        "decoder_resblock_kernel_sizes": [3], "decoder_resblock_dilations": [[1]],
        "posterior_encoder_layers": 2, "flow_flows": 1, "flow_layers": 2, "fs": 8000, "hop_length": 16,
    }  # fmt: skip
    discriminator = sizes["discriminator_params"]["hifigan_multi_scale_multi_period_discriminator"]
    discriminator["periods"] = [2]
    for kind in ("scale", "period"):
        discriminator[f"{kind}_discriminator_params"] |= {"channels": 16, "max_downsample_channels": 16}
    mel = sizes["mel_loss_params"] | {"fs": 8000, "n_fft": 64, "hop_length": 16, "n_mels": 9}
    torch.manual_seed(0)
    svs = VITS(
        10, 33, 8000, generator_params=generator, discriminator_params=discriminator,
        mel_loss_params=mel,
    )  # fmt: skip
    parts = dict.fromkeys(inspect.signature(ESPnetGANSVSModel).parameters)
    parts |= {
        "feats_extract": LinearSpectrogram(64, hop_length=16),
        "score_feats_extract": SyllableScoreFeats(),
    }
    parts["pitch_extract"] = parts[
        "feats_extract"
    ]  # never called, but without one a batch's pitch is dropped
    return ESPnetGANSVSModel(**parts | {"svs": svs})


def scores_and_singing(count):
    def lengths(length):
        return torch.full((2,), length)

    for _ in range(count):
        inputs = {"singing": 0.1 * torch.randn(2, 16 * 19), "pitch": 5 + torch.rand(2, 20, 1)}
        inputs |= {name: torch.randint(1, 10, (2, 4)) for name in ("text", "label", "midi")}
        inputs |= {f"duration_{kind}": torch.full((2, 4), 5) for kind in ("phn", "ruled_phn", "syb")}
        inputs |= {f"{name}_lengths": lengths(value.shape[1]) for name, value in inputs.items()}
        yield ["a", "b"], inputs | {"slur": torch.zeros(2, 4, dtype=torch.long)}


def test_espnets_own_visinger_trains_unchanged_and_to_the_same_weights():
    data, history = list(scores_and_singing(3)), History()
    theirs = espnet_epoch(small_visinger(), copy.deepcopy(data), ADAM, grad_clip=5.0)
    module = adapt(small_visinger(), ADAM, max_grad_norm=5.0, clip_whole_model=True)
    before = weights(module.model)
    fit(module, data, data[:1], val_check_interval=1, callbacks=history)
    assert_close(weights(module.model), theirs.weights)
    assert history["generator/skipped_steps"] == history["discriminator/skipped_steps"] == [0, 0, 0]
    assert history["generator/generator_mel_loss"][0] > 0
    assert sum(not torch.equal(before[key], theirs.weights[key]) for key in before) > 0.8 * len(before)
