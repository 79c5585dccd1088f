"""openvpi's DiffSinger with our validation and our vocoders. It is imported from the user's own checkout."""

from lightning_vocal.errors import MissingExtraError

try:
    import training.acoustic_task
except ImportError as error:
    raise MissingExtraError(
        f"This needs DiffSinger, which cannot be imported: {error}. "
        "Clone https://github.com/openvpi/DiffSinger, install its requirements.txt, and run from its folder."
    ) from error

from lightning_vocal.integrations.diffsinger.task import AcousticTask
from lightning_vocal.integrations.diffsinger.vocoder import Vocoder

__all__ = ["AcousticTask", "Vocoder"]
