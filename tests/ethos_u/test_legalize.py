"""Legalization: what Vela makes of its graphs, and that no code or gradient changes."""

import jax
import numpy as np
import pytest

import jqops as jq
from jqops import ethos_u, testing, tflite
from tests import vela
from tests.support import random_kernel, random_qarray

pytestmark = pytest.mark.usefixtures("quick_compiles")

SHAPE = (1, 12, 16, 8)
SIGNED, POSITIVE, BOTH = (jq.QParams.from_range(*bounds) for bounds in [(-1, 1), (0, 2), (-1, 2)])
ELEMENTWISE, IDENTITY = "binary_elementwise", "identity"


def legalized(graph, inputs):
    """The legal graph and its report, once its results and gradients are seen to be the same."""
    legal, report = ethos_u.legalize(graph)

    def loss(inputs, graph):
        results = jax.tree.leaves(graph(*inputs), is_leaf=lambda x: isinstance(x, jq.QArray))
        weighted = (jq.dequantize(y).ravel() * (np.arange(y.size, dtype=np.float32) % 7 - 2) for y in results)
        return sum(y.sum() for y in weighted), [y.frozen() for y in results]

    both = jax.jit(lambda inputs: [jax.grad(loss, has_aux=True)(inputs, each) for each in (graph, legal)])
    (expected_gradients, expected), (gradients, results) = both(inputs)
    testing.assert_codes_equal(results, expected)
    np.testing.assert_array_equal(gradients, expected_gradients)
    assert np.any(gradients) and [y.name for y in legal.outputs] == [y.name for y in graph.outputs]
    return legal, report


def vela_operations(graph, folder):
    tflite.save(graph, folder / "model.tflite")
    assert vela.cpu_operators(folder / "model.tflite") == []
    names = {"ELEMENTWISE": ELEMENTWISE, "POOL": IDENTITY, "CONV": "conv2d"}
    return tuple(names[operation["OP"]] for operation in vela.npu_program(folder / "model.tflite")[0])


@pytest.mark.parametrize(
    ("compare", "first", "second", "compared", "out", "expected"),
    [
        (jq.minimum, BOTH, BOTH, BOTH, BOTH, (ELEMENTWISE,)),
        (jq.maximum, BOTH, BOTH, BOTH, BOTH, (ELEMENTWISE,)),
        (jq.minimum, BOTH, BOTH, BOTH, SIGNED, (ELEMENTWISE, IDENTITY)),
        (jq.maximum, BOTH, BOTH, BOTH, SIGNED, (ELEMENTWISE, IDENTITY)),
        (jq.maximum, BOTH, BOTH, BOTH, BOTH.replace(zero_point=0), (ELEMENTWISE, IDENTITY)),
        (jq.maximum, BOTH, BOTH, POSITIVE, POSITIVE, (ELEMENTWISE, IDENTITY)),
        (jq.maximum, SIGNED, POSITIVE, POSITIVE, POSITIVE, (IDENTITY, ELEMENTWISE)),
    ],
)
def test_minimum_or_maximum_then_clip_then_requantize(compare, first, second, compared, out, expected, tmp_path):
    def model(a, b):
        y = compare(jq.quantize(a, first), jq.quantize(b, second), out=compared)
        return jq.requantize(jq.clip(y, -1, 1), out)

    rng = np.random.default_rng(0)
    inputs = [np.float32(rng.uniform(low, high, SHAPE)) for low, high in [(-1, 1), (0, 2)]]
    legal, report = legalized(jq.capture(model, *inputs), inputs)
    assert report.operations == vela_operations(legal, tmp_path) == expected
    if first == second == compared:
        assert len(legal.nodes) == len(expected) and legal.nodes[0].op.activation == "relu_n1_to_1"


def test_a_result_that_is_read_elsewhere_is_not_clipped():
    def model(x):
        q = jq.quantize(x, BOTH)
        largest = jq.requantize(jq.maximum(q, jq.transpose(q)), BOTH)
        return jq.relu(largest), jq.requantize(largest, BOTH), jq.requantize(q, BOTH)

    x = np.float32(np.random.default_rng(0).uniform(-1, 2, (8, 8)))
    assert ethos_u.legalize(legalized(jq.capture(model, x), [x])[0])[1].cpu_operators == ()


KERNEL = random_kernel(np.random.default_rng(0), (5, 5, 8, 8))


@pytest.mark.parametrize(
    ("function", "before"),
    [
        (lambda x: jq.depth_to_space(x, 2), "cpu"),
        (lambda x: jq.conv2d(x, KERNEL, out=jq.QParams(0.2), strides=4), "cpu"),
        (lambda x: jq.conv2d(x, KERNEL, out=jq.QParams(0.2), strides=4, padding=2), "unsupported"),
    ],
)
def test_rewrites_bring_nodes_onto_the_npu(function, before, tmp_path):
    x = np.asarray(random_qarray(np.random.default_rng(0), (2, *SHAPE[1:]), SIGNED).codes * SIGNED.scale)
    graph = jq.capture(lambda x: function(jq.quantize(x, SIGNED)), x[:1])
    assert [node.device for node in ethos_u.placement(graph).nodes] == [before]
    legal, report = legalized(graph, [x])
    assert {node.device for node in report.nodes} == {"npu"} and vela_operations(legal, tmp_path)


def test_activations_fuse_where_vela_fuses_them(tmp_path):
    def model(x):
        y = jq.sigmoid(jq.conv2d(x, KERNEL, out=BOTH))  # fused
        y = jq.tanh(jq.add(y, y, out=BOTH, activation="relu"))  # the output stage is taken
        y = jq.relu(jq.multiply(y, y, out=BOTH), out=POSITIVE)  # it rescales
        y = jq.subtract(y, y, out=BOTH)
        return y, jq.relu6(y)  # both are needed

    graph = jq.capture(model, jq.QArray(np.zeros(SHAPE, np.int8), SIGNED)).with_target("ethos_u")
    expected = ("conv2d", *(ELEMENTWISE, IDENTITY) * 3)
    assert ethos_u.placement(graph).operations == vela_operations(graph, tmp_path) == expected
