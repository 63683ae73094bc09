"""Indexing along one axis, with what JAX does about the indices that lie outside it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from jax import lax

from . import masks, steps
from .steps import Step, Value
from .terms import Term, derived, literal


def axis_of(term: Term) -> int:
    (table, indices), numbers = term.inputs, term.params["dimension_numbers"]
    axis = numbers.start_index_map[0]
    takes = (
        numbers.start_index_map == numbers.collapsed_slice_dims == (axis,)
        and tuple(term.params["slice_sizes"]) == _one_row(table.shape, axis)
        and numbers.offset_dims == (*range(axis), *range(axis + indices.ndim - 1, term.ndim))
    )
    if not takes:
        raise term.origin.unsupported(term.origin.naming("indexing along more than one axis at a time"))
    return axis


def at_constants(term: Term, x: Step, axis: int) -> Step:
    origin, indices, size, fill = term.origin, term.inputs[1], x.shape[axis], _fill(term)
    shape = indices.shape[:-1]
    if indices.is_fixed:
        positions = indices.value.reshape(shape)
        outside = (positions < 0) | (positions >= size)
        if fill is None or not outside.any():
            return steps.take(x, literal(np.clip(positions, 0, size - 1), np.int32), axis, origin)
        if math.isnan(fill):
            raise origin.error(f"index {positions[outside][0]} is outside an axis of {size}, which gives NaN.")
    fills = fill is not None and not math.isnan(fill)
    if fills:
        x = steps.concatenate([x, literal(np.full(_one_row(x.shape, axis), fill))], axis, origin)

    def rows(given: np.ndarray) -> np.ndarray:
        inside = given.clip(0, size - 1)
        return (inside + (given != inside) * (size - inside) if fills else inside).reshape(shape).astype(np.int32)

    if indices.is_fixed:
        return steps.take(x, literal(rows(indices.value), np.int32), axis, origin)
    return steps.take(x, Term("rows", (indices,), shape, np.dtype(np.int32), compute=rows), axis, origin)


def at_ids(term: Term, x: Value, ids: Step, axis: int, wraps: Sequence[int], may_be_negative: bool) -> Step:
    """`wraps` are the sizes that the model adds to negative ids. Our operator adds the axis's, and then clamps."""
    origin, size, fill = term.origin, x.shape[axis], _fill(term)
    if list(wraps) not in ([], [size]):
        raise origin.unsupported(f"indices that wrap around at {wraps[-1]}, into an axis of {size}")
    ids = steps.reshape(ids, ids.shape[:-1], origin)
    if isinstance(x, Term):
        y = Step("embed", (x, ids), term.shape, origin, {"axis": axis})
    else:
        y = steps.take(x, ids, axis, origin)
    first = -size if wraps else 0
    spread = (1,) * axis + ids.shape + (1,) * (x.ndim - axis - 1)
    if fill is not None and not math.isnan(fill):
        last = size - 1
        other: Value = literal(np.full((1,) * term.ndim, fill))
    elif fill is None and may_be_negative and not wraps:
        last, other = size + masks.ID_MARGIN, _first_row(x, axis, ids.ndim, term)
    else:
        return y

    def part(value: Value, chosen: bool) -> Step:
        low, high = first - masks.ID_MARGIN, size + masks.ID_MARGIN
        bits = masks.of_ids(ids, lambda id_: ((id_ >= first) & (id_ <= last)) == chosen, low, high, origin)
        return steps.binary("multiply", value, steps.reshape(bits, spread, origin), origin, name=name)

    name = steps.path_of(origin, "fill")
    inside = part(y, True)
    return inside if fill == 0 else steps.binary("add", inside, part(other, False), origin, name=name)


def _fill(term: Term) -> float | None:
    """What an index outside the axis gives; None if that is the nearest row."""
    if term.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return None
    return math.nan if term.params["fill_value"] is None else float(term.params["fill_value"])


def _one_row(shape: Sequence[int], axis: int) -> tuple[int, ...]:
    return (*shape[:axis], 1, *shape[axis + 1 :])


def _first_row(x: Value, axis: int, id_axes: int, term: Term) -> Value:
    shape = (*x.shape[:axis], *[1] * id_axes, *x.shape[axis + 1 :])
    if isinstance(x, Term):
        return derived(lambda table: table[(slice(None),) * axis + (0,)].reshape(shape), shape, x)
    return steps.reshape(steps.sliced(x, {axis: slice(1)}, term.origin), shape, term.origin)
