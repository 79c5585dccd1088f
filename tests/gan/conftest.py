import os
import warnings
from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def without_lightnings_advice():
    warnings.filterwarnings("ignore", ".*(val_dataloader|many workers|LeafSpec|logging interval).*")


@pytest.fixture(autouse=True)
def no_global_seed_left_behind():
    with mock.patch.dict(os.environ):  # `seed_everything` and launchers write there; later Trainers read it
        yield
