"""Which files a command may replace, and a run's folder.

`fit.py` and `checkpoint_io.py` need Lightning, and `sharded.py` torch, so they are imported where needed.
"""

from lightning_vocal.outputs.record import Outputs, delete, is_sharded, main_file
from lightning_vocal.outputs.run import CONFIG_HEADER, RunFolder, current_checkpoint, locked, saved_configs
