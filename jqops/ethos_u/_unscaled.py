"""The elementwise block on 32-bit codes, where it applies no multiplier."""

from __future__ import annotations

import abc
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arithmetic.fixed_point import Multiplier, rescale
from .._arithmetic.floats import INT32_MAX, unfused
from .._arithmetic.staging import Value, is_traced
from .._arithmetic.wide import Wide
from .._arrays.qarray import QArray
from .._arrays.qparams import QParams
from .._core.operator import Codes, Context, Operator, Shape


@dataclasses.dataclass(frozen=True)
class Unscaled(Operator):
    dtypes = (np.dtype(np.int32),)

    @abc.abstractmethod
    def steps(self, context: Context, a: jax.Array, b: jax.Array) -> jax.Array:
        """The saturated result of two arrays of one shape."""

    def scale(self, a: QArray, b: Any) -> Value:
        """The scale that the result's codes have."""
        return a.qparams.scale

    def default_out(self, a: QArray, b: Any) -> QParams:
        return QParams(self.scale(a, b), 0, np.int32)

    def check_shapes(self, a: Shape, b: Shape) -> None:
        if any(m != n and 1 not in (m, n) for m, n in zip(a[::-1], b[::-1])):
            raise self.error(f"shapes {a} and {b} do not broadcast. Trailing sizes must be equal or 1.")

    def check_codes(self, context: Context, a: QArray, b: Any) -> None:
        for qparams in (a.qparams, getattr(b, "qparams", a.qparams)):
            if not is_traced(qparams.zero_point) and qparams.zero_point != 0:
                raise self.error(f"got {qparams}. The NPU needs zero point 0 on int32 codes; requantize.")
        self.require_scale("out", context.out.scale, self.scale(a, b))

    def require_scale(self, which: str, scale: Value, expected: Value) -> None:
        if not is_traced(scale, expected) and not np.isclose(scale, expected, rtol=1e-6, atol=0):
            raise self.error(
                f"{which} has scale {scale:.7g}. Expected {expected:.7g}, since the NPU does not rescale int32 "
                "codes; use jq.requantize to change scale."
            )

    def integer(self, context: Context, a: QArray, b: Any) -> Codes:
        second = b.codes if isinstance(b, QArray) else b.astype(np.int32)
        return context.saturate(self.steps(context, *jnp.broadcast_arrays(a.codes, second)))


@dataclasses.dataclass(frozen=True)
class UnscaledAdd(Unscaled):
    name = "ethos_u.add"

    def check_codes(self, context: Context, a: QArray, b: QArray) -> None:
        self.require_scale("the second operand", b.qparams.scale, a.qparams.scale)
        super().check_codes(context, a, b)

    def meaning(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.add(*jnp.broadcast_arrays(a, b))

    def steps(self, context: Context, a: jax.Array, b: jax.Array) -> jax.Array:
        return Wide.of(a).plus(Wide.of(b)).saturated()


@dataclasses.dataclass(frozen=True)
class UnscaledSubtract(UnscaledAdd):
    name = "ethos_u.subtract"

    def meaning(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return super().meaning(a, -b)

    def steps(self, context: Context, a: jax.Array, b: jax.Array) -> jax.Array:
        return ~super().steps(context, ~a, b)


@dataclasses.dataclass(frozen=True)
class UnscaledMultiply(Unscaled):
    name = "ethos_u.multiply"

    def scale(self, a: QArray, b: QArray) -> Value:
        return unfused(a.qparams.scale * b.qparams.scale)

    def meaning(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.multiply(*jnp.broadcast_arrays(a, b))

    def steps(self, context: Context, a: jax.Array, b: jax.Array) -> jax.Array:
        return Wide.product(a, b).saturated()


@dataclasses.dataclass(frozen=True)
class Shift(Unscaled):
    """The second operand is a plain array of bit counts."""

    plain_operands = (1,)

    def check_codes(self, context: Context, a: QArray, bits: Value) -> None:
        if not jnp.issubdtype(bits.dtype, jnp.integer):
            raise TypeError(f"{self.name}: got bit counts of dtype {bits.dtype}. Expected integers.")
        if isinstance(bits, np.ndarray | jax.Array) and not is_traced(bits):
            counts = np.asarray(bits)
            if (wrong := counts[(counts < 0) | (counts > 31)]).size:
                raise self.error(f"cannot shift by {wrong[0]} bits. Expected counts from 0 to 31.")
        super().check_codes(context, a, bits)

    def scaled(self, a: jax.Array, bits: jax.Array, sign: int) -> jax.Array:
        a, bits = jnp.broadcast_arrays(a, jnp.clip(bits.astype(jnp.int32), 0, 31))
        power = jax.lax.bitcast_convert_type((127 + sign * bits) << 23, jnp.float32)
        return a.astype(jnp.float32) * power


@dataclasses.dataclass(frozen=True)
class ShiftLeft(Shift):
    name = "ethos_u.shift_left"

    def meaning(self, a: jax.Array, bits: jax.Array) -> jax.Array:
        return self.scaled(a, bits, 1)

    def steps(self, context: Context, a: jax.Array, bits: jax.Array) -> jax.Array:
        bits = jnp.clip(bits, 0, 31)
        return jnp.where((a << bits) >> bits == a, a << bits, (a >> 31) ^ np.int32(INT32_MAX))


@dataclasses.dataclass(frozen=True)
class ShiftRight(Shift):
    name = "ethos_u.shift_right"

    def meaning(self, a: jax.Array, bits: jax.Array) -> jax.Array:
        return self.scaled(a, bits, -1)

    def steps(self, context: Context, a: jax.Array, bits: jax.Array) -> jax.Array:
        return rescale(a, Multiplier(np.int32(1), 31 - jnp.clip(bits, 0, 31)), context.target.rounding)
