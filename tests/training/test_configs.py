"""The configs in examples/vocoder, for a few small steps."""

import json
from pathlib import Path

import pytest
import soundfile
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_vocal import UsageError
from lightning_vocal.audio.synthetic import sing_phrase
from lightning_vocal.cli import main
from lightning_vocal.vocoder import SingingVocoder, find_weights, load_vocoder
from tests.ranks import run_ranks

EXAMPLES = Path(__file__).parents[2] / "examples/vocoder"
SMALL_DISCRIMINATOR = {
    "model.discriminator.periods": [3],
    "model.discriminator.period_channels": [4, 8],
    "model.discriminator.resolutions": [512],
    "model.discriminator.resolution_channels": 4,
}


@pytest.fixture(autouse=True)
def songs():
    Path("songs").mkdir()
    for seed in range(3):
        soundfile.write(f"songs/{seed}.wav", sing_phrase(seed, seconds=0.2)[0], 44100)


def fit(configs, settings):
    """Train for one epoch of two small batches."""
    brief = {"batch_size": 1, "crop_frames": 6, "batches_per_epoch": 2, "num_workers": 0, "paths": "songs"}
    settings = {f"data.{name}": value for name, value in brief.items()} | {
        "trainer.max_steps": 2,
        "trainer.num_sanity_val_steps": 0,
        "trainer.log_every_n_steps": 1,
        "trainer.accelerator": "cpu",
        **settings,
    }
    arguments = [f"--config={EXAMPLES / name}.yaml" for name in configs]
    arguments += [
        f"--{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()
    ]
    main(["fit", "--out", "run", *arguments])


def logged(key):
    return [event.value for event in EventAccumulator("run/logs").Reload().Scalars(key)]


def assert_trained():
    for network in ("generator", "discriminator"):
        norms = logged(f"train/{network}/grad_norm")
        assert len(norms) == 2 and all(0 < norm < float("inf") for norm in norms)
        assert logged(f"train/{network}/skipped_steps") == [0, 0]


def assert_trained_and_validated():
    assert_trained()
    assert logged("val/mel_l1")[-1] > 0


def test_light_builds_no_discriminator_and_watches_buzz_and_peak_from_the_start():
    fit(["light"], {})
    assert len(logged("train/generator/voicing")) == len(logged("val/peak")) == 2
    assert len(logged("val/periodicity_error")) == 2
    state = torch.load(find_weights("run"), weights_only=True)["state_dict"]
    assert sum(value.numel() for key, value in state.items() if not key.startswith("generator.")) == 1
    main(["fit", "--out", "run", "--resume", "--trainer.max_steps", "4"])
    with pytest.raises(UsageError, match="generator alone"):
        SingingVocoder(warm_start="run", warm_start_discriminator=True)


def test_light_with_the_adversarial_losses():
    fit(["light", "adversarial"], {"model.discriminator_start_step": 0})
    assert_trained_and_validated()
    assert type(load_vocoder("run")).__name__ == "SourceFilter"


def test_commands_that_were_written_for_the_light_recipe_of_0_2_0_still_run():
    brief = "--data.paths songs --data.batch_size 1 --data.crop_frames 6 --trainer.limit_val_batches 1"
    for options in (
        "light_v1 --out old --trainer.max_steps 1 --data.batches_per_epoch 1",
        "light --out old --resume --trainer.max_steps 2 --data.batches_per_epoch 1",
        "light --out new --trainer.max_steps 1 --data.batches_per_epoch 1 --model.discriminator.periods [3]",
    ):
        main(f"fit --recipe {options} {brief}".split())
    assert torch.load(find_weights("old"))["global_step"] == 2
    assert [load_vocoder(run).version for run in ("old", "new")] == [1, 2]
    assert "resolution_channels: 8" in Path("new/config.yaml").read_text()


def test_the_full_size_config_takes_real_steps(capsys):
    fit(["nsf_hifigan"], {"trainer.callbacks": [], "trainer.enable_checkpointing": False})  # each is 0.9 GB
    assert_trained()
    first, second = logged("train/discriminator/total")
    assert second < first
    assert "14.2 M" in capsys.readouterr().out


def test_a_narrow_vocoder_fine_tunes_from_an_openvpi_folder_and_goes_back_to_one(data):
    original = data / "reference/openvpi_mini_nsf"
    settings = {"model.warm_start": str(original), "model.generator_scheduler.start_factor": 1.0}
    fit(["nsf_hifigan", "finetune"], settings | SMALL_DISCRIMINATOR)
    assert_trained_and_validated()
    main(["export", "run/checkpoints/last.ckpt", "tuned", "--format", "openvpi"])
    before, after = (load_vocoder(folder).state_dict() for folder in (original, "tuned"))
    assert 0 < max((after[key] - before[key]).abs().max() for key in before) < 1e-4


def fit_on_two_ranks():
    fit(
        ["nsf_hifigan", "multi_gpu"],
        {"trainer.devices": 2, "model.generator.channels": 32} | SMALL_DISCRIMINATOR,
    )


def test_several_devices():
    run_ranks(fit_on_two_ranks, 2)
    assert_trained_and_validated()
    assert len(torch.load("run/checkpoints/last.ckpt", weights_only=True)["gan"]["ranks"]) == 2
