"""Configs as people type them."""

from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_vocal import UsageError
from lightning_vocal.cli import main
from lightning_vocal.cli.arguments import read_yaml


def printed(text, capsys):
    Path("c.yaml").write_text(text)
    with pytest.raises(SystemExit) as stop:
        main(["fit", "--recipe", "light", "-c", "c.yaml", "--print_config"])
    return "".join(capsys.readouterr()) + str(stop.value.code or "")


def test_a_key_that_comes_twice_is_named_but_a_merged_one_may_be_replaced(capsys):
    assert "line 3, is not valid YAML: `trainer` comes a second time" in printed(
        "trainer:\n  max_steps: 7\ntrainer:\n  accelerator: cpu\n", capsys
    )
    Path("c.yaml").write_text("a: &a {x: 1}\nb: {<<: *a, x: 2}")
    assert read_yaml(Path("c.yaml"))["b"] == {"x": 2}


def test_a_folder_named_like_a_number_needs_quotes_and_one_like_a_date_does_not(capsys):
    assert "data.paths: YAML reads this path as the value 2024. Put quotation" in printed(
        "data: {init_args: {paths: 2024}}", capsys
    )
    config = yaml.safe_load(printed("data: {init_args: {paths: 2024-13-01}}", capsys))
    assert config["data"]["init_args"]["paths"] == "2024-13-01"


PIECES = [*"\n\t []{},?|'\"#a", ": ", "- ", "&a ", "*a", "<<", "!!int ", "!!bool ", "0x_", "2024-13-01"]


def test_any_bytes_give_a_value_or_our_own_error():
    @settings(derandomize=True, max_examples=150, database=None, deadline=None)
    @given(
        st.binary(max_size=30) | st.lists(st.sampled_from(PIECES), max_size=8).map("".join).map(str.encode)
    )
    def check(content):
        Path("c.yaml").write_bytes(content)
        try:
            read_yaml(Path("c.yaml"))
        except UsageError as error:
            assert str(error).startswith("c.yaml")

    check()
