from lightning_vocal.evaluation import display


def test_a_small_difference_does_not_read_as_zero():
    assert display.interval([-0.00123, -0.00041], display.difference) == "-0.0012 to -0.00041"
    assert [display.difference(value) for value in (0, 0.0391, -120.44)] == ["0.000", "0.039", "-120.4"]
