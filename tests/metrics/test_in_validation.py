import pytest
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader
from torchmetrics.audio import SignalNoiseRatio

from lightning_vocal import SVSValidation, metrics
from lightning_vocal.audio import Clip, load_audio


class Echo(LightningModule):
    def validation_step(self, batch, batch_idx):
        return {"loss/level": batch.std()}

    def synthesize(self, batch):
        return [Clip(audio + audio.roll(80) / 2, 16000, audio, notes=[(0.1, 0.5, 56)]) for audio in batch]


def test_validation_logs_the_means_that_every_metric_gives_alone(data):
    batch = load_audio(data / "singing/vignesh.wav", 16000)[0][:48000].view(2, -1)
    every = [
        *(metrics.MelDistance(), metrics.MultiResolutionSTFT(), metrics.MelCepstralDistortion()),
        *(metrics.PitchAccuracy(), metrics.Duration(), metrics.VoiceActivity()),
        metrics.SingerSimilarity(data / "reference/resnet34_seeded.safetensors"),
        metrics.NoReference(lambda: lambda audio: audio.std(), 16000, "level"),
        metrics.FromTorchMetrics(SignalNoiseRatio(), 16000, "snr"),
    ]
    expected = {
        f"val/{name}": mean.item()
        for metric in every
        for name, mean in metric.clone()(Echo().synthesize(batch)).items()
    }
    assert len(expected) == 20
    callback = SVSValidation(metrics=every, on_error="raise")
    trainer = Trainer(accelerator="cpu", precision="bf16-mixed", logger=False, callbacks=[callback])
    (logged,) = trainer.validate(Echo(), DataLoader(batch), verbose=False)
    assert {name: logged[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert all(getattr(metric, "_loaded", None) is None for metric in every)
