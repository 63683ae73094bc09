"""Builtins that take parts of a tensor."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._core.operator import normalize_axes
from ..._ops.slicing import StridedSlice, one_axis
from .._forms import Forms
from .._reader import Reader, per_tensor
from .._writer import Builtin, Writer
from .family import Family
from .shapes import with_shape


def sliced(reader: Reader, x: int, slices: Sequence[slice]) -> int:
    op = StridedSlice.of(reader.shape(x), slices)
    return x if all(kept is None for kept in op.ranges) else reader.add(op, [x])


def read_strided_slice(reader: Reader) -> int:
    x = reader.copied(0)
    begin, end, strides = (reader.integers(position) for position in (1, 2, 3))
    if not len(begin) == len(end) == len(strides) <= 16 or 0 in strides:
        raise ValueError(
            f"it slices from {begin[:16]} to {end[:16]} by {strides[:16]}. Expected one length, and no zero step."
        )

    index: list[Any] = []
    for at, (start, stop, step) in enumerate(zip(begin, end, strides)):
        masks = ("begin", "end", "ellipsis", "newAxis", "shrinkAxis")
        from_start, to_end, ellipsis, new_axis, shrink = (reader.option(f"{mask}Mask") >> at & 1 for mask in masks)
        if ellipsis or new_axis:
            index.append(Ellipsis if ellipsis else None)
        elif shrink:
            index.append((0 if step > 0 else -1) if from_start else start)
        else:
            stop += start if reader.option("offset") else 0
            index.append(slice(None if from_start else start, None if to_end else stop, step))
    shape = reader.shape(x)
    try:
        result = np.shape(np.broadcast_to(False, shape)[tuple(index)])
    except IndexError as error:
        raise ValueError(f"its slice does not fit shape {shape}: {error}.") from None
    slices: list[slice] = []
    for part in index:
        if part is Ellipsis:
            slices += [slice(None)] * (len(shape) - sum(other not in (None, Ellipsis) for other in index))
        elif part is not None:
            slices.append(part if isinstance(part, slice) else slice(part, part + 1 or None))
    return reader.reshaped(sliced(reader, x, slices), result)


def read_slice(reader: Reader) -> int:
    begin, sizes = reader.integers(1), reader.integers(2)
    slices = [slice(start, None if size == -1 else start + size) for start, size in zip(begin, sizes)]
    return sliced(reader, reader.copied(0, rank=len(slices)), slices)


def read_reverse(reader: Reader) -> int:
    x = reader.copied(0)
    axes = normalize_axes("axes", reader.integers(1), rank := len(reader.shape(x)))
    return sliced(reader, x, [slice(None, None, -1 if axis in axes else 1) for axis in range(rank)])


def _parts(reader: Reader, x: int, axis: int, sizes: Sequence[int] | None = None) -> list[int]:
    outputs, axis = reader.operator.outputs, one_axis("axis", axis, len(reader.shape(x)))
    length = reader.shape(x)[axis]
    sizes = [length // len(outputs)] * len(outputs) if sizes is None else sizes
    sizes = [length - sum(sizes) - 1 if size == -1 else size for size in sizes]
    if len(sizes) != len(outputs) or sum(sizes) != length or min(sizes) < 0:
        raise ValueError(f"an axis of {length} does not split into {len(outputs)} parts of sizes {sizes[:16]}.")
    return [
        reader.reinterpreted(
            sliced(reader, x, [*[slice(None)] * axis, slice(*bounds)]), per_tensor(reader.model.tensors[output])
        )
        for bounds, output in zip(itertools.pairwise([0, *itertools.accumulate(sizes)]), outputs)
    ]


def read_split(reader: Reader) -> list[int]:
    return _parts(reader, reader.operand(1), reader.integer(0))


def read_split_v(reader: Reader) -> list[int]:
    return _parts(reader, reader.operand(0), reader.integer(2), reader.integers(1))


def read_unpack(reader: Reader) -> list[int]:
    x = reader.operand(0)
    shape = reader.shape(x)
    axis = one_axis("axis", reader.option("axis"), len(shape))
    return [with_shape(reader, part, (*shape[:axis], *shape[axis + 1 :])) for part in _parts(reader, x, axis)]


def rewrite_slice(forms: Forms, op: StridedSlice, inputs: Sequence[int], out: Any) -> int:
    return forms.sliced(forms.signed(inputs[0]), op.ranges)


def write_slice(writer: Writer, op: StridedSlice) -> None:
    ranges = [kept or range(size) for kept, size in zip(op.ranges, writer.x.shape)]
    ranges = [kept if len(kept) > 1 else range(kept[0], kept[0] + 1) for kept in ranges]
    stops = [kept[-1] + (1 if kept.step > 0 else -1) for kept in ranges]
    bounds = {"begin": [kept.start for kept in ranges], "end": stops, "strides": [kept.step for kept in ranges]}
    # A stop of −1 would count from the end, and a whole axis stays whole if it is resized.
    open_ends = sum(1 << axis for axis, stop in enumerate(stops) if stop < 0 or op.ranges[axis] is None)
    inputs = [writer.operand(0), *map(writer.constant, bounds, bounds.values())]
    writer.write(Builtin("STRIDED_SLICE", "StridedSlice"), inputs, endMask=open_ends)


FAMILY = Family(
    read={
        "REVERSE_V2": read_reverse,
        "SLICE": read_slice,
        "SPLIT": read_split,
        "SPLIT_V": read_split_v,
        "STRIDED_SLICE": read_strided_slice,
        "UNPACK": read_unpack,
    },
    save={StridedSlice: (rewrite_slice, write_slice)},
)
