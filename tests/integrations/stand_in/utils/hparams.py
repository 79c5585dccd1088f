import argparse
from pathlib import Path

import yaml

hparams = {}


def set_hparams(config="", exp_name="", print_hparams=True):
    if not config:
        parser = argparse.ArgumentParser()
        parser.add_argument("--config")
        parser.add_argument("--exp_name", default="")
        arguments, _ = parser.parse_known_args()
        config, exp_name = arguments.config, arguments.exp_name
    own = yaml.safe_load(Path(config).read_text())
    hparams.clear()
    for base in own.pop("base_config", ()):
        hparams.update(yaml.safe_load(Path(base).read_text()))
    hparams.update(own, work_dir=exp_name and f"checkpoints/{exp_name}")
