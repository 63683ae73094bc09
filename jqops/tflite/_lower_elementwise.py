"""Lowers binary operators, changes of parameters, and operators that move codes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .._arithmetic.tables import every_code
from .._ops.elementwise import Add, Binary, Maximum, Multiply
from .._ops.joining import Concatenate, Pad
from .._ops.operator import Operator
from .._ops.quantization import Dequantize, Quantize, dequantize, quantize, requantize
from .._ops.reinterpret import Reinterpret
from .._ops.resize import DepthToSpace, ResizeBilinear, ResizeNearest
from .._ops.shape import Reshape, Transpose
from .._ops.slicing import Gather, StridedSlice
from .._qarray import QArray
from .._qparams import QParams
from ._lower_activations import tabulated
from ._lowering import (
    INT8,
    INT16,
    INT32,
    MAX_JOINED,
    UINT8,
    Inexpressible,
    Lowering,
    as_type,
    check_no_wrap,
    comparison,
    merged_axes,
    with_fusable,
)


def lower_add(lowering: Lowering, op: Add, inputs: Sequence[int], out: QParams) -> int:
    def build(operands: list[int], out: QParams) -> int:
        largest, room = max(map(lowering.scale, operands)), 2 ** (14 if out.dtype == INT16 else 19)
        if largest / float(out.scale) >= room * (1 - 2.0**-24):
            raise Inexpressible(
                f"an operand's scale is {largest / float(out.scale):.4g} times the result's, and TFLite needs a "
                f"ratio below {room}. Give the result a larger scale."
            )
        return _broadcast(lowering, with_fusable(op), operands, out)

    return lowering.in_one_type(inputs, out, build)


def lower_multiply(lowering: Lowering, op: Multiply, inputs: Sequence[int], out: QParams) -> int:
    def build(operands: list[int], out: QParams) -> int:
        ratio = math.prod(map(lowering.scale, operands)) / float(out.scale)
        check_no_wrap(math.prod(map(lowering.reach, operands)), ratio)
        return _broadcast(lowering, with_fusable(op), operands, out)

    return lowering.in_one_type(inputs, out, build)


def lower_maximum(lowering: Lowering, op: Maximum, inputs: Sequence[int], out: QParams) -> int:
    operands = [lowering.signed(lowering.requantized(x, out)) for x in inputs]
    return _broadcast(lowering, comparison(type(op), out.dtype), operands, lowering.qparams(operands[0]))


def _broadcast(lowering: Lowering, op: Binary, operands: list[int], out: QParams) -> int:
    """Keeps to the four axes that every runtime broadcasts over."""
    shapes = [lowering.shape(x) for x in operands]
    result = np.broadcast_shapes(*shapes)
    if len(result) <= 4:
        return lowering.add(op, operands, out)
    shapes = [(1,) * (len(result) - len(shape)) + shape for shape in shapes]
    runs = merged_axes([(a == 1, b == 1) for a, b in zip(*shapes)], result)
    merged = [
        lowering.reshaped(x, [math.prod(shape[axis] for axis in run) for run in runs])
        for x, shape in zip(operands, shapes)
    ]
    if len(runs) > 4:
        raise Inexpressible(f"TFLite broadcasts over 4 axes, and shapes {shapes} need {len(runs)}. Transpose them.")
    return lowering.reshaped(lowering.add(op, merged, out), result)


def lower_requantize(lowering: Lowering, op: Operator, inputs: Sequence[int], out: QParams) -> int:
    return lowering.requantized(inputs[0], out)


def lower_quantize(lowering: Lowering, op: Quantize, inputs: Sequence[int], out: QParams) -> int:
    source = lowering.builder.producers.get(inputs[0])
    if source is None and lowering.dtype(inputs[0]) == np.float32 and out.dtype != INT32:
        return lowering.add(op, inputs, as_type(out, INT8) if out.dtype == UINT8 else out)
    x = source.inputs[0] if source and isinstance(source.op, Dequantize) else inputs[0]
    own = lowering.qparams(x)
    if own is None or own.axis is not None or INT32 in (own.dtype, out.dtype):
        raise Inexpressible(
            "it quantizes floats inside the model, and a saved file is all-integer. Use jq.requantize in the "
            "place of a dequantize and a quantize."
        )

    # Floats between a dequantize and a quantize round otherwise than a requantize, but only sometimes.
    def both(codes: jax.Array) -> list[jax.Array]:
        every = QArray(codes, own)
        return [y.codes for y in (quantize(dequantize(every), out), requantize(every, out, target=lowering.target))]

    if own == out:
        return x
    table, rescaled = map(np.asarray, jax.jit(both)(every_code(own.dtype).astype(own.dtype)))
    return lowering.requantized(x, out) if np.array_equal(table, rescaled) else tabulated(lowering, x, table, out)


def lower_reinterpret(lowering: Lowering, op: Reinterpret, inputs: Sequence[int], out: QParams) -> int:
    x = lowering.signed(inputs[0])
    return lowering.add(op, [x], as_type(out, lowering.dtype(x)))


def lower_concatenate(lowering: Lowering, op: Concatenate, inputs: Sequence[int], out: QParams | None) -> int:
    parts = [x for x in inputs if lowering.shape(x)[op.axis]]
    if out is None:
        return lowering.joined(parts, op.axis)
    if lowering.is_legacy(parts, out):  # its kernel converts in float32
        groups = [parts[at : at + MAX_JOINED] for at in range(0, len(parts), MAX_JOINED)]
        return lowering.joined([lowering.add(op, group, out) for group in groups], op.axis)
    if lowering.target.name == "litert" and out.dtype == UINT8 and UINT8 in map(lowering.dtype, parts):
        raise Inexpressible("LiteRT cannot join uint8 with other types. Requantize the others first.")
    return lowering.joined([lowering.signed(lowering.requantized(x, out)) for x in parts], op.axis)


def lower_reshape(lowering: Lowering, op: Reshape, inputs: Sequence[int], out: Any) -> int:
    shape = np.broadcast_to(False, lowering.shape(inputs[0])).reshape(op.shape).shape
    return lowering.reshaped(lowering.signed(inputs[0]), shape)


def lower_transpose(lowering: Lowering, op: Transpose, inputs: Sequence[int], out: Any) -> int:
    return lowering.transposed(lowering.signed(inputs[0]), op.axes)


def lower_slice(lowering: Lowering, op: StridedSlice, inputs: Sequence[int], out: Any) -> int:
    return lowering.sliced(lowering.signed(inputs[0]), op.ranges)


def lower_pad(lowering: Lowering, op: Pad, inputs: Sequence[int], out: Any) -> int:
    return lowering.padded(lowering.signed(inputs[0]), op.widths, op.value)


def lower_gather(lowering: Lowering, op: Gather, inputs: Sequence[int], out: Any) -> int:
    x, indices = lowering.signed(inputs[0]), inputs[1]
    shape, positions = lowering.shape(x), lowering.data(indices)
    if lowering.dtype(x).itemsize == 1 or lowering.target.name == "litert":
        if lowering.dtype(indices) != INT32:
            raise Inexpressible(f"TFLite Micro gathers by int32 indices, not {lowering.dtype(indices)}. Cast them.")
        return lowering.add(op, [x, indices])
    if positions is None:
        lowering.require(x, INT8)
    # Micro gathers only int8, but known positions are also slices.
    runs = np.split(positions.ravel(), np.flatnonzero(np.diff(positions.ravel()) != 1) + 1)
    whole = [None] * len(shape)
    parts = [lowering.sliced(x, [*whole[: op.axis], range(run[0], run[-1] + 1), *whole[op.axis + 1 :]]) for run in runs]
    result = (*shape[: op.axis], *positions.shape, *shape[op.axis + 1 :])
    return lowering.reshaped(lowering.joined(parts, op.axis), result)


def lower_depth_to_space(lowering: Lowering, op: DepthToSpace, inputs: Sequence[int], out: Any) -> int:
    x, block = lowering.signed(inputs[0]), op.block_size
    if lowering.dtype(x).itemsize == 1:
        return lowering.add(op, [x])
    batch, height, width, channels = lowering.shape(x)
    rows = lowering.reshaped(x, (batch * height, width, block, channels // block))
    rows = lowering.transposed(rows, (0, 2, 1, 3))
    return lowering.reshaped(rows, (batch, height * block, width * block, channels // block**2))


def lower_resize_nearest(lowering: Lowering, op: ResizeNearest, inputs: Sequence[int], out: Any) -> int:
    x = lowering.signed(inputs[0])
    lowering.require(x, INT8, UINT8, INT16)
    return lowering.add(op, [x])


def lower_resize_bilinear(lowering: Lowering, op: ResizeBilinear, inputs: Sequence[int], out: Any) -> int:
    (x,) = inputs
    # Ties round away from code 0, so uint8 cannot be shifted.
    lowering.require(x, *((INT8, UINT8, INT16) if lowering.target.name == "litert" else (INT8,)))
    if lowering.dtype(x) != UINT8 and op.drifts_outside(lowering.shape(x)):
        raise Inexpressible(
            f"from shape {lowering.shape(x)} to size {op.size}, TFLite's rounded step would read past the image. "
            "Resize in two steps, or by a power of two."
        )
    return lowering.add(op, [x])
