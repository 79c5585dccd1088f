import os
import sys
from unittest import mock

import pytest

from tests.cli.runs import write_project


@pytest.fixture
def project(isolated, monkeypatch):
    write_project()
    monkeypatch.setattr(sys, "path", list(sys.path))
    with mock.patch.dict(os.environ):  # seed_everything writes to it
        yield
    sys.modules.pop("my_module", None)
