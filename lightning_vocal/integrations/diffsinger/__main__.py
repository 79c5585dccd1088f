"""Commands to run in DiffSinger's folder, as `python -m lightning_vocal.integrations.diffsinger COMMAND ...`.

mels EXP --out DIR   Write the acoustic model's mels for its recordings, to tune a vocoder on.
run SCRIPT ...       Run one of DiffSinger's scripts with `Vocoder` known to it. Its training imports a
                     vocoder by its path, but scripts/infer.py and scripts/vocode.py do not.
"""

import runpy
import sys

from lightning_vocal.cli.arguments import run_command
from lightning_vocal.cli.messages import plain_messages
from lightning_vocal.integrations.diffsinger.mels import mels

if __name__ == "__main__":
    command, arguments = sys.argv[1:2], sys.argv[2:]
    if command == ["mels"]:
        with plain_messages("mels"):
            run_command(mels, arguments, None)
    elif command == ["run"] and arguments:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
    else:
        sys.exit(__doc__)
