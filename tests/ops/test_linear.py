"""Type checks, biases, and the formulations that convolutions choose among."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jqops as jq
from tests.support import random_kernel, random_qarray, random_qparams

OUT = jq.QParams(0.1)


def zeros(shape, scale=0.1, zero_point=0, axis=None, dtype=np.int8):
    return jq.QArray(np.zeros(shape, dtype), jq.QParams(scale, zero_point, dtype, axis))


IMAGE, KERNEL = zeros((1, 5, 5, 3)), zeros((3, 3, 3, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: jq.conv2d(zeros((1, 5, 5, 3), [1.0] * 3, axis=3), KERNEL, out=OUT),
            r"conv2d: the input must have a float32 scale.*shape \(\).*Got shapes \(3,\).*int8, axis=3",
        ),
        (lambda: jq.dense(zeros((2, 3), 1.0, [0, 1, 2], axis=1), zeros((3, 4)), out=OUT), r"dense.*\(\) and \(3,\)"),
        (
            lambda: jq.conv2d(IMAGE, zeros((3, 3, 3, 4), [1.0] * 3, axis=2), out=OUT),
            r"conv2d.*\(4,\) along its output axis 3.*\(3,\).*along axis 2.*int8",
        ),
        (lambda: jq.dense(zeros((2, 4)), zeros((4, 4), [1.0] * 4, axis=0), out=OUT), "output axis 1.*along axis 0"),
        (lambda: jq.conv2d(IMAGE, zeros((3, 3, 2, 4)), out=OUT), "has 3 channels.*expects 2"),
        (lambda: jq.conv2d(IMAGE, KERNEL, np.zeros(3), out=OUT), r"bias of shape \(4,\).*\(3,\)"),
        (lambda: jq.conv2d(IMAGE, KERNEL), "out="),
        (lambda: jq.conv2d(IMAGE, np.zeros((3, 3, 3, 4)), out=OUT), "operand 2 is a plain"),
        (lambda: jq.conv2d(IMAGE, KERNEL, out=OUT, activation="gelu"), "'gelu'.*'relu6'"),
        (lambda: jq.conv2d(IMAGE, KERNEL, out=OUT, strides=0), "strides=0"),
        (lambda: jq.conv2d(IMAGE, KERNEL, out=OUT, padding="FULL"), "padding='FULL'"),
        (lambda: jq.conv2d(IMAGE, KERNEL, out=OUT, padding="VALID", dilation=3), r"spans \(7, 7\)"),
        (lambda: jq.conv2d(IMAGE, KERNEL, out=OUT, bias_bits=64), "int16"),
        (lambda: jq.dense(zeros((1, 140_000)), zeros((140_000, 1)), out=OUT), "140000 products.*overflow"),
        (lambda: jq.dense(zeros((1, 2), dtype=np.int32), zeros((2, 1)), out=OUT), "int32 codes"),
        (lambda: jq.dense(zeros((1, 2)), zeros((2, 1), 1e-12), [1.0], out=OUT), "channel 0.*quantize_kernel"),
        (lambda: jq.mean(zeros((1, 70_000), dtype=np.int16), 1), "overflow"),
        (lambda: jq.add(zeros((2, 3)), zeros((2,)), out=OUT), r"add: shapes \(2, 3\) and \(2,\)"),
    ],
)
def test_bad_input_is_refused_while_tracing(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(call)


def test_padding_is_the_zero_point():
    x = jq.QArray(np.full((1, 3, 3, 1), -128), jq.QParams(1.0, -128))
    kernel = jq.QArray(np.ones((3, 3, 1, 1), np.int8), jq.QParams(1.0))
    assert not jq.conv2d(x, kernel, out="accumulator").codes.any()


def test_a_near_zero_filter_keeps_its_bias():
    def layer(weight, bias):
        x = jq.QArray([[100]], jq.QParams(1 / 128))
        kernel = jq.quantize_kernel(weight, bias=bias, input_qparams=x.qparams)
        return jq.dense(x, kernel, bias, out=jq.QParams(0.02)).codes

    weight, bias = np.float32([[1e-9]]), np.float32([-1.2157])
    assert layer(weight, bias).item() == jax.jit(layer)(weight, bias).item() == -61


def test_average_pool_rounds_away_and_does_not_overflow():
    assert jq.avg_pool2d(jq.QArray(np.reshape([-1, -1, -2, -2], (1, 2, 2, 1)), OUT), 2).codes.item() == -2
    x = jq.QArray(np.full((1, 17, 17, 1), 32767), jq.QParams(1.0, dtype=np.int16))
    assert jq.avg_pool2d(x, 17).codes.item() == 32767


def test_maximum_compares_values():
    a, b = jq.QArray([10], jq.QParams(0.1)), jq.QArray([50], jq.QParams(0.01))
    assert jq.maximum(a, b, out=jq.QParams(0.1)).codes.item() == 10


def test_huge_ratios_saturate():
    a, out = jq.QArray([-100, 0, 100], jq.QParams(1e3)), jq.QParams(1e-6)
    assert jq.multiply(a, jq.QArray([100], a.qparams), out=out).codes.tolist() == [-128, 0, 127]
    assert jq.add(a, a, out=out).codes.tolist() == [-128, 0, 127]


# (input shape, kernel shape, strides, groups): one for each formulation, at the sizes of real layers.
LAYERS = [
    ((2, 96, 96, 3), (3, 3, 3, 8), 2, 1),
    ((1, 64, 64, 3), (7, 7, 3, 64), 2, 1),
    ((2, 49, 10, 1), (10, 4, 1, 64), 2, 1),
    ((8, 32, 32, 16), (3, 3, 16, 16), 1, 1),
    ((1, 28, 28, 24), (3, 3, 24, 5), 1, 1),
    ((2, 48, 48, 8), (1, 1, 8, 4), 1, 1),
    ((2, 16, 16, 32), (1, 1, 32, 64), 2, 1),
    ((8, 28, 28, 144), (3, 3, 1, 144), 1, 144),
    ((3, 48, 48, 8), (3, 3, 1, 8), 1, 8),
    ((4, 47, 48, 4), (5, 3, 1, 8), 2, 4),
    ((2, 14, 14, 32), (3, 3, 8, 16), 1, 4),
]


@pytest.mark.parametrize(("shape", "kernel_shape", "strides", "groups"), LAYERS)
def test_every_formulation_equals_the_float_convolution(shape, kernel_shape, strides, groups):
    """Unit scales and small cotangents keep every float32 sum exact, so gradients are equal too."""
    rng = np.random.default_rng(0)
    qparams = random_qparams(rng).replace(scale=1.0)
    x = np.float32(random_qarray(rng, shape, qparams).codes) - np.float32(qparams.zero_point)
    kernel = np.float32(random_kernel(rng, kernel_shape).codes)

    def ours(x, kernel):
        operands = jq.quantize(x, qparams), jq.quantize(kernel, jq.QParams(1.0))
        return jq.dequantize(jq.conv2d(*operands, out="accumulator", strides=strides, groups=groups))

    def reference(x, kernel):
        numbers = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, kernel, (strides, strides), "SAME", None, None, numbers, groups)

    cotangent = np.float32(rng.integers(-1, 2, jax.eval_shape(reference, x, kernel).shape))

    @jax.jit
    def results(x, kernel, cotangent):
        passes = (jax.vjp(function, x, kernel) for function in (ours, reference))
        return [(y, *pull_back(cotangent)) for y, pull_back in passes]

    for actual, expected in zip(*results(x, kernel, cotangent)):
        np.testing.assert_array_equal(actual, expected)


def test_the_backward_pass_keeps_codes_and_masks():
    def block(x, kernel):
        y = jq.conv2d(jq.quantize(x, OUT), jq.quantize_kernel(kernel), out=OUT, activation="relu")
        return jq.dequantize(y)

    x = jnp.zeros((4, 16, 16, 8))
    saved = jax.tree.leaves(jax.eval_shape(lambda *inputs: jax.vjp(block, *inputs)[1], x, jnp.zeros((3, 3, 8, 8))))
    assert sorted(leaf.dtype.name for leaf in saved if leaf.size >= x.size) == ["bool", "bool", "int8"]
