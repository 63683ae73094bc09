"""Lowers activations and tables."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from .._arithmetic.floats import round_half_away
from .._ops.activations import Clamp, HardSwish, LeakyRelu, Relu, Relu6
from .._ops.apply import apply
from .._ops.lookup import Interpolation, Lookup, Rsqrt, Table
from .._ops.operator import Operator
from .._ops.reinterpret import Reinterpret
from .._ops.sigmoid import Squash
from .._ops.softmax import AlongRows, Softmax
from .._qarray import QArray
from .._qparams import QParams
from ._lowering import INT8, INT16, UINT8, Inexpressible, Lowering, as_type, check_no_wrap


def lower_clamp(lowering: Lowering, op: Clamp, inputs: Sequence[int], out: QParams) -> int:
    (x,) = inputs
    if isinstance(op, Relu6) and not op.rescales:
        x = lowering.signed(x)
        own, out = lowering.qparams(x), as_type(out, lowering.dtype(x))
        return lowering.add(Reinterpret.between(own, out), [lowering.add(Relu6(), [x])], out)
    # Vela derives the multiplier of a RELU otherwise than that of a QUANTIZE, so neither stands in for the other.
    formula = lowering.target._formula(op.name, out.dtype)
    as_relu, as_quantize = (formula is lowering.target._formula(name, out.dtype) for name in ("relu", "requantize"))
    if not as_quantize and lowering.dtype(x) == out.dtype == UINT8:
        x, out = lowering.shifted(x), as_type(out, INT8)
    with np.errstate(over="ignore"):
        steps = (np.array(op.bounds, np.float32) / out.scale).clip(-(2**17), 2**17)
    low, high = map(int, (round_half_away(steps) + out.zero_point).clip(out.qmin, out.qmax))
    own = lowering.qparams(x)
    symmetric = out.dtype == INT8 or not (out.dtype == UINT8 or own.zero_point or out.zero_point)
    has_relu = as_relu and own.dtype == out.dtype and symmetric and own.scale < out.scale * 2**12
    if own != out and low == out.zero_point and has_relu:
        x = lowering.add(Relu(), [x], out)
        lowering.limits[x] = low, out.qmax
    elif not as_quantize and own.scale != out.scale:
        raise Inexpressible(f"TFLite's RELU cannot go from {own} to {out}. Drop `out`, and add a jq.requantize.")
    return lowering.clamped(lowering.requantized(x, out), low, high)


def lower_rescaling(lowering: Lowering, op: LeakyRelu | HardSwish | Rsqrt, inputs: Sequence[int], out: QParams) -> int:
    def build(operands: list[int], out: QParams) -> int:
        (x,) = operands
        ratio = float(lowering.scale(x)) / float(out.scale)
        if isinstance(op, LeakyRelu):
            check_no_wrap(lowering.reach(x), ratio * max(abs(op.negative_slope), 1))
        elif isinstance(op, HardSwish) and ratio >= 127.999:
            raise Inexpressible(
                f"its input's scale is {ratio:.4g} times the result's, and TFLite needs a ratio below 128. Give the "
                "result a larger scale."
            )
        elif isinstance(op, Rsqrt):
            check_no_wrap(2**20, 2**-20 / math.sqrt(lowering.scale(x)) / float(out.scale))
        return lowering.add(op, [x], out)

    if isinstance(op, Rsqrt):
        # The device stops at a negative value, for which the graph gives what it gives for zero.
        x = lowering.shifted(inputs[0])
        inputs = [lowering.clamped(x, int(lowering.qparams(x).zero_point), np.iinfo(lowering.dtype(x)).max)]
    return lowering.in_one_type(inputs, out, build)


def lower_squash(lowering: Lowering, op: Squash, inputs: Sequence[int], out: QParams) -> int:
    (x,) = inputs
    if out.dtype == UINT8 and not lowering.is_legacy(inputs, out):  # Micro's int8 kernel rounds otherwise
        table = apply(op, QArray(np.arange(256), lowering.qparams(x)), out=out, target=lowering.target)
        return tabulated(lowering, x, np.asarray(table.codes), out)
    lowering.require_symmetric(lowering.qparams(x), out)
    if lowering.scale(x) > (most := 32767 / 12288 if out.dtype == INT16 else 8):
        raise Inexpressible(
            f"its input's scale {lowering.scale(x):.4g} could wrap around in TFLite's kernel. Keep it below {most:.3g}."
        )
    return lowering.add(op, [x], out)


def lower_softmax(lowering: Lowering, op: AlongRows, inputs: Sequence[int], out: QParams) -> int:
    x = inputs[0] if lowering.is_legacy(inputs, out) else lowering.shifted(inputs[0])
    if out.dtype == INT16 and not isinstance(op, Softmax):
        raise Inexpressible("TFLite has LOG_SOFTMAX for 8-bit codes only. Give it an int8 input and result.")
    lowering.require_symmetric(lowering.qparams(x))
    step = float(lowering.scale(x)) * getattr(op, "beta", 1.0)
    lowest, highest = (0, 4.99) if lowering.dtype(x) == INT16 else (2**-26, math.inf)
    if not lowest < step < highest:
        raise Inexpressible(
            f"its input's scale times beta is {step:.4g}, outside the ({lowest:.3g}, {highest}) that TFLite's kernel "
            "takes. Requantize the input."
        )
    return lowering.add(op, [x], as_type(out, lowering.dtype(x)) if out.dtype == UINT8 else out)


def lower_table(lowering: Lowering, op: Table, inputs: Sequence[int], out: QParams) -> int:
    x, table = inputs
    return tabulated(lowering, x, lowering.data(table), out, op)


def tabulated(lowering: Lowering, x: int, codes: np.ndarray, out: QParams, op: Operator | None = None) -> int:
    """Shifting uint8 to int8 keeps the order of the codes, so the table holds."""
    x, table = lowering.shifted(x), lowering.shifted(lowering.constant("table", codes, out))
    out, shape = lowering.qparams(table), lowering.shape(x)
    op = op or Lookup(Interpolation.of(lowering.qparams(x), QArray(lowering.data(table), out)))
    flat = x if len(shape) <= 4 else lowering.reshaped(x, (shape[0], math.prod(shape[1:])))
    y = lowering.add(op, [flat, table], out)
    lowering.limits[y] = lowering.code_range(table)
    return lowering.reshaped(y, shape)
