"""The shapes at which the CPU path changes its formulation."""

import jax
import numpy as np
import pytest

import jqops as jq
from jqops._backends.xla.reduce import sum_over
from tests import micro
from tests.ops.test_micro_core import bias_of, linear_case, stored
from tests.support import assert_codes


def assert_convolution_equals_micro(kernel_shape, size=24, stride=1):
    rng, extent = np.random.default_rng(0), -(-size // stride)
    x, kernel, bias, out = linear_case(rng, np.int8, (2, size, size, kernel_shape[2]), kernel_shape)
    steps = {"strideH": stride, "strideW": stride, "dilationHFactor": 1, "dilationWFactor": 1}
    expected = micro.run_operator(
        "CONV_2D",
        [micro.fed(x), stored(kernel, (3, 0, 1, 2), 0), bias_of(bias, x, kernel)],
        micro.result((2, extent, extent, kernel_shape[3]), out),
        micro.options("Conv2D", padding=micro.PADDINGS["SAME"], **steps),
    )
    assert_codes(lambda x, kernel, out: jq.conv2d(x, kernel, bias, out=out, strides=stride), [x, kernel], out, expected)


@pytest.mark.parametrize("kernel_shape", [(1, 1, 8, 16), (1, 1, 3, 9), (1, 1, 32, 96), (3, 3, 1, 40), (3, 3, 3, 16)])
def test_shallow_convolutions_equal_micro(kernel_shape):
    assert_convolution_equals_micro(kernel_shape)


@pytest.mark.parametrize(
    ("kernel_shape", "size", "stride"),
    [((7, 7, 3, 16), 23, 2), ((7, 7, 3, 16), 24, 2), ((3, 3, 11, 16), 9, 1), ((3, 3, 18, 16), 9, 1)],
    ids=["odd rows", "even rows", "odd steps", "lengthened run"],
)
def test_patches_copied_in_pairs_of_bytes_equal_micro(kernel_shape, size, stride):
    assert_convolution_equals_micro(kernel_shape, size, stride)


def attention_over_pixels(images, kernel, weights):
    qparams = jq.QParams(0.05, 3)
    x = jq.conv2d(jq.QArray(images, qparams), jq.QArray(kernel, jq.QParams(0.001)), out=qparams)
    x = jq.multiply(x, jq.mean(x, (1, 2), keepdims=True), out=qparams)
    x = jq.batch_matmul(x, x, transpose_b=True, out=(scores := jq.QParams(0.2)))
    return jq.dense(x, jq.QArray(weights, jq.QParams(0.004)), out=scores).codes


def test_tuned_formulations_take_symbolic_sizes_and_explicit_axes():
    rng, function = np.random.default_rng(0), jax.jit(attention_over_pixels)
    images, *weights = (rng.integers(-127, 128, shape, np.int8) for shape in [(2, 6, 6, 3), (3, 3, 3, 16), (6, 8)])
    expected = function(images, *weights)
    assert len(np.unique(expected)) > 10
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 6, 6, 3"), np.int8)
    np.testing.assert_array_equal(jax.export.export(function)(any_batch, *weights).call(images, *weights), expected)
    with jax.set_mesh(jax.make_mesh((1, 1), ("batch", "model"))):
        sharded = jax.device_put((images, *weights), (jax.P("batch"), jax.P(), jax.P(None, "model")))
        np.testing.assert_array_equal(function(*sharded), expected)


def test_the_float32_product_holds_the_largest_sums():
    x = jq.QArray(np.repeat(np.int8([-128, 127]), 32 * 256).reshape(2, 16, 16, 32), jq.QParams(1.0))
    kernel = jq.QArray(np.tile(np.int8([-128, 127, 1]), (1, 1, 32, 32)), jq.QParams(1.0))
    with jax.default_matmul_precision("bfloat16"):
        total = jax.jit(lambda codes: jq.conv2d(jq.QArray(codes, x.qparams), kernel, out="accumulator").codes)(x.codes)
    np.testing.assert_array_equal(total, x.codes.astype(np.int32) @ kernel.codes[0, 0].astype(np.int32), strict=True)


@pytest.mark.parametrize(
    ("shape", "axes", "dtype"),
    [((3, 12, 32, 64), (1, 3), np.uint8), ((2, 3, 112, 112), (0, 2, 3), np.int8), ((2, 60, 100), (1, 2), np.int16)],
)
def test_sums_in_two_passes_equal_numpy(shape, axes, dtype):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).choice(np.array([limits.min, limits.max, limits.max], dtype), shape)
    for keepdims, total in enumerate(jax.jit(lambda x: [sum_over(x, axes), sum_over(x, axes, True)])(x)):
        np.testing.assert_array_equal(total, x.sum(axes, np.int32, keepdims=bool(keepdims)), strict=True)
