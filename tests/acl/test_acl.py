"""The "acl" target and its JSON graphs against Arm Compute Library 20.08.

The digests are those of the library's own outputs. With JQOPS_ACL set, the modules run on it again.
"""

import functools
import hashlib
import json

import jax
import numpy as np
import pytest

import jqops as jq
from jqops import acl
from tests.acl import library
from tests.support import random_qarray

A, B, OUT = (jq.QParams(s, z, np.uint8) for s, z in [(0.0156863, 127), (0.0117647, 85), (0.0235294, 128)])
add = functools.partial(jq.add, out=OUT, target="acl")


def all_pairs(scales, dtype):
    """Every pair of codes in whole vectors, in rows too short for one, in rows with both, and broadcast."""
    low = np.iinfo(dtype).min
    first, second, out = (jq.QParams(s, z + low, dtype) for s, z in zip(scales, (127, 85, 128)))
    a, b = np.indices((256, 256)) + low

    def model(a, b, column):
        def reshaped(*shape):
            return add(jq.reshape(a, shape), jq.reshape(b, shape), out=out)

        return add(a, b, out=out), reshaped(-1, 8), add(column, b, out=out), add(b, column, out=out)

    return model, [jq.QArray(a, first), jq.QArray(b, second), jq.QArray(a[:, :1], first)]


def ragged_rows():
    rng = np.random.default_rng(0)
    a, b = (random_qarray(rng, (50, 41), x.replace(scale=s)) for x, s in ((A, 0.03), (B, 0.01)))
    return lambda a, b: (add(a, b, out=OUT.replace(scale=0.02)), add(a, a)), [a, b]


def network(dtype, seed=0):
    rng, low = np.random.default_rng(seed), np.iinfo(dtype).min

    def layer(function, shape, **options):
        kernel = random_qarray(
            rng, shape, jq.QParams(rng.uniform(0.01, 0.02) / np.sqrt(np.prod(shape[:-1])), narrow=True)
        )
        bias, out = rng.integers(-999, 999, shape[-1]), jq.QParams(rng.uniform(0.02, 0.03), low + 110, dtype)
        return lambda x: function(x, kernel, bias, out=out, target="acl", **options)

    stem = layer(jq.conv2d, (3, 2, 3, 20), strides=2, activation="relu")
    depthwise, dilated = layer(jq.conv2d, (3, 3, 1, 20), groups=20), layer(jq.conv2d, (3, 3, 20, 20), dilation=2)
    dense = layer(jq.dense, (20, 10))

    def model(x):
        x = stem(x)
        y = add(x, dilated(depthwise(x)), out=x.qparams)
        pooled = [
            jq.avg_pool2d(y, 6, strides=1, target="acl"),
            jq.avg_pool2d(y, 3, strides=1, padding="SAME", target="acl"),
            jq.max_pool2d(y, 3, strides=2, padding=((0, 1), (1, 0)), target="acl"),
            jq.global_max_pool2d(y, target="acl"),
        ]
        return y, *pooled, dense(jq.global_avg_pool2d(y, keepdims=False, target="acl"))

    return model, [random_qarray(rng, (1, 24, 20, 3), jq.QParams(0.02, low + 120, dtype))]


def float_sum():
    return lambda a, b: (jq.add(a, b),), list(np.random.default_rng(0).normal(size=(2, 5, 19)).astype(np.float32))


CASES = {
    "uint8 pairs": (lambda: all_pairs([x.scale for x in (A, B, OUT)], np.uint8), "92f180acb36c6b0a"),
    "int8 pairs, many ties": (lambda: all_pairs((0.07, 0.03, 0.06), np.int8), "eded8972519047b7"),
    "ragged rows": (ragged_rows, "acd4e713508362a9"),
    "uint8 network": (lambda: network(np.uint8), "3a741c3339bcfc2b"),
    "int8 network": (lambda: network(np.int8), "c9fcd706d21a44a7"),
    "float32": (float_sum, "9e98e3808d8d148e"),
}


def data(arrays):
    return [np.asarray(getattr(x, "codes", x)) for x in arrays]


def digest(arrays):
    return hashlib.sha256(b"".join(x.tobytes() for x in data(arrays))).hexdigest()[:16]


@pytest.mark.parametrize("name", CASES)
def test_codes_are_the_librarys(name):
    (model, inputs), recorded = CASES[name][0](), CASES[name][1]
    graph = jq.capture(model, *inputs)
    results, modules = graph(*inputs), acl.lower(graph)
    if library.COMMAND:
        tensors = library.run_modules(modules, {t.name: x for t, x in zip(graph.inputs, data(inputs))})
        for tensor, actual in zip(graph.outputs, data(results)):
            np.testing.assert_array_equal(actual, tensors[tensor.name], tensor.name, strict=True)
    assert digest(results) == recorded
    if "network" not in name:
        assert digest(jax.jit(model)(*inputs)) == recorded  # with traced scales


def test_the_json_of_a_quantized_add():
    a, b = jq.QArray(np.zeros((1, 4), np.uint8), A), jq.QArray(np.zeros((1, 4), np.uint8), B)
    (module,) = acl.lower(jq.capture(add, a, b))
    description = json.loads(module.json)
    *leaves, kernel = description.pop("nodes")
    assert description == {"arg_nodes": [*range(8)], "heads": [[8, 0, 0]], "node_row_ptr": [*range(10)]}
    tensor = {"shape": [[[1, 4]]], "dtype": [["uint8"]]}
    scalars = [("const", {"shape": [[[]]], "dtype": [[dtype]]}) for dtype in ("float32", "int32")]
    assert [(leaf["op"], leaf["attrs"]) for leaf in leaves] == [("input", tensor)] * 2 + scalars * 3
    assert kernel == {
        "op": "kernel",
        "name": "qnn.add",
        "inputs": [[at, 0, 0] for at in range(8)],
        "attrs": tensor | {"num_inputs": "8", "num_outputs": "1", "lhs_axis": [["-1"]], "rhs_axis": [["-1"]]},
    }
    assert [*module.constants.values()] == [value for x in (A, B, OUT) for value in (x.scale, x.zero_point)]


def test_the_archive_holds_the_modules_and_survives_a_refusal(tmp_path):
    model, inputs = network(np.uint8)
    graph, path = jq.capture(model, *inputs), tmp_path / "model.zip"
    acl.save(graph, path)
    with pytest.raises(ValueError, match=r"node 'conv2d'.*with_target\('acl'\)"):
        acl.save(graph.with_target("tflite_micro"), path)
    with np.load(path) as archive:
        index = json.loads(archive["index.json"])
        assert index["outputs"] == [tensor.name for tensor in graph.outputs]
        for entry, module in zip(index["modules"], acl.lower(graph), strict=True):
            assert archive[f"{entry['symbol']}.json"].decode() == module.json
            np.testing.assert_equal({name: archive[name] for name in entry["constants"]}, module.constants)


def kernel(*shape, scale=0.1, code=1):
    return jq.QArray(np.full(shape, code), jq.QParams(scale, axis=-1))


def signed_conv(x):
    return jq.conv2d(jq.QArray(x, jq.QParams(1.0)), kernel(1, 1, 2, 2, code=-128), out=jq.QParams(1.0), target="acl")


def test_weights_that_overflow_the_signed_kernels_are_refused():
    with pytest.raises(ValueError, match="-128"):
        acl.lower(jq.capture(signed_conv, np.zeros((1, 4, 4, 2), np.int8)))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: jq.mean(x, (1, 2)), "node 'mean'.*has no mean"),
        (lambda x: jq.conv2d(x, kernel(1, 1, 2, 2, scale=[0.1, 0.2]), out=OUT), "one scale"),
        (lambda x: jq.conv2d(x, kernel(2, 2, 1, 2), groups=2, out=OUT), "3x3 or 5x5"),
        (lambda x: jq.conv2d(x, kernel(1, 1, 2, 2), out=jq.QParams(1.0)), "uint8 data and a int8 result"),
        (lambda x: jq.max_pool2d(x, (2, 1)), "swaps"),
        (lambda x: jq.avg_pool2d(x, 2, out=OUT), "cannot go from"),
        (lambda x: jq.avg_pool2d(x, 3, padding=1, count_padding=True), "code 0"),
        (lambda x: add(x, x, activation="relu"), "cannot fuse 'relu'"),
    ],
)
def test_other_nodes_are_refused(function, message):
    with pytest.raises(ValueError, match=message):
        acl.lower(jq.capture(function, jq.QArray(np.zeros((1, 4, 4, 2), np.uint8), A), target="acl"))
