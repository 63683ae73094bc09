"""Products of two doubles, and LiteRT's scaling of an accumulator by one, in 32-bit integers."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .double import Double, from_float64, round_to_53_bits
from .floats import INT32_MAX
from .staging import Value, is_traced
from .wide import Wide, multiply_high


def double_product(a: Double, b: Double) -> Double:
    """a · b, rounded to 53 bits."""
    if not is_traced(a, b):
        return from_float64(a.to_float64() * b.to_float64())
    a_high, a_low, b_high, b_low = jnp.broadcast_arrays(a.high, a.low, b.high, b.low)
    second, carry = _sum(multiply_high(a_low, b_low), a_high * b_low, a_low * b_high)
    third, carry = _sum(carry, multiply_high(a_high, b_low), multiply_high(a_low, b_high), a_high * b_high)
    inexact = (second | (a_low * b_low)) != 0
    return round_to_53_bits(multiply_high(a_high, b_high) + carry, third, inexact, a.exponent + b.exponent)


def rescale_in_double(x: Value | Wide, ratio: Double) -> jax.Array:
    """C's round((double) x * ratio), saturated to int32, for |x| below 2^53."""
    upper, lower = x if isinstance(x, Wide) else Wide.of(jnp.asarray(x))
    negative = upper < 0
    high = jnp.where(negative, ~upper + (lower == 0).astype(jnp.int32), upper).astype(jnp.uint32)
    low = jnp.where(negative, -lower, lower).astype(jnp.uint32)
    product = double_product(_of_integer(high, low), ratio)
    halves = product.high >> jnp.clip(31 - product.exponent, 0, 31).astype(jnp.uint32)
    steps = jnp.minimum((halves >> 1) + (halves & 1), np.uint32(INT32_MAX)).astype(jnp.int32)
    steps = jnp.where(product.exponent > 31, np.int32(INT32_MAX), steps)
    steps = jnp.where((product.exponent < 0) | ((high | low) == 0), 0, steps)
    return jnp.where(negative, -steps, steps)


def _of_integer(high: jax.Array, low: jax.Array) -> Double:
    """The positive integer high · 2^32 + low."""
    short = high == 0
    high, low = jnp.where(short, low, high), jnp.where(short, 0, low)
    spare = lax.clz(high) & 31
    exponent = jnp.where(short, np.int32(32), np.int32(64)) - spare.astype(jnp.int32)
    return Double((high << spare) | ((low >> 1) >> (31 - spare)), low << spare, exponent)


def _sum(total: jax.Array, *words: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The sum of uint32 words, and what it carries."""
    carry = jnp.zeros_like(total)
    for word in words:
        total = total + word
        carry = carry + (total < word).astype(jnp.uint32)
    return total, carry
