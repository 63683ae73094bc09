"""Elementwise loops and reductions."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from ...._core.operator import Shape
from ..code import Index, Register, literal, literals
from ..expression import Expression, limits, parts, views, with_views
from ..memory import View
from .kernel import BEGIN, END, Kernel, Place, Store, power_of_two, tile_count
from .lanes import ELEMENTS, Lanes, combine, cost

# A longer axis is cut into several items, for threads to share.
_VECTORS_IN_ITEM = 128


def elementwise(kernel: Kernel, stores: Sequence[Store], items: tuple[Index, Index] | None = (END, BEGIN)) -> None:
    """Writes arrays of one shape. Without `items`, all of them in each call."""
    shape, stores = _with_fewest_axes(stores)
    roots = [x for _, x in stores]
    axis, width = _vector_axis(kernel, shape, [view for view, _ in stores], roots)
    others, length = [each for each in range(len(shape)) if each != axis], shape[axis]
    rows, chunks = math.prod(shape) // length, tile_count(length, width * _VECTORS_IN_ITEM)
    vectors = tile_count(tile_count(length, width), chunks)
    kernel.items = rows * chunks if items else 1
    kernel.work += 2 * rows * chunks * vectors * cost(roots, width // 2)
    with kernel.loop(*(items or (rows * chunks, 0))) as item:
        row, chunk = kernel.split(item, rows, chunks)
        with kernel.loop(vectors) as vector:
            start = kernel.tile_start(kernel.sum((chunk, vectors), (vector, 1)), width, length, chunks * vectors)
            Lanes(kernel, [Place(row, others), Place(start, [axis])], axis, min(length, width), width).store(stores)


def reduction(kernel: Kernel, name: str, result: View, x: Expression) -> None:
    """Folds `x` by add, min or max along the axes on which `result`, of the same shape, has a stride of zero."""
    shape, [(result, x)] = _with_fewest_axes([(result, x)])
    axis, width = _vector_axis(kernel, shape, [], [x])
    folded = [each for each, stride in enumerate(result.strides) if stride == 0 and each != axis]
    kept = [each for each in range(len(shape)) if each != axis and each not in folded]
    length, across, rows = shape[axis], result.strides[axis] == 0, math.prod(shape[each] for each in kept)
    bytes_ = x.operands[0] if x.name == "convert_element_type" and x.operands[0].dtype.itemsize == 1 else None
    if not (across and name == "add" and bytes_ and bytes_.dtype != bool and x.dtype.itemsize == 4 and length >= 16):
        bytes_ = None
    elif (width := 4 * kernel.instructions.lanes) > length:
        width = power_of_two(length + 1) // 2
    count, vectors = min(length, width), tile_count(length, width)
    neutral = literal({"add": 0, "min": limits(x.dtype)[1], "max": limits(x.dtype)[0]}[name], ELEMENTS[x.dtype], width)
    kernel.items, kernel.work = rows * (1 if across else vectors), 2 * math.prod(shape) // count * cost([x], width // 2)

    def fold(places: list[Place], start: Index, fresh: range = range(width)) -> None:
        value = Lanes(kernel, [*places, Place(start, [axis])], axis, count, width).value(bytes_ or x)
        value = kernel.binary("xor", value, -128) if bytes_ and bytes_.dtype == np.int8 else value
        if len(fresh) < width:
            mask = literals((int(lane in fresh) for lane in range(width)), "i1")
            value = kernel.select(
                mask, value, neutral._replace(name="zeroinitializer", element="i8") if bytes_ else neutral
            )
        total.set(
            combine(
                kernel, name, x.dtype, total.get(), kernel.instructions.byte_sums(kernel, value) if bytes_ else value
            )
        )

    with kernel.loop(END, BEGIN) as item:
        row, vector = kernel.split(item, rows, 1 if across else vectors)
        start, total = (
            kernel.tile_start(vector, width, length),
            kernel.variable(neutral._replace(lanes=width // 4 if bytes_ else width)),
        )
        with contextlib.ExitStack() as loops:
            places = [
                Place(row, kept),
                *(Place(loops.enter_context(kernel.loop(shape[each])), [each]) for each in folded),
            ]
            if not across:
                fold(places, start)
            if across and length >= width:
                with kernel.loop(length // width) as step:
                    fold(places, kernel.sum((step, width)))
            if across and length % width:
                fold(places, length - count, range(count - length % width, count))
        if across:
            sign = "" if name == "add" else "s" if x.dtype.kind == "i" else "u"
            value: Register = kernel.intrinsic(f"vector.reduce.{sign}{name}", total.get(), reduces=True)
            if bytes_ and bytes_.dtype == np.int8:
                value = kernel.binary("sub", value, 128 * (math.prod(shape) // rows) % 2**32)
            kernel.store(kernel.pointer(result, Place(row, kept)), value)
        else:
            Lanes(kernel, [Place(row, kept), Place(start, [axis])], axis, count, width).write(result, total.get())


def _with_fewest_axes(stores: Sequence[Store]) -> tuple[Shape, list[Store]]:
    """With the axes joined along which every array runs on."""
    every, shape = [*(view for view, _ in stores), *views(x for _, x in stores)], stores[0][0].shape
    sizes, last = [1], None
    for axis, size in enumerate(shape):
        if size > 1:
            joins = last is None or all(view.strides[last] == size * view.strides[axis] for view in every)
            sizes.append(size * sizes.pop() if joins else size)
            last = axis

    def joined(view: View) -> View:
        return view.reshaped(tuple(sizes)) or dataclasses.replace(view)

    return tuple(sizes), [(joined(view), with_views(x, joined)) for view, x in stores]


def _vector_axis(kernel: Kernel, shape: Shape, written: list[View], roots: list[Expression]) -> tuple[int, int]:
    """The axis and the lanes that take the fewest instructions. Two registers at once narrow into one."""
    every, widest = [*written, *views(roots)], max(x.dtype.itemsize for x in parts(roots))
    register = 4 * kernel.instructions.lanes // widest

    def instructions(choice: tuple[int, int]) -> float:
        axis, width = choice
        strided = sum(view.strides[axis] not in (0, view.dtype.itemsize) for view in every)
        each = cost(roots, register) * max(width / register, 1) + 2 * strided * min(width, shape[axis]) + 2
        return (each * tile_count(shape[axis], width) + 4) / shape[axis]

    widths = (min(2 * register, 4 * kernel.instructions.lanes), register, register // 2)
    choices = [
        (axis, min(width, power_of_two(shape[axis]))) for axis in reversed(range(len(shape))) for width in widths
    ]
    return min(choices, key=instructions)
