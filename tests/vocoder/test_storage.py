import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from lightning_vocal.audio import MelSpec
from lightning_vocal.cli import main
from lightning_vocal.vocoder import NSFHiFiGAN, SingingVocoder, export_vocoder, load_vocoder
from lightning_vocal.vocoder.formats.description import DESCRIPTION_KEY, describe
from tests.vocoder.networks import GENERATORS, inputs, small_discriminator

# What the 2022 release's config has in place of the later `mini_nsf`, `noise_sigma` and `pc_aug`.
TRAINING_KEYS = {"num_gpus": 4, "num_freq": 1025, "fmax_for_loss": None, "dist_config": {"world_size": 1}}


def assert_same(first, second):
    assert describe(first) == describe(second)
    first.stochastic = second.stochastic = False
    mel, f0 = inputs(first, 10)
    assert torch.equal(first(mel, f0), second(mel, f0))


@pytest.fixture
def exported():
    """A generator, which is also in the openvpi folder `vocoder`."""
    generator = GENERATORS["standard"]()
    export_vocoder(generator, "vocoder", format="openvpi")
    return generator


def edit_config(**changes):
    path = Path("vocoder/config.json")
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))


@pytest.mark.parametrize("kind", ["nsf", "mini_nsf"])
def test_openvpi_checkpoints_survive_both_exports(data, kind):
    original = data / f"reference/openvpi_{kind}"
    main(["export", str(original), "ours.safetensors"])
    main(["export", "ours.safetensors", "again", "--format", "openvpi"])
    before, after = (
        torch.load(Path(folder, "model.ckpt"), weights_only=True) for folder in (original, "again")
    )
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    before, after = (json.loads(Path(folder, "config.json").read_text()) for folder in (original, "again"))
    del before["discriminator_periods"]
    assert after == before
    assert_same(load_vocoder("again"), load_vocoder(original))


@pytest.mark.parametrize("name", GENERATORS)
def test_every_generator_survives_an_export(name):
    generator = GENERATORS[name]()
    export_vocoder(generator, "model.safetensors")
    state = torch.get_rng_state()
    loaded = load_vocoder("model.safetensors")
    assert torch.equal(state, torch.get_rng_state())
    assert loaded.stochastic and not loaded.training
    assert_same(loaded, generator)


def test_openvpis_flags_survive():
    generator = NSFHiFiGAN(
        channels=32, block_type=2, block_dilations=[[1, 3]] * 3, hidden_noise=0.01, pitch_controllable=True
    )
    export_vocoder(generator, "vocoder", format="openvpi")
    config = json.loads(Path("vocoder/config.json").read_text())
    assert (config["resblock"], config["noise_sigma"], config["pc_aug"]) == ("2", 0.01, True)
    edit_config(resblock_dilation_sizes=[[1, 3, 5]] * 3)  # their block 2 ignores the third
    assert_same(load_vocoder("vocoder"), generator)


@pytest.mark.parametrize("path", ["vocoder", "vocoder/model.ckpt", "vocoder/config.json", "."])
def test_any_path_to_an_openvpi_folder_opens_it(exported, path):
    Path("__MACOSX").mkdir()
    for litter in ("NOTICE.txt", "._model.ckpt", ".DS_Store"):
        Path("vocoder", litter).write_text("litter")
    assert_same(load_vocoder(path), exported)


@pytest.mark.parametrize("name", ["model", "g_00105000", "歌 声.CKPT"])
def test_the_2022_release_opens(exported, name):
    Path("vocoder/model.ckpt").unlink()
    torch.save({"generator": exported.state_dict()}, f"vocoder/{name}", _use_new_zipfile_serialization=False)
    edit_config(mini_nsf=..., noise_sigma=..., pc_aug=..., **TRAINING_KEYS)
    assert_same(load_vocoder("vocoder"), exported)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_an_editor_saves_it(exported, encoding):
    edit_config(resblock=1, sampling_rate=44100.0, noise_sigma=None)
    path = Path("vocoder/config.json")
    path.write_bytes(path.read_text().replace(",", ",\r\n").encode(encoding))
    assert_same(load_vocoder("vocoder"), exported)


def test_the_newer_weight_norm_names_open(exported):
    new = "parametrizations.weight.original"
    weights = exported.state_dict().items()
    renamed = {
        key.replace("weight_g", f"{new}0").replace("weight_v", f"{new}1"): value for key, value in weights
    }
    torch.save({"generator": renamed}, "vocoder/model.ckpt")
    assert_same(load_vocoder("vocoder"), exported)


def test_openvpis_fine_tuning_checkpoint_warm_starts_a_generator_that_is_given(exported):
    state = {f"generator.{key}": value for key, value in exported.state_dict().items()}
    torch.save({"state_dict": state | {"discriminator.mpd.weight": torch.ones(1)}}, "release.ckpt")
    with pytest.raises(ValueError, match=r"no config\.json"):
        load_vocoder("release.ckpt")
    module = SingingVocoder(GENERATORS["standard"](), small_discriminator(), warm_start="release.ckpt")
    assert_same(module.generator, exported)
    with pytest.raises(ValueError, match=r"source_conv\.weight is missing"):
        SingingVocoder(GENERATORS["mini"](), small_discriminator(), warm_start="release.ckpt")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hop_size": 256}, "hop_length is 256"),
        ({"hop_size": ...}, "config.json.*lacks hop_size"),
        ({"fmin": "low"}, "config.json.*fmin must be a finite number"),
        ({"noise_sigma": float("nan")}, "noise_sigma must be a finite number"),
        ({"mini_nsf": "false"}, "mini_nsf must be true or false"),
        ({"upsample_initial_channel": 64}, r"conv_pre.bias has the shape \(32,\), not \(64,\)"),
        ({"mini_nsf": True}, "source_conv.weight is missing"),
    ],
)
def test_a_wrong_config_is_named(exported, changes, message):
    edit_config(**changes)
    with pytest.raises(ValueError, match=message):
        load_vocoder("vocoder")


def test_a_mel_or_network_that_disagrees_is_refused_by_field(exported):
    assert load_vocoder("vocoder", mel_spec=MelSpec()).mel_spec == MelSpec()
    with pytest.raises(ValueError, match="log_base is 10 in the one given but 'e' in vocoder"):
        load_vocoder("vocoder", mel_spec=MelSpec(log_base=10))
    with pytest.raises(ValueError, match="f_max is 8000 in the generator but 16000 in vocoder"):
        SingingVocoder(NSFHiFiGAN(MelSpec(f_max=8000), channels=32), warm_start="vocoder")
    with pytest.raises(ValueError, match="block_dilations is"):  # the shapes would fit
        SingingVocoder(NSFHiFiGAN(channels=32, block_dilations=[[1, 2, 4]] * 3), warm_start="vocoder")


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_files_that_are_not_vocoders_get_a_message_and_are_never_run(exported):
    Path("empty").mkdir()
    Path("text.ckpt").write_text("not a checkpoint")
    Path("cut.ckpt").write_bytes(Path("vocoder/model.ckpt").read_bytes()[:5000])
    torch.save({"generator": Payload()}, "code.ckpt")
    torch.save({"state_dict": {"encoder.weight": torch.ones(1)}}, "other.ckpt")
    torch.save({"generator": exported.state_dict() | {"conv_pre.bias": torch.ones(32) / 0}}, "vocoder/nan.pt")
    newer = {DESCRIPTION_KEY: json.dumps(describe(exported) | {"format_version": 3})}
    safetensors.torch.save_file(exported.state_dict(), "newer.safetensors", newer)
    for path, message in {
        "missing": "does not exist",
        "empty": "holds no PyTorch weights",
        ".": "holds several models",
        "text.ckpt": "cannot be read",
        "cut.ckpt": "cannot be read",
        "code.ckpt": "cannot be read",
        "other.ckpt": "holds no generator",
        "vocoder/nan.pt": "NaN",
        "newer.safetensors": "Upgrade",
    }.items():
        with pytest.raises(SystemExit, match=f"{path}.*{message}"):
            main(["export", path, "out.safetensors"])
    assert not Path("ran").exists() and not Path("out.safetensors").exists()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (GENERATORS["light"], "only an NSFHiFiGAN"),
        (lambda: NSFHiFiGAN(MelSpec(log_base=10), channels=32), "log_base"),
        (lambda: NSFHiFiGAN(channels=32, block_type=2), "2 dilations"),
    ],
)
def test_what_openvpi_would_run_wrongly_is_not_exported(make, message):
    with pytest.raises(ValueError, match=message):
        export_vocoder(make(), "vocoder", format="openvpi")
    assert not Path("vocoder").exists()


def test_export_overwrites_only_when_asked(exported):
    shutil.copytree("vocoder", "earlier")
    other = GENERATORS["mini"]()
    export_vocoder(other, "other.safetensors")
    command = ["export", "other.safetensors", "earlier", "--format", "openvpi"]
    with pytest.raises(SystemExit, match="--overwrite"):
        main(command)
    assert_same(load_vocoder("earlier"), exported)
    main([*command, "--overwrite"])
    assert_same(load_vocoder("earlier"), other)
    with pytest.raises(SystemExit, match=r"must end in \.safetensors"):
        main(["export", "vocoder", "song.wav", "--overwrite"])
