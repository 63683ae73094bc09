"""Builtins that reduce whole axes, or divide by such a reduction."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

from ..._arithmetic.floats import INT32_MAX
from ..._arrays.qparams import QParams
from ..._arrays.window import Window
from ..._core.operator import normalize_axes
from ..._ops.adaptive_pool import AdaptiveAvgPool1d, AdaptiveAvgPool2d, GlobalAvgPool, GlobalMaxPool
from ..._ops.elementwise import Maximum, Minimum, Subtract
from ..._ops.layer_norm import L2Normalize
from ..._ops.pool import MaxPool
from ..._ops.reduce import Argmax, Mean, ReduceMax, ReduceMin, Reduction, Sum
from ..._passes.exact import INT8, INT16, UINT8, Inexpressible, as_type, merged_axes
from .._forms import Forms
from .._reader import Reader
from .._writer import Builtin, Writer
from ..model import SCHEMA_INT32
from .family import Family, bare
from .windows import LONGEST_AXIS

# Vela leaves a MEAN on the CPU if an axis that it reduces is this long.
_LONGEST_MEAN_AXIS = 4096


def _axes(reader: Reader, x: int) -> tuple[int, ...]:
    rank = len(reader.shape(x))
    return tuple(sorted({normalize_axes("axes", axis, rank)[0] for axis in set(reader.integers(1))}))


def read_reduction(reader: Reader, kind: type[Reduction]) -> int:
    x = reader.quantized(0)
    op = kind(_axes(reader, x), bool(reader.option("keepDims")))
    return reader.add(op, [x], reader.out()) if isinstance(op, Sum) else reader.add(op, [reader.copied(0)])


def read_argmax(reader: Reader) -> int:
    x = reader.quantized(0)
    return reader.add(Argmax(normalize_axes("axis", reader.integer(1), len(reader.shape(x)))), [x])


def read_l2_normalization(reader: Reader) -> int:
    """The kernels write steps of 1/128 without a look at the result's parameters."""
    x = reader.quantized(0)
    if reader.option("fusedActivationFunction") or not reader.shape(x):
        raise ValueError("it has a fused activation or no axes, which no TFLite runtime takes. Export it without.")
    return reader.reinterpreted(reader.add(L2Normalize(legacy=reader.qparams(x).dtype == UINT8), [x]), reader.out())


def rewrite_l2_normalization(forms: Forms, op: L2Normalize, inputs: Sequence[int], out: QParams) -> int:
    if op.legacy and not forms.is_legacy(inputs):
        raise Inexpressible("only LiteRT has the uint8 kernel that it came from. Use graph.with_target('litert').")
    x = inputs[0] if op.legacy else forms.shifted(inputs[0])
    shape = forms.shape(x)
    rows = x if len(shape) <= 4 else forms.reshaped(x, (math.prod(shape[:-1]), shape[-1]))
    return forms.reshaped(forms.add(op, [rows], as_type(out, forms.dtype(x))), shape)


def rewrite_sum(forms: Forms, op: Sum, inputs: Sequence[int], out: QParams) -> int:
    def build(operands: list[int], out: QParams) -> int:
        (x,) = operands
        count, ratio = op.count(forms.shape(x)), forms.scale(x) / float(out.scale)
        if count * forms.reach(x) > INT32_MAX:
            raise Inexpressible(f"a sum of {count} codes could wrap around in 32 bits. Reduce one axis at a time.")
        forms.check_no_wrap(
            count * forms.reach(x), ratio / 2 ** (count.bit_length() - 1) if isinstance(op, Mean) else ratio
        )
        return _reduce(forms, Mean(op.axes, op.keepdims) if isinstance(op, Mean) else op, x, out)

    return forms.in_one_type(inputs, out, build)


def rewrite_extreme(forms: Forms, op: ReduceMax | ReduceMin, inputs: Sequence[int], out: Any) -> int:
    x = forms.signed(inputs[0])
    shape = forms.shape(x)
    if forms.dtype(x).itemsize == 1 and op.axes:
        return forms.add((ReduceMin if isinstance(op, ReduceMin) else ReduceMax)(op.axes, op.keepdims), [x])
    forms.require(x, INT8, UINT8, INT16)
    # Micro reduces only int8. But it has an int16 max pool, and compares any codes, so an axis can fold in halves.
    compare = Minimum() if isinstance(op, ReduceMin) else Maximum()

    def fold(y: int) -> int:
        if (
            not isinstance(op, ReduceMin)
            and not forms.qparams(y).zero_point
            and 1 < forms.shape(y)[2] <= max(forms.shape(y)) <= LONGEST_AXIS
        ):
            return forms.add(MaxPool(Window((1, forms.shape(y)[2]))), [y])
        while (size := forms.shape(y)[2]) > 1:
            halves = range(size - size // 2), range(size // 2, size)
            y = forms.add(compare, [forms.sliced(y, (None, None, half, None)) for half in halves])
        return y

    for axis in op.axes:
        x = forms.along(x, axis, fold)
    return forms.reshaped(x, _reduced_shape(op, shape))


def rewrite_argmax(forms: Forms, op: Argmax, inputs: Sequence[int], out: None) -> int:
    x = forms.signed(inputs[0])
    if forms.dtype(x) == INT16 and (own := forms.qparams(x)) is not None:
        # ARG_MAX takes only bytes. In those, the distance to the largest is still zero only where it was.
        forms.require_symmetric(own)
        largest = rewrite_extreme(forms, ReduceMax(op.axes, True), [x], None)
        x = forms.requantized(forms.broadcast(Subtract(), [x, largest], own), QParams(own.scale))
    forms.require(x, INT8, UINT8)
    y = forms.add(dataclasses.replace(op, keepdims=False), [x])
    return forms.reshaped(y, _reduced_shape(op, forms.shape(x)))


def _reduced_shape(op: Reduction, shape: Sequence[int]) -> list[int]:
    return [1 if axis in op.axes else size for axis, size in enumerate(shape) if op.keepdims or axis not in op.axes]


def _reduce(forms: Forms, op: Sum, x: int, out: QParams) -> int:
    """The same sum in a shape that Vela compiles, and compiles right; the codes do not depend on the shape."""
    shape = forms.shape(x)
    if isinstance(op, Mean):
        short = all(shape[axis] < _LONGEST_MEAN_AXIS for axis in op.axes)
        if op.axes and short and len(shape) <= 4 and {0, len(shape) - 1}.isdisjoint(op.axes):
            return forms.add(op, [x], out)
    elif len(op.axes) == 1:  # Vela 5.2 sums only the first of several axes
        return forms.add(op, [x], out)

    reduced = [axis in op.axes for axis in range(len(shape))]
    runs = [run for run in merged_axes(reduced, shape) if reduced[run[0]]]
    count, total = op.count(shape), math.prod(shape)
    after = math.prod(shape[runs[0][-1] + 1 :]) if len(runs) == 1 else 1
    if len(runs) > 1:
        x = forms.transposed(x, sorted(range(len(shape)), key=reduced.__getitem__))
    before = total // count // after
    axes: tuple[int, ...]
    if not isinstance(op, Mean) or (count < _LONGEST_MEAN_AXIS and before > 1):
        layout, axes = (1, before, count, after), (2,)
    else:
        width = max(d for d in range(1, min(count, _LONGEST_MEAN_AXIS - 1) + 1) if count % d == 0)
        layout, axes = (before, count // width, width, after), (1, 2)
    y = forms.add(type(op)(axes, keepdims=True), [forms.reshaped(x, layout)], out)
    return forms.reshaped(y, _reduced_shape(op, shape))


def write_reduction(code: str, writer: Writer, op: Reduction) -> None:
    inputs = [writer.operand(0), writer.constant("axes", sorted(op.axes))]
    writer.write(Builtin(code, "Reducer", int16=1 if code == "SUM" else 3), inputs, keepDims=op.keepdims)


def write_argmax(writer: Writer, op: Argmax) -> None:
    inputs = [writer.operand(0), writer.constant("axis", op.axes[0])]
    writer.write(Builtin("ARG_MAX", "ArgMax"), inputs, outputType=SCHEMA_INT32)


FAMILY = Family(
    read={
        "ARG_MAX": read_argmax,
        "L2_NORMALIZATION": read_l2_normalization,
        "MEAN": functools.partial(read_reduction, kind=Mean),
        "REDUCE_MAX": functools.partial(read_reduction, kind=ReduceMax),
        "REDUCE_MIN": functools.partial(read_reduction, kind=ReduceMin),
        "SUM": functools.partial(read_reduction, kind=Sum),
    },
    save={
        **dict.fromkeys(
            (Mean, GlobalAvgPool, AdaptiveAvgPool1d, AdaptiveAvgPool2d),
            (rewrite_sum, functools.partial(write_reduction, "MEAN")),
        ),
        **dict.fromkeys(
            (ReduceMax, GlobalMaxPool), (rewrite_extreme, functools.partial(write_reduction, "REDUCE_MAX"))
        ),
        Argmax: (rewrite_argmax, write_argmax),
        L2Normalize: (rewrite_l2_normalization, bare(Builtin("L2_NORMALIZATION", "L2Norm"))),
        ReduceMin: (rewrite_extreme, functools.partial(write_reduction, "REDUCE_MIN")),
        Sum: (rewrite_sum, functools.partial(write_reduction, "SUM")),
    },
)
