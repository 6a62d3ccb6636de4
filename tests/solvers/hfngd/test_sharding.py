"""Four virtual devices, and two processes over loopback, against one device."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

PROGRAM = Path(__file__).with_name("sharded_program.py")
ROOT = PROGRAM.parents[3]


def run_together(*commands):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
    processes = [
        subprocess.Popen(
            [sys.executable, PROGRAM, *map(str, arguments)],
            stdout=subprocess.PIPE,
            env=environment,
        )
        for arguments in commands
    ]
    try:
        printed = [process.communicate(timeout=200)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(commands)
    return [json.loads(text.splitlines()[-1]) for text in printed]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return run_together([1, tmp_path_factory.mktemp("alone")])[0]


def assert_agree(found, alone):
    assert alone["losses"][-1] < alone["losses"][0] / 100
    assert_allclose(found["losses"], alone["losses"], rtol=1e-5)
    assert_allclose(found["value"], alone["value"], atol=1e-7)


def test_four_devices_agree_with_one_and_none_holds_the_sketch(alone, tmp_path):
    (found,) = run_together([4, tmp_path])
    assert_agree(found, alone)
    assert_allclose(found["bare_loss"], alone["losses"][2], rtol=1e-5)
    assert_allclose(found["closed_loss"], alone["losses"][2], rtol=1e-5)
    assert 0.25 <= found["largest_over_sketch"] < 0.26


def test_two_processes_agree_with_one(alone, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    first, second = run_together(*([1, tmp_path, address, 2, i] for i in (0, 1)))
    assert first == second
    assert_agree(first, alone)
