"""The 32-bit arithmetic against float64 and against Python's unbounded integers."""

from fractions import Fraction
from math import floor, trunc

import jax
import numpy as np
import pytest

from jqops._arithmetic import floats
from jqops._arithmetic.double import Double
from jqops._arithmetic.fixed_point import SHORT_INPUT, Multiplier, Rounding, rescale, rescale_64
from jqops._arithmetic.wide import Wide, multiply_high_by_limbs, saturating_add

pytestmark = pytest.mark.usefixtures("optimized_compiles")

INT32 = np.iinfo(np.int32)
x64_off_and_on = pytest.mark.parametrize("x64", [False, True])


def scales(rng, count):
    """Log-uniform float32 scales, a tenth of them with short mantissas, which make exact ties."""
    values = np.exp2(rng.uniform(-18, 4, count)).astype(np.float32)
    short = (values.view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32)
    return np.where(rng.random(count) < 0.1, short, values)


def multiplier_in_float64(ratio):
    fraction, exponent = np.frexp(ratio)
    mantissa = np.floor(fraction * 2.0**31 + 0.5).astype(np.int64)
    exponent = exponent + (mantissa == 2**31)
    mantissa = np.where(mantissa == 2**31, 2**30, mantissa)
    return np.where(exponent < -31, 0, mantissa), np.where(exponent < -31, 0, exponent)


def derivations(a, b, c):
    product = Double.of(a).times(b)
    ratios = product.over(c), product.rounded(24).over(c), Double.of(a).over(c).rounded(24), product.over(c).times(a)
    return [Multiplier.of(ratio) for ratio in ratios]


@x64_off_and_on
def test_a_million_multipliers_equal_float64(x64):
    rng = np.random.default_rng(0)
    a, b, c = (scales(rng, 1_000_000) for _ in range(3))
    wide = a.astype(np.float64)
    ratios = wide * b / c, (a * b).astype(np.float64) / c, (a / c).astype(np.float64), wide * b / c * a
    with jax.enable_x64(x64):
        traced = jax.jit(derivations)(a, b, c)
    for multipliers in (traced, derivations(a, b, c)):
        for multiplier, ratio in zip(multipliers, ratios):
            np.testing.assert_array_equal(np.array(multiplier), multiplier_in_float64(ratio))


def test_a_multiplier_is_rounded_to_double_first():
    a, b, c = np.float32([16349191, 8550224, 8707861])
    assert derivations(a, b, c)[0].mantissa == jax.jit(derivations)(a, b, c)[0].mantissa == 2054812703


def test_double_and_single_rounding_differ():
    multiplier = Multiplier(np.int32(1583594044), np.int32(-9))
    assert rescale(jax.numpy.int32(7984), multiplier, Rounding.DOUBLE) == 12
    assert rescale(jax.numpy.int32(7984), multiplier, Rounding.HALF_UP) == 11


def away(value):
    return trunc(value + Fraction(1, 2) * (1 if value > 0 else -1))


def exact_rescale(x, mantissa, exponent, rounding):
    value = x * mantissa * Fraction(2) ** (exponent - 31)
    if rounding is Rounding.DOUBLE and exponent < 0:
        return away(Fraction(floor(Fraction(x * mantissa, 2**31) + Fraction(1, 2)), 2**-exponent))
    return {Rounding.HALF_AWAY: away(value), Rounding.TRUNCATE: trunc(value)}.get(
        rounding, floor(value + Fraction(1, 2))
    )


def probes(rng, count, bits):
    """Integers at and around powers of two and the limits, and of every magnitude."""
    near = (1 << rng.integers(0, bits + 1, count)) * rng.choice([-1, 1, 3, -3], count) + rng.integers(-1, 2, count)
    spread = rng.integers(-(2**bits), 2**bits, count) >> rng.integers(0, bits, count)
    return np.clip(np.where(rng.random(count) < 0.5, near, spread), -(2**bits), min(2**bits, INT32.max))


@x64_off_and_on
@pytest.mark.parametrize("rounding", list(Rounding))
def test_rescale_rounds_exactly_and_saturates(rounding, x64):
    rng, count = np.random.default_rng(1), 4000
    mantissa = np.where(rng.random(count) < 0.4, rng.choice([2**30, 3 << 29, 2**31 - 1], count), 0)
    mantissa = np.where(mantissa, mantissa, rng.integers(2**30, 2**31, count))
    exponent = np.where(rng.random(count) < 0.7, rng.integers(-31, 2, count), rng.integers(0, 40, count))
    multiplier = Multiplier(mantissa.astype(np.int32), exponent.astype(np.int32))
    for bits, limit in ((31, 2**31), (31, 2**16), (SHORT_INPUT.bit_length() - 1, 2**16)):
        x = probes(rng, count, bits)
        exact = [exact_rescale(*map(int, values), rounding) for values in zip(x, mantissa, exponent)]
        expected = [max(-limit, min(value, limit - 1)) for value in exact]

        def both(x, traced, bits=bits, limit=limit):
            return [rescale(x, m, rounding, bound=2**bits, limit=limit) for m in (multiplier, traced)]

        with jax.enable_x64(x64):
            for result in jax.jit(both)(x.astype(np.int32), multiplier):
                assert result.dtype == np.int32
                np.testing.assert_array_equal(np.clip(result, -limit, limit - 1), expected)


def test_rescale_of_64_bit_accumulators():
    rng, count = np.random.default_rng(2), 4000
    x = rng.integers(-(2**47), 2**47, count) >> rng.integers(0, 46, count)
    mantissa, exponent = rng.integers(2**30, 2**31, count), rng.integers(-31, 8, count)
    short = np.minimum((mantissa + 2**15) >> 16, 32767)
    expected = np.clip((x * short + (1 << (14 - exponent))) >> (15 - exponent), INT32.min, INT32.max)
    wide = Wide((x >> 32).astype(np.int32), x.astype(np.int32))
    result = jax.jit(rescale_64)(wide, Multiplier(mantissa.astype(np.int32), exponent.astype(np.int32)))
    np.testing.assert_array_equal(result, expected)


def test_limbs_and_saturating_add():
    rng = np.random.default_rng(3)
    a, b = probes(rng, 10_000, 31), probes(rng, 10_000, 31)
    high, total = jax.jit(lambda a, b: (multiply_high_by_limbs(a, b), saturating_add(a, b)))(np.int32(a), np.int32(b))
    np.testing.assert_array_equal(high, (a * b) >> 32)
    np.testing.assert_array_equal(total, np.clip(a + b, INT32.min, INT32.max))


def test_division_is_correctly_rounded_however_it_is_compiled():
    rng = np.random.default_rng(4)
    x, y = scales(rng, 200_000) * rng.choice(np.float32([-1, 1, 1e20]), 200_000), scales(rng, 200_000)
    x[:4] = 0, np.inf, np.nan, 3e38
    with np.errstate(over="ignore"):
        each, by_one = x / y, x / y[7]
    np.testing.assert_array_equal(jax.jit(floats.divide_in_integers)(x, y), each)
    np.testing.assert_array_equal(jax.jit(floats.divide)(x, y[7]), by_one)
    np.testing.assert_array_equal(jax.jit(lambda x: floats.divide(x, y[7]))(x), by_one)
    np.testing.assert_array_equal(jax.jit(lambda y: floats.divide(x, y))(y[7]), by_one)
    np.testing.assert_array_equal(jax.jit(jax.vmap(lambda x: floats.divide(x, y[7])))(x), by_one)


def test_unfused_products_are_not_contracted():
    a, b, c = np.random.default_rng(5).normal(size=(3, 4096)).astype(np.float32)
    np.testing.assert_array_equal(jax.jit(lambda a, b, c: floats.unfused(a * b) + c)(a, b, c), a * b + c)
