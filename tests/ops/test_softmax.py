"""Softmax, log-softmax and the cross-entropy, against TFLite Micro, LiteRT and SciPy."""

import jax
import numpy as np
import pytest
from scipy import special

import jqops as jq
from tests import micro
from tests.support import random_qparams
from tests.sweeps import assert_sweep, assert_within, on_device, values

MICRO, LITERT = "tflite_micro", "litert"
WIDE = jq.QParams(2**-16, -32768, np.int16)


def logits(rng, qparams, shape):
    """Rows of every spread, from nearly constant to the whole range."""
    spread = (qparams.qmax - qparams.qmin) ** rng.uniform(0, 1.1, (shape[0], 1))
    codes = qparams.qmax - np.round(rng.random(shape) * spread)
    return jq.QArray(np.maximum(codes, qparams.qmin).astype(int), qparams)


@pytest.mark.parametrize(
    ("dtype", "out", "target", "beta", "shape"),
    [
        (np.int8, jq.QParams(2**-8, -128), MICRO, 1.0, (400, 12)),
        (np.int8, WIDE, MICRO, 0.7, (20, 500)),
        (np.uint8, jq.QParams(2**-8, 0, np.uint8), LITERT, 1.0, (100, 40)),
        (np.int16, jq.QParams(2**-15, 0, np.int16), MICRO, 0.3, (1000, 16)),
        (np.int16, jq.QParams(2**-15, 0, np.int16), LITERT, 0.3, (1000, 16)),
    ],
)
def test_softmax(dtype, out, target, beta, shape):
    rng, options = np.random.default_rng(0), micro.options("Softmax", beta=beta)
    cases = [(logits(rng, random_qparams(rng, dtype, 0.2, 300.0), shape), out) for _ in range(40)]
    expected = [on_device("SOFTMAX", x, out, target, options) for x, _ in cases]
    given = out if out is WIDE else None
    assert_sweep(lambda x, _: jq.softmax(x, beta=beta, out=given, target=target), cases, expected, 2)


@pytest.mark.parametrize(
    ("out", "target"), [(jq.QParams(1 / 16, 127), MICRO), (jq.QParams(1 / 16, 255, np.uint8), LITERT)]
)
def test_log_softmax(out, target):
    rng = np.random.default_rng(1)
    cases = [(logits(rng, random_qparams(rng, out.dtype, 0.2, 300.0), (300, 40)), out) for _ in range(60)]
    expected = [on_device("LOG_SOFTMAX", x, out, target) for x, _ in cases]
    assert_sweep(lambda x, _: jq.log_softmax(x, target=target), cases, expected, 1)
    np.testing.assert_array_equal(on_device("LOG_SOFTMAX", cases[0][0], out, LITERT), expected[0])


def test_int16_log_softmax_is_within_a_code():
    rng, function = np.random.default_rng(2), jax.jit(lambda x, out: jq.log_softmax(x, out=out))
    for scale, step in [(1e-5, 2**-11), (3e-4, 2**-11), (2e-3, 4e-3), (0.5, 3e-4), (40.0, 50.0)]:
        x = logits(rng, jq.QParams(scale, 0, np.int16), (60, 1000))
        assert_within(function(x, jq.QParams(step, 0, np.int16)), special.log_softmax(values(x), -1), 1)


def test_rows_whose_sum_would_overflow_the_device():
    x = logits(np.random.default_rng(3), jq.QParams(0.1), (6, 70_000))
    wide = jq.QArray(x.codes, x.qparams.replace(scale=0.02, dtype=np.int16))
    narrow, fine, logs, sixteen = jax.jit(
        lambda x, wide: (jq.softmax(x), jq.softmax(x, out=WIDE), jq.log_softmax(x), jq.softmax(wide))
    )(x, wide)
    for y, source in ((narrow, x), (fine, x), (sixteen, wide)):
        assert_within(y, special.softmax(values(source), -1), 1)
    assert_within(logs, special.log_softmax(values(x), -1), 1)


def test_masked_attention_in_int16():
    rng, qparams = np.random.default_rng(4), jq.QParams(40 / 32768, 0, np.int16)
    scores = jq.QArray(rng.integers(-4000, 4000, (2, 12, 64, 64)), qparams)
    keep = (np.arange(64) < np.array([[5], [60]]))[:, None, None]
    mask = jq.QArray(np.where(keep, 0, -32768), qparams)
    y = jax.jit(lambda scores: jq.softmax(jq.add(scores, mask, out=qparams)))(scores)
    assert np.where(keep, 0, y.codes).max() <= 2
    exact = special.softmax(np.where(keep, values(scores), -np.inf), -1)
    # What the masked positions keep, the others lose.
    assert np.all(np.abs(values(y) - exact) <= (4 + exact * (2 * 59 + 8)) / 32768)


def test_another_axis_and_other_parameters():
    x = logits(np.random.default_rng(5), jq.QParams(0.03, 7), (5, 12))
    x, out = jq.QArray(x.codes.reshape(5, 3, 4), x.qparams), jq.QParams(1 / 255, -128)

    def run(x, reals):
        return jq.softmax(x, 0, out=out), jq.softmax(reals, 1, beta=2.0), jq.log_softmax(reals * 1e4, 0)

    y, floats, logs = jax.jit(run)(x, np.float32(values(x)))
    assert y.qparams == out
    assert_within(y, special.softmax(values(x), 0), 1.25)
    np.testing.assert_allclose(floats, special.softmax(2 * values(x), 1), rtol=1e-5)
    np.testing.assert_allclose(logs, special.log_softmax(values(x) * 1e4, 0), rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("scale", [0.125, 1024.0])
def test_cross_entropy(scale):
    rng = np.random.default_rng(6)
    x, labels = logits(rng, jq.QParams(scale, -5), (30, 7)), rng.integers(0, 7, 30)
    soft, reals = np.float32(rng.dirichlet(np.ones(7), 30)), np.float32(values(x))

    def run(x, reals, labels):
        gradient = jax.grad(lambda v: jq.softmax_cross_entropy(jq.quantize(v, x.qparams), labels).sum())(reals)
        return jq.softmax_cross_entropy(x, labels), jq.softmax_cross_entropy(reals, soft), gradient

    hard, smooth, gradient = jax.jit(run)(x, reals, labels)
    surprise = -special.log_softmax(values(x), -1)
    np.testing.assert_allclose(hard, surprise[np.arange(30), labels], rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(smooth, (soft * surprise).sum(-1), rtol=1e-5)
    np.testing.assert_allclose(gradient, np.exp(-surprise) - np.eye(7)[labels], atol=1e-6)


def test_cross_entropy_with_masked_classes_and_traced_bad_labels():
    reals = np.float32([[0, 0, -np.inf]] * 3)
    soft, hard = jax.jit(lambda *labels: [jq.softmax_cross_entropy(reals, each) for each in labels])(
        np.float32([[1, 0, 0]] * 3), np.int32([1, 3, -1])
    )
    np.testing.assert_allclose(soft, np.log(2), rtol=1e-6)
    np.testing.assert_allclose(hard, [np.log(2), np.nan, np.nan], rtol=1e-6)


X = jq.QArray([[1, 2]], jq.QParams(0.1))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jq.softmax(X, 2), ValueError, "softmax: got axis=2"),
        (lambda: jq.softmax(X, (0, 1)), ValueError, "Expected one axis"),
        (lambda: jq.softmax(X, beta=0), ValueError, "softmax: got beta=0.0"),
        (lambda: jq.log_softmax(jq.QArray(1, X.qparams)), ValueError, "log_softmax: got a scalar"),
        (lambda: jq.softmax(jq.QArray(np.zeros(2**19, np.int8), X.qparams)), ValueError, "rows of 524288"),
        (lambda: jq.softmax_cross_entropy(X, [2]), ValueError, r"got label 2.*\[0, 2\)"),
        (lambda: jq.softmax_cross_entropy(X, [1.0]), TypeError, "class indices"),
        (lambda: jq.softmax_cross_entropy(X, [0, 1]), ValueError, r"labels of shape \(2,\)"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
