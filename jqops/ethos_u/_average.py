"""The pooling block's average: one 32-bit multiplier divides by the count and changes the scale."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._arithmetic.double import Double
from .._arithmetic.fixed_point import Multiplier, rescale
from .._arithmetic.floats import INT32_MAX
from .._arithmetic.staging import Value, materialize
from .._arithmetic.wide import Wide, multiply_high
from .._arrays.qarray import QArray
from .._core.operator import Codes, Context
from .._ops.pool import AvgPool
from .._ops.rescaling import same_values


@dataclasses.dataclass(frozen=True)
class ScaledAverage(AvgPool):
    name = "ethos_u.pooling"

    def on_blocks(self, *_: object) -> None:
        return None

    def finish(self, context: Context, x: QArray, total: jax.Array) -> Codes:
        # Where the parameters stay, the NPU is told that both zero points are 0, and rounds the raw codes.
        same, zero_point = same_values(x.qparams, context.out), x.qparams.zero_point
        kept = jnp.where(same, zero_point, np.int32(0))
        counts = self.counts(x.shape)
        total -= (zero_point - kept) * counts
        ratio = Multiplier.of(Double.of(x.qparams.scale).over(context.out.scale))
        mantissa, shift = materialize(pooling_multiplier(counts, ratio))
        # All 32 bits of the multiplier count, so it is the wide factor, and carries the sum's sign.
        signed = lax.bitcast_convert_type(mantissa, jnp.int32) * jnp.sign(total)
        factor = Wide(-((total < 0) & (mantissa != 0)).astype(jnp.int32), signed)
        steps = rescale(factor, Multiplier(jnp.abs(total), 31 - shift), context.target.rounding)
        return self.clamped(context, x, steps - kept)


def pooling_multiplier(counts: Value, ratio: Multiplier) -> tuple[jax.Array, jax.Array]:
    """The uint32 multiplier and the right shift that Vela gives an average of `counts` values times `ratio`.

    With k the bits of count − 1, and n as large as the ratio leaves room for, the shift is n + k and the
    multiplier is ⌈ratio · ⌊(2^(n+k) + 2^k) / count⌋⌉. Being a little high, it sends ties away from zero.
    """
    mantissa, exponent = jnp.asarray(ratio.mantissa), jnp.clip(ratio.exponent, -30, 29)
    # 29 − ⌊log2 ⌈ratio⌉⌋ above one, 31 + ⌊log2 ⌈1 / ratio⌉⌋ below it.
    rounds_up = INT32_MAX - mantissa < (1 << (31 - jnp.maximum(exponent, 1))) - 1
    inverse_rounds_up = mantissa - 2**30 <= (mantissa - 1) >> (1 - jnp.minimum(exponent, 0))
    above = 30 - exponent - rounds_up.astype(jnp.int32)
    below = 31 - exponent + inverse_rounds_up.astype(jnp.int32)
    n = jnp.where(exponent <= 0, below, jnp.where((exponent == 1) & (mantissa == 2**30), 31, above))

    distinct, places = np.unique(counts, return_inverse=True)
    bits = [(int(count) - 1).bit_length() for count in distinct]
    # For every n, the quotient with its leading bit at the top of two words.
    table = [[(2 ** (n + k) + 2**k) // int(a) << (63 - n) for a, k in zip(distinct, bits)] for n in range(1, 63)]
    quotients = np.minimum(np.array(table, object), 2**64 - 1).astype(np.uint64)
    upper, lower = (jnp.asarray(words.astype(np.uint32))[n - 1] for words in (quotients >> 32, quotients))
    factor = jnp.broadcast_to(mantissa.astype(jnp.uint32) << 1, upper.shape)
    middle = upper * factor + multiply_high(lower, factor)
    top = multiply_high(upper, factor) + (middle < upper * factor).astype(jnp.uint32)

    # The multiplier is the top word of that product times 2^gain. Vela's wraps if it needs a 33rd bit.
    gain = n + exponent - 31
    wraps, shift = (gain > 0) & (top >= np.uint32(2**31)), n + np.array(bits, np.int32)
    excess = jnp.maximum(wraps.astype(jnp.int32), shift - 63)
    right = jnp.clip(excess - gain, -1, 31)
    dropped = jnp.maximum(right, 0).astype(jnp.uint32)
    whole = jnp.where(right < 0, (top << 1) | (middle >> 31), top >> dropped)
    rest = jnp.where(right < 0, middle << 1, middle | (top - (whole << dropped))) | (lower * factor)
    places = places.reshape(np.shape(counts)).astype(np.int32)
    return (whole + (rest != 0).astype(jnp.uint32))[places], (shift - excess)[places]
