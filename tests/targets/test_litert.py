"""The "litert" target against LiteRT's reference kernels, on data that shows how each ratio is derived."""

import functools

import jax
import numpy as np
import pytest

import jqops as jq
from tests import micro
from tests.support import random_kernel, random_qarray, random_qparams

litert = functools.partial(micro.run_operator, runtime=micro.run_litert)
all_types = pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])


def assert_cases(function, cases):
    """`function(*arrays, out)` for (arrays, out, expected) cases of one shape, which share their programs."""
    traced = jax.jit(function)
    for arrays, out, expected in cases:
        np.testing.assert_array_equal(traced(*arrays, out).codes, expected, strict=True)


def near_ties(rng, dtype, shape, kernel_shape, per_channel, bias_dtype):
    """A layer whose accumulators lie around ties, where the least change to the ratio shows."""
    around = 0.02 * (256 if dtype == np.int16 else 1)
    x = random_qarray(rng, shape, random_qparams(rng, dtype, around))
    x = jq.QArray(np.clip(x.codes, x.qparams.zero_point - 2, x.qparams.zero_point + 2), x.qparams)
    scale, zero_point = random_kernel(rng, kernel_shape, per_channel).qparams.scale, 100 * (dtype == np.uint8)
    qparams = jq.QParams(scale, zero_point, np.uint8 if dtype == np.uint8 else np.int8, axis=-1)
    kernel = jq.QArray(rng.integers(-1, 2, kernel_shape) + zero_point, qparams)
    product, steps = np.float64(x.qparams.scale) * scale, 30000 if dtype == np.int16 else 100
    # Some ratios are simple fractions but for float32's rounding, so that results fall a hair from a tie.
    factor = rng.choice([2**26 / steps * rng.uniform(0.5, 1), 6], p=[0.7, 0.3]) * (
        2**8 if bias_dtype == np.int64 else 1
    )
    out = jq.QParams(np.max(product) * factor, 128 * (dtype == np.uint8), dtype)
    ties = (rng.integers(-steps, steps, kernel_shape[-1]) + 0.5) * np.float64(out.scale) / product
    return x, kernel, np.round(ties).astype(bias_dtype), out


# The types of the input and the bias, and whether the kernel is per-channel.
LAYERS = [
    (np.int8, np.int32, False),
    (np.int8, np.int32, True),
    (np.uint8, np.int32, False),
    (np.int16, np.int32, True),
    (np.int16, np.int64, False),
]


def linear_cases(code, options, axes, shapes, dtype, bias_dtype, per_channel, runtime=micro.run_litert):
    rng, cases = np.random.default_rng(0), []
    for _ in range(20):
        x, kernel, bias, out = near_ties(rng, dtype, *shapes, per_channel, bias_dtype)
        scale = kernel.qparams.scale
        weights = jq.QArray(kernel.codes.transpose(axes), kernel.qparams.replace(axis=axes.index(kernel.ndim - 1)))
        operands = [micro.fed(x), micro.constant(weights), micro.constant(bias, x.qparams.scale * scale)]
        expected = micro.run_operator(code, operands, micro.result((*x.shape[:-1], len(bias)), out), options, runtime)
        cases.append(([x, kernel], bias, out, expected))
    return cases


def assert_layers(function, cases):
    """Like `assert_cases`. Eager calls trace the scales and reuse their program, whatever the bias."""
    for arrays, bias, out, expected in cases:
        np.testing.assert_array_equal(function(*arrays, bias, out=out).codes, expected, strict=True)


@pytest.mark.parametrize(("dtype", "bias_dtype", "per_channel"), LAYERS)
def test_dense(dtype, bias_dtype, per_channel):
    shapes, options = ((16, 3), (3, 256)), micro.options("FullyConnected")
    cases = linear_cases("FULLY_CONNECTED", options, (1, 0), shapes, dtype, bias_dtype, per_channel)
    assert_layers(functools.partial(jq.dense, target="litert"), cases)
    (x, kernel), bias, out, expected = cases[0]
    concrete = jax.jit(lambda codes: jq.dense(jq.QArray(codes, x.qparams), kernel, bias, out=out, target="litert"))
    np.testing.assert_array_equal(concrete(x.codes).codes, expected, strict=True)


def test_micro_keeps_a_multiplier_for_dense():
    case = "FULLY_CONNECTED", micro.options("FullyConnected"), (1, 0), ((16, 3), (3, 256)), *LAYERS[0]
    cases = linear_cases(*case, runtime=micro.run_micro)
    assert_layers(jq.dense, cases)
    assert any((ours[3] != theirs[3]).any() for ours, theirs in zip(cases, linear_cases(*case)))


@pytest.mark.parametrize(("dtype", "bias_dtype", "per_channel"), LAYERS[1:4])
def test_conv2d(dtype, bias_dtype, per_channel):
    shapes, options = ((1, 4, 4, 2), (2, 1, 2, 256)), micro.options("Conv2D", strideH=1, strideW=1)
    options[1].quantizedBiasType = micro.schema.TensorType.INT32 if bias_dtype == np.int32 else 0
    cases = linear_cases("CONV_2D", options, (3, 0, 1, 2), shapes, dtype, bias_dtype, per_channel)
    assert_layers(functools.partial(jq.conv2d, target="litert"), cases)


@pytest.mark.parametrize(("dtype", "bias_dtype", "per_channel"), [LAYERS[2], LAYERS[4]])
def test_depthwise(dtype, bias_dtype, per_channel):
    shapes = (1, 4, 4, 256), (2, 1, 1, 256)
    options = micro.options("DepthwiseConv2D", strideH=1, strideW=1, depthMultiplier=1)
    cases = linear_cases("DEPTHWISE_CONV_2D", options, (2, 0, 1, 3), shapes, dtype, bias_dtype, per_channel)
    assert_layers(functools.partial(jq.conv2d, groups=256, target="litert"), cases)


@pytest.mark.parametrize(("dtype", "bias_dtype", "per_channel"), LAYERS[1:3])
def test_conv_transpose2d(dtype, bias_dtype, per_channel):
    rng, cases = np.random.default_rng(0), []
    options = micro.options("TransposeConv", strideH=2, strideW=2)
    for _ in range(20):
        x, kernel, bias, out = near_ties(rng, dtype, (1, 2, 2, 2), (2, 2, 2, 256), per_channel, bias_dtype)
        flipped = jq.QArray(kernel.codes[::-1, ::-1].transpose(3, 0, 1, 2), kernel.qparams.replace(axis=0))
        operands = [micro.constant(np.int32([1, 4, 4, 256])), micro.constant(flipped), micro.fed(x)]
        operands.append(micro.constant(bias, x.qparams.scale * kernel.qparams.scale))
        cases.append(
            ([x, kernel], bias, out, litert("TRANSPOSE_CONV", operands, micro.result((1, 4, 4, 256), out), options))
        )
    assert_layers(functools.partial(jq.conv_transpose2d, strides=2, target="litert"), cases)


def random_cases(dtype, shapes, oracle, around=0.05, count=20):
    rng, cases = np.random.default_rng(0), []
    for _ in range(count):
        arrays = [random_qarray(rng, shape, random_qparams(rng, dtype)) for shape in shapes]
        out = random_qparams(rng, dtype, around, 2.0)
        cases.append((arrays, out, oracle([*map(micro.fed, arrays)], out)))
    return cases


@all_types
def test_add_subtract_and_multiply(dtype):
    def oracle(operands, out):
        results = []
        for name in ("Add", "Sub", "Mul"):
            options = micro.options(name, fusedActivationFunction=micro.ACTIVATIONS["relu6"])
            options[1].potScaleInt16 = False
            results.append(litert(name.upper(), operands, micro.result((128, 256), out), options))
        return np.concatenate(results)

    def ours(a, b, out):
        functions = jq.add, jq.subtract, jq.multiply
        return jq.concatenate([function(a, b, out=out, activation="relu6", target="litert") for function in functions])

    assert_cases(ours, random_cases(dtype, [(128, 256), (256,)], oracle))


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_batch_matmul(dtype):
    def oracle(operands, out):
        return litert("BATCH_MATMUL", operands, micro.result((2, 32, 128), out), micro.options("BatchMatMul"))

    cases = random_cases(dtype, [(2, 32, 9), (9, 128)], oracle, 0.3)
    assert_cases(lambda a, b, out: jq.batch_matmul(a, b, out=out, target="litert"), cases)


@all_types
def test_pools_means_and_conversions(dtype):
    def ours(x, reals, out):
        results = [
            jq.avg_pool2d(x, (3, 2), strides=1, padding="SAME", target="litert"),
            jq.max_pool2d(x, (3, 2), strides=1, padding="SAME", target="litert"),
            jq.global_avg_pool2d(x, out=out, target="litert"),
            jq.mean(x, 3, out=out, keepdims=True, target="litert"),
            jq.maximum(x, jq.quantize(reals, x.qparams), target="litert"),
            jq.minimum(x, jq.quantize(reals, x.qparams), target="litert"),
            jq.requantize(x, out, target="litert"),
            jq.quantize(reals, out, target="litert"),
        ]
        return [*(y.codes for y in results), jq.dequantize(x)]

    rng, ours = np.random.default_rng(0), jax.jit(ours)
    pool = micro.options("Pool2D", strideH=1, strideW=1, filterHeight=3, filterWidth=2)
    kept = micro.options("Reducer", keepDims=True)
    for _ in range(10):
        x, out = random_qarray(rng, (8, 7, 6, 40), random_qparams(rng, dtype)), random_qparams(rng, dtype)
        reals = (rng.integers(out.qmin, out.qmax, x.shape) + 0.5).astype(np.float32) * out.scale
        other = litert("QUANTIZE", [micro.fed(reals)], micro.result(x.shape, x.qparams))
        theirs = [
            ("AVERAGE_POOL_2D", [micro.fed(x)], x.qparams, pool),
            ("MAX_POOL_2D", [micro.fed(x)], x.qparams, pool),
            ("MEAN", [micro.fed(x), micro.constant(np.int32([1, 2]))], out, kept),
            ("MEAN", [micro.fed(x), micro.constant(np.int32([3]))], out, kept),
            ("MAXIMUM", [micro.fed(x), micro.fed(jq.QArray(other, x.qparams))], x.qparams, (0, None)),
            ("MINIMUM", [micro.fed(x), micro.fed(jq.QArray(other, x.qparams))], x.qparams, (0, None)),
            ("QUANTIZE", [micro.fed(x)], out, (0, None)),
            ("QUANTIZE", [micro.fed(reals)], out, (0, None)),
            ("DEQUANTIZE", [micro.fed(x)], np.float32, (0, None)),
        ]
        for actual, (code, operands, kind, options) in zip(ours(x, reals, out), theirs):
            expected = litert(code, operands, micro.result(actual.shape, kind), options)
            np.testing.assert_array_equal(actual, expected, code, strict=True)
