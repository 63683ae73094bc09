"""Brings XLA's general convolutions, products and windows to the layouts that the operators take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._arrays.window import Window
from . import steps
from .origins import Origin
from .steps import Step, Value
from .terms import Term, derived


def _arranged(x: Value, axes: Sequence[int], shape: Sequence[int], origin: Origin) -> Value:
    """`x`, transposed and then reshaped."""
    if isinstance(x, Term):
        return derived(lambda values: values.transpose(axes).reshape(shape), shape, x)
    return steps.reshape(steps.transpose(x, axes, origin), shape, origin)


def _restored(y: Step, axes: Sequence[int], term: Term) -> Step:
    """The result of `term`, from its transposition by `axes` in any shape."""
    y = steps.reshape(y, [term.shape[axis] for axis in axes], term.origin)
    return steps.transpose(y, np.argsort(axes).tolist(), term.origin)


def _planar(values: Sequence[Any], fill: Any = 1) -> tuple[Any, ...]:
    """Options for one spatial axis, as options for two."""
    return (fill,) * (2 - len(values)) + tuple(values)


def _nhwc(shape: Sequence[int], axes: Sequence[int]) -> tuple[int, ...]:
    return shape[axes[0]], *_planar([shape[axis] for axis in axes[1:-1]]), shape[axes[-1]]


def convolution(term: Term, x: Value, kernel: Value) -> Step:
    params, origin = term.params, term.origin
    if isinstance(kernel, Step):
        raise origin.unsupported("a convolution whose kernel depends on the input")
    if x.ndim > 4 or params["batch_group_count"] != 1:
        raise origin.unsupported(f"a convolution over {x.ndim - 2} spatial axes or over groups of examples")
    padding = _planar([tuple(map(int, sides)) for sides in params["padding"]], (0, 0))
    options = {"padding": padding, "dilation": _planar(params["rhs_dilation"])}
    strides, upsampling = _planar(params["window_strides"]), _planar(params["lhs_dilation"])
    if upsampling == (1, 1):
        op, options = "conv2d", options | {"strides": strides, "groups": params["feature_group_count"]}
    else:
        op, options = "conv_transpose2d", options | {"strides": upsampling}

    data, (outputs, inputs, *taps), result = params["dimension_numbers"]
    data, result = ((spec[0], *spec[2:], spec[1]) for spec in (data, result))
    size = (*_planar([kernel.shape[axis] for axis in taps]), kernel.shape[inputs], kernel.shape[outputs])
    operands = (
        _arranged(x, data, _nhwc(x.shape, data), origin),
        _arranged(kernel, (*taps, inputs, outputs), size, origin),
        None,
    )
    return _restored(Step(op, operands, _nhwc(term.shape, result), origin, options), result, term)


def product(term: Term, a: Value, b: Value) -> Step:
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
        return _restored(Step("dense", (x, kernel, None), (*rows, columns), origin), order, term)

    stack = _at_most(2, [a.shape[axis] for axis in batch[0]])
    left = _arranged(a, (*batch[0], *free[0], *summed[0]), (*stack, math.prod(rows), depth), origin)
    if flipped := b.ndim - 1 in summed[1]:
        right = _arranged(b, (*batch[1], *free[1], *summed[1]), (*stack, columns, depth), origin)
    else:
        right = _arranged(b, (*batch[1], *summed[1], *free[1]), (*stack, depth, columns), origin)
    shape = (*stack, math.prod(rows), columns)
    return _restored(Step("batch_matmul", (left, right), shape, origin, {"transpose_b": flipped}), order, term)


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


def pool(op: str, term: Term, x: Step, **options: Any) -> Step:
    geometry, axes = window(term)
    options |= {"window": geometry.size, "strides": geometry.strides}
    options |= {"dilation": geometry.dilation, "padding": geometry.padding}
    data = _arranged(x, axes, _nhwc(x.shape, axes), term.origin)
    return _restored(Step(op, (data,), _nhwc(term.shape, axes), term.origin, options), axes, term)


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
