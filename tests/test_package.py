import subprocess
import sys
from importlib import import_module

import pytest

import lightning_vocal
from lightning_vocal.files import atomic_path


def test_the_root_exports_each_name_of_its_packages():
    packages = {name: package for package, names in lightning_vocal._NAMES_IN.items() for name in names}
    assert dir(lightning_vocal) == sorted(packages)
    for name, package in packages.items():
        assert name in import_module(f"lightning_vocal.{package}").__all__
        assert getattr(lightning_vocal, name).__name__ == name
    with pytest.raises(AttributeError, match="no attribute 'Segmenter'"):
        _ = lightning_vocal.Segmenter


def test_importing_the_root_imports_no_library():
    program = "import sys, lightning_vocal; print({'torch', 'lightning'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(tmp_path):
    path = tmp_path / "new" / "scores.csv"
    with atomic_path(path) as temporary:
        temporary.write_text("earlier")
    with pytest.raises(OSError, match="full"), atomic_path(path) as temporary:
        temporary.write_text("half")
        assert path.read_text() == "earlier"
        raise OSError("the disk is full")
    assert {file: file.read_text() for file in path.parent.iterdir()} == {path: "earlier"}
