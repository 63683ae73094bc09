"""Merges biases, BatchNorms and activations into the operators before them, and tidies the reshapes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import steps
from .steps import BROADCASTING, LINEAR, VIEWS, Measured, Step, without_ones
from .terms import Term, derived, reshaped

_CLAMPING = LINEAR | {"add", "subtract", "multiply"}
_HIGHEST_RANK = 4


def fuse(results: Sequence[Step]) -> Sequence[Step]:
    for rewrite in (_fold_affine, _expand_affine, _fuse_activation, _reduce_rank, _merge_views):
        results = _rewritten(results, rewrite)
    return results


def _rewritten(results: Sequence[Step], rewrite: Callable[[Step, Callable[[Step], bool]], Step]) -> list[Step]:
    """Replaces each step in turn. `rewrite` is also told how to see whether a step has only one reader."""
    order, readers = steps.ordered(results), steps.count_readers(results)
    replaced: dict[Any, Step] = {}
    for step in order:
        step.inputs = tuple(replaced.get(x, x) for x in step.inputs)
        if (new := rewrite(step, lambda x: readers[x] == 1)) is not step:
            replaced[step], new.term = new, step.term
            readers[new] += readers[step] - (new in step.inputs)
    return [replaced.get(result, result) for result in results]


def _per_channel(constant: Term | None, shape: Sequence[int], views: Sequence[Step] = ()) -> Any:
    """A constant that meets an array of `shape` as a vector along the last axis before `views`, else False."""
    if constant is None:
        return None
    if 0 in shape:
        return False
    size = math.prod(constant.shape)
    places = np.broadcast_to(np.arange(size, dtype=np.int32).reshape(constant.shape), shape)
    for view in views:
        undone = view.op == "reshape"
        places = places.reshape(view.inputs[0].shape) if undone else places.transpose(np.argsort(view.options["axes"]))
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


def _fold_affine(step: Step, has_one_reader: Callable[[Step], bool]) -> Step:
    """Nothing folds across an activation, since those are fused later."""
    if step.op != "affine" or step.shape != step.inputs[0].shape or not step.ndim:
        return step
    x, scale, offset = step.inputs
    producer, views = steps.sole_producer(x, has_one_reader)
    if producer is None:
        return step
    if producer.op in LINEAR or producer.op == "layer_norm":
        scale, offset = (_per_channel(constant, step.shape, views) for constant in (scale, offset))
    elif producer.op != "affine" or views:
        return step
    if scale is False or offset is False:
        return step
    data, factor, bias = producer.inputs
    # Copies, since more will be fused into the producer.
    replay = tuple(dataclasses.replace(x, options=dict(x.options)) for x in (producer, *reversed(views)))
    producer.norms += tuple(Measured(mark, replay + later) for mark, later in step.norms)
    _forget_terms(producer, *views)
    producer.inputs = data, _times(factor, scale), _combined(lambda a, b: a + b, bias and _times(bias, scale), offset)
    return x


def _forget_terms(*changed: Step) -> None:
    for step in changed:
        step.term = None


def _expand_affine(step: Step, _: Any) -> Step:
    if step.op != "affine":
        return step
    (x, scale, offset), origin = step.inputs, step.origin
    x = Step("measure", (x,), x.shape, origin, norms=step.norms) if step.norms else x
    scale = None if scale is not None and scale.number == 1 else scale
    offset = None if offset is not None and offset.number == 0 else offset
    if scale is not None and x.shape == step.shape and x.ndim and (offset or math.prod(scale.shape) > 1):
        # A depthwise 1×1 convolution rounds once, and has a scale for each channel.
        factors, bias = (_per_channel(constant, step.shape) for constant in (scale, offset))
        if factors is not False and bias is not False:
            channels, rows = x.shape[-1], x.shape[0] if x.ndim > 1 else 1
            image = x.shape if x.ndim == 4 else (rows, 1, math.prod(x.shape[1:-1]), channels)
            operands = steps.reshape(x, image, origin), reshaped(factors, (1, 1, 1, channels)), bias
            return steps.reshape(Step("conv2d", operands, image, origin, {"groups": channels}), x.shape, origin)
    x = x if scale is None else steps.binary("multiply", x, scale, origin)
    return x if offset is None else steps.binary("add", x, offset, origin)


def _fuse_activation(step: Step, has_one_reader: Callable[[Step], bool]) -> Step:
    unit_clip = step.op == "clip" and step.options == {"low": -1, "high": 1}
    if not (unit_clip or step.op in ("relu", "relu6")):
        return step
    producer, views = steps.sole_producer(step.inputs[0], has_one_reader)
    if producer is None or producer.op not in _CLAMPING or "activation" in producer.options:
        return step
    producer.options["activation"] = "relu_n1_to_1" if unit_clip else step.op
    _forget_terms(producer, *views)
    return step.inputs[0]


def _reduce_rank(step: Step, _: Any) -> Step:
    """Drops axes of size 1, such as `vmap` leaves in attention, until devices can take the rank."""
    if step.ndim <= _HIGHEST_RANK or step.op not in (*BROADCASTING, "divide", "softmax", "log_softmax"):
        return step
    options, origin = dict(step.options), step.origin
    ones = [axis for axis, size in enumerate(step.shape) if size == 1 and axis != options.get("axis")]
    kept = [axis for axis in range(step.ndim) if axis not in ones[: step.ndim - _HIGHEST_RANK]]
    if "axis" in options:
        options["axis"] = kept.index(options["axis"])

    def smaller(x: Any) -> Any:
        shape = [x.shape[axis] for axis in kept]
        return reshaped(x, shape) if isinstance(x, Term) else steps.reshape(x, shape, origin)

    shape = tuple(step.shape[axis] for axis in kept)
    result = Step(step.op, tuple(map(smaller, step.inputs)), shape, origin, options, step.grid)
    return steps.reshape(result, step.shape, origin)


def _merge_views(step: Step, _: Any) -> Step:
    """Makes one transposition and one reshape of a chain of them, where only axes of size 1 come and go."""
    if step.op not in VIEWS:
        return step
    x, origin = step.inputs[0], step.origin
    if step.op == "reshape":
        return steps.reshape(x.inputs[0] if x.op == "reshape" else x, step.shape, origin)
    order = _order(step)
    while x.op == "transpose" or (x.op == "reshape" and without_ones(x.shape) == without_ones(x.inputs[0].shape)):
        order = [_order(x)[axis] for axis in order] if x.op == "transpose" else order
        x = x.inputs[0]
    if x.op == "reshape" and x.ndim > _HIGHEST_RANK:
        x = steps.reshape(x.inputs[0], (1,) * (_HIGHEST_RANK - len(order)) + without_ones(x.shape), origin)
    long = [axis for axis, size in enumerate(x.shape) if size != 1]
    moved = iter(order)
    axes = [axis if size == 1 else long[next(moved)] for axis, size in enumerate(x.shape)]
    y = steps.transpose(x, axes, origin)
    return steps.reshape(y.inputs[0] if y.op == "reshape" else y, step.shape, origin)


def _order(transposition: Step) -> list[int]:
    """The permutation of the axes that are longer than 1."""
    long = [axis for axis, size in enumerate(transposition.inputs[0].shape) if size != 1]
    return [long.index(axis) for axis in transposition.options["axes"] if axis in long]
