"""A whole audio pass on a GPU: a real vocoder, the metrics and their models, a logger and the files."""

from pathlib import Path

import pytest
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

from lightning_vocal import SVSValidation, metrics
from lightning_vocal.audio import load_audio
from lightning_vocal.vocoder import SingingVocoder, SourceFilter
from tests.vocoder.networks import phrase, small_discriminator

DEVICE = "cuda"


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*not its Triton kernels")
def test_an_audio_pass_gives_the_clips_and_scores_of_the_cpu(segmentation_onnx, embedding_weights):
    module = SingingVocoder(SourceFilter(), small_discriminator())
    module.generator.stochastic = False  # each device has random numbers of its own
    items = [phrase(seed, 260) | {"name": f"take{seed}", "frames": 260 - 20 * seed} for seed in range(3)]

    def validate(device, folder):
        scores = [
            metrics.MelDistance(),
            metrics.MultiResolutionSTFT(),
            metrics.MelCepstralDistortion(),
            metrics.PitchAccuracy(),
            metrics.VoiceActivity(segmentation_onnx),
            metrics.SingerSimilarity(embedding_weights, segmentation_onnx),
        ]
        callback = SVSValidation(metrics=scores, output_dir=folder, on_error="raise")
        logger = TensorBoardLogger(folder, "logs", "")
        trainer = Trainer(accelerator=device, devices=1, logger=logger, callbacks=callback)
        (values,) = trainer.validate(module, DataLoader(items, 2), verbose=False)
        clips = [load_audio(path)[0] for path in sorted(Path(folder).glob("step_0/*.wav"))]
        return {key: value for key, value in values.items() if key != "val/audio/seconds"}, clips

    (found, clips), (expected, expected_clips) = validate(DEVICE, "found"), validate("cpu", "expected")
    assert (found["val/audio/clips"], found["val/audio/failed"], len(clips)) == (3, 0, 3)
    assert {"val/mcd", "val/singer_similarity"} < set(found)
    assert found == pytest.approx(expected, rel=5e-3, abs=2e-3)
    for clip, answer in zip(clips, expected_clips, strict=True):
        assert (clip - answer).norm() < 1e-2 * answer.norm()
    tags = EventAccumulator("found/logs").Reload().Tags()
    assert "val/take0/generated" in tags["audio"] and "val/take0/figure" in tags["images"]
