"""The audio pass on one device."""

import csv
import gc
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar
from torch.utils.data import DataLoader, default_collate

from lightning_vocal import Clip, SVSValidation
from lightning_vocal.audio import load_audio, track_pitch
from lightning_vocal.metrics import MelDistance, PitchAccuracy
from tests.callbacks import toys
from tests.callbacks.toys import RATE, Level, Toy, items, loader, validate, warned


class Singing(LightningModule):
    """Has no step at all."""

    def __init__(self, synthesize):
        super().__init__()
        self.synthesize = synthesize


def constant(batch, **fields):
    return [Clip(torch.full((800,), index + 1.0), RATE, **fields) for index in batch["index"].tolist()]


def table(folder="out/step_0"):
    return list(csv.DictReader(Path(folder, "scores.csv").read_text(encoding="utf-8").splitlines()))


def run(module, loaders=None, **options):
    with warned() as texts:
        callback = SVSValidation(**{"metrics": [Level()], "output_dir": "out"} | options)
        values = validate(callback, loader(5) if loaders is None else loaders, module)
    return values, "\n".join(text for text in texts if "SVSValidation" in text)


def test_synthesize_alone_is_enough_and_the_module_is_left_as_it_was():
    module = Singing(constant)
    values, warnings = run(module)
    assert values == {"val/level": 3, "val/audio/clips": 5, "val/audio/failed": 0}
    assert not warnings
    assert table() == [{"name": f"clip{index}", "level": f"{index + 1.0}"} for index in range(5)]
    audio, rate = load_audio("out/step_0/clip4.wav")
    assert rate == RATE and audio.tolist() == [5.0] * 800
    assert toys.trainer(SVSValidation()).test(module, loader(2), verbose=False)[0]["test/audio/clips"] == 2
    assert not {"validation_step", "test_step"} & vars(module).keys()


def test_a_step_alone_is_enough_unless_audio_was_asked_for():
    module = Toy()
    module.synthesize = None
    assert all("loss" in key for key in validate(SVSValidation(), loader(2), module))
    with pytest.raises(TypeError, match="Toy has no synthesize"):
        run(module)


def test_the_same_evenly_spread_items_every_nth_run_and_none_in_the_sanity_check():
    module = Toy()
    callback = SVSValidation(audio_samples=4, audio_every_n_runs=2, output_dir="out")
    toys.trainer(callback, max_epochs=4).fit(module, loader(4), loader(20))
    assert module.sampled == [2, 7, 12, 17] * 2
    assert sorted(path.name for path in Path("out").iterdir()) == ["step_2", "step_6"]


def test_the_seed_alone_decides_the_noise():
    first, again, other = (run(Toy(), seed=seed)[0] for seed in (0, 0, 1))
    assert first == again
    assert first["val/level"] != other["val/level"] and first["val/loss/noisy"] != other["val/loss/noisy"]


@pytest.mark.parametrize(
    ("loaders", "options", "expected"),
    [
        (loader(5, 4), {}, [[0, 1, 2, 3], [4]]),
        (loader(5, 4), {"audio_batch_size": 2}, [[0, 1], [2, 3], [4]]),
        (
            DataLoader(items(6), batch_sampler=[[5, 1, 0], [2], [3, 4]]),
            {"audio_samples": 4},
            [[5, 0], [2], [4]],
        ),
        (DataLoader(toys.Stream(items(12)), 2), {"audio_samples": 3}, [[0, 1], [10, 11]]),
        (DataLoader([default_collate(items(3))], None), {}, [[0, 1, 2]]),
        (list(loader(3)), {"audio_samples": -1}, [[0, 1], [2]]),
    ],
)
def test_how_items_are_batched(loaders, options, expected):
    batches = []

    def synthesize(batch):
        batches.append(batch["index"].tolist())
        return constant(batch)

    if isinstance(loaders, list):  # Lightning would take a list for several loaders
        loaders = type("Batches", (), {"__iter__": lambda _, batches=loaders: iter(batches)})()
    values, _ = run(Singing(synthesize), loaders, **options)
    assert batches == expected
    wanted = options.get("audio_samples", -1)
    assert values["val/audio/clips"] == (wanted if wanted > 0 else sum(map(len, expected)))


def test_synthesize_gets_the_transfer_hooks_and_autocast_and_metrics_get_float32():
    class Hooked(Toy):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch | {"hooked": True}

        def synthesize(self, batch):
            assert batch["hooked"] and not self.network.training and not torch.is_grad_enabled()
            clips = super().synthesize(batch)
            assert clips[0].audio.dtype == torch.bfloat16
            self.train()  # as code written for a plain loop does
            return clips

    class Float32(Level):
        def score(self, clips):
            assert clips[0].audio.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
            return super().score(clips)

    callback = SVSValidation(metrics=[Float32()], on_error="raise")
    assert validate(callback, loader(4), Hooked(), precision="bf16-mixed")["val/audio/clips"] == 4


def test_any_names_give_distinct_files_inside_the_folder():
    names = ["same", "Same", "same", "../../up", "=1+1", "歌/一", None]

    def synthesize(batch):
        return [replace(clip, name=names[int(clip.audio[0]) - 1]) for clip in constant(batch)]

    run(Singing(synthesize), DataLoader([{"index": index} for index in range(7)], 3))
    expected = ["same", "Same~2", "same~3", "../../up", "'=1+1", "歌/一", "item_00006"]
    assert [row["name"] for row in table()] == expected
    assert Path("out/step_0/scores_excel.csv").read_text("utf-8").startswith("\ufeffname,")
    files = [path for path in Path().rglob("*") if path.is_file() and path.suffix != ".csv"]
    assert all(path.is_relative_to("out/step_0") for path in files)
    assert sorted(load_audio(path)[0][0].item() for path in files) == [1, 2, 3, 4, 5, 6, 7]


def test_an_earlier_pass_is_never_overwritten():
    run(Singing(constant)), run(Singing(constant), loader(2))
    assert (len(table()), len(table("out/step_0_v1"))) == (5, 2)


def test_an_undefined_score_is_left_out_of_the_mean():
    class Odd(Level):
        def score(self, clips):
            return [{"odd": v if (v := clip.audio[0].item()) % 2 else torch.nan} for clip in clips]

    values, warnings = run(Singing(constant), loader(4), metrics=[Odd(), MelDistance()])
    assert values == {"val/odd": 2, "val/audio/clips": 4, "val/audio/failed": 0}
    assert [row["odd"] for row in table()] == ["1.0", "", "3.0", ""]
    assert not warnings


@pytest.mark.parametrize("fault", [KeyError, torch.OutOfMemoryError, "nan"])
def test_a_failing_clip_costs_only_itself(fault):
    values, warnings = run(Toy(faults={1: fault}), loader(5, 3))
    assert (values["val/audio/clips"], values["val/audio/failed"]) == (4, 1)
    assert "1 of 5 clips failed" in warnings and "clip1: synthesize" in warnings
    assert [bool(row["error"]) for row in table()] == [False, True, False, False, False]
    assert len(list(Path("out/step_0").iterdir())) == 4 + 1
    levels = [float(row["level"]) for row in table() if row["level"]]
    assert values["val/level"] == pytest.approx(sum(levels) / 4)


def test_a_batch_too_large_for_memory_is_made_item_by_item():
    def synthesize(batch):
        if len(batch["index"]) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return constant(batch)

    values, warnings = run(Singing(synthesize))
    assert values == {"val/level": 3, "val/audio/clips": 5, "val/audio/failed": 0}
    assert "lower audio_batch_size" in warnings and "OutOfMemoryError" in warnings


def test_a_failing_metric_costs_only_its_own_scores():
    class Picky(Level):
        def score(self, clips):
            return [{"inverse": 1 / (clip.audio[0].item() - 2)} for clip in clips]

    class Absent(Level):
        def load(self, device):
            raise FileNotFoundError("no weights")

    values, warnings = run(Singing(constant), loader(3), metrics=[Picky(), Level()])
    assert values == {"val/inverse": 0, "val/level": 2, "val/audio/clips": 3, "val/audio/failed": 1}
    assert "clip1: Picky: ZeroDivisionError" in warnings
    values, warnings = run(Singing(constant), loader(3), metrics=[Absent(), Level()])
    assert values == {"val/level": 2, "val/audio/clips": 3, "val/audio/failed": 3}
    assert "Absent.load: FileNotFoundError: no weights" in warnings


def test_a_failing_decoder_or_disk_does_not_stop_training():
    values, warnings = run(Toy(), decoder=lambda: 1 / 0)
    assert (values["val/audio/clips"], values["val/audio/failed"]) == (0, 5)
    assert "building the decoder: ZeroDivisionError" in warnings
    Path("file").touch()
    values, warnings = run(Singing(constant), output_dir="file")
    assert (values["val/level"], values["val/audio/failed"]) == (3, 5)
    assert "could not write scores.csv" in warnings


@pytest.mark.parametrize(
    ("synthesize", "metrics", "message"),
    [
        (lambda batch: torch.zeros(2, 800), [], "list of Clips, not Tensor"),
        (lambda batch: [torch.zeros(800)] * 2, [], "not a list of Tensor"),
        (lambda batch: constant(batch)[:1], [], "gave 1 for 2"),
        (lambda batch: [Clip(torch.zeros(1, 800), RATE)], [], r"1-D float tensor.*\(1, 800\)"),
        (constant, [Level(), Level()], "'level', a name that is already taken"),
    ],
)
def test_a_hook_that_returns_the_wrong_thing_stops_the_run_whatever_the_policy(synthesize, metrics, message):
    with pytest.raises(ValueError, match=message):
        run(Singing(synthesize), metrics=metrics, on_error="warn")


@pytest.mark.parametrize("ending", ["well", "warn", "raise"])
def test_the_decoder_and_the_metrics_models_exist_only_during_the_pass(ending):
    built = []

    def build():
        model = torch.nn.Dropout(0.5)
        model.cycle = [model]
        built.append(weakref.ref(model))
        return model

    class Learned(Level):
        def load(self, device):
            self.model = build()

        def unload(self):
            del self.model

    def synthesize(batch, decoder):
        assert decoder is built[0]() and not decoder.training
        return constant(batch) if ending == "well" or batch["index"][0] == 0 else 1 / 0

    options = {"decoder": build, "metrics": [Learned()], "on_error": "raise" if ending == "raise" else "warn"}
    gc.disable()
    try:
        if ending == "raise":
            with pytest.raises(ZeroDivisionError) as kept:
                run(Singing(synthesize), **options)
            assert "clip2, clip3" in kept.value.__notes__[0]
            assert not list(Path("out").rglob("*.part"))
        else:
            assert run(Singing(synthesize), **options)[0]["val/audio/clips"] == (5 if ending == "well" else 2)
        assert [model() for model in built] == [None, None]
    finally:
        gc.enable()


def test_each_reference_is_analysed_once_in_a_whole_fit():
    tracked = []

    def tracker(audio, *args, **kwargs):
        tracked.append(audio.sum().item())
        return track_pitch(audio, *args, **kwargs)

    callback = SVSValidation(metrics=[PitchAccuracy(tracker=tracker)], on_error="raise")
    toys.trainer(callback, max_epochs=3).fit(Toy(), loader(2), loader(2))
    assert len(tracked) == len(set(tracked)) == 2 + 3 * 2


def test_clips_are_let_go_batch_by_batch():
    alive, most = weakref.WeakSet(), []

    def synthesize(batch):
        most.append(len(alive))
        clips = constant(batch)
        alive.update(clip.audio for clip in clips)
        return clips

    run(Singing(synthesize), loader(20))
    assert most == [0] * 10


def test_a_failed_run_leaves_the_trainer_and_the_random_numbers_as_they_were():
    module, trainer = Toy(faults={0: KeyError}), toys.trainer(SVSValidation(on_error="raise", seed=0))
    before = torch.get_rng_state()
    with pytest.raises(KeyError):
        trainer.validate(module, loader(2))
    assert torch.equal(torch.get_rng_state(), before)
    assert "_prepare_dataloader" not in vars(trainer._data_connector)
    assert "reset" not in vars(trainer.validate_loop)


@pytest.mark.parametrize(
    "bar", [TQDMProgressBar, lambda: RichProgressBar(console_kwargs={"force_terminal": True})]
)
def test_the_pass_has_a_progress_bar(bar, capsys):
    toys.trainer(SVSValidation(), bar(), enable_progress_bar=True, max_epochs=1).fit(
        Toy(), loader(2), loader(5)
    )
    assert "Sampling audio" in capsys.readouterr().out
