"""Positive float64 arithmetic without float64.

Targets derive multipliers in double precision. Concrete scales use NumPy's doubles; traced ones use the
32-bit integer steps below, which round exactly as IEEE 754 does.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .floats import next_digit, split_float
from .staging import Value, array_module, is_traced
from .wide import multiply_high


class Double(NamedTuple):
    """The number (high · 2^32 + low) · 2^(exponent − 64), with the top bit of `high` set."""

    high: Value  # uint32
    low: Value  # uint32
    exponent: Value  # int32

    @staticmethod
    def of(x: Value) -> Double:
        """Widens a positive, normal float32."""
        if not is_traced(x):
            return from_float64(np.asarray(x, np.float32).astype(np.float64))
        mantissa, exponent = split_float(x)
        return Double(mantissa << 8, jnp.zeros_like(mantissa), exponent)

    def times(self, factor: Value) -> Double:
        """The product with a float32, rounded to 53 bits."""
        if is_traced(self, factor):
            return _times(self, jnp.asarray(factor, jnp.float32))
        return from_float64(self.to_float64() * np.asarray(factor, np.float32))

    def over(self, divisor: Value) -> Double:
        """The quotient by a float32, rounded to 53 bits."""
        if is_traced(self, divisor):
            return _over(self, jnp.asarray(divisor, jnp.float32))
        return from_float64(self.to_float64() / np.asarray(divisor, np.float32))

    def scaled(self, power: int) -> Double:
        """The product with 2^power."""
        return self._replace(exponent=self.exponent + np.int32(power))

    def rounded(self, bits: int) -> Double:
        """Rounded to at most 31 significant bits, ties to even; 24 gives the nearest float32."""
        xp = array_module(self)
        dropped = 32 - bits
        kept = self.high >> dropped
        beyond_half = ((self.high << (bits + 1) if bits < 31 else np.uint32(0)) | self.low) != 0
        kept = kept + ((self.high >> (dropped - 1)) & (kept | beyond_half.astype(np.uint32)) & 1)
        carry = kept >> bits
        return Double((kept >> carry) << dropped, xp.zeros_like(kept), self.exponent + carry.astype(np.int32))

    def to_float64(self) -> np.ndarray:
        """The value of a concrete double."""
        mantissa = np.asarray(self.high, np.float64) * 2.0**32 + np.asarray(self.low, np.float64)
        return np.ldexp(mantissa, np.asarray(self.exponent) - 64)


def from_float64(x: np.ndarray) -> Double:
    fraction, exponent = np.frexp(x)
    high, low = np.divmod(np.ldexp(fraction, 64), 2.0**32)
    return Double(high.astype(np.uint32), low.astype(np.uint32), exponent.astype(np.int32))


@jax.jit
def _times(x: Double, factor: jax.Array) -> Double:
    mantissa, exponent = split_float(factor)
    high, low, mantissa = jnp.broadcast_arrays(x.high, x.low, mantissa << 8)
    middle = high * mantissa + multiply_high(low, mantissa)
    top = multiply_high(high, mantissa) + (middle < high * mantissa).astype(jnp.uint32)
    return round_to_53_bits(top, middle, low * mantissa != 0, x.exponent + exponent)


@jax.jit
def _over(x: Double, divisor: jax.Array) -> Double:
    mantissa, exponent = split_float(divisor)
    # The top 23 bits are below the divisor; the other 41 come down a byte at a time.
    remainder = x.high >> 9
    words = []
    for incoming in ((x.high << 23) | (x.low >> 9), x.low << 23):
        word = jnp.zeros_like(remainder)
        for position in (24, 16, 8, 0):
            digit, remainder = next_digit(remainder, mantissa, (incoming >> position) & 0xFF)
            word = (word << 8) | digit
        words.append(word)
    return round_to_53_bits(words[0], words[1], remainder != 0, x.exponent - exponent + 1)


def round_to_53_bits(high: jax.Array, low: jax.Array, inexact: jax.Array, exponent: jax.Array) -> Double:
    """Normalizes a 64-bit mantissa that has at most one leading zero, and rounds it, ties to even."""
    short = (high >> 31) ^ 1
    high, low = (high << short) | ((low >> 31) & short), low << short
    sticky = low | inexact.astype(jnp.uint32)
    rounded = sticky + 0x3FF + ((low >> 11) & 1)
    high = high + (rounded < sticky).astype(jnp.uint32)
    overflowed = high == 0
    return Double(
        jnp.where(overflowed, np.uint32(1 << 31), high),
        (rounded >> 11) << 11,
        exponent - short.astype(jnp.int32) + overflowed.astype(jnp.int32),
    )
