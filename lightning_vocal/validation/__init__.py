"""The tally of validation losses and the log of results, which GANModule and SVSValidation both use."""

from lightning_vocal.validation.log import ValidationLog
from lightning_vocal.validation.losses import LossTally, names_losses
