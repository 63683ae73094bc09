"""Graphs go through `jax.export`, and run afterwards without jqops."""

import subprocess
import sys

import jax
import numpy as np
import pytest

import jqops as jq
from tests.support import random_kernel

X = np.random.default_rng(0).normal(size=(3, 6, 6, 2)).astype(np.float32)
IN = jq.QParams(0.02, 5)
WITHOUT_JQOPS = """
import sys
sys.modules["jqops"] = None
import jax, numpy as np
for name in ("codes", "floats"):
    function = jax.export.deserialize(bytearray(open(name, "rb").read()))
    np.save(f"{name}_out", function.call(np.load(f"{name}_in.npy"))["scores"])
"""


@pytest.fixture(scope="module")
def graph():
    rng, out = np.random.default_rng(0), jq.QParams(0.2, -9)

    def model(x):
        x = jq.conv2d(jq.quantize(x, IN), random_kernel(rng, (3, 3, 2, 4)), out=out, activation="relu")
        x = jq.conv2d(x, random_kernel(rng, (3, 3, 1, 4)), out=out, groups=4, strides=2)
        return {"scores": jq.softmax(jq.dense(jq.mean(x, (1, 2)), random_kernel(rng, (4, 3)), out=out))}

    return jq.capture(model, X[:1])


def test_runs_in_a_process_without_jqops(graph, tmp_path):
    (tmp_path / "codes").write_bytes(graph.export().serialize())
    (tmp_path / "floats").write_bytes(graph.export(X).serialize())
    np.save(tmp_path / "codes_in", jq.quantize(X[:1], IN).codes)
    np.save(tmp_path / "floats_in", X)
    subprocess.run([sys.executable, "-c", WITHOUT_JQOPS], cwd=tmp_path, check=True)
    expected = np.asarray(graph(X)["scores"].codes)
    np.testing.assert_array_equal(np.load(tmp_path / "codes_out.npy"), expected[:1], strict=True)
    np.testing.assert_array_equal(np.load(tmp_path / "floats_out.npy"), expected, strict=True)


def test_quantized_arrays_serialize_too(graph):
    restored = jax.export.deserialize(jax.export.export(jax.jit(graph))(X).serialize())
    actual, expected = restored.call(X)["scores"], graph(X)["scores"]
    assert actual.qparams == expected.qparams
    np.testing.assert_array_equal(actual.codes, expected.codes)


def test_symbolic_batch_size(graph):
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 6, 6, 2"), np.float32)
    np.testing.assert_array_equal(graph.export(any_batch).call(X)["scores"], graph(X)["scores"].codes)
