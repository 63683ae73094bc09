"""QParams, QArray, and the conversions between reals and codes."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jqops as jq


def test_importing_needs_neither_flax_nor_tflite():
    heavy = {"flax", "ai_edge_litert", "tflite_micro", "jax.experimental.pallas"}
    check = f"import sys, jqops; assert not {heavy} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jq.QParams(0.0), "scale 0.0.*positive"),
        (lambda: jq.QParams(-1.0), "scale -1.0"),
        (lambda: jq.QParams(np.nan), "scale nan"),
        (lambda: jq.QParams([1.0, np.inf], axis=0), "scale inf at index 1"),
        (lambda: jq.QParams(1e-42), "at least"),
        (lambda: jq.QParams(1.0, 128), r"zero point 128 is outside \[-128, 127\]"),
        (lambda: jq.QParams(1.0, -1, jnp.uint8), r"\[0, 255\]"),
        (lambda: jq.QParams(1.0, 8, bits=4), r"\[-8, 7\]"),
        (lambda: jq.QParams(1.0, 0.5), "zero point 0.5"),
        (lambda: jq.QParams(1.0, dtype=jnp.float32), "float32 cannot hold codes"),
        (lambda: jq.QParams(1.0, bits=9), "bits=9"),
        (lambda: jq.QParams([1.0, 2.0]), r"shape \(2,\).*axis=None"),
        (lambda: jq.QParams([1.0, 2.0], [0, 0, 0], axis=0), r"\(2,\).*\(3,\)"),
        (lambda: jq.QParams.from_range(1.0, 0.0), "low <= high"),
        (lambda: jq.QParams.from_range(0.0, np.nan), "finite"),
        (lambda: jq.QArray(np.zeros(3), jq.QParams(1.0)), "jq.quantize"),
        (lambda: jq.QArray([200], jq.QParams(1.0)), "200 do not fit"),
        (lambda: jq.QArray(np.int8([8]), jq.QParams(1.0, bits=4)), r"\[-8, 7\]"),
        (lambda: jq.quantize(np.zeros((2, 3)), jq.QParams([1.0, 2.0], axis=1)), r"quantize.*\(3,\).*got shape \(2,\)"),
        (lambda: jq.quantize(np.zeros(2), jq.QParams([1.0, 2.0], axis=3)), "axis=3"),
        (lambda: jq.dequantize(np.int8([1])), "plain int8 array.*no scale"),
        (lambda: jq.quantize(np.zeros(2), 0.1), "expected a jq.QParams"),
        (lambda: jq.quantize(np.zeros(2), jq.QParams(0.1), target="tflite"), "tflite_micro"),
    ],
)
def test_bad_input_is_refused_while_tracing(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(make)


def test_ranges_hold_zero():
    ones = jq.QParams.from_range(1.0, 1.0)
    assert (ones.scale, ones.zero_point) == (np.float32(1 / 255), -128)
    assert jq.quantize(1.0, ones).codes == 127
    assert jq.QParams.from_range(-2.0, -1.0, dtype=jnp.uint8).zero_point == 255


def test_traced_ranges_equal_concrete_ones():
    low, high = np.sort(np.random.default_rng(0).normal(size=(2, 50_000)).astype(np.float32), 0)
    for options in ({}, {"symmetric": True}, {"dtype": jnp.int16, "symmetric": True}, {"bits": 4}):
        traced = jax.jit(lambda low, high, options=options: jq.QParams.from_range(low, high, axis=0, **options))
        assert traced(low, high) == jq.QParams.from_range(low, high, axis=0, **options)


def test_an_all_zero_tensor():
    def quantized(x):
        return jq.quantize(x, jq.QParams.from_range(x.min(), x.max()))

    q = jax.jit(quantized)(jnp.zeros(10))
    assert q.qparams.scale > 0
    assert (q.codes == q.qparams.zero_point).all()
    assert np.isfinite(jax.jit(jax.grad(lambda x: jq.dequantize(quantized(x)).sum()))(jnp.zeros(10))).all()


@pytest.mark.parametrize(("bits", "largest"), [(8, 127), (4, 7)])
def test_symmetric_weights_never_use_the_lowest_code(bits, largest):
    qparams = jq.QParams.from_range(-1.0, 1.0, symmetric=True, bits=bits)
    assert jq.quantize([-5.0, -1.0, 5.0], qparams).codes.tolist() == [-largest, -largest, largest]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.int32])
def test_nan_is_the_zero_point_and_the_rest_saturates(dtype):
    zero = 0 if dtype == np.int32 else 3
    qparams, limits = jq.QParams(0.5, zero, dtype), np.iinfo(dtype)
    x = np.tile(np.float32([np.nan, np.inf, -np.inf, 1e30, -1e30, 1.0]), (1024, 1))

    def loss(x, scale):
        q = jq.quantize(x, qparams.replace(scale=scale))
        return jq.dequantize(q).sum(), q.codes

    (dx, dscale), codes = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(x, 0.5)
    expected = [zero, limits.max, limits.min, limits.max, limits.min, zero + 2]
    np.testing.assert_array_equal(codes, np.tile(expected, (1024, 1)))
    np.testing.assert_array_equal(dx, np.tile([0, 0, 0, 0, 0, 1], (1024, 1)))
    assert np.isfinite(dscale)


def test_learned_step_size_gradient():
    x = np.float32([[0.26, -0.13], [0.4, 90.0], [-70.0, 0.07]])

    def total(scale):
        return jq.fake_quantize(x, jq.QParams(scale, [0, 10], axis=1)).sum()

    # The rounding error in steps inside the range, and the clamped code less the zero point outside.
    expected = [(3 - 2.6) + 0 - 128, (-1 + 0.65) + (127 - 10) + (0 - 0.35)]
    np.testing.assert_allclose(jax.jit(jax.grad(total))(np.float32([0.1, 0.2])), expected, rtol=1e-6)


def test_int32_codes_lose_no_bit_under_grad():
    x, qparams = np.int8([[127] * 2001]), jq.QParams(1.0)

    def accumulate(w):
        y = jq.dense(jq.QArray(x, qparams), jq.quantize(w, qparams), np.int32([2**30 + 2]), out="accumulator")
        y = jq.requantize(y, jq.QParams(1.0, -2, jnp.int32))
        return jq.dequantize(y).sum(), y.codes

    gradient, codes = jax.jit(jax.grad(accumulate, has_aux=True))(np.full((2001, 1), 127, np.float32))
    assert codes.item() == 2**30 + 2001 * 127 * 127
    assert (gradient == 127).all()


def test_stacked_parameters_dequantize():
    x, scales = np.float32([[1, 2, 3], [4, 5, 6]]), np.float32([0.5, 0.25])
    np.testing.assert_array_equal(jq.dequantize(jax.vmap(lambda x, s: jq.quantize(x, jq.QParams(s)))(x, scales)), x)
