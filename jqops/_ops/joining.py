"""Operators that make an array longer: concatenation, tiling and padding."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._arithmetic.floats import divide, round_half_away, to_int32, unfused
from .._arithmetic.staging import Value, array_module, is_traced, staged
from .._arithmetic.wide import saturating_add
from .._arrays.qarray import QArray
from .._arrays.qparams import CODE_DTYPES, QParams, aligned
from .._arrays.window import Pair
from .._core.apply import apply
from .._core.operator import Codes, Context, Operand, Operator, Shape, as_operand
from .._targets import DEFAULT_TARGET, Formula, TargetLike
from .rescaling import requantized_steps
from .shape import Movement
from .slicing import one_axis


@dataclasses.dataclass(frozen=True)
class Concatenate(Operator):
    axis: int
    name = "concatenate"
    dtypes = CODE_DTYPES

    def check_shapes(self, *shapes: Shape) -> None:
        if len({(len(shape), *shape[: self.axis], *shape[self.axis + 1 :]) for shape in shapes}) > 1:
            raise self.error(
                f"cannot join shapes {', '.join(map(str, shapes))} along axis {self.axis}. They must agree "
                "on every other axis."
            )

    def meaning(self, *arrays: jax.Array) -> jax.Array:
        return jnp.concatenate(arrays, self.axis)

    def default_out(self, first: QArray, *others: QArray) -> QParams | None:
        return first.qparams if all(x.qparams == first.qparams for x in others) else None

    def integer(self, context: Context, *arrays: QArray) -> Codes:
        parts = [_converted(context, x) for x in arrays]
        codes = self.meaning(*(part.codes for part in parts))
        if all(part.passes is None for part in parts):
            return Codes(codes)
        masks = [jnp.ones(part.shape, bool) if passes is None else passes for part, passes in parts]
        return Codes(codes, self.meaning(*masks))


def _converted(context: Context, x: QArray) -> Codes:
    """`x` in the output's parameters."""
    if x.qparams == context.out:
        return Codes(x.codes)
    if context.target._formula("concatenate", x.dtype) is Formula.LEGACY_FLOAT and x.dtype == context.out.dtype:
        ratio = unfused(x.qparams.scale * unfused(divide(1, context.out.scale)))
        offset = unfused(staged(-x.qparams.zero_point).astype(np.float32) * ratio)
        table = to_int32(round_half_away(unfused(np.arange(256, dtype=np.float32) * ratio) + offset))
        return context.saturate(jnp.take(table, x.codes, mode="clip"))
    return context.saturate(requantized_steps(context, x))


@dataclasses.dataclass(frozen=True)
class Tile(Movement):
    # A count for each axis.
    repeats: tuple[int, ...]
    name = "tile"

    def meaning(self, x: jax.Array) -> jax.Array:
        return jnp.tile(x, self.repeats)


@dataclasses.dataclass(frozen=True)
class Pad(Movement):
    # (before, after) for each axis.
    widths: tuple[Pair, ...]
    value: float = 0.0
    name = "pad"
    per_channel = True

    def check_codes(self, context: Context, x: QArray) -> None:
        if x.qparams.axis is not None and any(self.widths[x.qparams.axis]):
            raise self.error(
                f"axis {x.qparams.axis} has per-channel parameters, and new channels would have none. Pad "
                "before quantizing, or requantize to per-tensor parameters first."
            )

    def fill(self, qparams: QParams) -> Value:
        """The code that stands in the padding."""
        scale, zero_point = aligned(qparams, len(self.widths))
        if self.value == 0:
            return zero_point
        with np.errstate(over="ignore"):
            steps = to_int32(round_half_away(divide(self.value, scale)))
        code = saturating_add(steps, zero_point)
        return array_module(code).clip(code, qparams.qmin, qparams.qmax)

    def meaning(self, x: jax.Array) -> jax.Array:
        return self._padded(x, self.value if jnp.issubdtype(x.dtype, jnp.inexact) else int(self.value))

    def integer(self, context: Context, x: QArray) -> Codes:
        codes, fill = jnp.asarray(x.codes), self.fill(context.out).astype(x.dtype)
        if fill.ndim == 0:
            return Codes(self._padded(codes, fill))
        return Codes(jnp.where(self._padded(jnp.ones(x.shape, bool), False), self._padded(codes, 0), fill))

    def _padded(self, x: jax.Array, fill: Value) -> jax.Array:
        return lax.pad(x, jnp.asarray(fill, x.dtype), [(*sides, 0) for sides in self.widths])


def concatenate(
    arrays: Sequence[Operand],
    axis: int = 0,
    *,
    out: QParams | None = None,
    target: TargetLike = DEFAULT_TARGET,
) -> Operand:
    """Joins per-tensor arrays along `axis`, as TFLite's CONCATENATION.

    An array whose parameters are not `out` is first converted as by `requantize`, and gets no gradient where
    that saturates. With `target="litert"`, uint8 arrays are converted in float32, as that runtime's legacy
    kernel does. `out` may be left out when all have the same parameters.

    >>> import jqops as jq
    >>> a, b = jq.QArray([127], jq.QParams(0.003921, -128)), jq.QArray([5], jq.QParams(0.046825, -1))
    >>> jq.concatenate([a, b], 0, out=b.qparams).codes
    Array([20,  5], dtype=int8)
    """
    if not isinstance(arrays, Sequence) or not arrays or any(x is None for x in arrays):
        received = repr(arrays) if isinstance(arrays, Sequence) and not arrays else f"a {type(arrays).__name__}"
        raise TypeError(f"concatenate: got {received}. Expected a list or tuple that holds one array or more.")
    arrays = [as_operand("concatenate", x) for x in arrays]
    return apply(Concatenate(one_axis("concatenate", axis, arrays[0].ndim)), *arrays, out=out, target=target)


def tile(x: Operand, repeats: int | Sequence[int]) -> Operand:
    """Copies of `x` laid end to end along each axis, as TFLite's TILE. The gradient is the sum over the copies.

    `repeats` holds a count for each axis, or for the last few, as in `numpy.tile`.

    >>> import jqops as jq
    >>> jq.tile(jq.QArray([[1, 2]], jq.QParams(1.0)), (1, 2)).codes
    Array([[1, 2, 1, 2]], dtype=int8)
    """
    x = as_operand("tile", x)
    try:
        counts = np.atleast_1d(np.asarray(repeats))
    except (TypeError, ValueError):
        counts = np.zeros(1)
    if counts.ndim > 1 or counts.size > x.ndim or (counts.size and (counts.dtype.kind not in "iu" or counts.min() < 1)):
        raise ValueError(
            f"tile: got repeats={repeats!r} for shape {x.shape}. Expected up to {x.ndim} positive integers that are "
            "known while tracing. To add axes, use jq.reshape first."
        )
    return apply(Tile((*[1] * (x.ndim - counts.size), *counts.tolist())), x)


def pad(x: Operand, widths: Any, *, value: float = 0.0) -> Operand:
    """Surrounds `x` with a constant, as TFLite's PAD and PADV2. The gradient passes to every code of `x`.

    Args:
        x: per-tensor, or per-channel along an axis that is not padded.
        widths: (before, after) for each axis; one pair or one count serves all axes, as in `numpy.pad`.
        value: a real number, not a code. It is rounded and saturated as by `quantize`, so zero gives the
            zero point and −inf the lowest code.

    >>> import jqops as jq
    >>> jq.pad(jq.QArray([1, 2], jq.QParams(0.5, zero_point=-3)), [(1, 2)]).codes
    Array([-3,  1,  2, -3, -3], dtype=int8)
    """
    x = as_operand("pad", x)
    try:
        sides = np.broadcast_to(np.asarray(widths), (x.ndim, 2))
    except (TypeError, ValueError):
        sides = None
    if sides is None or (sides.size and (sides.dtype.kind not in "iu" or sides.min() < 0)):
        raise ValueError(
            f"pad: got widths={widths!r} for shape {x.shape}. Expected a (before, after) pair of counts for "
            f"each of the {x.ndim} axes, none negative. To crop, use jq.strided_slice."
        )
    if isinstance(value, np.ndarray | jax.Array) and not is_traced(value) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, numbers.Real) or math.isnan(value):
        raise ValueError(f"pad: got value={value!r}. Expected one concrete real number, not NaN.")
    if not isinstance(x, QArray) and jnp.issubdtype(x.dtype, jnp.integer):
        limits = np.iinfo(x.dtype)
        if not (limits.min <= float(value) <= limits.max and float(value).is_integer()):
            raise ValueError(f"pad: value={value!r} does not fit a plain {x.dtype} array. Cast it to float first.")
    return apply(Pad(tuple((int(before), int(after)) for before, after in sides), float(value)), x)
