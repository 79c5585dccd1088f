import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from torch import nn

from lightning_vocal import VarianceMonitor
from tests.gan.toys import History, Toy, batches, fit
from tests.ranks import run_ranks


def spread(rows):
    return pytest.approx((rows.double().var(0) + 1e-6).sqrt().mean().item(), rel=1e-5)


class Probe(LightningModule):
    """`probe` gives out a copy of its input, which the next layer then overwrites."""

    def __init__(self):
        super().__init__()
        self.probe, self.head = nn.Identity(), nn.Linear(1, 1)

    def training_step(self, batch):
        if len(batch["x"]):
            self.probe((None, batch["x"].clone()))[1].relu_()
        return self.head(torch.ones(1)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def test_it_logs_every_nth_step_and_leaves_no_hook():
    data, history, module = batches([5] * 4), History(), Probe()
    fit(module, data, callbacks=[VarianceMonitor(["probe"], every_n_steps=2), history])
    assert history["variance/probe"] == [None, *[spread(data[1]["x"])] * 2, spread(data[3]["x"])]
    assert not module.probe._forward_hooks


def test_features_may_be_channels():
    x, history = torch.randn(2, 3, 10) * torch.tensor([1, 2, 9])[:, None], History()
    fit(Probe(), [{"x": x}], callbacks=[VarianceMonitor("probe", every_n_steps=1, feature_dim=1), history])
    assert history["variance/probe"] == [spread(x.transpose(1, 2).reshape(20, 3))]


def test_a_collapsed_run_stops_but_not_before_after_steps():
    monitor = VarianceMonitor(["probe"], min_value=0.1, after_steps=5, every_n_steps=2)
    with pytest.warns(UserWarning, match="step 6: the output of 'probe' has collapsed"):
        assert fit(Probe(), [{"x": torch.ones(4, 3)}] * 9, callbacks=monitor).global_step == 6
    assert fit(Probe(), batches([8] * 9), callbacks=monitor).global_step == 9


def test_it_follows_a_gans_updates_under_accumulation():
    history, monitor = History(), VarianceMonitor(["generator.1"], every_n_steps=2)
    fit(Toy(accumulate_batches=2), batches([4] * 5), callbacks=[monitor, history])
    assert [value is not None for value in history["variance/generator.1"]] == [False] * 3 + [True] * 2


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"no submodule 'prob'.*\['probe', 'head'\]"):
        fit(Probe(), batches([2]), callbacks=VarianceMonitor(["prob"]))
    with pytest.raises(ValueError, match="needs 'head' to give a float tensor of rows"):
        fit(Probe(), batches([2]), callbacks=VarianceMonitor(["head"], every_n_steps=1))
    with pytest.raises(ValueError, match="every_n_steps"):
        VarianceMonitor(["probe"], every_n_steps=0)
    with pytest.raises(ValueError, match="at least one"):
        VarianceMonitor([])


def on_two_ranks():
    rank, history = dist.get_rank(), History()
    data = [*batches([2 + rank, 4 * rank], rank), *[{"x": torch.ones(2, 4)}] * 3]
    monitor = VarianceMonitor(["probe"], min_value=0.1, every_n_steps=1)
    return fit(Probe(), data, callbacks=[monitor, history], strategy="ddp").global_step, history[
        "variance/probe"
    ]


def test_ranks_join_their_rows_even_if_one_has_none_and_stop_together():
    (first,), (second, alone) = batches([2], 0), batches([3, 4], 1)
    expected = [spread(torch.cat([first["x"], second["x"]])), spread(alone["x"]), pytest.approx(1e-3)]
    assert run_ranks(on_two_ranks, 2) == [(3, expected)] * 2
