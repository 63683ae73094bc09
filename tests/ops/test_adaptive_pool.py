"""Adaptive and global pools against ONNX Runtime and TFLite Micro."""

import itertools

import jax
import numpy as np
import pytest

import jqops as jq
from jqops import tflite
from tests import micro
from tests.ort import assert_within_one_code, nchw, nhwc, reals, run_onnx
from tests.support import random_qarray

X, OUT = jq.QParams(0.03, -7), jq.QParams(0.017, 11)


def onnx_adaptive(x, sizes):
    """ONNX Runtime's global average of each window of channels-first data."""
    result = np.empty((*x.shape[:2], *sizes), np.float32)
    for place in itertools.product(*map(range, sizes)):
        bounds = [(np.floor(i * n / k), np.ceil((i + 1) * n / k)) for i, n, k in zip(place, x.shape[2:], sizes)]
        window = x[..., *(slice(int(start), int(stop)) for start, stop in bounds)]
        result[..., *place] = run_onnx("GlobalAveragePool", np.ascontiguousarray(window)).reshape(x.shape[:2])
    return result


def pools(x, out=None):
    """Of NHWC data 6 by 10: one window, even ones, uneven ones, more outputs than inputs, and as many."""
    rows = jq.reshape(jq.transpose(x, (0, 3, 1, 2)), (x.shape[0], -1, 10))
    flat = [jq.adaptive_avg_pool1d(rows, size, out=out) for size in (1, 5, 4, 13, 10)]
    planes = jq.reshape(rows, (x.shape[0], -1, 6, 10))
    first = [jq.adaptive_avg_pool2d(planes, size, out=out, channels_first=True) for size in ((3, 2), (1, 3))]
    last = [jq.adaptive_avg_pool2d(x, size, out=out) for size in (1, (2, 5), 4)]
    wide = out and out.replace(scale=3 * out.scale)
    return flat, first, last, jq.global_avg_pool2d(x, out=out), jq.global_max_pool2d(x, out=wide)


@pytest.mark.parametrize("bits", [8, 16])
def test_against_onnx_runtime(bits):
    source, out = (X, OUT) if bits == 8 else (jq.QParams(s, 0, np.int16) for s in (1e-4, 6e-5))
    x = random_qarray(np.random.default_rng(0), (2, 6, 10, 5), source)
    planes = nchw(reals(x))
    quantized, floats = jax.jit(lambda codes, y: (pools(jq.QArray(codes, source), out), pools(y)))(x.codes, reals(x))
    expected = [onnx_adaptive(planes.reshape(2, -1, 10), y.shape[2:]) for y in floats[0]]
    expected += [onnx_adaptive(planes, y.shape[2:]) for y in floats[1]]
    expected += [nhwc(onnx_adaptive(planes, y.shape[1:3])) for y in floats[2]]
    expected += [nhwc(run_onnx(name, planes.copy())) for name in ("GlobalAveragePool", "GlobalMaxPool")]
    quantized = jax.tree.leaves(quantized, is_leaf=lambda y: isinstance(y, jq.QArray))
    for codes, values, wanted in zip(quantized, jax.tree.leaves(floats), expected, strict=True):
        np.testing.assert_allclose(values, wanted, atol=2e-6)
        assert_within_one_code(codes, wanted)


def test_every_size_ships_to_micro_exactly(tmp_path):
    x = random_qarray(np.random.default_rng(0), (1, 6, 10, 5), X)
    graph = jq.capture(lambda x: pools(x, OUT), x)
    tflite.save(graph, tmp_path / "pools.tflite")
    expected = micro.run_micro((tmp_path / "pools.tflite").read_bytes(), x.codes, outputs=len(graph.outputs))
    results = jax.tree.leaves(graph(x), is_leaf=lambda y: isinstance(y, jq.QArray))
    for actual, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(actual.codes, wanted, strict=True)


def test_the_same_width_changes_nothing():
    x = jq.QArray([[[1, 2, 3]]], X)
    assert jq.adaptive_avg_pool1d(x, [3]) is x


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: jq.adaptive_avg_pool1d(x, 0), "output_size=0"),
        (lambda x: jq.adaptive_avg_pool1d(x, 2, implementation="pallas"), "only size 1"),
        (lambda x: jq.adaptive_avg_pool1d(x, 4, target="tpu"), "Unknown target"),
        (lambda x: jq.adaptive_avg_pool1d(np.ones((1, 2, 0)), 2), "no elements"),
        (lambda x: jq.adaptive_avg_pool2d(x, 2), "Expected NHWC"),
        (lambda x: jq.global_max_pool2d(x, channels_first=True), "Expected NCHW"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(jq.QArray(np.ones((1, 2, 4), np.int8), X))
