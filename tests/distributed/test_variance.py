import pytest
import torch
import torch.distributed as dist

from lightning_vocal import compute_var
from tests.ranks import run_ranks


def expected(rows):
    return (rows.double().var(0) + 1e-6).sqrt().mean()


def draw(count, offset=0.0):
    return torch.randn(count, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + offset


@pytest.mark.parametrize(
    ("dtype", "result"),
    [
        (torch.float64,) * 2,
        (torch.float32,) * 2,
        (torch.float16, torch.float32),
        (torch.bfloat16, torch.float32),
    ],
)
def test_without_a_process_group(dtype, result):
    rows = (300 * draw(12)).to(dtype)  # the squares overflow float16
    with torch.autocast("cpu"):
        value = compute_var(rows.reshape(3, 4, 6))
    torch.testing.assert_close(value, expected(rows).to(result))


def test_constant_rows_give_the_floor_and_one_row_gives_nan():
    assert compute_var(torch.full((7, 3), 1e4 + 0.1)).item() == pytest.approx(1e-3)
    assert compute_var(torch.ones(1, 3)).isnan()
    assert compute_var(torch.ones(0, 3)).isnan()


@pytest.mark.parametrize("bad", [torch.ones(3), torch.ones(3, 0), torch.ones(3, 2, dtype=torch.long)])
def test_bad_input_is_refused(bad):
    with pytest.raises(ValueError, match="compute_var needs floats"):
        compute_var(bad)


def split(rows, first):
    return rows[:first] if dist.get_rank() == 0 else rows[first:]


def on_two_ranks():
    rows = split(draw(5), 2).requires_grad_()
    compute_var(rows).backward()
    return {
        "unequal": compute_var(split(draw(5), 2)),
        "none": compute_var(split(draw(5), 0)),
        "far": compute_var(split(draw(5, 1e4).float(), 2)),
        "far and many": compute_var(split(draw(100_000, 1e4).float(), 30_000)),
        "gradient": rows.grad / 2,  # as DDP averages
    }


def test_two_ranks_give_the_result_of_the_joined_rows():
    results, joined = run_ranks(on_two_ranks, 2), draw(5).requires_grad_()
    for result in results:
        assert abs(result["unequal"] - expected(joined)) < 1e-12
        assert abs(result["none"] - expected(joined)) < 1e-12
        assert result["far"].dtype == torch.float32
        assert abs(result["far"] - expected(draw(5, 1e4))) < 1e-3
        assert abs(result["far and many"] - expected(draw(100_000, 1e4).float())) < 1e-6
    expected(joined).backward()
    torch.testing.assert_close(torch.cat([result["gradient"] for result in results]), joined.grad)
