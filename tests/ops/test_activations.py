"""Activations on every input code: against TFLite Micro and LiteRT where they have a kernel, else SciPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jqops as jq
from jqops import layouts
from jqops._core.apply import apply
from jqops._ops.activations import Relu6
from jqops._ops.lookup import Interpolation
from tests import micro
from tests.support import random_qarray, random_qparams
from tests.sweeps import assert_sweep, assert_within, every_code, on_device, values

MICRO, LITERT = "tflite_micro", "litert"


def rescaling_cases(dtype, count=24, spread=4.0):
    """Pairs of an input that holds every code and output parameters; the first keeps the input's."""
    rng = np.random.default_rng(0)
    inputs = [every_code(random_qparams(rng, dtype, 0.05, spread)) for _ in range(count)]
    return [(x, random_qparams(rng, dtype, 0.05) if at else x.qparams) for at, x in enumerate(inputs)]


@pytest.mark.parametrize(("dtype", "target"), [(np.int8, MICRO), (np.int16, MICRO), (np.uint8, LITERT)])
def test_relu_and_relu6(dtype, target):
    cases = rescaling_cases(dtype)
    rectified = [on_device("RELU", x, out, target) for x, out in cases]
    assert_sweep(lambda x, out: jq.relu(x, out=out, target=target), cases, rectified)
    expected = [on_device("RELU6", x, out, LITERT) for x, out in cases]
    assert_sweep(lambda x, out: jq.relu6(x, out=out, target=target), cases, expected)
    if target == MICRO:
        for (_, out), first, both in zip(cases, rectified, expected):
            np.testing.assert_array_equal(on_device("RELU6", jq.QArray(first, out), out), both)


def test_micros_relu6_ignores_the_output_parameters():
    cases = rescaling_cases(np.int8)
    expected = [on_device("RELU6", x, out) for x, out in cases]
    assert_sweep(lambda x, out: apply(Relu6(rescales=False), x, out=out), cases, expected)


def test_clip():
    cases = rescaling_cases(np.int8)
    expected = [on_device("RELU_N1_TO_1", x, out, LITERT) for x, out in cases]
    assert_sweep(lambda x, out: jq.clip(x, -1, 1, out=out), cases, expected)
    expected = [np.clip(on_device("QUANTIZE", x, out), *on_quantizer(np.float32([0.3, 2.1]), out)) for x, out in cases]
    assert_sweep(lambda x, out: jq.clip(x, 0.3, 2.1, out=out), cases, expected)


def on_quantizer(values, out):
    fed = micro.Spec(values.shape, values.dtype, data=values)
    return micro.run_operator("QUANTIZE", [fed], micro.result(values.shape, out))


@pytest.mark.parametrize(
    ("dtype", "target", "slope"),
    [(np.int8, MICRO, 0.01), (np.int8, MICRO, -0.5), (np.int16, MICRO, 1.7), (np.uint8, LITERT, 0.0)],
)
def test_leaky_relu(dtype, target, slope):
    cases, options = rescaling_cases(dtype), micro.options("LeakyRelu", alpha=slope)
    expected = [on_device("LEAKY_RELU", x, out, target, options) for x, out in cases]
    assert_sweep(lambda x, out: jq.leaky_relu(x, slope, out=out, target=target), cases, expected)


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_abs(dtype):
    cases = rescaling_cases(dtype)
    assert_sweep(lambda x, out: jq.abs(x, out=out), cases, [on_device("ABS", x, out) for x, out in cases])


@pytest.mark.parametrize(("dtype", "target"), [(np.int8, MICRO), (np.int16, MICRO), (np.uint8, LITERT)])
def test_prelu(dtype, target):
    cases, run = rescaling_cases(dtype), micro.run_micro if target == MICRO else micro.run_litert
    own = jq.QParams(0.013, 100, np.uint8) if dtype == np.uint8 else jq.QParams(0.013, -28)
    slope = random_qarray(np.random.default_rng(0), cases[0][0].shape[-1:], own)
    expected = [
        micro.run_operator("PRELU", [micro.fed(x), micro.constant(slope)], micro.result(x.shape, out), runtime=run)
        for x, out in cases
    ]
    assert_sweep(lambda x, out: jq.prelu(x, slope, out=out, target=target), cases, expected)


def test_negative_loses_nothing_and_zero_has_a_slope():
    x = every_code(jq.QParams(0.1, 37))
    np.testing.assert_array_equal(jq.dequantize(jq.negative(x)), -jq.dequantize(x))

    def both(value):
        x = jq.quantize(value, jq.QParams(0.1))
        return sum(map(jq.dequantize, (jq.abs(x, out=x.qparams), jq.prelu(x, jq.QArray(3, x.qparams)))))

    assert jax.jit(jax.grad(both))(0.0) == 2


@pytest.mark.parametrize(("dtype", "target"), [(np.int8, MICRO), (np.uint8, LITERT)])
def test_hard_swish(dtype, target):
    cases = rescaling_cases(dtype, 150, spread=25.0)
    # Scales whose ratio gives another multiplier in float32, as LiteRT divides, than in double.
    cases.append(
        (
            every_code(jq.QParams(0.03194273, 128 * (dtype == np.uint8), dtype)),
            jq.QParams(0.0075382376, 128 * (dtype == np.uint8), dtype),
        )
    )
    # So fine an input that the kernel's 16-bit rounding shift overflows.
    cases.append((every_code(jq.QParams(1e-4, 3, dtype)), jq.QParams(0.3, 9, dtype)))
    expected = [on_device("HARD_SWISH", x, out, target) for x, out in cases]
    assert_sweep(lambda x, out: jq.hard_swish(x, out=out, target=target), cases, expected)


def test_hard_swish_is_not_left_in_float():
    x = jq.QArray([-48, -16, 16, 48], jq.QParams(1 / 16))
    np.testing.assert_array_equal(jq.hard_swish(x, out=x.qparams).codes, [0, -5, 11, 48])


FIXED = {
    "LOGISTIC": {"int8": (2**-8, -128), "uint8": (2**-8, 0), "int16": (2**-15, 0)},
    "TANH": {"int8": (2**-7, 0), "uint8": (2**-7, 128), "int16": (2**-15, 0)},
}


@pytest.mark.parametrize(("code", "function"), [("LOGISTIC", jq.sigmoid), ("TANH", jq.tanh)])
@pytest.mark.parametrize(("dtype", "target"), [("int8", MICRO), ("int16", MICRO), ("int8", LITERT), ("uint8", LITERT)])
def test_sigmoid_and_tanh(code, function, dtype, target):
    rng, out = np.random.default_rng(1), jq.QParams(*FIXED[code][dtype], dtype)
    inputs = [random_qparams(rng, dtype, 0.05, 400.0) for _ in range(30 if dtype == "int16" else 200)]
    if dtype == "int16":
        # Scales that the kernel takes for powers of two, that it just does not, and the edges of its multiplier.
        near = [2.0**power * factor for power in (-12, -11) for factor in (1, 1.0006, 0.9994, 1.0008)]
        inputs += [jq.QParams(scale, 0, dtype) for scale in (*near, 1 / 3072, 32767.5 / 12288 / 2**14, 2.6, 1e-10)]
    cases = [(every_code(qparams), out) for qparams in inputs]
    expected = [on_device(code, x, out, target) for x, _ in cases]
    assert_sweep(lambda x, _: function(x, target=target), cases, expected)
    assert jax.eval_shape(function, cases[0][0]).dtype == dtype
    if dtype == "int16":
        np.testing.assert_array_equal(on_device(code, cases[0][0], out, LITERT), expected[0])


def test_sigmoid_on_ethos_u_is_the_quantized_function():
    rng, out = np.random.default_rng(2), jq.QParams(2**-8, -128)
    cases = [(every_code(random_qparams(rng, around=0.05)), out) for _ in range(500)]
    expected = [np.minimum(np.floor(special.expit(values(x)) * 256 + 0.5) - 128, 127) for x, _ in cases]
    assert_sweep(lambda x, _: jq.sigmoid(x, target="ethos_u"), cases, np.int8(expected))


def test_int16_sigmoid_saturates_where_the_device_would_wrap():
    x = jq.QArray([-32768, -9, -1, 0, 1, 9, 32767], jq.QParams(3.0, 0, np.int16))
    assert_within(jq.sigmoid(x), special.expit(values(x)), 1.5)


@pytest.mark.parametrize(("dtype", "target"), [(np.int8, MICRO), (np.int16, MICRO), (np.int8, LITERT)])
def test_rsqrt(dtype, target):
    rng, cases = np.random.default_rng(3), []
    for _ in range(24):
        x = every_code(random_qparams(rng, dtype, 0.05, 100.0))
        x = jq.QArray(np.maximum(x.codes, x.qparams.zero_point), x.qparams)
        cases.append((x, random_qparams(rng, dtype, x.qparams.scale**-0.5 / 300)))
    expected = [on_device("RSQRT", x, out, target) for x, out in cases]
    assert_sweep(lambda x, out: jq.rsqrt(x, out=out, target=target), cases, expected)


def hard_swish(x):
    return x * np.clip(x + 3, 0, 6) / 6


def tanh_gelu(x):
    return x * special.expit(2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))


def inverse_root(x):
    return np.where(x > 0, np.maximum(x, 1e-30) ** -0.5, np.inf)


MEANINGS = {
    "relu": (jq.relu, lambda x: np.maximum(x, 0)),
    "relu6": (jq.relu6, lambda x: np.clip(x, 0, 6)),
    "clip": (lambda x, **options: jq.clip(x, None, 0.7, **options), lambda x: np.minimum(x, 0.7)),
    "leaky_relu": (jq.leaky_relu, lambda x: np.where(x < 0, x / 100, x)),
    "hard_swish": (jq.hard_swish, hard_swish),
    "sigmoid": (jq.sigmoid, special.expit),
    "tanh": (jq.tanh, np.tanh),
    "gelu": (jq.gelu, tanh_gelu),
    "exact gelu": (functools.partial(jq.gelu, approximate=False), lambda x: x * special.ndtr(x)),
    "exp": (jq.exp, np.exp),
    "lookup": (functools.partial(jq.lookup, function=jnp.sin), np.sin),
    "rsqrt": (functools.partial(jq.rsqrt, target=LITERT), inverse_root),
}


@pytest.mark.parametrize("name", MEANINGS)
def test_meaning_and_results_of_another_type(name):
    function, reference = MEANINGS[name]
    narrow, wide = every_code(jq.QParams(0.06, -9)), every_code(jq.QParams(7.9 / 32768, 0, np.int16))
    outs = jq.QParams(0.03, -70), jq.QParams(2.1e-4, 0, np.int16)
    reals = np.linspace(0.01 if name == "rsqrt" else -8, 8, 101, dtype=np.float32)

    def run(narrow, wide):
        return function(reals), function(wide, out=outs[0]), function(narrow, out=outs[1])

    floats, *results = jax.jit(run)(narrow, wide)
    np.testing.assert_allclose(floats, reference(np.float64(reals)), rtol=1e-5, atol=1e-6)
    for x, y, out in zip((wide, narrow), results, outs):
        assert y.qparams == out
        assert_within(y, reference(values(x)), 1)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
def test_a_table_is_the_same_however_it_is_made(dtype):
    x = every_code(jq.QParams(8 / np.iinfo(dtype).max, 100, dtype))
    out = jq.QParams(2.3e-5, 0, np.int16)
    eager = jq.gelu(x, out=out)
    assert_within(eager, tanh_gelu(values(x)), 0.55)
    assert_sweep(lambda x, out: jq.gelu(x, out=out), [(x, out)] * 2, [np.asarray(eager.codes)] * 2)
    graph = jq.capture(lambda x: jq.gelu(x, out=out), x)
    np.testing.assert_array_equal(graph(x).codes, eager.codes)
    rebuilt = jq.lookup(x, Interpolation.of(x.qparams, eager), out=out)
    np.testing.assert_array_equal(rebuilt.codes, eager.codes)


def test_a_table_has_codes_and_finite_gradients_where_its_function_has_none():
    def loss(x):
        y = jq.lookup(jq.quantize(x, jq.QParams(0.5)), jnp.log, out=jq.QParams(0.01, 5))
        return jq.dequantize(y).sum(), y.codes

    gradient, codes = jax.jit(jax.grad(loss, has_aux=True))(np.float32([-1, 0, 2, 50]))
    np.testing.assert_array_equal(codes, [5, -128, 74, 127])
    np.testing.assert_array_equal(gradient, [0, 0, 0.5, 0])


def test_relu_at_a_real_size():
    rng = np.random.default_rng(4)
    x = jq.QArray(rng.integers(-128, 128, (8, 56, 56, 32)), jq.QParams(0.1, -3))
    out = jq.QParams(0.03, -100)
    codes = jax.jit(lambda x: jq.relu(x, out=out).codes)(x)
    np.testing.assert_array_equal(codes, on_device("RELU", x, out))


def test_sigmoid_as_a_post_operation():
    rng = np.random.default_rng(5)
    x = jq.QArray(rng.integers(-128, 128, (500, 16)), jq.QParams(0.02, 3))
    kernel, bias = jq.QArray(rng.integers(-127, 128, (16, 40)), jq.QParams(0.01)), np.float32(rng.normal(size=40))
    bias = np.round(bias / 2e-4) * 2e-4
    outs = jq.QParams(1 / 255, -128), jq.QParams(2**-15, 0, np.int16)
    results = jax.jit(lambda x: [jq.dense(x, kernel, bias, out=out, activation="sigmoid") for out in outs])(x)
    for y, steps in zip(results, (0.53, 3)):
        assert_within(y, special.expit(values(x) @ values(kernel) + bias), steps)


def test_packed_data_stays_packed():
    x = jq.QArray(np.arange(-128, 128).reshape(1, 4, 8, 8), jq.QParams(0.05, -3))

    def chain(x):
        return jq.gelu(jq.tanh(jq.hard_swish(jq.leaky_relu(x))), out=jq.QParams(0.01))

    plain, packed = jax.jit(lambda x: (chain(x), chain(layouts.pack(x, "nhwc-8h8w32c-2d"))))(x)
    assert packed.data.shape == (1, 1, 1, 1, 8, 8, 32)
    np.testing.assert_array_equal(layouts.unpack(packed).codes, plain.codes)


X = jq.QArray([[1, 2]], jq.QParams(0.1))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jq.clip(X, 1.0, -1.0), ValueError, "clip: got low=1.0 and high=-1.0"),
        (lambda: jq.clip(X, np.nan, 1.0), ValueError, "clip: got low=nan"),
        (lambda: jq.clip(X, [0, 1], 1.0), TypeError, "clip: got low=.*one real number"),
        (lambda: jax.jit(lambda slope: jq.leaky_relu(X, slope))(0.1), TypeError, "known while tracing"),
        (lambda: jq.leaky_relu(X, "steep"), TypeError, "leaky_relu: got negative_slope='steep'"),
        (lambda: jq.leaky_relu(X, np.inf), ValueError, "Expected a finite number"),
        (lambda: jq.gelu(X), TypeError, "gelu: .*Pass out="),
        (lambda: jq.exp(X, out=jq.QParams(1.0, dtype=np.int32)), ValueError, "exp: out has dtype int32"),
        (lambda: jq.lookup(X, "sin", out=X.qparams), TypeError, "lookup: expected a function"),
        (lambda: jq.lookup(X, jnp.sum, out=X.qparams), ValueError, "lookup: .*elementwise"),
        (lambda: jq.lookup(X, np.sin, out=X.qparams), TypeError, "lookup: .*jax.numpy"),
        (lambda: jq.sigmoid(np.ones(2), out=X.qparams), TypeError, "sigmoid: operand 1 is a plain"),
        (lambda: jq.tanh(X, out=0.1), TypeError, "tanh: out: expected a jq.QParams"),
        (lambda: jq.relu(jq.QArray([1], jq.QParams(1.0, dtype=np.int32))), TypeError, "relu: .*int32 codes"),
        (lambda: jq.hard_swish(jq.QArray([1], jq.QParams([1.0], axis=0))), ValueError, "per-tensor"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
