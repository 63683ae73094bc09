"""Merges biases, BatchNorms and activations into the operators before them, and tidies the reshapes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._arrays.window import Window
from .._ops.activations import Clamp
from .._ops.conv import Conv
from .._ops.elementwise import Add, Binary, Multiply
from .._ops.shape import Reshape, Transpose
from .._ops.signs import Negative
from . import moves
from .kinds import LINEAR, VIEWS
from .moves import without_ones
from .operators import Affine, AlongAxis, Divide, Identity, MaskLogits, Normalize, Root
from .terms import Term, derived, literal, reshaped
from .wires import Measured, Wire, emit, rewritten

_FUSED = {(0.0, np.inf): "relu", (0.0, 6.0): "relu6", (-1.0, 1.0): "relu_n1_to_1"}
_HIGHEST_RANK = 4


def fuse(results: Sequence[Wire]) -> Sequence[Wire]:
    for rule in (_fold_affine, _expand_affine, _fuse_activation, _reduce_rank, _merge_views):
        results = rewritten(results, rule)
    return results


def _sole_producer(x: Wire, has_one_reader: Callable[[Wire], bool]) -> tuple[Wire | None, list[Wire]]:
    """What computes `x` for this reader alone, and the views between, last first."""
    views = []
    while has_one_reader(x) and isinstance(x.op, VIEWS):
        views.append(x)
        x = x.inputs[0]
    return x if has_one_reader(x) and x.grid is None else None, views


def _per_channel(constant: Term | None, shape: Sequence[int], views: Sequence[Wire] = ()) -> Any:
    """A constant that meets an array of `shape` as a vector along the last axis before `views`, else False."""
    if constant is None:
        return None
    if 0 in shape:
        return False
    size = math.prod(constant.shape)
    places = np.broadcast_to(np.arange(size, dtype=np.int32).reshape(constant.shape), shape)
    for view in views:
        undone = isinstance(view.op, Reshape)
        places = places.reshape(view.inputs[0].shape) if undone else places.transpose(np.argsort(view.op.axes))
    row = places[(0,) * (places.ndim - 1)].copy()
    if size > 1 and np.any(places != row):
        return False
    if np.array_equal(row, np.arange(size)):
        return reshaped(constant, row.shape)
    return derived(lambda values: values.reshape(-1)[row], row.shape, constant)


def _times(a: Term | None, b: Term | None) -> Term | None:
    return _combined(lambda x, y: x * y, a, b)


def _combined(function: Callable[[Any, Any], Any], a: Term | None, b: Term | None) -> Term | None:
    if a is None or b is None:
        return a or b
    shape = np.broadcast_shapes(a.shape, b.shape)
    return derived(function, shape, *(reshaped(x, (1,) * (len(shape) - x.ndim) + x.shape) for x in (a, b)))


def _fold_affine(wire: Wire, has_one_reader: Callable[[Wire], bool]) -> Wire:
    """Nothing folds across an activation, since those are fused later."""
    if not isinstance(wire.op, Affine) or wire.shape != wire.inputs[0].shape or not wire.ndim:
        return wire
    x, scale, offset = wire.inputs
    producer, views = _sole_producer(x, has_one_reader)
    if producer is None:
        return wire
    if isinstance(producer.op, (*LINEAR, Normalize)):
        scale, offset = (_per_channel(constant, wire.shape, views) for constant in (scale, offset))
    elif not isinstance(producer.op, Affine) or views:
        return wire
    if scale is False or offset is False:
        return wire
    data, factor, bias = producer.inputs
    replay = tuple((earlier.op, earlier.inputs[1:]) for earlier in (producer, *reversed(views)))
    producer.update(norms=producer.norms + tuple(Measured(mark, replay + later) for mark, later in wire.norms))
    bias = _combined(lambda a, b: a + b, bias and _times(bias, scale), offset)
    _change(producer, views, producer.op, (data, _times(factor, scale), bias))
    return x


def _change(producer: Wire, views: Sequence[Wire], op: Any, operands: Sequence[Any]) -> None:
    for changed in (producer.define(op, operands), *views):
        changed.update(term=None)


def _expand_affine(wire: Wire, _: Any) -> Wire:
    if not isinstance(wire.op, Affine):
        return wire
    (x, scale, offset), origin = wire.inputs, wire.origin
    x = moves.each(Identity(), x, origin=origin, norms=wire.norms) if wire.norms else x
    scale = None if scale is not None and scale.number == 1 else scale
    offset = None if offset is not None and offset.number == 0 else offset
    if scale is not None and x.shape == wire.shape and x.ndim and (offset or math.prod(scale.shape) > 1):
        # A depthwise 1×1 convolution rounds once, and has a scale for each channel.
        factors, bias = (_per_channel(constant, wire.shape) for constant in (scale, offset))
        if factors is not False and bias is not False:
            channels, rows = x.shape[-1], x.shape[0] if x.ndim > 1 else 1
            image = x.shape if x.ndim == 4 else (rows, 1, math.prod(x.shape[1:-1]), channels)
            operands = moves.reshape(x, image, origin), reshaped(factors, (1, 1, 1, channels)), bias
            y = emit(Conv(window=Window((1, 1)), groups=channels), operands, origin, image)
            return moves.reshape(y, x.shape, origin)
    if offset is None and scale is not None and scale.number == -1 and x.shape == wire.shape:
        return moves.each(Negative(), x, origin=origin)
    x = x if scale is None else moves.each(Multiply(), x, scale, origin=origin)
    return x if offset is None else moves.each(Add(), x, offset, origin=origin)


def _fuse_activation(wire: Wire, has_one_reader: Callable[[Wire], bool]) -> Wire:
    if not isinstance(wire.op, Clamp) or wire.op.bounds not in _FUSED:
        return wire
    producer, views = _sole_producer(wire.inputs[0], has_one_reader)
    if producer is not None and isinstance(producer.op, Negative):  # only a product has room for an activation
        producer.define(Multiply(), (*producer.inputs, literal(np.full((1,) * producer.ndim, -1))))
    if producer is None or not isinstance(producer.op, (*LINEAR, Add, Multiply)) or producer.op.activation:
        return wire
    _change(producer, views, dataclasses.replace(producer.op, activation=_FUSED[wire.op.bounds]), producer.inputs)
    return wire.inputs[0]


def _reduce_rank(wire: Wire, _: Any) -> Wire:
    """Drops axes of size 1, such as `vmap` leaves in attention, until devices can take the rank."""
    op, origin = wire.op, wire.origin
    if wire.ndim <= _HIGHEST_RANK or not isinstance(op, Binary | MaskLogits | Divide | AlongAxis) or type(op) is Root:
        return wire
    ones = [axis for axis, size in enumerate(wire.shape) if size == 1 and axis != getattr(op, "axis", None)]
    kept = [axis for axis in range(wire.ndim) if axis not in ones[: wire.ndim - _HIGHEST_RANK]]
    if isinstance(op, MaskLogits | AlongAxis):
        op = dataclasses.replace(op, axis=kept.index(op.axis))

    def smaller(x: Any) -> Any:
        shape = [x.shape[axis] for axis in kept]
        return reshaped(x, shape) if isinstance(x, Term) else moves.reshape(x, shape, origin)

    result = wire.like(op, [*map(smaller, wire.inputs)], shape=tuple(wire.shape[axis] for axis in kept), term=None)
    return moves.reshape(result, wire.shape, origin)


def _merge_views(wire: Wire, _: Any) -> Wire:
    """Makes one transposition and one reshape of a chain of them, where only axes of size 1 come and go."""
    if not isinstance(wire.op, VIEWS):
        return wire
    x, origin = wire.inputs[0], wire.origin
    if isinstance(wire.op, Reshape):
        return moves.reshape(x.inputs[0] if isinstance(x.op, Reshape) else x, wire.shape, origin)
    order = _order(wire)
    while isinstance(x.op, VIEWS) and (
        isinstance(x.op, Transpose) or without_ones(x.shape) == without_ones(x.inputs[0].shape)
    ):
        order = [_order(x)[axis] for axis in order] if isinstance(x.op, Transpose) else order
        x = x.inputs[0]
    if isinstance(x.op, Reshape) and x.ndim > _HIGHEST_RANK:
        x = moves.reshape(x.inputs[0], (1,) * (_HIGHEST_RANK - len(order)) + without_ones(x.shape), origin)
    long = [axis for axis, size in enumerate(x.shape) if size != 1]
    moved = iter(order)
    axes = [axis if size == 1 else long[next(moved)] for axis, size in enumerate(x.shape)]
    y = moves.transpose(x, axes, origin)
    return moves.reshape(y.inputs[0] if isinstance(y.op, Reshape) else y, wire.shape, origin)


def _order(transposition: Wire) -> list[int]:
    """The permutation of the axes that are longer than 1."""
    long = [axis for axis, size in enumerate(transposition.inputs[0].shape) if size != 1]
    return [long.index(axis) for axis in transposition.op.axes if axis in long]
