"""The "hexagon" target: against TVM's compiled pool, and elsewhere against its formulas in Python's integers."""

import json
import math
from fractions import Fraction

import jax
import numpy as np
import pytest

import jqops as jq
from jqops import layouts
from tests.support import assert_codes, data_folder, random_qarray, random_qparams

eight_bits = pytest.mark.parametrize("dtype", [np.uint8, np.int8])


def pool(x, out):
    return jq.adaptive_avg_pool1d(x, 1, out=out, target="hexagon")


def test_the_pool_is_tvms_on_logical_and_packed_data():
    folder = data_folder("hexagon")
    cases = json.loads((folder / "adaptive_avg_pool1d.json").read_text())
    arrays = np.load(folder / "adaptive_avg_pool1d.npz")

    def qparams(case, side):
        return jq.QParams(case[f"{side}_scale"], case[f"{side}_zero_point"], arrays[case[side]].dtype)

    inputs = [jq.QArray(arrays[case["input"]], qparams(case, "input")) for case in cases]
    outs = [qparams(case, "output") for case in cases]

    @jax.jit
    def run(traced):
        # The logical route has traced parameters, the packed one concrete ones.
        packed = [layouts.pack(jq.QArray(t.codes, x.qparams), "ncw-32c64w-2d") for t, x in zip(traced, inputs)]
        return [[pool(x, out).codes for x in both] for *both, out in zip(traced, packed, outs)]

    assert len(cases) == 12
    for case, results in zip(cases, run(inputs)):
        for codes in results:
            np.testing.assert_array_equal(codes, arrays[case["output"]], case["input"], strict=True)


def test_the_pool_is_within_two_codes_of_the_average():
    rng, x, out = np.random.default_rng(0), jq.QParams(0.02, 140, np.uint8), jq.QParams(0.004, 3, np.uint8)
    shapes = [(1, 128, 128), (1, 64, 64), (1, 64, 128), (1, 32, 64), (1, 128, 768)]
    # With these zero points the correction term is negative, and TVM refuses to build.
    codes = [rng.integers(90, 256, shape, np.uint8) for shape in shapes]
    for data, result in zip(codes, jax.jit(lambda codes: [pool(jq.QArray(c, x), out).codes for c in codes])(codes)):
        exact = (data.mean(2, keepdims=True) - 140) * 0.02 / 0.004 + 3
        assert exact.min() > 0 and exact.max() < 255
        assert np.abs(np.asarray(result) - exact).max() <= 2


def fix(ratio):
    """TVM's get_fixed_point_value."""
    shift = 15 - math.frexp(np.float32(ratio))[1]
    shift -= round(ratio * 2.0**shift) > 32767
    return round(ratio * 2.0**shift), shift


def saturated(value, shift, out):
    steps = np.floor(value * 2.0**-shift)  # exact: no value here reaches 2^53
    return np.clip(steps + int(out.zero_point), out.qmin, out.qmax).astype(out.dtype)


def parts(x):
    return np.asarray(x.codes, np.int64) - int(x.qparams.zero_point), float(x.qparams.scale)


def formulas(a, b, out):
    (da, sa), (db, sb), so = parts(a), parts(b), float(out.scale)
    (ma, ra), (mb, rb) = fix(sa * (1 / so)), fix(sb * (1 / so))
    ma, mb, r = ma >> max(ra - rb, 0), mb >> max(rb - ra, 0), min(ra, rb)
    (product, product_shift), (whole, whole_shift) = fix(sa * sb * (1 / so)), fix(sa / (so * 18 * 18))
    (window, window_shift), sums = fix(sa / so), np.asarray(a.codes, np.int64).reshape(1, 6, 3, 6, 3, -1).sum((2, 4))
    return [
        saturated(da * ma + db * mb, r, out),
        saturated(da * ma - db * mb, r, out),
        saturated(da * db * product, product_shift, out),
        saturated(da.sum((1, 2), keepdims=True) * whole, whole_shift, out),
        saturated(sums * (window // 9) - int(a.qparams.zero_point) * window, window_shift, out),
    ]


def operators(a, b, out):
    results = [function(a, b, out=out, target="hexagon") for function in (jq.add, jq.subtract, jq.multiply)]
    results += [jq.global_avg_pool2d(a, out=out, target="hexagon"), jq.avg_pool2d(a, 3, out=out, target="hexagon")]
    return [y.codes for y in results]


@eight_bits
def test_the_int16_multiplier_formulas(dtype):
    rng, traced = np.random.default_rng(0), jax.jit(operators)
    for trial in range(300):
        # Ratios from those that shift left to those that shift everything out, and ties of the mantissa.
        spread = 4.0 if trial < 100 or trial >= 200 else 1e5
        first, second, out = (random_qparams(rng, dtype, spread=spread) for _ in range(3))
        if trial >= 200:
            out = out.replace(scale=rng.integers(2, 100) / 2048)
            first = first.replace(scale=(rng.integers(2**14, 2**15) + 0.5) / 2**15 * out.scale)
            second = second.replace(scale=1.0 if trial % 2 else out.scale)
        a, b = random_qarray(rng, (1, 18, 18, 8), first), random_qarray(rng, (18, 8), second)
        np.testing.assert_equal(jax.device_get(traced(a, b, out)), formulas(a, b, out))
    concrete = jax.jit(lambda x, y: operators(jq.QArray(x, first), jq.QArray(y, second), out))
    np.testing.assert_equal(jax.device_get(concrete(a.codes, b.codes)), formulas(a, b, out))


def test_sums_that_wrap_in_tvm_are_right():
    x = jq.QArray(np.full((1, 32, 32, 1), 255, np.uint8), jq.QParams(1.0, 0, np.uint8))
    assert jq.avg_pool2d(x, 32, target="hexagon").codes.item() == 255  # 1024 · 255 needs more than 16 bits
    row = jq.QArray(np.full((1, 1, 2**17), 255, np.uint8), x.qparams)
    assert pool(row, x.qparams).codes.item() == 255  # the product needs more than 32 bits


def test_quantize_truncates():
    out, x = jq.QParams(0.1, 3), (np.arange(-1500, 1500) / 100).astype(np.float32)
    expected = np.clip(np.trunc(x * np.float32(1 / float(out.scale))) + 3, -128, 127).astype(np.int8)
    for y in jax.jit(lambda x, traced: [jq.quantize(x, q, target="hexagon") for q in (out, traced)])(x, out):
        np.testing.assert_array_equal(y.codes, expected, strict=True)


@pytest.mark.parametrize(
    ("target", "rounding", "rule"),
    [
        ("hexagon", None, lambda x: math.floor(x + Fraction(1, 2))),
        ("hexagon", "TONEAREST", lambda x: math.copysign(math.floor(abs(x) + Fraction(1, 2)), x)),
        ("ethos_u", "NATURAL", lambda x: math.floor(x + Fraction(1, 2))),
        ("ethos_u", "TRUNCATE", math.trunc),
    ],
)
def test_requantization_rounds_once(target, rounding, rule):
    x, out = jq.QArray(np.arange(-128, 128), jq.QParams(3.0)), jq.QParams(8.0)
    expected = np.int8([rule(Fraction(3 * code, 8)) for code in range(-128, 128)])
    chosen = jq.get_target(target, rounding=rounding)
    assert_codes(lambda x, out: jq.requantize(x, out, target=chosen), [x], out, expected)
