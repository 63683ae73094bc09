"""Brings XLA's general convolutions, products and windows to the layouts that the operators take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._arrays.window import Window
from .._ops.conv import Conv, ConvTranspose
from .._ops.matmul import BatchMatmul, Dense
from .._ops.pool import Pool
from . import moves
from .origins import Origin
from .terms import Term, derived
from .wires import Value, Wire, emit


def _arranged(x: Value, axes: Sequence[int], shape: Sequence[int], origin: Origin) -> Value:
    """`x`, transposed and then reshaped."""
    if isinstance(x, Term):
        return derived(lambda values: values.transpose(axes).reshape(shape), shape, x)
    return moves.reshape(moves.transpose(x, axes, origin), shape, origin)


def _restored(y: Wire, axes: Sequence[int], term: Term) -> Wire:
    """The result of `term`, from its transposition by `axes` in any shape."""
    y = moves.reshape(y, [term.shape[axis] for axis in axes], term.origin)
    return moves.transpose(y, np.argsort(axes).tolist(), term.origin)


def _planar(values: Sequence[Any], fill: Any = 1) -> tuple[Any, ...]:
    """Options for one spatial axis, as options for two."""
    return (fill,) * (2 - len(values)) + tuple(values)


def _nhwc(shape: Sequence[int], axes: Sequence[int]) -> tuple[int, ...]:
    return shape[axes[0]], *_planar([shape[axis] for axis in axes[1:-1]]), shape[axes[-1]]


def convolution(term: Term, x: Value, kernel: Value) -> Wire:
    params, origin = term.params, term.origin
    if isinstance(kernel, Wire):
        raise origin.unsupported("a convolution whose kernel depends on the input")
    if x.ndim > 4 or params["batch_group_count"] != 1:
        raise origin.unsupported(f"a convolution over {x.ndim - 2} spatial axes or over groups of examples")
    data, (outputs, inputs, *taps), result = params["dimension_numbers"]
    data, result = ((spec[0], *spec[2:], spec[1]) for spec in (data, result))
    size = (*_planar([kernel.shape[axis] for axis in taps]), kernel.shape[inputs], kernel.shape[outputs])
    padding = _planar([tuple(map(int, sides)) for sides in params["padding"]], (0, 0))
    strides, dilation, upsampling = (_planar(params[key]) for key in ("window_strides", "rhs_dilation", "lhs_dilation"))
    geometry = Window(size[:2], strides, dilation, padding)
    op = Conv(window=geometry, groups=params["feature_group_count"])
    op = op if upsampling == (1, 1) else ConvTranspose(window=geometry, upsampling=upsampling)
    x, kernel = (
        _arranged(x, data, _nhwc(x.shape, data), origin),
        _arranged(kernel, (*taps, inputs, outputs), size, origin),
    )
    return _restored(emit(op, (x, kernel, None), origin, _nhwc(term.shape, result)), result, term)


def product(term: Term, a: Value, b: Value) -> Wire:
    """A `dot_general` as a dense layer, or as a batch of matrix products."""
    origin, (summed, batch) = term.origin, term.params["dimension_numbers"]
    free = [[axis for axis in range(x.ndim) if axis not in (*s, *m)] for x, s, m in zip((a, b), summed, batch)]
    order = list(range(term.ndim))
    if isinstance(a, Term):
        first, second = len(batch[0]), len(batch[0]) + len(free[0])
        order = [*order[:first], *order[second:], *order[first:second]]
        a, b, summed, batch, free = b, a, summed[::-1], batch[::-1], free[::-1]
    rows, columns = [a.shape[axis] for axis in free[0]], math.prod(b.shape[axis] for axis in free[1])
    depth = math.prod(a.shape[axis] for axis in summed[0])

    if isinstance(b, Term) and not batch[0]:
        rows = _at_most(3, rows) or [1]
        x = _arranged(a, (*free[0], *summed[0]), (*rows, depth), origin)
        kernel = _arranged(b, (*summed[1], *free[1]), (depth, columns), origin)
        return _restored(emit(Dense(), (x, kernel, None), origin, (*rows, columns)), order, term)

    stack = _at_most(2, [a.shape[axis] for axis in batch[0]])
    left = _arranged(a, (*batch[0], *free[0], *summed[0]), (*stack, math.prod(rows), depth), origin)
    if flipped := b.ndim - 1 in summed[1]:
        right = _arranged(b, (*batch[1], *free[1], *summed[1]), (*stack, columns, depth), origin)
    else:
        right = _arranged(b, (*batch[1], *summed[1], *free[1]), (*stack, depth, columns), origin)
    shape = (*stack, math.prod(rows), columns)
    return _restored(emit(BatchMatmul(transpose_b=flipped), (left, right), origin, shape), order, term)


def _at_most(count: int, sizes: list[int]) -> list[int]:
    return sizes if len(sizes) <= count else [*sizes[: count - 1], math.prod(sizes[count - 1 :])]


def window(term: Term) -> tuple[Window, tuple[int, ...]]:
    """The window of a `reduce_window`, and the axes of its operand in the order batch, spatial, channel."""
    params = term.params
    options = [params[key] for key in ("window_dimensions", "window_strides", "window_dilation", "padding")]
    idle = [axis for axis, values in enumerate(zip(*options)) if values == (1, 1, 1, (0, 0))]
    if term.ndim > 4 or len(idle) < 2 or max(params["base_dilation"]) > 1 or np.min(params["padding"]) < 0:
        raise term.origin.unsupported(f"a pool with window {options[0]}, which is not over one or two axes")
    spatial = [axis for axis in range(term.ndim) if axis not in (idle[0], idle[-1])]
    size, strides, dilation, padding = ([values[axis] for axis in spatial] for values in options)
    geometry = Window(_planar(size), _planar(strides), _planar(dilation), _planar(padding, (0, 0)))
    return geometry, (idle[0], *spatial, idle[-1])


def pool(op: type[Pool], term: Term, x: Wire, **options: Any) -> Wire:
    geometry, axes = window(term)
    data = _arranged(x, axes, _nhwc(x.shape, axes), term.origin)
    return _restored(emit(op(geometry, **options), [data], term.origin, _nhwc(term.shape, axes)), axes, term)


def counts_padding(total: Term, divisor: Term) -> bool | None:
    """Whether a sum over windows, so divided, is an average with or without the padding; None if neither."""
    geometry, axes = window(total)
    if divisor.number == geometry.area:
        return geometry.is_padded
    if not divisor.is_fixed or divisor.ndim != total.ndim:
        return None
    coverage = geometry.coverage(_nhwc(total.inputs[0].shape, axes)[1:3])
    counts = divisor.value.transpose(axes).reshape(_nhwc(divisor.shape, axes))
    return False if np.all(counts == coverage) else None
