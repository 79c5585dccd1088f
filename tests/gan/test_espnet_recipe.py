"""A tiny VISinger run that ESPnet begins, that goes on here, and that ESPnet then loads."""

import copy
import inspect
import json
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml

from lightning_vocal import ESPnetGANModule, SVSValidation
from lightning_vocal.audio import save_audio
from lightning_vocal.cli import main
from lightning_vocal.metrics import Duration
from tests.gan.toys import History, assert_close, make_trainer, weights
from tests.metrics.sounds import sing
from tests.ranks import _context

# ESPnet imports these, and this recipe calls none of them.
UNUSED = "torchaudio g2p_en tacotron_cleaner tacotron_cleaner.cleaners jaconv jamo sentencepiece h5py kaldiio"
RATE, NOTE = 8000, 0.256
FRAMES = {"fs": RATE, "n_fft": 256, "hop_length": 64}


def write_set(part, count):
    """The files that ESPnet's singing recipes dump, and the flags that name them."""
    tables = defaultdict(str)
    for index in range(count):
        name, melody = f"{part}{index}", [57 + index, 60, 64]
        spans = [(NOTE * place, NOTE * (place + 1)) for place in range(3)]
        save_audio(f"{name}.wav", audio := sing(melody, NOTE, RATE), RATE)
        notes = [[*span, "a", pitch, "a"] for span, pitch in zip(spans, melody, strict=True)]
        score = {"tempo": 120, "item_list": ["st", "et", "lyric", "midi", "phns"], "note": notes}
        Path(f"{name}.json").write_text(json.dumps(score))
        label = " ".join(f"{start:.3f} {end:.3f} a" for start, end in spans)
        row = {
            "text": "a a a",
            "singing": f"{name}.wav",
            "label": label,
            "score": f"{name}.json",
            "shape": len(audio),
        }
        for key, value in row.items():
            tables[key] += f"{name} {value}\n"
    for key, text in tables.items():
        Path(f"{part}.{key}").write_text(text)
    kinds = {"text": "text", "singing": "sound", "label": "duration", "score": "score"}
    flags = [f"--{part}_data_path_and_name_and_type={part}.{key},{key},{kind}" for key, kind in kinds.items()]
    return [*flags, f"--{part}_shape_file={part}.shape"]


def write_config():
    from espnet2.gan_svs.vits.vits import VITS

    defaults = {
        name: copy.deepcopy(each.default) for name, each in inspect.signature(VITS).parameters.items()
    }
    generator = defaults["generator_params"] | {
        "fs": RATE, "hop_length": 64, "segment_size": 8, "hidden_channels": 8, "text_encoder_blocks": 1,
        "posterior_encoder_layers": 1, "flow_flows": 1, "flow_layers": 1, "decoder_channels": 8,
        "decoder_upsample_scales": [8, 8], "decoder_upsample_kernel_sizes": [16, 16],
        "decoder_resblock_kernel_sizes": [3], "decoder_resblock_dilations": [[1]],
    }  # fmt: skip
    discriminator = defaults["discriminator_params"]["hifigan_multi_scale_multi_period_discriminator"] | {
        "periods": [2]
    }
    for key in ("scale_discriminator_params", "period_discriminator_params"):
        discriminator[key] |= {"channels": 16, "max_downsample_channels": 16}
    model = {"sampling_rate": RATE, "generator_params": generator, "discriminator_params": discriminator}
    model["mel_loss_params"] = defaults["mel_loss_params"] | FRAMES | {"n_mels": 20}
    config = {
        "svs": "vits", "svs_conf": model,
        "fs": RATE, "token_type": "phn", "token_list": "tokens.txt",
        "feats_extract": "linear_spectrogram", "feats_extract_conf": {"n_fft": 256, "hop_length": 64},
        "pitch_extract": "dio", "pitch_extract_conf": FRAMES | {"use_token_averaged_f0": False},
        "score_feats_extract": "syllable_score_feats", "score_feats_extract_conf": dict(FRAMES),
        "batch_type": "sorted", "batch_size": 2, "grad_clip": -1, "num_workers": 0, "num_att_plot": 0,
        "use_matplotlib": False, "use_tensorboard": False, "log_level": "ERROR", "keep_nbest_models": 3,
        "best_model_criterion": [["train", "total_count", "max"]],
    }  # fmt: skip
    for suffix in ("", "2"):
        config |= {f"optim{suffix}": "adamw", f"optim{suffix}_conf": {"lr": 2e-4}}
        config |= {f"scheduler{suffix}": "exponentiallr", f"scheduler{suffix}_conf": {"gamma": 0.9}}
    Path("tokens.txt").write_text("<blank>\n<unk>\na\n<sos/eos>\n")
    Path("train.yaml").write_text(yaml.safe_dump(config))


def test_a_run_goes_on_from_espnet_and_back():
    with ProcessPoolExecutor(1, _context) as process:  # so that no other test meets the stand-ins
        process.submit(there_and_back).result()


def there_and_back():
    for name in UNUSED.split():
        sys.modules[name] = mock.MagicMock(__version__="2.11", __spec__=ModuleSpec(name, None))
    from espnet2.tasks.gan_svs import GANSVSTask

    write_config()
    flags = ["--config=train.yaml", "--output_dir=exp", *write_set("train", 4), *write_set("valid", 2)]
    GANSVSTask.main(cmd=[*flags, "--max_epoch=1"])
    module = ESPnetGANModule.from_recipe("exp/config.yaml", "exp/checkpoint.pth")
    validation = SVSValidation(metrics=[Duration()], on_error="raise")
    trainer = make_trainer(max_epochs=2, callbacks=[seen := History(), validation])
    trainer.fit(module)
    assert trainer.global_step == 4 and seen["generator/lr"] == pytest.approx([2e-4 * 0.9] * 2)
    assert trainer.callback_metrics["val/audio/clips"] == 2

    trainer.save_checkpoint("last.ckpt")
    module.save_espnet_weights("saved.pth")
    main(["export", "last.ckpt", "exported.pth"])
    for file in ("saved.pth", "exported.pth", "last.ckpt"):
        assert_close(
            weights(GANSVSTask.build_model_from_file("exp/config.yaml", file)[0]), weights(module.model), 0
        )
    GANSVSTask.main(cmd=[*flags, "--max_epoch=2", "--resume=true"])
    assert_close(weights(module.model), torch.load("exp/2epoch.pth", weights_only=True))

    fresh = ESPnetGANModule.from_recipe("exp/config.yaml")
    torch.save(module.generator.state_dict(), "generator.pth")
    fresh.load_espnet_weights("generator.pth")
    assert_close(weights(fresh.generator), weights(module.generator), 0)
