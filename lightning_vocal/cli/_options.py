"""Options that several commands share."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def add_out(parser: argparse.ArgumentParser, meaning: str = "where to write") -> None:
    parser.add_argument("--out", metavar="DIR", type=_folder, required=True, help=meaning)


def _folder(text: str) -> Path:
    path = Path(text).expanduser()  # a shell leaves the tilde in --out=~/runs
    if path.exists() and not path.is_dir():
        raise argparse.ArgumentTypeError(f"{path} is a file, not a folder.")
    return path


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: a CUDA device if there is one)")


def choose_device(name: str | None) -> "torch.device":
    import torch

    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
        raise ValueError(f"--device {name} cannot be used: {str(error).splitlines()[0]}") from None
