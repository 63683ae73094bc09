"""Exponentials, reciprocals, logarithms and roots in int32, step for step as gemmlowp and TFLite take them.

Qm is a number with m integer bits and 31 − m fraction bits. Concrete arguments are computed in NumPy.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import jax
import numpy as np

from .double import Double
from .fixed_point import Multiplier
from .floats import INT32_MAX, INT32_MIN
from .staging import Value, array_module, is_traced
from .wide import multiply_high

ONE = np.int32(INT32_MAX)  # the nearest that Q0 has


def constant(value: float, integer_bits: int = 0) -> np.int32:
    return np.int32(round(math.ldexp(value, 31 - integer_bits)))


def times(a: Value, b: Value) -> Value:
    """a · b / 2^31 with ties up, as Arm's SQRDMULH. The integer bits of the factors add up."""
    if is_traced(a, b):
        return (multiply_high(a, b) << 1) + (((((a * b) >> 30) & 3) + 1) >> 1)
    return ((np.asarray(a, np.int64) * b + (1 << 30)) >> 31).astype(np.int32)


def shift_down(x: Value, shift: Value) -> Value:
    """x / 2^shift with ties away from zero, for a shift in [0, 31]."""
    mask = np.int32(INT32_MAX) >> (31 - shift)
    return (x >> shift) + ((x & mask) > (mask >> 1) - (x >> 31)).astype(np.int32)


def shift_up(x: Value, shift: Value) -> Value:
    """x · 2^shift, saturated."""
    xp, most = array_module(x, shift), np.int32(INT32_MAX) >> shift
    return xp.where(x > most, np.int32(INT32_MAX), xp.where(x < -most, np.int32(INT32_MIN), x << shift))


def scaled(x: Value, multiplier: Multiplier) -> Value:
    """x times a multiplier with double rounding, saturated. Unlike `rescale`, it keeps concrete values so."""
    xp = array_module(multiplier)
    left, right = xp.clip(multiplier.exponent, 0, 31), xp.clip(-multiplier.exponent, 0, 31)
    return shift_down(times(shift_up(x, left), multiplier.mantissa), right)


def leading_zeros(x: Value) -> Value:
    """Of a positive int32."""
    return jax.lax.clz(x) if is_traced(x) else (32 - np.frexp(np.asarray(x, np.float64))[1]).astype(np.int32)


def _traced_once(function: Callable[..., Value]) -> Callable[..., Value]:
    """Has tracers share one jaxpr of a long formula. Arguments after the first are static."""
    compiled = jax.jit(function, static_argnums=range(1, function.__code__.co_argcount))
    return functools.wraps(function)(lambda x, *static: (compiled if is_traced(x) else function)(x, *static))


@_traced_once
def exp_of_negative(x: Value, integer_bits: int) -> Value:
    """exp(x) in Q0, for x ≤ 0 with at most five integer bits."""
    xp, quarter = array_module(x), 1 << (29 - integer_bits)
    fraction = (x & (quarter - 1)) - quarter
    # Taylor's series about −1/8, then one factor for each bit of the whole quarters.
    t = (fraction << integer_bits) + constant(1 / 8)
    square = times(t, t)
    higher = times(shift_down(times(square, square), 2) + times(square, t), constant(1 / 3))
    middle = constant(math.exp(-1 / 8))
    result = middle + times(middle, t + shift_down(higher + square, 1))
    for bit in range(integer_bits + 2):
        factor = constant(math.exp(-(2.0**bit) / 4))
        result = xp.where((fraction - x) & (quarter << bit) != 0, times(result, factor), result)
    return xp.where(x == 0, ONE, result)


def _two_over_one_plus(x: Value) -> Value:
    """2 / (1 + x) in Q2, for x in Q0 and not negative, by three of Newton's steps."""
    half = (x >> 1) + (1 << 30)
    estimate = constant(48 / 17, 2) + times(half, constant(-32 / 17, 2))
    for _ in range(3):
        estimate = estimate + (times(estimate, constant(1, 2) - times(half, estimate)) << 2)
    return estimate


@_traced_once
def one_over_one_plus(x: Value) -> Value:
    """1 / (1 + x), both in Q0."""
    return shift_up(_two_over_one_plus(x), 1)


@_traced_once
def logistic(x: Value) -> Value:
    """1 / (1 + exp(−x)), from Q4 to Q0."""
    xp = array_module(x)
    upper = one_over_one_plus(exp_of_negative(xp.where(x > 0, -x, x), 4))
    return xp.where(x == 0, constant(0.5), xp.where(x > 0, upper, ONE - upper))


@_traced_once
def tanh(x: Value) -> Value:
    """tanh(x), from Q4 to Q0."""
    xp = array_module(x)
    # Reading the same bits as Q5 doubles the argument.
    doubled = _two_over_one_plus(exp_of_negative(xp.where(x > 0, -x, x), 5))
    return shift_up(doubled - constant(1, 2), 2) * xp.sign(x)


@_traced_once
def log(x: Value) -> Value:
    """log(x) for x ≥ 1, from Q12 to Q5."""
    xp, root = array_module(x), 2**0.25
    # x = r · 2^power, with a power of a whole number ± 1/4 that puts r within √2 of 2^−1/4.
    first, second = leading_zeros(x), leading_zeros(times(x, constant(0.5**0.5))) - 1
    r = xp.minimum(shift_up(times(x << (first - 1), constant(0.5**0.5)), 1), shift_up(x, second))
    power = xp.maximum(((12 - first) << 25) + constant(0.25, 6), ((12 - second) << 25) - constant(0.25, 6))
    # A rational function of the distance from there.
    centre = constant(1 / root)
    middle, distance = (r >> 1) + (centre >> 1) + ((r | centre) & 1), (r - centre) << 1
    square = times(distance, distance)
    top = times(distance, r) + times(times(distance, square), constant(11 / 240 * root))
    bottom = times(middle, constant(2 / root - root) + distance + times(square, constant(root / 20)))
    bottom = bottom + times(distance, constant(root / 4))
    rest = times(shift_down(top, 6), one_over_one_plus(bottom))
    return shift_up(times(power, constant(math.log(2))) + rest, 1)


def square_root(x: Double) -> Double:
    """The root of a scalar, truncated to the 32 bits that a multiplier is rounded from."""
    odd = x.exponent & 1
    bit = odd.astype(np.uint32)
    high, low = x.high >> bit, (x.low >> bit) | ((x.high & bit) << 31)

    def with_next_bit(at: jax.Array, root: jax.Array) -> jax.Array:
        trial = root | (np.uint32(1 << 31) >> at.astype(np.uint32))
        top = multiply_high(trial, trial)
        return jax.lax.select((top < high) | ((top == high) & (trial * trial <= low)), trial, root)

    if is_traced(x):
        root = jax.lax.fori_loop(np.int32(0), np.int32(32), with_next_bit, high & np.uint32(0))
    else:
        root = np.uint32(math.isqrt(int(high) << 32 | int(low)))
    return Double(root, np.uint32(0), (x.exponent + odd) >> 1)


def inverse_root(n: Value) -> Multiplier:
    """1 / √n by five of Newton's steps. Zero counts as one."""
    xp = array_module(n)
    pairs = ((leading_zeros(xp.maximum(n, 2)) - 1) >> 1) - 1
    half = shift_down((n << xp.maximum(2 * pairs, 0)) >> xp.maximum(-2 * pairs, 0) >> 1, 1)
    estimate = xp.full_like(n, constant(1, 3))
    for _ in range(5):
        cube = shift_up(times(times(estimate, estimate), estimate), 6)
        estimate = shift_up(times(constant(1.5, 3), estimate) - times(half, cube), 3)
    mantissa = times(estimate, constant(0.5**0.5)) << xp.maximum(pairs - 11, 0)
    return Multiplier(xp.where(n > 1, mantissa, ONE), xp.minimum(pairs - 11, 0))


@functools.cache
def inverse_roots() -> np.ndarray:
    """2^20 / √n for every n below 2^16."""
    mantissa, exponent = inverse_root(np.arange(1 << 16, dtype=np.int32))
    return times(np.int32(1) << (20 + exponent), mantissa)
