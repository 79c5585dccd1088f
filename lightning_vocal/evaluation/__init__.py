"""Scoring sets of files: pairing, statistics, tables and the report."""

from lightning_vocal.evaluation.choices import METRIC_NAMES
from lightning_vocal.evaluation.comparison import Results, compare
from lightning_vocal.evaluation.display import MEAN_COLUMNS, Grid, grid, mean_cells, with_direction

__all__ = ["Results", "compare"]
