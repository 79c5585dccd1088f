import warnings

import pytest


@pytest.fixture(autouse=True)
def without_lightnings_advice():
    warnings.filterwarnings("ignore", ".*(val_dataloader|many workers|LeafSpec|logging interval).*")
