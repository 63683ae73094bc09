"""Rounds a convolution's kernel so that the errors within each window cancel."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from .._arithmetic.floats import divide, round_half_away, to_int32
from .._arrays.qarray import QArray, assemble, carrier_of

_FRACTION_BITS = 12


def balanced(nearest: QArray, kernel: jax.Array) -> QArray:
    """`nearest`, the codes of an HWIO `kernel`, rounded again so that each H × W window keeps its sum.

    Neighbouring inputs are alike, so the sum of a window's rounding errors is most of what reaches the result.
    Every code stays within one step of its weight, and a weight of zero stays zero.
    """
    if kernel.shape[:2] == (1, 1):
        return nearest
    codes = _largest_remainders(*jax.lax.stop_gradient((kernel, nearest.qparams.scale)))
    return assemble(codes, nearest.qparams, carrier_of(nearest))


@jax.jit
def _largest_remainders(kernel: jax.Array, scale: jax.Array) -> jax.Array:
    """Rounds down, then up those with the largest remainders. In integers, since float sums depend on their order."""
    taps, one = kernel.shape[0] * kernel.shape[1], 1 << _FRACTION_BITS
    steps = to_int32(round_half_away(divide(kernel, scale.reshape(1, 1, 1, -1)) * np.float32(one)))
    steps = steps.reshape(taps, *kernel.shape[2:])
    remainders = steps & (one - 1)
    owed = (remainders.sum(0, np.int32, keepdims=True) + one // 2) >> _FRACTION_BITS
    keys = remainders * taps + jnp.arange(taps, dtype=np.int32)[:, None, None]  # no two are equal

    def count_larger(ranks: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
        return ranks + (key[None] > keys).astype(np.int32), None

    # XLA's sort is many times slower on rows this short.
    ranks = jax.lax.scan(count_larger, jnp.zeros_like(keys), keys, unroll=9)[0]
    return ((steps >> _FRACTION_BITS) + (ranks < owed).astype(np.int32)).astype(np.int8).reshape(kernel.shape)
