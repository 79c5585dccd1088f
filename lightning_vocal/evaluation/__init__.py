"""Scoring sets of files: pairing, statistics and the report."""

from lightning_vocal.evaluation.report import MEAN_COLUMNS, mean_cells, remarks
from lightning_vocal.evaluation.results import SCORES_OF, evaluate_sources
