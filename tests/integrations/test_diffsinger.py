"""The integration, through DiffSinger's scripts: a stand-in's, or those in $LIGHTNING_VOCAL_DIFFSINGER."""

import csv
import json
import math
import multiprocessing
import os
import runpy
import shutil
import sys
import warnings
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest import mock
from uuid import uuid4

import numpy as np
import pytest
import soundfile
import torch
import torch.distributed as dist
import yaml
from lightning.pytorch import seed_everything
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_vocal import UsageError
from lightning_vocal.audio import MelSpec, load_audio, save_audio
from lightning_vocal.cli import main
from lightning_vocal.vocoder import NSFHiFiGAN, SingingData, SourceFilter, export_vocoder
from tests.ranks import run_ranks

CHECKOUT = Path(os.environ.get("LIGHTNING_VOCAL_DIFFSINGER") or Path(__file__).parent / "stand_in").resolve()
OURS = "lightning_vocal.integrations.diffsinger"
TASK = {"task_cls": f"{OURS}.AcousticTask"}
# One singer has `held_a` in two data sets, at one length and with the same phones.
SONGS = {
    "one": {"a": ("A3", 0.5), "b": ("A4", 0.7), "held_a": ("A3", 0.6), "held_b": ("A4", 0.9)},
    "two": {"a": ("A4", 0.6), "c": ("A3", 0.8), "held_a": ("A4", 0.6)},
}
CONFIG = {
    "base_config": ["configs/acoustic.yaml"],
    "dictionaries": {"ja": "dictionary.txt"},
    "datasets": [
        {"raw_data_dir": name, "speaker": "alto", "spk_id": 0, "language": "ja", "test_prefixes": ["held"]}
        for name in SONGS
    ],
    "binary_data_dir": "binary",
    "hnsep": "world",
    "vocoder_ckpt": "nsf/model.ckpt",
    "hidden_size": 16,
    "enc_layers": 1,
    "backbone_args": {"num_channels": 16, "num_layers": 1},
    "shallow_diffusion_args": {"aux_decoder_args": {"num_channels": 16, "num_layers": 1}},
    "sampling_steps": 2,
    "optimizer_args": {"optimizer_cls": "torch.optim.AdamW"},
    "max_batch_size": 1,
    "max_val_batch_size": 1,
    "max_updates": 6,
    "val_check_interval": 3,
    "log_interval": 1,
    "num_valid_plots": 1,
    "ds_workers": 1,
    "pl_trainer_accelerator": "cpu",
    "pl_trainer_precision": "32-true",
    "pl_trainer_strategy": {"process_group_backend": "gloo"},
}


def enter(folder):
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.current_process().name = "MainProcess"  # or it would not save its config


def script(*argv):
    """Run a script or our module with a seed, which DiffSinger and its sampler never take."""
    seed_everything(0)
    run = runpy.run_path if argv[0].endswith(".py") else runpy.run_module
    with (
        mock.patch("sys.argv", list(argv)),
        mock.patch("numpy.random.default_rng", partial(np.random.default_rng, 0)),
    ):
        try:
            run(argv[0], run_name="__main__")
        except SystemExit as end:
            if end.code:
                raise


def train(exp, **changes):
    config = Path(f"rank{dist.get_rank()}.yaml")
    config.write_text(yaml.safe_dump(CONFIG | {"pl_trainer_devices": dist.get_world_size()} | changes))
    script("scripts/train.py", "--config", str(config), "--exp_name", exp, "--reset")
    dist.barrier()


def train_both_ways(folder):
    enter(folder)
    ranks = dist.get_world_size()
    if ranks == 1:
        Path("config.yaml").write_text(yaml.safe_dump(CONFIG))
        script("scripts/binarize.py", "--config", "config.yaml")
    for name, task in ("theirs", {}), ("ours", TASK):
        for steps in 3, 6:
            train(f"{name}{ranks}", max_updates=steps, **task)
        section = {"at_start": True, "audio_samples": 1, "logged_samples": 0, "metrics": []}
        train(
            f"{name}{ranks}_one_batch", max_updates=3, max_val_batch_size=3, lightning_vocal=section, **task
        )
    section = {"at_start": True, "output_dir": f"clips{ranks}", "logged_samples": 0, "on_error": "raise"}
    train(f"start{ranks}", max_updates=1, lightning_vocal=section, **TASK)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("diffsinger") / "checkout"
    shutil.copytree(CHECKOUT, folder, ignore=shutil.ignore_patterns(".*", "checkpoints", "data", "mels"))
    (folder / "dictionary.txt").write_text("a\ta\n")
    for name, songs in SONGS.items():
        rows = ["name,ph_seq,ph_dur,note_seq,note_dur"]
        for song, (note, seconds) in songs.items():
            phase = torch.arange(round(seconds * 44100)) * 2 * math.pi * {"A3": 220, "A4": 440}[note] / 44100
            save_audio(folder / name / f"wavs/{song}.wav", 0.2 * phase.sin() + 0.1 * (2 * phase).sin(), 44100)
            rows.append(f"{song},SP a AP,0.05 {seconds - 0.1:.2f} 0.05,{note},{seconds}")
        (folder / name / "transcriptions.csv").write_text("\n".join(rows))
    torch.manual_seed(0)
    export_vocoder(NSFHiFiGAN(channels=32), folder / "nsf", format="openvpi")
    export_vocoder(SourceFilter(version=2, rounds=1), folder / "light.safetensors")
    for ranks in 1, 2:
        run_ranks(train_both_ways, ranks, folder)
    return folder


def curves(project, exp):
    log = EventAccumulator(str(project / "checkpoints" / exp / "lightning_logs/latest")).Reload()
    return {tag: [(each.step, each.value) for each in log.Scalars(tag)] for tag in log.Tags()["scalars"]}


@pytest.mark.parametrize("run", ["1", "2", "1_one_batch", "2_one_batch"])
def test_its_own_curves_and_checkpoints_are_those_of_a_run_without_us(project, run):
    """With one batch, the second rank has nothing to validate on. The other runs were resumed."""
    theirs, ours = curves(project, f"theirs{run}"), curves(project, f"ours{run}")
    assert {"training/mel_loss", "validation/total_loss"} <= theirs.keys()
    for tag in (tag for tag in theirs if tag.startswith("validation/") and "one_batch" in run):
        del ours[tag][1]  # `at_start` asked for one more validation
    assert {tag: ours[tag] for tag in theirs} == theirs
    files = [sorted((project / "checkpoints" / (name + run)).glob("*.ckpt")) for name in ("theirs", "ours")]
    assert files[0] and [path.name for path in files[0]] == [path.name for path in files[1]]
    without, with_us = (torch.load(each[-1], weights_only=True) for each in files)
    torch.testing.assert_close(with_us["state_dict"], without["state_dict"], rtol=0, atol=0)
    assert with_us.keys() == without.keys() and with_us["callbacks"].keys() == without["callbacks"].keys()


@pytest.mark.parametrize("ranks", [1, 2])
def test_one_line_gives_losses_and_scores_once_at_each_of_its_validations(project, ranks):
    """After the resume it skips one. Only under its own Lightning is that a repeat, and not step 6."""
    ours = curves(project, f"ours{ranks}")
    steps = [step for step, _ in ours["validation/total_loss"] if step]
    assert steps in ([3], [3, 6]) and [step for step, _ in ours["training/mel_loss"]] == list(range(6))
    for key in ("loss/total", "loss/mel_loss", "loss/aux_mel_loss", "pitch_accuracy", "mcd", "score_pitch"):
        assert [step for step, _ in ours[f"val/{key}"]] == steps
    assert (ours["val/audio/clips"][-1][1], ours["val/audio/failed"][-1][1]) == (3, 0)


def test_the_same_weights_get_the_same_numbers_on_one_and_two_ranks(project):
    one, two = (curves(project, f"start{ranks}") for ranks in (1, 2))
    keys = [key for key in one if key.startswith("val/") and key != "val/audio/seconds"]
    assert len(keys) > 10 and [one[key][0] for key in keys] == [two[key][0] for key in keys]


def test_our_losses_do_not_count_a_batchs_padding(project):
    alone, padded = curves(project, "start1"), curves(project, "ours1_one_batch")
    assert padded["validation/total_loss"][1][1] != pytest.approx(alone["validation/total_loss"][1][1])
    assert padded["val/loss/total"][0][1] == pytest.approx(alone["val/loss/total"][0][1], rel=1e-6)


def test_each_clip_has_its_own_name_length_recording_and_notes(project):
    rows = list(csv.DictReader((project / "clips2/step_0/scores.csv").read_text().splitlines()))
    assert [row["name"] for row in rows] == ["held_a", "held_b", "held_a~2"]
    assert [float(row["score_pitch_reference"]) for row in rows] == [1, 1, 1]
    lengths = [soundfile.info(project / f"clips2/step_0/{row['name']}.wav").frames for row in rows]
    assert lengths == [round(seconds * 44100) // 512 * 512 for seconds in (0.6, 0.9, 0.6)]
    assert run_ranks(find_the_second_take, 1, project) == [69]


def find_the_second_take(folder):
    enter(folder)
    import_module("utils.hparams").set_hparams("config.yaml")
    find = import_module(f"{OURS}.raw_data").find_original
    audio = load_audio("two/wavs/held_a.wav")[0]
    found, row = find("alto", "held_a", mel := MelSpec()(audio).T)
    assert (
        torch.equal(found, audio) and find("bass", "held_a", mel) is find("alto", "held_a", mel[9:]) is None
    )
    return row.notes[0][2]


def configure(folder):
    enter(folder)
    quick = {"max_updates": 3, **TASK}
    train("mute", val_with_vocoder=False, vocoder_ckpt="none", **quick)
    section = {
        "audio_samples": 2,
        "logged_samples": 0,
        "metrics": [{"class_path": "lightning_vocal.metrics.MelDistance"}],
    }
    moved = [dataset | {"raw_data_dir": "gone"} for dataset in CONFIG["datasets"]]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train("asked", val_with_vocoder=False, lightning_vocal=section, datasets=moved, **quick)
    with pytest.raises(UsageError, match=r"(?s)lightning_vocal section is wrong.*audio_sample"):
        train("wrong", lightning_vocal={"audio_sample": 2}, **quick)
    return [str(each.message) for each in caught]


def test_the_section_in_the_config_and_a_machine_with_no_vocoder_or_raw_data(project):
    (messages,) = run_ranks(configure, 1, project)
    assert {key for key in curves(project, "mute") if key.startswith("val/")} == {
        f"val/loss/{name}" for name in ("total", "mel_loss", "aux_mel_loss")
    }
    asked = curves(project, "asked")
    assert asked["val/audio/clips"] == [(3, 2)] and asked["val/mel_l1"][0][1] > 0 and "val/mcd" not in asked
    assert any("not in their raw_data_dir" in message for message in messages)


def sing(folder):
    enter(folder)
    train("light", max_updates=3, vocoder=f"{OURS}.Vocoder", vocoder_ckpt="light.safetensors")
    segment = {
        "offset": 0.5,
        "ph_seq": "SP a",
        "ph_dur": "0.1 0.9",
        "f0_seq": "220 " * 87,
        "f0_timestep": 512 / 44100,
    }
    Path("song.ds").write_text(json.dumps([segment]))
    script(OURS, "run", "scripts/infer.py", "acoustic", "song.ds", "--exp", "light")
    script("scripts/infer.py", "acoustic", "song.ds", "--exp", "light", "--mel")
    script(OURS, "mels", "light", "--out", "mels")
    with pytest.raises(SystemExit, match="--overwrite"):
        script(OURS, "mels", "light", "--out", "mels")


@pytest.fixture(scope="module")
def sung(project):
    run_ranks(sing, 1, project)
    return project


def test_its_inference_with_our_vocoder_sings_as_vocode_does_from_its_mels(sung):
    main(["vocode", str(sung / "light.safetensors"), str(sung / "song.mel.pt"), "--out", "out"])
    theirs, ours = load_audio(sung / "song.wav")[0], load_audio("out/song.wav")[0]
    assert len(ours) == len(theirs) and not ours[:22050].any()
    assert float(theirs.std()) == pytest.approx(float(ours.clamp(-1, 1).std()), rel=0.1)  # the noise differs


def test_the_predicted_mels_are_what_features_takes(sung):
    files = sorted(path.relative_to(sung / "mels").as_posix() for path in (sung / "mels").rglob("*.npz"))
    assert len(files) == 7 and {"b.npz", "one/wavs/a.npz", "two/wavs/held_a.npz"} <= set(files)
    folders = [sung / name / "wavs" for name in SONGS]
    data = SingingData(folders, features=sung / "mels", val_paths=sung / "one/wavs/held_b.wav")
    with warnings.catch_warnings(action="ignore"):  # an untrained model's are far from the true ones
        data.setup("fit")
    (batch,) = data.val_dataloader()
    np.testing.assert_allclose(batch["mel"][0], np.load(sung / "mels/held_b.npz")["mel"], atol=1e-2)


def use_vocoders(folder):
    enter(folder)
    config = import_module("utils.hparams")
    config.set_hparams("config.yaml")
    vocoder_of = import_module(OURS).Vocoder

    def load(**mel):
        torch.manual_seed(0)
        export_vocoder(NSFHiFiGAN(MelSpec(**mel), channels=32), path := f"{uuid4()}.safetensors")
        config.hparams["vocoder_ckpt"] = path
        vocoder = vocoder_of()
        vocoder.generator.stochastic = False
        return vocoder

    mel, f0 = torch.randn(1, 128, 9), torch.full((1, 9), 220.0)
    for ours, theirs, scale in ("e", "e", 1), (10, "e", 1 / math.log(10)), ("e", 10, math.log(10)):
        config.hparams["mel_base"] = theirs
        audio = (vocoder := load(log_base=ours)).spec2wav(mel[0].T.numpy(), f0=f0[0].numpy())
        np.testing.assert_allclose(audio, vocoder.generator.vocode(mel * scale, f0)[0, 0], atol=1e-6)
    config.hparams["vocoder_ckpt"] = "light.safetensors"
    assert vocoder_of().spec2wav_torch(mel.mT + 1, f0=f0).abs().max() == 1
    for mel, message in (
        ({"f_max": 8000}, "has f_max 8000, but DiffSinger's fmax is 16000"),
        ({"mel_scale": "htk"}, "has mel_scale 'htk', but DiffSinger's mel_scale is 'slaney'"),
        ({"padding": "center"}, "has padding 'center'"),
    ):
        with pytest.raises(UsageError, match=message):
            load(**mel)


def test_the_vocoder_converts_the_logarithm_and_refuses_any_other_difference_by_name(project):
    run_ranks(use_vocoders, 1, project)


def test_without_diffsinger_the_import_says_how_to_get_it():
    with pytest.raises(ImportError, match=r"Clone https://github\.com/openvpi/DiffSinger"):
        import_module(OURS)
