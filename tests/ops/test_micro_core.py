"""Convolutions, products, elementwise operators, pools and means against TFLite Micro."""

import jax
import numpy as np
import pytest
from hypothesis import given

import jqops as jq
from tests import micro
from tests.support import assert_codes, random_kernel, random_qarray, random_qparams, random_scale, seeds

both_widths = pytest.mark.parametrize("dtype", [np.int8, np.int16])


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def sizes(rng, low, high, count):
    return tuple(int(size) for size in rng.integers(low, high + 1, count))


def linear_case(rng, dtype, input_shape, kernel_shape, per_channel=True):
    """An input, a kernel, a bias, and output parameters under which few results saturate."""
    x = random_qarray(rng, input_shape, random_qparams(rng, dtype))
    kernel = random_kernel(rng, kernel_shape, per_channel)
    wide = dtype == np.int16 and rng.random() < 0.6
    bias = rng.integers(-(2**13), 2**13, kernel_shape[-1]) << (8 if dtype == np.int16 else 0)
    spread = np.sqrt(np.prod(kernel_shape[:-1])) * 150 * np.mean(kernel.qparams.scale) * x.qparams.scale
    out = random_qparams(rng, dtype, spread * (256 if dtype == np.int16 else 1), 2.0)
    return x, kernel, bias.astype(np.int64 if wide else np.int32), out


def stored(kernel, axes, channel_axis):
    """A kernel in the file's axis order."""
    return micro.constant(np.transpose(kernel.codes, axes), kernel.qparams.scale, channel_axis)


def bias_of(bias, x, kernel):
    return micro.constant(bias, x.qparams.scale * kernel.qparams.scale)


@both_widths
@pytest.mark.parametrize("kind", ["plain", "pointwise", "grouped", "depthwise"])
@given(seed=seeds)
def test_conv2d(kind, dtype, seed):
    rng = np.random.default_rng(seed)
    groups = {"grouped": int(rng.integers(2, 4)), "depthwise": pick(rng, [2, 8, 19])}.get(kind, 1)
    inputs, outputs = (1, pick(rng, [1, 1, 2])) if kind == "depthwise" else sizes(rng, 2, 18, 2)
    size = (1, 1) if kind == "pointwise" else sizes(rng, 1, 4, 2)
    shape = (int(rng.integers(1, 4)), *sizes(rng, 7, 14, 2), inputs * groups)
    x, kernel, bias, out = linear_case(rng, dtype, shape, (*size, inputs, outputs * groups), rng.random() < 0.8)
    strides, dilation, padding = sizes(rng, 1, 3, 2), sizes(rng, 1, 2, 2), pick(rng, ["SAME", "VALID"])
    activation = pick(rng, list(micro.ACTIVATIONS))

    def conv(x, kernel, out):
        geometry = {"strides": strides, "dilation": dilation, "padding": padding, "groups": groups}
        return jq.conv2d(x, kernel, bias, out=out, activation=activation, **geometry)

    fields = {
        "padding": micro.PADDINGS[padding],
        "strideH": strides[0],
        "strideW": strides[1],
        "dilationHFactor": dilation[0],
        "dilationWFactor": dilation[1],
        "fusedActivationFunction": micro.ACTIVATIONS[activation],
    }
    if kind == "depthwise":
        if dtype == np.int16:
            bias = bias.astype(np.int64)  # the only width that this kernel reads
        code, weights = "DEPTHWISE_CONV_2D", stored(kernel, (2, 0, 1, 3), 3)
        options = micro.options("DepthwiseConv2D", depthMultiplier=outputs, **fields)
    else:
        code, weights, options = "CONV_2D", stored(kernel, (3, 0, 1, 2), 0), micro.options("Conv2D", **fields)
    result = micro.result(jax.eval_shape(conv, x, kernel, out).shape, out)
    expected = micro.run_operator(code, [micro.fed(x), weights, bias_of(bias, x, kernel)], result, options)
    assert_codes(conv, [x, kernel], out, expected)


@both_widths
@pytest.mark.parametrize("per_channel", [False, True])
@given(seed=seeds)
def test_dense(per_channel, dtype, seed):
    rng = np.random.default_rng(seed)
    rows, features, outputs = sizes(rng, 1, 150, 3)
    x, kernel, bias, out = linear_case(rng, dtype, (rows, features), (features, outputs), per_channel)
    activation = pick(rng, list(micro.ACTIVATIONS))
    options = micro.options("FullyConnected", fusedActivationFunction=micro.ACTIVATIONS[activation])
    operands = [micro.fed(x), stored(kernel, (1, 0), 0), bias_of(bias, x, kernel)]
    expected = micro.run_operator("FULLY_CONNECTED", operands, micro.result((rows, outputs), out), options)
    assert_codes(lambda x, w, out: jq.dense(x, w, bias, out=out, activation=activation), [x, kernel], out, expected)


@both_widths
@given(seed=seeds)
def test_batch_matmul(dtype, seed):
    rng = np.random.default_rng(seed)
    (m, k, n), flips = sizes(rng, 1, 40, 3), rng.random(2) < 0.5
    batches = pick(rng, [((2, 3), (2, 3)), ((3,), ()), ((2, 1), (3,)), ((), ())])
    a = random_qarray(rng, (*batches[0], *((k, m) if flips[0] else (m, k))), random_qparams(rng, dtype))
    b = random_qarray(rng, (*batches[1], *((n, k) if flips[1] else (k, n))), random_qparams(rng, dtype))
    out = random_qparams(rng, dtype, 0.1 * np.sqrt(k))
    options = micro.options("BatchMatMul", adjX=bool(flips[0]), adjY=bool(flips[1]))
    result = micro.result((*np.broadcast_shapes(*batches), m, n), out)
    expected = micro.run_operator("BATCH_MATMUL", [micro.fed(a), micro.fed(b)], result, options)

    def product(a, b, out):
        return jq.batch_matmul(a, b, out=out, transpose_a=flips[0], transpose_b=flips[1])

    assert_codes(product, [a, b], out, expected)


@both_widths
@pytest.mark.parametrize(("function", "name"), [(jq.add, "Add"), (jq.subtract, "Sub"), (jq.multiply, "Mul")])
@given(seed=seeds)
def test_binary(function, name, dtype, seed):
    rng = np.random.default_rng(seed)
    shape = (2, *sizes(rng, 8, 24, 3))
    shapes = (
        rng.permutation([0, 1]),
        [shape, pick(rng, [shape, shape, shape[-1:], (2, 1, 1, shape[3]), (1,)])],
    )
    a, b = (random_qarray(rng, shapes[1][at], random_qparams(rng, dtype)) for at in shapes[0])
    out, activation = random_qparams(rng, dtype, 0.05), pick(rng, list(micro.ACTIVATIONS))
    options = micro.options(name, fusedActivationFunction=micro.ACTIVATIONS[activation])
    expected = micro.run_operator(name.upper(), [micro.fed(a), micro.fed(b)], micro.result(shape, out), options)
    assert_codes(lambda a, b, out: function(a, b, out=out, activation=activation), [a, b], out, expected)


@both_widths
@pytest.mark.parametrize(("function", "code"), [(jq.maximum, "MAXIMUM"), (jq.minimum, "MINIMUM")])
def test_extremum(function, code, dtype):
    rng = np.random.default_rng(0)
    out = random_qparams(rng, dtype)
    a, b = random_qarray(rng, (2, 9, 9, 8), out), random_qarray(rng, (9, 1, 8), out)
    expected = micro.run_operator(code, [micro.fed(a), micro.fed(b)], micro.result(a.shape, out))
    assert_codes(lambda a, b, out: function(a, b, out=out), [a, b], out, expected)


@both_widths
@pytest.mark.parametrize(("function", "code"), [(jq.avg_pool2d, "AVERAGE_POOL_2D"), (jq.max_pool2d, "MAX_POOL_2D")])
@given(seed=seeds)
def test_pool(function, code, dtype, seed):
    rng = np.random.default_rng(seed)
    x = random_qarray(rng, (2, *sizes(rng, 5, 15, 3)), random_qparams(rng, dtype))
    window = x.shape[1:3] if rng.random() < 0.2 else sizes(rng, 1, 5, 2)
    strides, padding, activation = (
        sizes(rng, 1, 3, 2),
        pick(rng, ["SAME", "VALID"]),
        pick(rng, list(micro.ACTIVATIONS)),
    )

    def pool(x, out):
        return function(x, window, strides=strides, padding=padding, activation=activation, out=out)

    options = micro.options(
        "Pool2D",
        padding=micro.PADDINGS[padding],
        strideH=strides[0],
        strideW=strides[1],
        filterHeight=window[0],
        filterWidth=window[1],
        fusedActivationFunction=micro.ACTIVATIONS[activation],
    )
    result = micro.result(jax.eval_shape(pool, x, None).shape, x.qparams)
    assert_codes(pool, [x], x.qparams, micro.run_operator(code, [micro.fed(x)], result, options))


@both_widths
@given(seed=seeds)
def test_mean(dtype, seed):
    rng = np.random.default_rng(seed)
    axes, keepdims = pick(rng, [(1, 2), (3,), (1,), (2, 3)]), bool(rng.random() < 0.5)
    x = random_qarray(rng, (3, *sizes(rng, 1, 40, 2), pick(rng, [7, 64, 130])), random_qparams(rng, dtype))
    out = x.qparams if rng.random() < 0.3 else random_qparams(rng, dtype)
    result = micro.result(np.mean(x.codes, axes, keepdims=keepdims).shape, out)
    operands = [micro.fed(x), micro.constant(np.int32(axes))]
    expected = micro.run_operator("MEAN", operands, result, micro.options("Reducer", keepDims=keepdims))
    assert_codes(lambda x, out: jq.mean(x, axes, out=out, keepdims=keepdims), [x], out, expected)


@pytest.mark.parametrize(
    ("source", "dtype"),
    [
        ("int8", "int8"),
        ("int8", "int16"),
        ("int16", "int8"),
        ("int16", "int32"),
        ("uint8", "int8"),
        ("int32", "int8"),
    ],
)
@given(seed=seeds)
def test_requantize(source, dtype, seed):
    rng = np.random.default_rng(seed)

    def qparams(name):
        return jq.QParams(random_scale(rng, 2e-9), 0, name) if name == "int32" else random_qparams(rng, name)

    x = random_qarray(rng, (4096,), qparams(source))
    out = qparams(dtype) if dtype != "int32" else jq.QParams(random_scale(rng, 1e-7), 0, dtype)
    expected = micro.run_operator("QUANTIZE", [micro.fed(x)], micro.result(x.shape, out))
    assert_codes(jq.requantize, [x], out, expected)


@both_widths
@given(seed=seeds)
def test_quantize_near_ties_and_dequantize(dtype, seed):
    rng = np.random.default_rng(seed)
    out = random_qparams(rng, dtype)
    ties = (rng.integers(2 * out.qmin, 2 * out.qmax, (1024, 4)) + 0.5).astype(np.float32) * out.scale
    x = np.nextafter(ties, ties * rng.integers(0, 3, ties.shape).astype(np.float32))
    expected = micro.run_operator("QUANTIZE", [micro.fed(x)], micro.result(x.shape, out))
    concrete, traced = jax.jit(lambda x, qparams: (jq.quantize(x, out), jq.quantize(x, qparams)))(x, out)
    for q in (concrete, traced, jq.quantize(x, out)):
        np.testing.assert_array_equal(q.codes, expected, strict=True)
    reals = micro.run_operator("DEQUANTIZE", [micro.fed(traced)], micro.result(x.shape, np.float32))
    np.testing.assert_array_equal(jax.jit(jq.dequantize)(traced), reals, strict=True)
