import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_vocal.audio import load_audio
from lightning_vocal.audio.io import resample
from lightning_vocal.metrics import dtw
from lightning_vocal.metrics.dtw import warping_path
from tests.metrics.sounds import mel_cepstra


def exact_cost(x, y):
    """The textbook recursion in float64, an anti-diagonal at a time."""
    distance = torch.cdist(x.double(), y.double()).numpy()
    n, m = distance.shape
    total = np.full((n + 1, m + 1), np.inf)
    total[0, 0] = 0
    for diagonal in range(n + m - 1):
        i = np.arange(max(0, diagonal - m + 1), min(n, diagonal + 1))
        j = diagonal - i
        total[i + 1, j + 1] = distance[i, j] + np.min([total[i, j], total[i, j + 1], total[i + 1, j]], axis=0)
    return total[n, m]


def checked_cost(x, y):
    rows, columns = warping_path(x, y)
    assert (rows[0], columns[0], rows[-1], columns[-1]) == (0, 0, len(x) - 1, len(y) - 1)
    assert set(zip(rows.diff().tolist(), columns.diff().tolist(), strict=True)) <= {(0, 1), (1, 0), (1, 1)}
    return (x[rows].double() - y[columns].double()).norm(dim=1).sum().item()


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.integers(1, 200), st.integers(1, 200), st.integers(0, 99))
def test_short_inputs_get_the_cheapest_path(n, m, seed):
    torch.manual_seed(seed)
    x, y = torch.randn(n, 3), torch.randn(m, 3)
    assert checked_cost(x, y) == pytest.approx(exact_cost(x, y), rel=1e-5)


@pytest.mark.parametrize(("n", "m"), [(1, 3000), (3000, 1), (70, 2500), (2500, 70), (1001, 1023)])
def test_the_band_holds_a_path_whatever_the_shape(monkeypatch, n, m):
    monkeypatch.setattr(dtw, "_EXACT_CELLS", 100)
    x, y = torch.randn(n, 3).cumsum(0), torch.randn(m, 3).cumsum(0)
    assert checked_cost(x, y) == pytest.approx(exact_cost(x, y), rel=0.01)


def test_ties_take_the_diagonal():
    x = torch.cat([torch.zeros(1500, 4), torch.randn(100, 4), torch.ones(1500, 4)])
    rows, columns = warping_path(x, x)
    assert rows.tolist() == columns.tolist() == list(range(len(x)))


def test_stretched_singing_costs_within_a_percent_of_the_exact_path(data):
    audio, rate = load_audio(data / "singing/vocadito_1.wav", 22050)
    x, y = (mel_cepstra(a, rate)[:, 1:] for a in (resample(audio, rate, rate * 1.15), audio))
    assert len(x) * len(y) > dtw._EXACT_CELLS
    assert checked_cost(x, y) == pytest.approx(exact_cost(x, y), rel=0.01)


def test_the_cells_searched_grow_linearly():
    def cells(frames):
        x = torch.randn(frames, 4, dtype=torch.float64).cumsum(0)
        return sum(right - left for left, right in dtw._band(x, x[::2]))

    assert cells(40000) < 4.2 * cells(10000)
