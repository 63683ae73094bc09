"""Sigmoid and tanh, whose kernels fix their output parameters."""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from .._arithmetic import transcendental
from .._arithmetic.double import Double
from .._arithmetic.fixed_point import Multiplier
from .._arithmetic.floats import unfused
from .._arithmetic.staging import Value, array_module, is_traced, materialize, staged
from .._arithmetic.tables import every_code, interpolate, sigmoid_table, take_by_code, thresholds
from .._arrays.qarray import QArray, centered
from .._arrays.qparams import QParams
from .._core.apply import apply, checked_context
from .._core.blocked import logical_type
from .._core.operator import Codes, Context, Operand, Operator, as_operand
from .._targets import DEFAULT_TARGET, Formula, TargetLike
from .unary import PROBABILITIES, changes_type, converted, floating, qparams_of, widened

_SIGNED_UNITS: dict[np.dtype, QParams] = {
    np.dtype("int8"): QParams(2**-7),
    np.dtype("uint8"): QParams(2**-7, 128, np.uint8),
    np.dtype("int16"): QParams(2**-15, 0, np.int16),
}


@dataclasses.dataclass(frozen=True)
class Squash(Operator):
    """Writes codes in the fixed parameters whatever `out` says, as TFLite Micro does."""

    elementwise = True
    fixed: ClassVar[dict[np.dtype, QParams]]
    # The function from Q4 to Q0, and the fraction bits of its 8-bit result.
    fixed_point: ClassVar[Callable[[Value], Value]]
    fraction_bits: ClassVar[int]
    # Scales near 2 to these powers are taken for exactly that by the 16-bit kernel.
    snapped_powers: ClassVar[tuple[int, ...]]

    @staticmethod
    @abc.abstractmethod
    def float_steps(x: np.ndarray) -> np.ndarray:
        """The 8-bit result before rounding, in the arithmetic of `x`'s type."""

    @abc.abstractmethod
    def interpolated(self, position: jax.Array) -> jax.Array:
        """The int16 codes for inputs at scale 1 / 12288."""

    def default_out(self, x: QArray) -> QParams:
        return self.fixed[x.dtype]

    def table_type(self, context: Context, x: QArray) -> type | None:
        """The type in which the kernel tabulates the float function; None if it works in fixed point."""
        formula = context.target._formula(self.name, x.dtype)
        if x.dtype == np.int16 or (x.dtype == np.int8 and formula is None):  # uint8 has no fixed-point kernel
            return None
        return np.float64 if formula is Formula.DOUBLE_TABLE else np.float32

    def check_codes(self, context: Context, x: QArray) -> None:
        out, fixed = context.out, self.fixed[x.dtype]
        if out.dtype != x.dtype or (self.table_type(context, x) and not is_traced(out) and out != fixed):
            raise self.error(f"the kernel gives {fixed}, not {out}. Requantize its result instead.")

    def integer(self, context: Context, x: QArray) -> Codes:
        fixed = self.fixed[x.dtype]
        if x.dtype == np.int16:
            return Codes(self.interpolated(self.position(x)).astype(np.int16))
        values, scale = every_code(x.dtype) - staged(x.qparams.zero_point), staged(x.qparams.scale)
        lowest = fixed.qmin - int(fixed.zero_point)
        if real := self.table_type(context, x):
            table = _passed(values, scale, thresholds(self.float_steps, lowest, real)) + fixed.qmin
        else:
            xp, multiplier = array_module(values, scale), Multiplier.of(Double.of(scale).scaled(27))
            result = type(self).fixed_point(materialize(transcendental.scaled(values, multiplier)))
            steps = transcendental.shift_down(result, 31 - self.fraction_bits)
            radius = np.int32(15 << 27) >> xp.clip(multiplier.exponent, 0, 31)
            steps = xp.where(values <= -radius, lowest, xp.where(values >= radius, lowest + 255, steps))
            table = xp.clip(steps + fixed.zero_point, fixed.qmin, fixed.qmax)
        return Codes(take_by_code(table.astype(x.dtype), x.codes))

    def position(self, x: QArray) -> jax.Array:
        """The input at scale 1 / 12288, by a multiplier truncated to 15 bits."""
        scale = staged(x.qparams.scale)
        xp, ratio = array_module(scale), Double.of(scale).times(np.float32(12288))
        # The mantissa is doubled only while that keeps it at or below 32767.
        short = ((ratio.high | (ratio.low != 0).astype(np.uint32)) > np.uint32(32767 << 17)).astype(np.int32)
        wanted = 15 - ratio.exponent - short
        shift = xp.clip(wanted, 0, 31)
        mantissa = (ratio.high >> 1).astype(np.int32) >> xp.clip(16 + short + wanted - shift, 13, 31)
        for power in self.snapped_powers:
            low, high = _taken_for_power_of_two(power)
            snaps = (scale >= low) & (scale <= high)
            mantissa, shift = xp.where(snaps, 3 << (power + 12), mantissa), xp.where(snaps, 0, shift)
        # Where the device's product would wrap, eight steps already reach the end of the table.
        most = xp.where(mantissa > 32767, np.int32(8), np.int32(1 << 16))
        mantissa, shift, most = materialize((mantissa, shift, most))
        rounds = xp.minimum(shift, 1)
        return (((jnp.clip(centered(x), -most, most) * mantissa) >> (shift - rounds)) + rounds) >> rounds


@dataclasses.dataclass(frozen=True)
class Sigmoid(Squash):
    name = "sigmoid"
    fixed = PROBABILITIES
    fixed_point = transcendental.logistic
    fraction_bits = 8
    snapped_powers = (-12,)

    def meaning(self, x: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(floating(x))

    @staticmethod
    def float_steps(x: np.ndarray) -> np.ndarray:
        return 1 / (1 + np.exp(-x.astype(np.float64)).astype(x.dtype)) * 256

    def interpolated(self, position: jax.Array) -> jax.Array:
        size, end = jnp.abs(position), 255 << 9
        upper = jnp.where(size >= end, 0x7FFF << 10, interpolate(sigmoid_table(), jnp.minimum(size, end), 9))
        return (jnp.where(position >= 0, upper, (1 << 25) - 1 - upper) + (1 << 9)) >> 10


@dataclasses.dataclass(frozen=True)
class Tanh(Squash):
    name = "tanh"
    fixed = _SIGNED_UNITS
    fixed_point = transcendental.tanh
    fraction_bits = 7
    snapped_powers = (-12, -11)

    def meaning(self, x: jax.Array) -> jax.Array:
        return jnp.tanh(floating(x))

    @staticmethod
    def float_steps(x: np.ndarray) -> np.ndarray:
        return np.tanh(x.astype(np.float64)).astype(x.dtype) * 128

    def interpolated(self, position: jax.Array) -> jax.Array:
        # tanh(x) = 2 · sigmoid(2x) − 1.
        upper = interpolate(sigmoid_table(), jnp.minimum(jnp.abs(position), 255 << 8), 8) - (1 << 23)
        return (jnp.where(position >= 0, upper, -1 - upper) + (1 << 7)) >> 8


def _passed(values: Value, scale: Value, limits: np.ndarray) -> Value:
    """How many of `limits` each of values · scale reaches, multiplying in the type of `limits`."""
    xp, column = array_module(values, scale), values.astype(np.float32)[:, None]
    if limits.dtype == np.float32:
        reached = unfused(column * scale) >= limits[None]
    else:
        # Twelve bits of the scale at a time keep the products exact in float32.
        head = (xp.asarray(scale).view(np.int32) & np.int32(-1 << 12)).view(np.float32)
        upper = limits.astype(np.float32)[None]
        reached = unfused(column * head - upper) + column * (scale - head) >= np.float32(limits - upper)
    return reached.sum(1, dtype=np.int32)


@functools.cache
def _taken_for_power_of_two(power: int) -> tuple[np.float32, np.float32]:
    """The least and the greatest scale whose logarithm TFLite finds within 0.001 of `power`."""
    near = (np.float32(2.0**power).view(np.int32) + np.arange(-(2**14), 2**14, dtype=np.int32)).view(np.float32)
    logarithm = np.log(near.astype(np.float64)).astype(np.float32) * (1 / np.float32(np.log(2)))
    taken = near[np.abs(logarithm - np.float32(power)) < np.float32(1e-3)]
    return taken[0], taken[-1]


def _squash(op: Squash, x: Operand, out: QParams | None, target: TargetLike) -> Operand:
    x = as_operand(op.name, x, keep_packed=True)
    if out is not None and not (qparams_of(x) is not None and isinstance(out, QParams)):
        checked_context(op, [logical_type(x)], out, target, None)
    if out is not None and out.dtype == np.int16 and changes_type(x, out):
        x = widened(x, target, 7)
    return converted(apply(op, x, target=target), out, target)


def sigmoid(x: Operand, *, out: QParams | None = None, target: TargetLike = DEFAULT_TARGET) -> Operand:
    """1 / (1 + e^−x), as TFLite's LOGISTIC: fixed point for int8, an interpolated table for int16.

    The kernel's (scale, zero point) is (1/256, −128) in int8, (1/256, 0) in uint8 and (2^−15, 0) in int16.
    Another `out` adds a requantize, and an int16 one selects the int16 kernel. The gradient is the float
    function's.

    >>> import jqops as jq
    >>> jq.sigmoid(jq.QArray([-10, 0, 10], jq.QParams(0.1))).codes
    Array([-59,   0,  59], dtype=int8)
    """
    return _squash(Sigmoid(), x, out, target)


def tanh(x: Operand, *, out: QParams | None = None, target: TargetLike = DEFAULT_TARGET) -> Operand:
    """The hyperbolic tangent, as TFLite's TANH; otherwise like `sigmoid`.

    The kernel's (scale, zero point) is (1/128, 0) in int8, (1/128, 128) in uint8 and (2^−15, 0) in int16.

    >>> import jqops as jq
    >>> jq.tanh(jq.QArray([-10, 0, 10], jq.QParams(0.1))).codes
    Array([-97,   0,  97], dtype=int8)
    """
    return _squash(Tanh(), x, out, target)
