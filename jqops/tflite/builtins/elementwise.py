"""Builtins of two operands that broadcast."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from ..._arrays.qparams import QParams
from ..._ops.elementwise import Add, Binary, Maximum, Minimum, Multiply, Subtract
from ..._ops.quantization import Requantize
from ..._passes.exact import INT16, Inexpressible, WideMaximum, WideMinimum, comparison
from .._forms import Forms, with_fusable
from .._reader import Reader
from .._writer import Builtin, Writer, fused
from .family import Family, bare

ADD = Builtin("ADD", "Add", int16=3)
SUB = Builtin("SUB", "Sub", int16=5)
MUL = Builtin("MUL", "Mul", int16=4)
MAXIMUM = Builtin("MAXIMUM", int16=4)
MINIMUM = Builtin("MINIMUM", int16=4)


def read_binary(reader: Reader, kind: type[Binary]) -> int:
    operands, out = [reader.quantized(0), reader.quantized(1)], reader.out()
    if reader.runtime.power_of_two_kernels and out.dtype == np.int16 and reader.option("potScaleInt16"):
        scales = [out.scale, *(reader.qparams(x).scale for x in operands)]
        if np.all(np.abs(np.log2(scales) - np.round(np.log2(scales))) < 1e-3):
            raise ValueError("LiteRT's kernel for int16 with power-of-two scales is not modelled. Use 'tflite_micro'.")
    return reader.add(kind(reader.activation()), operands, out)


def read_extreme(reader: Reader, kind: type[Maximum]) -> int:
    reader.quantized(0), reader.quantized(1)
    if reader.operator.inputs[0] == reader.operator.inputs[1]:
        return reader.copied(0)
    out = reader.out()
    return reader.add(comparison(kind, out.dtype), [reader.copied(0), reader.copied(1)], out)


def read_squared_difference(reader: Reader) -> int:
    """Its steps, one for one: 7 more fraction bits, a common scale, the difference, and its square."""
    operands = [reader.quantized(0), reader.quantized(1)]
    if any(reader.qparams(x).dtype != np.int8 for x in operands):
        raise ValueError("it is supported only for int8.")
    common = QParams(max(reader.qparams(x).scale for x in operands) / np.float32(64), 0, np.int16)
    fine = [
        reader.add(Requantize(), [x], QParams(reader.qparams(x).scale / np.float32(128), 0, np.int16)) for x in operands
    ]
    difference = reader.add(Subtract(), [reader.add(Requantize(), [x], common) for x in fine], common)
    return reader.add(Multiply(), [difference, difference], reader.out())


def rewrite_add(forms: Forms, op: Add, inputs: Sequence[int], out: QParams) -> int:
    def build(operands: list[int], out: QParams) -> int:
        largest, room = max(map(forms.scale, operands)), 2 ** (14 if out.dtype == INT16 else 19)
        if largest / float(out.scale) >= room * (1 - 2.0**-24):
            raise Inexpressible(
                f"an operand's scale is {largest / float(out.scale):.4g} times the result's, and TFLite needs a "
                f"ratio below {room}. Give the result a larger scale."
            )
        return forms.broadcast(with_fusable(op), operands, out)

    return forms.in_one_type(inputs, out, build)


def rewrite_multiply(forms: Forms, op: Multiply, inputs: Sequence[int], out: QParams) -> int:
    def build(operands: list[int], out: QParams) -> int:
        ratio = math.prod(map(forms.scale, operands)) / float(out.scale)
        forms.check_no_wrap(math.prod(map(forms.reach, operands)), ratio)
        y = forms.broadcast(with_fusable(op), operands, out)
        if operands[0] == operands[1]:  # a square is not negative
            forms.limits[y] = int(out.zero_point), forms.code_range(y)[1]
        return y

    return forms.in_one_type(inputs, out, build)


def rewrite_maximum(forms: Forms, op: Maximum, inputs: Sequence[int], out: QParams) -> int:
    operands = [forms.signed(forms.requantized(x, out)) for x in inputs]
    return forms.broadcast(comparison(type(op), out.dtype), operands, forms.qparams(operands[0]))


def write_add(writer: Writer, op: Add) -> None:
    writer.write(SUB if isinstance(op, Subtract) else ADD, **fused(op), potScaleInt16=False)


def write_multiply(writer: Writer, op: Multiply) -> None:
    a, b, y = (writer.tensors[index].scale for index in (*writer.operands(), writer.result()))
    writer.write(MUL, version=3 if np.all(np.multiply(a, b) >= y) else 1, **fused(op))  # type: ignore[arg-type]


FAMILY = Family(
    read={
        "ADD": functools.partial(read_binary, kind=Add),
        "MAXIMUM": functools.partial(read_extreme, kind=Maximum),
        "MINIMUM": functools.partial(read_extreme, kind=Minimum),
        "MUL": functools.partial(read_binary, kind=Multiply),
        "SQUARED_DIFFERENCE": read_squared_difference,
        "SUB": functools.partial(read_binary, kind=Subtract),
    },
    save={
        **dict.fromkeys((Add, Subtract), (rewrite_add, write_add)),
        **dict.fromkeys((Maximum, WideMaximum), (rewrite_maximum, bare(MAXIMUM))),
        **dict.fromkeys((Minimum, WideMinimum), (rewrite_maximum, bare(MINIMUM))),
        Multiply: (rewrite_multiply, write_multiply),
    },
)
