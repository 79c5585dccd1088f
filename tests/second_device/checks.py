"""What runs on the second device. `test_second_device.py` calls these in a process of their own."""

import json
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torchmetrics.audio import SignalNoiseRatio

from lightning_vocal import SVSValidation, metrics
from lightning_vocal.audio import Clip, load_audio, save_audio
from lightning_vocal.cli import main
from lightning_vocal.vocoder import SingingVocoder, export_vocoder
from tests.gan.toys import make_trainer, weights
from tests.metrics.sounds import sing
from tests.second_device.audio_pass import count_pass
from tests.second_device.device import DEVICE, counting, trainer_options, without_float64
from tests.second_device.step import count_step
from tests.vocoder.networks import GENERATORS, loaders, small_discriminator


def run(name, has_float64, *arguments):
    with nullcontext() if has_float64 else without_float64():
        globals()[name](*arguments)


def a_tensor_left_on_the_cpu_is_caught():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(3, device=DEVICE) * torch.hann_window(3)


def a_step_syncs_twice_and_launches_little():
    step, optimizers = count_step()
    assert step.syncs.total() == 2, step.syncs
    assert (step.operations - optimizers.operations).total() <= 2600


def fit_and_resume():
    def fit(name, epochs, ckpt_path=None):
        torch.manual_seed(0)
        options = {"ema_decay": 0.5, "max_grad_norm": 1, "pitch_control_prob": 0.5, "mel_blur_prob": 0.5}
        module = SingingVocoder(
            GENERATORS[name](), small_discriminator(), loss_weights={"stft": 1}, **options
        )
        validation = SVSValidation(metrics=[metrics.MelDistance()], on_error="raise", audio_samples=1)
        trainer = make_trainer(
            max_epochs=epochs, callbacks=[validation], accelerator="auto", **trainer_options()
        )
        trainer.fit(module, *loaders(8, 1), ckpt_path=ckpt_path)
        trainer.save_checkpoint("a.ckpt")
        assert trainer.callback_metrics["val/mel_l1"] > 0
        return weights(module)

    for name in ("source-filter", "light"):
        unbroken = fit(name, 2)
        fit(name, 1)
        torch.testing.assert_close(fit(name, 2, "a.ckpt"), unbroken, rtol=0, atol=0)


def every_metric(segmenter, embedder, whisper):
    clip = Clip(sing([60, 65], seed=1), 16000, sing([60, 64]), notes=[(0, 1, 60), (1, 2, 64)], lyrics="la la")
    there = replace(clip, audio=clip.audio.to(DEVICE), reference=clip.reference.to(DEVICE))
    for metric in (
        *(metrics.MelDistance(align="dtw"), metrics.MultiResolutionSTFT(), metrics.MelCepstralDistortion()),
        *(metrics.PitchAccuracy(), metrics.ScoreAccuracy(), metrics.Duration(), metrics.PESQ()),
        *(metrics.VoiceActivity(segmenter), metrics.SingerSimilarity(embedder, segmenter)),
        metrics.LyricsError(whisper, "en"),
        metrics.FrechetDistance(lambda audio, _: audio.view(-1, 4)),
        metrics.NoReference(lambda: torch.std, 16000, "level"),
        metrics.FromTorchMetrics(SignalNoiseRatio(), 16000, "snr"),
    ):
        expected = {key: value.item() for key, value in metric.clone()([clip]).items()}
        metric.to(DEVICE).load(DEVICE)
        metric.update([there])
        assert expected and {k: v.item() for k, v in metric.compute().items()} == pytest.approx(
            expected, rel=1e-3
        )


def a_batch_is_scored_in_a_few_syncs():
    """One copy of the waveforms and one of the results. MCD also asks which frames are still moving."""
    pairs = [(sing([60 + i], seed=i), sing([60, None], 0.15 + i / 200)) for i in range(4)]
    clips = [Clip(audio, 16000, reference, notes=[(0, 0.3, 60)]) for audio, reference in pairs]
    there = [
        replace(clip, audio=clip.audio.to(DEVICE), reference=clip.reference.to(DEVICE)) for clip in clips
    ]
    for build, most in {
        metrics.MelDistance: 2,
        metrics.MultiResolutionSTFT: 2,
        metrics.PitchAccuracy: 2,
        metrics.ScoreAccuracy: 2,
        metrics.Periodicity: 3,
        metrics.MelCepstralDistortion: 2 + 8,  # Newton's steps, which the clips share; pure tones take 7
    }.items():
        build().score(there[:1])  # mel filters are sent once in a process
        with counting() as counts:
            rows = build().score(there)
        assert counts.syncs.total() <= most, counts.syncs
        assert all(rows) and rows == [pytest.approx(row, rel=1e-4) for row in build().score(clips)]


def an_audio_pass_adds_one_sync_to_a_batch():
    syncs = count_pass(clips=4, batch_size=2, seconds=0.3).syncs
    assert sum(count for place, count in syncs.items() if "callbacks/" in place) == 0, syncs
    assert sum(count for place, count in syncs.items() if "waveforms.py" in place) == 2 * (1 + 4 * 2), syncs


def the_commands(segmenter):
    save_audio("songs/a.wav", sing([60, 64], rate=44100), 44100)
    export_vocoder(GENERATORS["mini"](), "model.safetensors", overwrite=True)
    results = []
    for device in ("cpu", str(DEVICE)):
        for command in (
            "vocode model.safetensors songs --out sung --no-noise --semitones 2",
            "evaluate sung songs --out report --worst 0",
            "compare a=sung b=songs --reference songs --out table",
            f"segment songs --out phrases --weights {segmenter}",
        ):
            main([*command.split(), "--device", device, "--overwrite"])
        mcd = json.loads(Path("report/summary.json").read_text())["scores"]["mcd"]["mean"]
        results.append((load_audio("sung/a.wav")[0], mcd, Path("phrases/a.rttm").read_text()))
    torch.testing.assert_close(results[0][:2], results[1][:2], atol=1e-4, rtol=1e-3)
    assert results[0][2] == results[1][2] != ""
