"""Operators that pick codes out of an array: slices, splits and gathers."""

from __future__ import annotations

import dataclasses
import itertools
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._arithmetic.staging import Value, array_module, is_traced
from .._arrays.qarray import QArray
from .._arrays.qparams import QParams
from .._core.apply import apply
from .._core.operator import Context, Operand, Shape, as_operand, normalize_axes
from .shape import Movement


@dataclasses.dataclass(frozen=True)
class StridedSlice(Movement):
    # The indices kept along each axis. None keeps a whole axis, whatever its size, so the batch may change.
    ranges: tuple[range | None, ...]
    name = "strided_slice"
    per_channel = True

    @staticmethod
    def of(shape: Shape, slices: Sequence[slice]) -> StridedSlice:
        """What `slices` take from the leading axes of an array of `shape`."""
        kept = [range(size)[part] for size, part in zip(shape, [*slices, *[slice(None)] * len(shape)])]
        return StridedSlice(tuple(None if r == range(size) else r or range(0) for r, size in zip(kept, shape)))

    def check_shapes(self, x: Shape) -> None:
        if len(x) != len(self.ranges) or any(r and max(r[0], r[-1]) >= n for r, n in zip(self.ranges, x)):
            raise self.error(f"indices {self.ranges} do not fit shape {x}. Slice within the array.")

    def meaning(self, x: jax.Array) -> jax.Array:
        ranges = [range(size) if kept is None else kept for kept, size in zip(self.ranges, x.shape)]
        rising = [kept[::-1] if kept.step < 0 else kept for kept in ranges]
        stops = [kept[-1] + 1 if kept else kept.start for kept in rising]
        x = lax.slice(x, [kept.start for kept in rising], stops, [kept.step for kept in rising])
        reversed_axes = [axis for axis, kept in enumerate(ranges) if kept.step < 0]
        return lax.rev(x, reversed_axes) if reversed_axes else x

    def default_out(self, x: QArray) -> QParams:
        axis = x.qparams.axis
        if axis is None or (kept := self.ranges[axis]) is None:
            return x.qparams
        return _picked_channels(x.qparams, lambda values: values[np.array(kept, np.int32)], axis)


@dataclasses.dataclass(frozen=True)
class Gather(Movement):
    axis: int = 0
    name = "gather"
    plain_operands = (1,)
    per_channel = True

    def check_shapes(self, x: Shape, indices: Shape) -> None:
        if x[self.axis] == 0 and 0 not in indices:
            raise self.error(f"axis {self.axis} of shape {x} is empty, so no index fits. Gather from another.")

    def check_codes(self, context: Context, x: QArray, indices: Value) -> None:
        self.check_indices(x.shape, indices)

    def check_indices(self, shape: Shape, indices: Value) -> None:
        if isinstance(indices, QArray) or not jnp.issubdtype(indices.dtype, jnp.integer):
            kind = "a QArray" if isinstance(indices, QArray) else indices.dtype
            raise TypeError(f"gather: the indices must be a plain integer array, got {kind}. Cast them to int32.")
        if is_traced(indices) or isinstance(indices, jax.ShapeDtypeStruct) or not indices.size:
            return
        size, values = shape[self.axis], np.asarray(indices)
        for index in (int(values.max()), int(values.min())):
            if not -size <= index < size:
                raise self.error(
                    f"index {index} is outside axis {self.axis} of shape {shape}. Expected indices in "
                    f"[{-size}, {size})."
                )

    def meaning(self, x: jax.Array, indices: Value) -> jax.Array:
        return jnp.take(x, _positions(indices, x.shape[self.axis]), self.axis, mode="clip")

    def mixes_examples(self, x: Shape | None, indices: Shape | None) -> bool:
        return self.axis == 0 and x is not None

    def default_out(self, x: QArray, indices: Value) -> QParams:
        if x.qparams.axis is None:
            return x.qparams
        axis = x.qparams.axis % x.ndim
        if axis != self.axis:
            return x.qparams.replace(axis=axis if axis < self.axis else axis + indices.ndim - 1)
        if indices.ndim > 1:
            raise self.error(
                f"the table has parameters for each index of axis {axis}, which indices of shape "
                f"{indices.shape} would spread over several axes. Flatten the indices, or quantize the table "
                "along another axis."
            )
        positions = _positions(indices, x.shape[axis])
        return _picked_channels(x.qparams, lambda v: array_module(v, positions).take(v, positions), axis)


def _positions(indices: Value, size: int) -> Value:
    """`indices` counted from zero and clamped into the axis, in int32."""
    xp = array_module(indices)
    indices = xp.asarray(indices)
    if indices.dtype.itemsize < 4:
        indices = indices.astype(np.int32)
    if indices.dtype.kind == "i":
        indices = xp.where(indices < 0, indices + size, indices)
    return xp.clip(indices, 0, max(size - 1, 0)).astype(np.int32)


def _picked_channels(qparams: QParams, pick: Callable[[Value], Value], axis: int) -> QParams:
    scale, zero_point = (pick(v) if np.ndim(v) else v for v in (qparams.scale, qparams.zero_point))
    return qparams.replace(scale=scale, zero_point=zero_point, axis=axis)


def one_axis(who: str, axis: Any, ndim: int) -> int:
    """`axis`, counted from zero."""
    if not isinstance(axis, numbers.Integral):
        raise TypeError(f"{who}: got axis={axis!r}. Expected one integer.")
    return normalize_axes(who, axis, ndim)[0]


def strided_slice(
    x: Operand,
    starts: Sequence[int | None],
    stops: Sequence[int | None],
    strides: Sequence[int | None] | None = None,
) -> Operand:
    """`x[start:stop:stride, ...]` by NumPy's rules, as TFLite's STRIDED_SLICE and SLICE.

    Bounds may be None, negative or past the end, and strides may be negative. Axes left out at the end are
    kept whole. Per-channel parameters are sliced with their axis. The gradient goes to the codes kept.

    >>> import jqops as jq
    >>> jq.strided_slice(jq.QArray([0, 1, 2, 3, 4], jq.QParams(1.0)), [-1], [None], [-2]).codes
    Array([4, 2, 0], dtype=int8)
    """
    x = as_operand("strided_slice", x)
    try:
        steps = [1] * len(starts) if strides is None else strides
        slices = [slice(*bounds) for bounds in zip(starts, stops, steps, strict=True)]
        op = StridedSlice.of(x.shape, slices) if len(slices) <= x.ndim else None
    except (TypeError, ValueError):
        op = None
    if op is None:
        raise ValueError(
            f"strided_slice: got starts={starts!r}, stops={stops!r} and strides={strides!r} for shape "
            f"{x.shape}. Expected sequences of one length, at most {x.ndim}, of integers or None, and no "
            "stride of zero. For traced positions, use jq.gather."
        )
    return apply(op, x)


def split(x: Operand, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Operand]:
    """Cuts `x` along `axis` as `numpy.split` does, and as TFLite's SPLIT and SPLIT_V.

    An integer gives that many equal parts; a sequence gives the positions of the cuts. Each part is a
    `strided_slice`.

    >>> import jqops as jq
    >>> [part.shape for part in jq.split(jq.QArray([[1, 2, 3, 4, 5]], jq.QParams(1.0)), [2], axis=1)]
    [(1, 2), (1, 3)]
    """
    x = as_operand("split", x)
    axis = one_axis("split", axis, x.ndim)
    size = x.shape[axis]
    try:
        if np.ndim(indices_or_sections):
            cuts = [operator.index(cut) for cut in indices_or_sections]  # type: ignore[union-attr]
        elif (sections := operator.index(indices_or_sections)) > 0 and size % sections == 0:  # type: ignore[arg-type]
            cuts = [part * size // sections for part in range(1, sections)]
        else:
            cuts = None
    except TypeError:
        cuts = None
    if cuts is None:
        raise ValueError(
            f"split: cannot cut axis {axis} of shape {x.shape} by {indices_or_sections!r}. Give a number of "
            f"parts that divides {size}, or a sequence of integer positions."
        )
    parts = itertools.pairwise([0, *cuts, size])
    return [apply(StridedSlice.of(x.shape, [*[slice(None)] * axis, slice(*part)]), x) for part in parts]


def gather(x: Operand, indices: Any, axis: int = 0) -> Operand:
    """The entries of `x` at `indices` along `axis`, as `numpy.take` and TFLite's GATHER: an embedding lookup.

    The axes of `indices` take the place of `axis`. Repeated indices add up their gradients.

    Args:
        x: the table. Per-channel parameters follow their axis; if that is `axis` itself, they are gathered
            too, and `indices` may have at most one axis.
        indices: integers, which may be traced. Negative ones count from the end. One that is still out of
            range is an error if it is concrete, and takes the nearest entry if it is traced. TFLite accepts
            neither negative nor out-of-range indices at run time.

    >>> import jqops as jq
    >>> jq.gather(jq.QArray([[1, 2], [3, 4], [5, 6]], jq.QParams(1.0)), [2, 0]).codes
    Array([[5, 6],
           [1, 2]], dtype=int8)
    """
    x = as_operand("gather", x)
    if isinstance(indices, list | tuple) and (is_traced(indices) or not indices):
        indices = jnp.asarray(indices, None if indices else np.int32)
    indices = as_operand("gather", indices)
    op = Gather(one_axis("gather", axis, x.ndim))
    op.check_indices(x.shape, indices)
    return apply(op, x, indices if is_traced(indices) else _positions(indices, x.shape[op.axis]))
