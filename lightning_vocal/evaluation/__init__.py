"""Scoring sets of files: pairing, statistics, tables, the report and listening tests."""

from lightning_vocal.evaluation.choices import METRIC_NAMES
from lightning_vocal.evaluation.comparison import Results, compare
from lightning_vocal.evaluation.display import MEAN_COLUMNS, Grid, grid, mean_cells, with_direction
from lightning_vocal.evaluation.items import Item, read_items
from lightning_vocal.evaluation.joining import write_table
from lightning_vocal.evaluation.listening.ratings import KEY_NAME
from lightning_vocal.evaluation.listening.site import write_test

__all__ = ["Results", "compare"]
