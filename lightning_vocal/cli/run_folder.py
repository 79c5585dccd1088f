"""The configs that a run keeps: config.yaml, then config_2.yaml and so on if it is resumed with changes."""

import re
from pathlib import Path

from lightning_vocal.files import atomic_path

FORMAT_VERSION = 1
_HEADER = "# Saved by lightning-vocal fit."


def saved_configs(folder: Path) -> list[Path]:
    """The configs that `fit` saved in a folder, oldest first. A user's own are not among them."""
    paths = [path for path in folder.glob("config*.yaml") if re.fullmatch(r"config(_\d+)?", path.stem)]
    paths.sort(key=lambda path: (len(path.name), path.name))
    return [path for path in paths if _HEADER.encode() in path.read_bytes()]


def save_config(folder: Path, text: str) -> None:
    """Write a config under the next free name, unless it is the same as the latest."""
    text = f"{_HEADER}\n{text}"
    if (configs := saved_configs(folder)) and configs[-1].read_bytes() == text.encode():
        return
    path, number = folder / "config.yaml", 1
    while path.exists():
        number += 1
        path = folder / f"config_{number}.yaml"
    with atomic_path(path) as temporary:
        temporary.write_bytes(text.encode())
