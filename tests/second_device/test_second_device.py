"""Training, the metrics and the commands on a device that follows a GPU's rules; see `device.py`."""

import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from tests.ranks import _context

with_and_without_float64 = pytest.mark.parametrize("has_float64", [True, False])


def call(folder, environment, *arguments):
    from tests.second_device import checks

    os.chdir(folder)
    os.environ.update(environment)
    checks.run(*arguments)


@pytest.fixture(scope="module")
def check():
    with ProcessPoolExecutor(1, _context) as process:
        yield lambda *arguments: process.submit(call, Path.cwd(), dict(os.environ), *arguments).result()


def test_a_tensor_left_on_the_cpu_is_caught(check):
    check("a_tensor_left_on_the_cpu_is_caught", True)


def test_a_step_syncs_twice_and_launches_little(check):
    check("a_step_syncs_twice_and_launches_little", True)


def test_a_batch_is_scored_in_a_few_syncs(check):
    check("a_batch_is_scored_in_a_few_syncs", True)


def test_an_audio_pass_adds_one_sync_to_a_batch(check):
    check("an_audio_pass_adds_one_sync_to_a_batch", True)


@with_and_without_float64
def test_fit_and_resume(check, has_float64):
    check("fit_and_resume", has_float64)


@with_and_without_float64
def test_every_metric(check, has_float64, segmentation_onnx, embedding_weights, whisper):
    check("every_metric", has_float64, segmentation_onnx, embedding_weights, whisper)


@with_and_without_float64
def test_the_commands(check, has_float64, segmentation_onnx):
    check("the_commands", has_float64, segmentation_onnx)
