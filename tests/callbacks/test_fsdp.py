"""Each of FSDP2's traps, shown without the callbacks and then avoided with them."""

import contextlib
from unittest import mock

import pytest
import torch
from lightning.pytorch import Callback
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import fully_shard

from lightning_vocal import FSDP2Strategy, FSDPReshard, SVSValidation
from lightning_vocal.compat import reshard, unsharded
from tests.callbacks import toys
from tests.callbacks.toys import Level, Network, SelfSharding, Toy, is_sharded, loader, on_ranks
from tests.ranks import run_ranks

CALLBACKS = {
    "none": list,
    "reshard": lambda: [FSDPReshard()],
    "validation": lambda: [SVSValidation()],
    "reshard_first": lambda: [FSDPReshard(), SVSValidation()],
    "reshard_last": lambda: [SVSValidation(), FSDPReshard()],
}


def sharded_network(**options):
    torch.manual_seed(0)
    network = Network()
    for module in (*network.blocks, network):
        fully_shard(module, **options)
    return network


def forwards_on_record(network):
    return len(network._get_fsdp_state()._comm_ctx.post_forward_order)


def step(network):
    """Whether a training step reaches every parameter."""
    network.train().zero_grad()
    network(torch.randn(3, 4)).sum().backward()
    return is_sharded(network) and all(parameter.grad is not None for parameter in network.parameters())


def after(stage, callbacks, **validation):
    module = SelfSharding(faults={2: ZeroDivisionError})
    callbacks = [SVSValidation(**validation)] if validation else CALLBACKS[callbacks]()
    trainer = toys.trainer(*callbacks, **on_ranks("fully_shard")[1])
    with pytest.raises(Exception, match="it broke") if validation else contextlib.nullcontext():
        getattr(trainer, stage)(module, loader(4))
    network = module.network
    state = {"sharded": is_sharded(network), "on_record": forwards_on_record(network)}

    with torch.no_grad():
        for parameter in network.parameters():
            parameter.zero_()
    try:
        get_optimizer_state_dict(network, torch.optim.SGD(network.parameters(), 0.0))
    except Exception:
        state["optimizer"] = False
    else:
        state["optimizer"] = True
    reshard(network)
    with torch.no_grad():
        state["edit_kept"] = not network.eval()(torch.ones(1, 4)).any()
    return state | {"trains": step(network)}


def all_gathers_in_a_step(network):
    import torch.distributed.fsdp._fully_shard._fsdp_param_group as groups

    with mock.patch.object(groups, "foreach_all_gather", wraps=groups.foreach_all_gather) as gather:
        step(network)
    return gather.call_count


def sampling_alone():
    """Rank 0 generates and rank 1 idles, before any forward, between two halves of an accumulation."""
    network, untouched = (
        sharded_network(reshard_after_forward=True),
        sharded_network(reshard_after_forward=True),
    )
    for each in (network, untouched):
        each.set_requires_gradient_sync(False)
    for sync in (False, True):
        with torch.no_grad(), unsharded(network):
            if torch.distributed.get_rank() == 0:
                network.eval().generate(torch.ones(1, 4), steps=5)
        for each in (network, untouched):
            torch.manual_seed(1)
            each.set_requires_gradient_sync(sync)
            each.train()(torch.randn(3, 4)).sum().backward()
    pairs = zip(network.parameters(), untouched.parameters(), strict=True)
    same = all(torch.equal(a.grad.to_local(), b.grad.to_local()) for a, b in pairs)
    return same, all_gathers_in_a_step(network), all_gathers_in_a_step(untouched)


def public_reshard_only():
    network = sharded_network()
    with torch.no_grad():
        network.eval().generate(network(torch.ones(1, 4)), steps=2)
    for module in (*network.blocks, network):
        module.reshard()
    return forwards_on_record(network)


def prefetched():
    network = sharded_network()
    network.blocks[0].set_modules_to_forward_prefetch([network.blocks[1]])
    with torch.no_grad():
        network.eval()(torch.ones(1, 4))
        network.blocks[0](torch.ones(1, 8))  # leaves the next block's all-gather pending
        reshard(network)
        for parameter in network.blocks[1].parameters():
            parameter.zero_()
        return not network.blocks[1](torch.ones(1, 8)).any()


def two_rank_cases():
    found = {(stage, name): after(stage, name) for stage in ("validate", "test") for name in CALLBACKS}
    found |= {("predict", name): after("predict", name) for name in ("none", "reshard")}
    found["raise"] = after("validate", None, on_error="raise", audio_batch_size=4)
    return found | {"alone": sampling_alone(), "public": public_reshard_only(), "prefetched": prefetched()}


@pytest.fixture(scope="module")
def ranks():
    return run_ranks(two_rank_cases, 2)


CLEAN = {"sharded": True, "on_record": 0, "optimizer": True, "edit_kept": True, "trains": True}


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_without_the_callback_the_root_stays_whole_and_an_edit_is_lost(ranks, stage):
    for found in ranks:
        state = found[stage, "none"]
        assert not state["sharded"] and not state["edit_kept"] and state["on_record"] > 0


@pytest.mark.parametrize("stage", ["validate", "test"])
@pytest.mark.parametrize("callbacks", [name for name in CALLBACKS if name != "none"])
def test_evaluation_leaves_the_model_ready_to_train(ranks, stage, callbacks):
    assert [found[stage, callbacks] for found in ranks] == [CLEAN, CLEAN]


@pytest.mark.parametrize("case", [("predict", "reshard"), "raise"])
def test_so_do_predict_and_an_exception_in_synthesize(ranks, case):
    assert [found[case] for found in ranks] == [CLEAN, CLEAN]


def test_the_public_reshard_leaves_forwards_on_record(ranks):
    assert ranks[0]["public"] > 0


def test_one_rank_samples_alone_and_training_keeps_its_gradients_and_settings(ranks):
    for found in ranks:
        same_gradients, all_gathers, expected = found["alone"]
        assert same_gradients
        assert all_gathers == expected == 6


def test_a_pending_prefetch_hands_over_no_stale_weights(ranks):
    assert all(found["prefetched"] for found in ranks)


class SeesInferenceMode(Callback):
    def on_validation_batch_start(self, trainer, *_):
        assert torch.is_inference_mode_enabled() or trainer.state.fn == "fit"


def first_forward_in_inference_mode():
    """Lightning avoids inference mode on Gloo, so it is told that there is no process group."""
    found = {}
    with mock.patch("lightning.pytorch.loops.utilities._distributed_is_initialized", return_value=False):
        for name, callbacks in CALLBACKS.items():
            module = SelfSharding()
            trainer = toys.trainer(SeesInferenceMode(), *callbacks(), **on_ranks("fully_shard")[1])
            try:
                trainer.validate(module, loader(4))
                found[name] = step(module.network), toys.logged(trainer).get("val/audio/failed", 0)
            except RuntimeError as error:
                found[name] = str(error)
    return found


def test_a_first_forward_under_inference_mode_does_not_break_training():
    (found,) = run_ranks(first_forward_in_inference_mode, 1)
    assert "nference" in found.pop("none")
    assert found == dict.fromkeys(found, (True, 0))


def test_without_fsdp2_the_callback_changes_nothing():
    states = []
    for callbacks in ([], [FSDPReshard()]):
        module = Toy()
        toys.random.seed(0), toys.np.random.seed(0)
        toys.trainer(*callbacks).fit(module, loader(4), loader(4))
        states.append(toys.local_state(module))
    assert states[0] == states[1]


def on_nccl():
    torch.distributed.destroy_process_group()  # Gloo's; the strategy starts NCCL's
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    found = {}
    for validating in (True, False):
        module = Toy(faults={3: torch.OutOfMemoryError})
        torch.cuda.manual_seed(0), toys.random.seed(0), toys.np.random.seed(0)
        callbacks = [SeesInferenceMode(), SVSValidation(metrics=[Level()], decoder=torch.nn.PReLU)]
        trainer = toys.trainer(
            *callbacks,
            accelerator="cuda",
            devices=1,
            strategy=FSDP2Strategy(wrap=[toys.Block]),
            val_check_interval=2,
            limit_val_batches=1.0 * validating,
        )
        if validating:
            found["values"] = trainer.validate(module, loader(5), verbose=False)[0]
            found["sharded"] = is_sharded(module)
        trainer.fit(module, loader(8), loader(5))
        found[validating] = toys.local_state(module)
        found["trains"] = found.get("trains", True) and trainer.global_step == 8
    return found


@pytest.mark.gpu
def test_validate_fit_sample_and_the_next_step_on_nccl():
    (found,) = run_ranks(on_nccl, 1)
    expected = toys.exact_losses(toys.items(5))["tokens"]
    assert found["values"]["val/loss/tokens"] == pytest.approx(expected, rel=0, abs=1e-9)
    assert (found["values"]["val/audio/clips"], found["values"]["val/audio/failed"]) == (4, 1)
    assert found["sharded"] and found["trains"]
    assert found[True] == found[False]
