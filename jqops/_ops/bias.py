"""Biases, and the kernel scales that leave room for them."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arithmetic.floats import INT32_MAX, INT32_MIN, divide, round_half_away, to_int32, unfused
from .._arithmetic.staging import Value, array_module, is_traced, staged
from .._arithmetic.wide import Wide
from .._arrays.qarray import QArray, assemble
from .._arrays.qparams import SMALLEST_SCALE, QParams
from .._core.operator import Operand, as_operand, normalize_axes
from .quantization import quantize

# A 64-bit bias is two int32 operands, low + high · 2^HIGH_SHIFT, which JAX can hold without x64.
HIGH_SHIFT = 24
WIDE_BIAS_LIMIT = 2**46
# The largest bias that `quantize_kernel` allows, by the input's width. The first keeps the rescale short.
_BIAS_ROOM = {1: 2**26, 2: 2**30}


def accumulator_qparams(x: QParams, kernel: QParams, axis: int = -1) -> QParams:
    """The parameters of the int32 sums of products of two arrays, and of their bias."""
    scale = unfused(_constant(x.scale) * _constant(kernel.scale))
    return QParams(array_module(scale).maximum(scale, SMALLEST_SCALE), 0, np.int32, axis)


def quantize_kernel(
    kernel: Any,
    *,
    bits: int = 8,
    axis: int | None = -1,
    bias: Any = None,
    input_qparams: QParams | None = None,
) -> QArray:
    """Quantizes weights the way devices want them: symmetric int8, a scale for each output channel.

    The scales cover the largest weight, and get no gradient. Given the layer's bias and its input's
    parameters, a channel's scale is widened where its bias would otherwise overflow the accumulator.

    Args:
        kernel: float weights.
        bits: the width of the codes, from 2 to 8.
        axis: the output-channel axis, or None for one scale.
        bias: the layer's float bias.
        input_qparams: the parameters of the layer's input; needed with `bias`.

    >>> import jqops as jq
    >>> jq.quantize_kernel([[0.5, -4.0], [-2.0, 1.0]], bits=4).codes
    Array([[ 2, -7],
           [-7,  2]], dtype=int8)
    """
    kernel = as_operand("quantize_kernel", kernel)
    if bias is not None and input_qparams is None:
        raise TypeError("quantize_kernel: got a bias without input_qparams. Pass the parameters of the layer's input.")
    if axis is not None:
        normalize_axes("quantize_kernel", axis, kernel.ndim)
        if bias is not None and np.shape(bias) != (kernel.shape[axis],):
            raise ValueError(
                f"quantize_kernel: got a bias of shape {np.shape(bias)}. Expected ({kernel.shape[axis]},), one value "
                f"for each index of axis {axis} of the kernel."
            )
    weights = _constant(kernel)
    xp = array_module(weights, bias, input_qparams)
    others = tuple(i for i in range(weights.ndim) if axis is None or i != axis % weights.ndim)
    largest = xp.abs(weights).max(others, initial=0)
    if bias is not None and input_qparams is not None:
        room = np.float32((2 ** (bits - 1) - 1) / _BIAS_ROOM[min(input_qparams.dtype.itemsize, 2)])
        needed = unfused(divide(xp.abs(_constant(bias)), _constant(input_qparams.scale))) * room
        largest = xp.maximum(largest, needed.max(initial=0) if axis is None else needed)
    return quantize(kernel, QParams.from_range(-largest, largest, symmetric=True, axis=axis, bits=bits))


def bias_operands(who: str, x: Operand, kernel: Operand, bias: Any, bias_bits: int | None) -> list[Operand]:
    """A user's bias as operands: none, one array, or the two halves of a 64-bit bias."""
    bias = as_operand(who, bias, optional=True)
    if bias is not None and bias.shape != kernel.shape[-1:]:
        raise ValueError(
            f"{who}: expected a bias of shape {kernel.shape[-1:]}, one value for each output channel; "
            f"got shape {bias.shape} of dtype {bias.dtype}."
        )
    if bias is None or not (isinstance(x, QArray) and isinstance(kernel, QArray)):
        return [] if bias is None else [bias]
    qparams = accumulator_qparams(x.qparams, kernel.qparams)
    if isinstance(bias, QArray):
        if not is_traced(bias.qparams, qparams) and not (
            np.allclose(bias.qparams.scale, qparams.scale, rtol=1e-6, atol=0) and not np.any(bias.qparams.zero_point)
        ):
            raise ValueError(f"{who}: the bias has {bias.qparams}. Expected {qparams}, or a float array.")
        return [bias]
    wide = accumulator_bits(who, x, bias, bias_bits) == 64
    if not is_traced(bias, qparams):
        _check_range(who, np.asarray(bias), qparams, wide)
    if jnp.issubdtype(bias.dtype, jnp.integer):
        return integer_bias(staged(bias), qparams, wide)
    steps = round_half_away(divide(_constant(bias), qparams.scale))
    # The real bias is its own carrier, so the whole gradient reaches it.
    carrier = jnp.asarray(bias, jnp.float32) if is_traced(bias) else None
    if not wide:
        return [assemble(to_int32(steps), qparams, carrier)]
    xp = array_module(steps)
    steps = xp.clip(steps, np.float32(-WIDE_BIAS_LIMIT), np.float32(WIDE_BIAS_LIMIT))
    high = xp.trunc(steps * np.float32(2.0**-HIGH_SHIFT))
    low = to_int32(steps - high * np.float32(2**HIGH_SHIFT))
    return [assemble(low, qparams, carrier), assemble(to_int32(high), high_qparams(qparams))]


def accumulator_bits(who: str, x: Operand, bias: Any, bias_bits: int | None) -> int:
    """32 or 64: as asked, else as the bias's own type says, else 64 for 16-bit inputs."""
    sixteen = isinstance(x, QArray) and x.dtype == np.int16
    if bias_bits not in (None, 32, 64) or (bias_bits == 64 and isinstance(x, QArray) and not sixteen):
        raise ValueError(f"{who}: got bias_bits={bias_bits!r}. Expected 32, or 64 with an int16 input.")
    return bias_bits or (64 if sixteen and getattr(bias, "dtype", None) != np.int32 else 32)


def integer_bias(codes: Value, qparams: QParams, wide: bool) -> list[QArray]:
    """Accumulator codes of any integer type as operands."""
    if not wide or codes.dtype.itemsize < 8:
        return [assemble(codes.astype(np.int32), qparams)]
    low, high = codes & ((1 << HIGH_SHIFT) - 1), codes >> HIGH_SHIFT
    # A borrow keeps small negative biases out of the high half, where float32 would lose them.
    borrow = low >> (HIGH_SHIFT - 1)
    low, high = low - (borrow << HIGH_SHIFT), high + borrow
    return [assemble(low.astype(np.int32), qparams), assemble(high.astype(np.int32), high_qparams(qparams))]


def high_qparams(qparams: QParams) -> QParams:
    return qparams.replace(scale=qparams.scale * np.float32(2**HIGH_SHIFT))


def wide_bias(low: Value, high: Value | None = None) -> Wide:
    return Wide.of(low) if high is None else Wide.of(low).plus(Wide.of(high, HIGH_SHIFT))


def _constant(x: Value) -> Value:
    x = staged(x, np.float32)
    return jax.lax.stop_gradient(x) if is_traced(x) else x


def _check_range(who: str, bias: np.ndarray, qparams: QParams, wide: bool) -> None:
    steps = bias.astype(np.float64)
    if not jnp.issubdtype(bias.dtype, jnp.integer):
        steps = steps / np.asarray(qparams.scale, np.float64)
    lowest, highest = (-WIDE_BIAS_LIMIT, WIDE_BIAS_LIMIT) if wide else (INT32_MIN, INT32_MAX)
    if not np.all(fits := (steps >= lowest) & (steps <= highest)):
        channel = int(np.argmin(fits))
        raise ValueError(
            f"{who}: the bias {bias[channel]} of channel {channel} is {steps[channel]:.3g} accumulator steps, outside "
            f"[{lowest}, {highest}]. If it is finite, widen that channel's kernel scale, as "
            "jq.quantize_kernel(kernel, bias=bias, input_qparams=x.qparams) does."
        )
