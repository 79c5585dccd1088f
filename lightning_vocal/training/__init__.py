"""Training the singing vocoder: its LightningModule, its data and its recipes."""

from lightning_vocal.training.data import SingingData
from lightning_vocal.training.demo import demo_data, train_demo, write_synthetic
from lightning_vocal.training.module import SingingVocoder
from lightning_vocal.training.peak import Peak

__all__ = ["SingingData", "SingingVocoder"]
