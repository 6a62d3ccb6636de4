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


def run_together(folder, devices, *cluster):
    """What each process found. `cluster` is an address and the number of processes."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, PROGRAM, str(devices), folder, *map(str, cluster)]
    indices = [[str(i)] for i in range(cluster[1])] if cluster else [[]]
    processes = [subprocess.Popen(command + x, env=environment) for x in indices]
    try:
        assert [process.wait(200) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return run_together(tmp_path_factory.mktemp("alone"), 1)[0]


def assert_agree(found, alone):
    assert alone["losses"][-1] < alone["losses"][0] / 100
    assert_allclose(found["losses"], alone["losses"], rtol=1e-5)
    assert_allclose(found["value"], alone["value"], atol=1e-7)


@pytest.mark.slow
def test_four_devices_agree_with_one_and_none_holds_the_sketch(alone, tmp_path):
    (found,) = run_together(tmp_path, 4)
    assert_agree(found, alone)
    assert_allclose(found["bare_loss"], alone["losses"][2], rtol=1e-5)
    assert_allclose(found["closed_loss"], alone["losses"][2], rtol=1e-5)
    assert not found["races"]
    assert 0.25 <= found["largest_over_sketch"] < 0.26


def test_two_processes_agree_with_one(alone, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    first, second = run_together(tmp_path, 1, address, 2)
    assert first == second
    assert_agree(first, alone)
