import io
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_vocal import UsageError
from lightning_vocal.audio import read_npz

MEL, F0 = np.zeros((2, 3)), np.full(3, 220)


@pytest.mark.parametrize(
    ("name", "beside"), [("mels", "f0"), ("log_mel", "f0"), ("F0", "mel"), ("pitch", "mel")]
)
def test_an_array_under_another_name_is_not_dropped(name, beside):
    np.savez("a.npz", **{name: F0, beside: F0})
    with pytest.raises(UsageError, match=f"has the array `{name}` and no"):
        read_npz(Path("a.npz"), 16000)


def test_other_arrays_are_left_alone():
    np.savez("a.npz", f0=F0, pitch=F0 / 4, mel2ph=F0, melody=F0)
    assert read_npz(Path("a.npz"), 16000).f0.tolist() == [220] * 3


def test_any_bytes_give_features_or_our_own_error():
    np.savez_compressed(file := io.BytesIO(), mel=MEL, f0=F0)
    whole = file.getvalue()

    @settings(derandomize=True, max_examples=300, database=None, deadline=None)
    @given(st.integers(0, len(whole)), st.binary(max_size=8))
    def check(at, damage):
        Path("a.npz").write_bytes(whole[:at] + damage + whole[at + len(damage) :])
        try:
            f0 = read_npz(Path("a.npz"), 16000).f0
        except UsageError as error:
            assert "a.npz" in str(error)
        else:
            assert f0 is None or f0.tolist() == [220] * 3

    check()
