"""Loaders that can be read only once, or that repeat items: Lhotse's, WebDataset's and hand-written ones."""

import gc
import itertools
import os
import random
import weakref
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule
from torch.utils.data import DataLoader

from lightning_vocal import Clip, FSDP2Strategy, SVSValidation
from tests.callbacks import toys
from tests.callbacks.toys import RATE, validate, warned
from tests.gan.resuming import Counting, Stateful, outcome
from tests.gan.toys import Stream, assert_close, batches, fit
from tests.ranks import run_ranks

LEVELS = {f"take{index:02}": (index + 1) / 32 for index in range(13)}  # each take holds one value
MEAN = np.mean(list(LEVELS.values()))


class Echo(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(1, 1)

    def validation_step(self, batch, batch_idx):
        self.net(torch.ones(1))
        return {"loss/level": batch["audio"][:, 0].double().mean()}

    def synthesize(self, batch):
        return [Clip(audio[:400], RATE) for audio in batch["audio"]]


def lhotse_loader(**options):
    from lhotse import CutSet, Recording
    from lhotse.dataset import DynamicCutSampler, UnsupervisedWaveformDataset

    cuts = CutSet([Recording.from_file(f"{name}.wav").to_cut() for name in LEVELS])
    sampler = DynamicCutSampler(cuts, **options)
    return DataLoader(UnsupervisedWaveformDataset(), sampler=sampler, batch_size=None)


def web_loader(splits):
    """If it does not split its shards, each of two workers on each rank gives all of them."""
    import webdataset

    splitters = {"nodesplitter": webdataset.split_by_node} if splits else {"workersplitter": None}
    options = {"nodesplitter": None, "shardshuffle": False, "empty_check": False} | splitters
    rows = webdataset.WebDataset("{0..3}.tar", **options).decode().rename(audio="npy")
    return DataLoader(
        rows, 3, num_workers=2 * (not splits), multiprocessing_context=None if splits else "fork"
    )


class Padding:
    """A batch sampler with no length, which repeats a batch so that no rank runs short."""

    def __iter__(self):
        padded = [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9, 10, 11], [12]]
        padded += padded[-1:] * (-len(padded) % dist.get_world_size())
        return iter(padded[dist.get_rank() :: dist.get_world_size()])


def every_loader(folder):
    os.chdir(folder)
    world, found = dist.get_world_size(), {}
    nameless = [{"audio": torch.full((400,), level)} for level in LEVELS.values()]
    loaders = {
        "lhotse": lambda: lhotse_loader(max_cuts=2),  # on three ranks, the last cut is padded twice
        "lhotse shuffled": lambda: lhotse_loader(max_duration=0.5, shuffle=True),
        "webdataset": lambda: web_loader(splits=True),
        "webdataset repeated": lambda: web_loader(splits=False),
        "padding": lambda: DataLoader(nameless, batch_sampler=Padding()),
        "nameless": lambda: Stream(list(DataLoader(nameless, 4))),
    }
    for name, make in loaders.items():
        options = {"strategy": FSDP2Strategy(), "devices": world, "use_distributed_sampler": False}
        callback = SVSValidation(audio_samples=8, output_dir=f"{name} {world}")
        with warned() as texts:
            values = validate(callback, make(), Echo(), **options)
        found[name] = values, " ".join(text for text in texts if "SVSValidation" in text)
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    import webdataset

    folder = tmp_path_factory.mktemp("streams")
    takes = {
        name: np.full(400 * (1 + at % 4), level, "float32") for at, (name, level) in enumerate(LEVELS.items())
    }
    for name, audio in takes.items():
        soundfile.write(folder / f"{name}.wav", audio, RATE)
    for shard in range(4):
        with webdataset.TarWriter(str(folder / f"{shard}.tar")) as writer:
            for name in list(takes)[shard::4]:
                writer.write({"__key__": name, "npy": takes[name][:400]})
    return folder


@pytest.fixture(scope="module", params=[1, 3])
def ranks(request, folder):
    return run_ranks(every_loader, request.param, folder)


@pytest.mark.parametrize(
    "name", ["lhotse", "lhotse shuffled", "webdataset", "webdataset repeated", "padding"]
)
def test_each_item_counts_once_and_each_clip_is_the_one_that_it_is_named_for(ranks, folder, name):
    for found in ranks:
        assert found[name][0]["val/loss/level"] == pytest.approx(MEAN, abs=1e-12)
        assert (found[name][0]["val/audio/clips"], found[name][0]["val/audio/failed"]) == (8, 0)
    clips = {path.stem: soundfile.read(path)[0][0] for path in folder.glob(f"{name} {len(ranks)}/*/*.wav")}
    assert len(set(clips.values())) == 8
    assert name == "padding" or all(level == LEVELS[stem[:6]] for stem, level in clips.items())


def test_repeats_are_reported_and_so_are_items_that_cannot_be_told_apart(ranks):
    said = {name: text for name, (_, text) in ranks[0].items()}
    assert "same name more than once" in said["webdataset repeated"]
    assert ("same name more than once" in said["lhotse"]) == (len(ranks) > 1)
    assert ("will count twice" in said["nameless"]) == (len(ranks) > 1)
    assert said["webdataset"] == said["padding"] == ""


def test_a_batch_that_mixes_repeats_with_new_items_is_reported():
    stream = Stream([{"audio": torch.ones(2, 400), "name": names} for names in (["a", "b"], ["b", "c"])])
    with pytest.warns(UserWarning, match="same name"), pytest.warns(UserWarning, match="not exact"):
        assert validate(SVSValidation(), stream, Echo())["val/audio/clips"] == 3


def test_a_stream_is_read_once_and_only_the_batches_to_sample_are_kept_as_they_came():
    alive, heard = [], []

    class Spoils(Echo):
        def validation_step(self, batch, batch_idx):
            batch.pop("audio").zero_()
            alive.append(weakref.ref(batch["token"]))
            return 0.0

        def synthesize(self, batch):
            gc.collect()
            heard.append((int(batch["audio"][0, 0]), sum(each() is not None for each in alive)))
            return super().synthesize(batch)

    once = ({"audio": torch.full((2, 400), float(at)), "token": Callback()} for at in range(100))
    assert validate(SVSValidation(audio_samples=10), Stream(once), Spoils())["val/audio/clips"] == 10
    numbers, held = zip(*heard, strict=True)
    assert max(np.diff([*numbers, 100])) <= 2 * 100 / 5 and max(held) <= 5 + 2


def test_a_sampler_that_never_ends_is_taken_for_a_stream():
    class Endless:
        def __iter__(self):
            return itertools.cycle([[0], [1]])

    loader = DataLoader(
        [{"audio": torch.full((400,), level)} for level in (0.0, 1.0)], batch_sampler=Endless()
    )
    assert validate(SVSValidation(), loader, Echo(), limit_val_batches=4)["val/loss/level"] == 0.5


class Short(Counting):
    def __len__(self):
        return 4


def test_a_gan_is_validated_after_a_loader_that_falls_short_of_its_length_and_resumes_exactly():
    class Save(Callback):
        def on_validation_end(self, trainer, _):
            trainer.save_checkpoint(f"{trainer.global_step}.ckpt")

    def run(path=None):
        torch.manual_seed(bool(path)), random.seed(bool(path)), np.random.seed(bool(path))
        held_out = DataLoader(batches([2]), batch_size=None)
        fit(module := Stateful(), Short(), held_out, path, max_epochs=3, callbacks=Save())
        return outcome(module)

    expected = run()
    assert sorted(path.stem for path in Path().glob("*.ckpt")) == ["3", "6", "9"]
    assert_close(run("3.ckpt"), expected, 0)


def test_another_module_is_left_as_lightning_runs_it_with_a_warning():
    class Overstated(Stream):
        def __len__(self):
            return 3

    with pytest.warns(UserWarning, match="Lightning skips validation"):
        toys.trainer(SVSValidation()).fit(toys.Toy(), Overstated(list(toys.loader(4))), toys.loader(2))
