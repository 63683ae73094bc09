"""Indexing along one axis, with what JAX does about the indices that lie outside it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from jax import lax

from .._ops.elementwise import Add, Multiply
from . import masks, moves
from .operators import Embed
from .terms import Term, derived, literal
from .wires import Value, Wire, emit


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


def at_constants(term: Term, x: Wire, axis: int) -> Wire:
    origin, indices, size, fill = term.origin, term.inputs[1], x.shape[axis], _fill(term)
    shape = indices.shape[:-1]
    if indices.is_fixed:
        positions = indices.value.reshape(shape)
        outside = (positions < 0) | (positions >= size)
        if fill is None or not outside.any():
            return moves.take(x, literal(np.clip(positions, 0, size - 1), np.int32), axis, origin)
        if math.isnan(fill):
            raise origin.error(f"index {positions[outside][0]} is outside an axis of {size}, which gives NaN.")
    fills = fill is not None and not math.isnan(fill)
    if fills:
        x = moves.concatenate([x, literal(np.full(_one_row(x.shape, axis), fill))], axis, origin)

    def rows(given: np.ndarray) -> np.ndarray:
        inside = given.clip(0, size - 1)
        return (inside + (given != inside) * (size - inside) if fills else inside).reshape(shape).astype(np.int32)

    if indices.is_fixed:
        return moves.take(x, literal(rows(indices.value), np.int32), axis, origin)
    return moves.take(x, Term("rows", (indices,), shape, np.dtype(np.int32), compute=rows), axis, origin)


def at_ids(term: Term, x: Value, ids: Wire, axis: int, wraps: Sequence[int], may_be_negative: bool) -> Wire:
    """`wraps` are the sizes that the model adds to negative ids. Our operator adds the axis's, and then clamps."""
    origin, size, fill = term.origin, x.shape[axis], _fill(term)
    if list(wraps) not in ([], [size]):
        raise origin.unsupported(f"indices that wrap around at {wraps[-1]}, into an axis of {size}")
    ids = moves.reshape(ids, ids.shape[:-1], origin)
    y = emit(Embed(axis), (x, ids), origin, term.shape) if isinstance(x, Term) else moves.take(x, ids, axis, origin)
    first = -size if wraps else 0
    spread = (1,) * axis + ids.shape + (1,) * (x.ndim - axis - 1)
    if fill is not None and not math.isnan(fill):
        last = size - 1
        other: Value = literal(np.full((1,) * term.ndim, fill))
    elif fill is None and may_be_negative and not wraps:
        last, other = size + masks.ID_MARGIN, _first_row(x, axis, ids.ndim, term)
    else:
        return y

    def part(value: Value, chosen: bool) -> Wire:
        low, high = first - masks.ID_MARGIN, size + masks.ID_MARGIN
        bits = masks.of_ids(ids, lambda id_: ((id_ >= first) & (id_ <= last)) == chosen, low, high, origin)
        return moves.each(Multiply(), value, moves.reshape(bits, spread, origin), origin=origin, name=name)

    name = origin.path_of("fill")
    inside = part(y, True)
    return inside if fill == 0 else moves.each(Add(), inside, part(other, False), origin=origin, name=name)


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
    return moves.reshape(moves.sliced(x, {axis: slice(1)}, term.origin), shape, term.origin)
