"""Which files a command may replace, and a run's folder.

`fit.py` and `checkpoint_io.py` need Lightning, so only the training commands import them.
"""

from lightning_vocal.outputs.record import Outputs
from lightning_vocal.outputs.run import CONFIG_HEADER, RunFolder, current_checkpoint, locked, saved_configs
