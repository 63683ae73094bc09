"""Sharded runs of a converted model against the same run on one device."""

import ipaddress
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from tests import sharded_run
from tests.support import slow


@pytest.fixture(scope="module")
def on_one_device():
    return sharded_run.run(jax.sharding.Mesh(jax.devices()[:1], "batch"))


def in_processes(folder, *arguments):
    """The results of one process for each list of arguments."""
    paths = [folder / f"{index}.npz" for index in range(len(arguments))]
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"no_grpc_proxy": "127.0.0.1"}}
    processes = [
        subprocess.Popen([sys.executable, "-m", "tests.sharded_run", path, *map(str, given)], **options)
        for path, given in zip(paths, arguments)
    ]
    try:
        assert [process.wait(timeout=900) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()
    return [np.load(path) for path in paths]


def assert_same(sharded, expected):
    for key in ("ranges", "codes_0", "codes_1", "inferred"):
        np.testing.assert_array_equal(sharded[key], expected[key], key)
    # Float sums over the batch are taken in another order.
    np.testing.assert_allclose(sharded["gradients"], expected["gradients"], rtol=1e-4, atol=1e-5)
    assert list(sharded["training"]) == ["all-reduce"] and list(sharded["inference"]) == []


@slow
def test_four_devices(on_one_device, tmp_path):
    assert_same(*in_processes(tmp_path, [4]), on_one_device)


@slow
def test_four_devices_with_explicit_axes(on_one_device, tmp_path):
    assert_same(*in_processes(tmp_path, [4, "explicit"]), on_one_device)


@slow
def test_two_processes(on_one_device, tmp_path):
    if not ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
        pytest.skip("JAX's CPU collectives listen on the host name's address, which is not loopback here")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for results in in_processes(tmp_path, [1, port, 0], [1, port, 1]):
        assert_same(results, on_one_device)
