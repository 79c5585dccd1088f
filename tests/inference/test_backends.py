"""`backend="auto"`, with the CPU posing as a GPU: PyTorch does the kernels' work, and times are scripted."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from lightning_vocal.inference import Embedder, Segmenter, backends
from lightning_vocal.inference.backends import milliseconds, remembered_path, why_not_triton, winner
from lightning_vocal.inference.model import Model

CPU = torch.device("cpu")
SPLIT = "triton, standard LSTM"

pytestmark = pytest.mark.filterwarnings("error:.*not its Triton kernels")


@pytest.fixture
def card(monkeypatch):
    """`times` are each path's milliseconds; `spoil` is applied to every kernel's result."""
    card = SimpleNamespace(times={"torch": 2, SPLIT: 3, "triton": 1}, timed=[], launches=0, spoil=lambda x: x)
    run = Model._op

    def op(model, op, *args, **options):
        def kernel(*args, new, tf32, **options):
            card.launches += 1
            return card.spoil(op.reference(*args, **options))

        return run(model, op._replace(kernel=kernel), *args, **options)

    def scripted(call, device):
        card.timed.append((call.func._path, len(call.args[0])))
        call()
        return card.times[call.func._path]

    monkeypatch.setattr(Model, "_op", op)
    monkeypatch.setattr("lightning_vocal.inference.model.milliseconds", scripted)
    monkeypatch.setattr("lightning_vocal.inference.model.why_not_triton", lambda device: None)
    monkeypatch.setattr("lightning_vocal.inference.model._require_triton", lambda device, math: None)
    monkeypatch.setattr(Segmenter, "_TIMED_SHAPE", (2, 2000))
    monkeypatch.setattr(Embedder, "_TIMED_SHAPE", (2, 8, 80))
    return card


def stored():
    return [json.loads(file.read_text()) for file in Path(".cache/backends").glob("*.json")]


@pytest.mark.parametrize("fastest", ["torch", SPLIT, "triton"])
def test_the_winner_is_timed_once_and_remembered(card, seeded_segmenter, fastest):
    card.times[fastest] = 0.5
    first = Segmenter.from_pretrained(seeded_segmenter)
    assert sorted(card.timed) == [(path, batch) for path in sorted(card.times) for batch in (1, 2)]
    card.times, card.launches = None, 0
    for model in (first, Segmenter.from_pretrained(seeded_segmenter)):
        assert (model.backend, model._persistent) == (fastest.partition(",")[0], fastest == "triton")
    assert bool(card.launches) == (fastest != "torch")  # where PyTorch won, nothing is compiled again
    assert [record["choice"] for record in stored()] == [fastest]


def test_other_settings_models_and_versions_are_timed_anew(
    card, seeded_segmenter, seeded_embedder, monkeypatch
):
    card.times["triton"] = 4
    for options in [{}, {"math": "tf32"}, {"cuda_graph": False}, {"lstm": "standard"}]:
        Segmenter.from_pretrained(seeded_segmenter, **options)
    Embedder.from_pretrained(seeded_embedder)
    monkeypatch.setattr("triton.__version__", "99.0")
    Segmenter.from_pretrained(seeded_segmenter)
    assert len(stored()) == 6


def test_a_kernel_asked_for_by_name_is_not_timed(card, seeded_segmenter):
    assert Segmenter.from_pretrained(seeded_segmenter, lstm="persistent")._persistent and not card.timed


def no_compiler(result):
    raise RuntimeError("no C compiler")


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [(no_compiler, "no C compiler"), (torch.neg, "differ from"), (lambda x: x * torch.nan, "differ from")],
)
def test_fast_kernels_that_fail_are_dropped_with_the_reason(card, seeded_embedder, spoil, reason):
    card.spoil, fbank = spoil, torch.randn(1, 8, 80)
    with pytest.warns(UserWarning, match=reason):
        model = Embedder.from_pretrained(seeded_embedder)
    assert torch.equal(model(fbank), Embedder.from_pretrained(seeded_embedder, backend="torch")(fbank))
    card.spoil = lambda x: x  # a failure is not held against a mended machine
    assert Embedder.from_pretrained(seeded_embedder).backend == "triton"


def test_a_choice_that_cannot_be_stored_is_pytorch(card, seeded_segmenter):
    Path(".cache").touch()
    with pytest.warns(UserWarning, match=r"\.cache"):
        assert Segmenter.from_pretrained(seeded_segmenter).backend == "torch"
    assert not card.timed


def test_triton_must_win_at_every_batch_size():
    assert winner({"torch": [10, 2], "triton": [1, 2.1]}) == "torch"
    assert winner({"torch": [10, 2], "triton": [1, 2.1], SPLIT: [9, 2]}) == SPLIT


def test_ranks_that_start_together_agree():
    answers = [{"torch": [1], "triton": [2]}] * 3 + [{"torch": [2], "triton": [1]}]

    def measure():
        time.sleep(0.1)
        return answers.pop()

    with ThreadPoolExecutor(4) as ranks:
        assert set(ranks.map(lambda _: remembered_path({}, CPU, measure), range(4))) == {"triton"}
    assert len(answers) == 3


@pytest.mark.parametrize("damage", [b"", b"\xff", b"[]", b'{"choice": "x", "milliseconds": {}}'])
def test_a_damaged_record_is_measured_again(damage):
    remembered_path({}, CPU, lambda: {"torch": [1], "triton": [2]})
    next(Path(".cache/backends").glob("*.json")).write_bytes(damage)
    assert remembered_path({}, CPU, lambda: {"torch": [2], "triton": [1]}) == "triton"


def test_the_first_call_which_compiles_is_not_timed(monkeypatch):
    clock = SimpleNamespace(now=0, costs=[0.003, 0.001, 0.002, 60])
    monkeypatch.setattr(backends, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    took = milliseconds(lambda: setattr(clock, "now", clock.now + clock.costs.pop()), CPU, repeats=3)
    assert took == pytest.approx(2)


def test_an_old_card_takes_pytorch_and_compiles_nothing(card, seeded_segmenter, monkeypatch):
    monkeypatch.setattr("lightning_vocal.inference.model.why_not_triton", lambda _: why_not_triton(cuda))
    cuda = torch.device("cuda", 0)
    for capability, backend in [((7, 5), "torch"), ((8, 0), "triton")]:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device, answer=capability: answer)
        assert Segmenter.from_pretrained(seeded_segmenter).backend == backend
        assert bool(card.launches) == bool(stored()) == (backend == "triton")
