"""Activations that have a kernel: clamps, leaky ones, signs, HARD_SWISH, RSQRT, LOGISTIC and TANH."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from ..._arithmetic.floats import round_half_away
from ..._arithmetic.tables import every_code
from ..._arrays.qarray import QArray
from ..._arrays.qparams import QParams
from ..._core.apply import apply
from ..._core.operator import Operator
from ..._ops.activations import Clamp, Clip, HardSwish, LeakyRelu, Relu, Relu6
from ..._ops.elementwise import Add, Maximum, Minimum, Multiply
from ..._ops.lookup import Rsqrt
from ..._ops.reinterpret import Reinterpret
from ..._ops.sigmoid import Sigmoid, Squash, Tanh
from ..._ops.signs import Abs, Negative, PRelu
from ..._ops.softmax import Softmax
from ..._ops.unary import static_number
from .._reader import Reader
from .._rewriter import INT8, INT16, UINT8, Inexpressible, Rewriter, as_type
from .._writer import Builtin, Writer
from .family import Family, bare
from .tables import tabulated


def read_unary(reader: Reader, op: Operator) -> int:
    x, out = reader.quantized(0), reader.out()
    if (dtype := reader.qparams(x).dtype) != out.dtype and not isinstance(op, Softmax):
        raise ValueError(f"it reads {dtype} codes and gives {out.dtype}. Expected one type.")
    return reader.add(op, [x], out)


def read_relu6(reader: Reader) -> int:
    same = reader.qparams(reader.quantized(0)) == reader.out()
    return read_unary(reader, Relu6(rescales=same or reader.runtime.relu6_rescales))


def read_negative(reader: Reader) -> int:
    """Micro has no kernel for codes. LiteRT's negates them without a look at the parameters."""
    if not reader.runtime.uint8_kernels:
        return read_unary(reader, Negative())
    raw = QParams(reader.out().scale, 0, reader.out().dtype)
    y = reader.add(Negative(), [reader.reinterpreted(reader.quantized(0), raw)], raw)
    return reader.reinterpreted(y, reader.out())


def read_prelu(reader: Reader) -> int:
    return reader.add(PRelu(), [reader.quantized(0), reader.quantized(1)], reader.out())


def read_number(reader: Reader, name: str) -> float:
    return static_number(reader.operator.code, name, reader.option(name))


def rewrite_clamp(rewriter: Rewriter, op: Clamp, inputs: Sequence[int], out: QParams) -> int:
    (x,) = inputs
    if isinstance(op, Relu6) and not op.rescales:
        x = rewriter.signed(x)
        own, out = rewriter.qparams(x), as_type(out, rewriter.dtype(x))
        return rewriter.broadcast(Reinterpret.between(own, out), [rewriter.add(Relu6(), [x])], out)
    # Vela derives the multiplier of a RELU otherwise than that of a QUANTIZE, so neither stands in for the other.
    formula = rewriter.target._formula(op.name, out.dtype)
    as_relu, as_quantize = (formula is rewriter.target._formula(name, out.dtype) for name in ("relu", "requantize"))
    if not as_quantize and rewriter.dtype(x) == out.dtype == UINT8:
        x, out = rewriter.shifted(x), as_type(out, INT8)
    with np.errstate(over="ignore"):
        steps = (np.array(op.bounds, np.float32) / out.scale).clip(-(2**17), 2**17)
    low, high = map(int, (round_half_away(steps) + out.zero_point).clip(out.qmin, out.qmax))
    own = rewriter.qparams(x)
    symmetric = out.dtype == INT8 or not (out.dtype == UINT8 or own.zero_point or out.zero_point)
    has_relu = as_relu and own.dtype == out.dtype and symmetric and own.scale < out.scale * 2**12
    has_relu = has_relu and not (as_quantize and _precision_matters(own, 1, out, 1))
    if own != out and low == out.zero_point and has_relu:
        x = rewriter.add(Relu(), [x], out)
        rewriter.limits[x] = low, out.qmax
    elif not as_quantize and own.scale != out.scale:
        raise Inexpressible(f"TFLite's RELU cannot go from {own} to {out}. Drop `out`, and add a jq.requantize.")
    return rewriter.clamped(rewriter.requantized(x, out), low, high)


def _precision_matters(own: QParams, gain: float, out: QParams, side: int) -> bool:
    """Whether the versions of Micro that work out a ratio in float32 give other codes on that side of zero."""
    steps, factor = every_code(own.dtype).astype(np.int64) - int(own.zero_point), np.float32(gain)
    steps = steps[steps * side > 0][:, None]
    ratios = [float(own.scale) * float(factor) / float(out.scale), float(own.scale * factor / out.scale)]
    fraction, exponent = np.frexp(ratios)
    shift = np.clip(31 - exponent.astype(np.int64), 1, 62)
    once = steps * np.round(fraction * 2**31).astype(np.int64) + (1 << (shift - 1))
    twice = once + side * 2**30 * (shift > 31)
    return bool(np.diff(((np.stack([once, twice]) >> shift) + int(out.zero_point)).clip(out.qmin, out.qmax)).any())


def _leaky_relu(rewriter: Rewriter, op: LeakyRelu, x: int, out: QParams) -> int:
    """As two lines, where the versions of LEAKY_RELU differ, or a negative multiplier would fail an assertion."""
    own, slope = rewriter.qparams(x), op.negative_slope
    if rewriter.target._formula(op.name, out.dtype) or out.dtype == UINT8:
        return rewriter.add(op, [x], out)
    if slope >= 0 and not (_precision_matters(own, 1, out, 1) or _precision_matters(own, slope, out, -1)):
        return rewriter.add(op, [x], out)
    factor = rewriter.constant("slope", slope != 0, QParams(abs(slope) or 1.0, 0, out.dtype))
    mirrored = out.replace(zero_point=-1 - out.zero_point) if slope < 0 and out.dtype == INT8 else out
    line = rewriter.broadcast(Multiply(), [x, factor], mirrored)
    if slope < 0:
        line = rewriter.broadcast(Multiply(), [line, rewriter.constant("sign", -1, QParams(1.0, 0, out.dtype))], out)
    return rewriter.broadcast(Maximum() if slope <= 1 else Minimum(), [rewriter.requantized(x, out), line], out)


def _times_sign(rewriter: Rewriter, x: int, sign: int, out: QParams, activation: str | None = None) -> int:
    rewriter.check_no_wrap(rewriter.reach(x), rewriter.scale(x) / float(out.scale))
    factor = rewriter.constant("sign", sign + 128 * (out.dtype == UINT8), as_type(QParams(1.0), out.dtype))
    return rewriter.broadcast(Multiply(activation), [x, factor], out)


def rewrite_negative(rewriter: Rewriter, op: Negative, inputs: Sequence[int], out: QParams) -> int:
    return rewriter.in_one_type(inputs, out, lambda operands, out: _times_sign(rewriter, operands[0], -1, out))


def rewrite_abs(rewriter: Rewriter, op: Abs, inputs: Sequence[int], out: QParams) -> int:
    """ABS where its versions agree, and it rounds as the target's MUL does. Else the larger of x and −x."""

    def build(operands: list[int], out: QParams) -> int:
        (x,) = operands
        own = rewriter.qparams(x)
        rewriter.check_no_wrap(rewriter.reach(x), rewriter.scale(x) / float(out.scale))
        as_multiply = own.scale == out.scale or not rewriter.target._formula(op.arithmetic, out.dtype)
        magnitudes = own.replace(zero_point=own.qmin)
        if as_multiply and out.dtype != UINT8 and not _precision_matters(magnitudes, 1, out, 1):
            return rewriter.add(op, [x], out)
        return rewriter.broadcast(Maximum(), [_times_sign(rewriter, x, sign, out) for sign in (1, -1)], out)

    return rewriter.in_one_type(inputs, out, build)


def rewrite_prelu(rewriter: Rewriter, op: PRelu, inputs: Sequence[int], out: QParams) -> int:
    """PRELU takes int8 slopes, and Vela builds it in ways of its own. Else a sum, of which one term is zero."""

    def build(operands: list[int], out: QParams) -> int:
        x, slope = operands[0], rewriter.shifted(inputs[1]) if is_builtin else operands[1]
        ratio = rewriter.scale(x) / float(out.scale)
        rewriter.check_no_wrap(rewriter.reach(x), ratio)
        rewriter.check_no_wrap(rewriter.reach(x) * rewriter.reach(slope), ratio * rewriter.scale(slope))
        if is_builtin:
            return rewriter.broadcast(op, [x, slope], out)
        own = rewriter.qparams(x)
        below = rewriter.broadcast(Multiply(), [rewriter.clamped(x, own.qmin, int(own.zero_point)), slope], out)
        return rewriter.broadcast(Add(), [_times_sign(rewriter, x, 1, out, "relu"), below], out)

    shape, other = map(rewriter.shape, inputs)
    is_builtin = rewriter.dtype(inputs[1]).itemsize == 1 and np.broadcast_shapes(shape, other) == shape
    is_builtin &= not (rewriter.target._formula(op.arithmetic, out.dtype) or rewriter.is_legacy(inputs[:1], out))
    return rewriter.in_one_type(inputs[:1] if is_builtin else inputs, out, build)


def rewrite_rescaling(
    rewriter: Rewriter, op: LeakyRelu | HardSwish | Rsqrt, inputs: Sequence[int], out: QParams
) -> int:
    def build(operands: list[int], out: QParams) -> int:
        (x,) = operands
        ratio = float(rewriter.scale(x)) / float(out.scale)
        if isinstance(op, LeakyRelu):
            rewriter.check_no_wrap(rewriter.reach(x), ratio * max(abs(op.negative_slope), 1))
            return _leaky_relu(rewriter, op, x, out)
        if isinstance(op, HardSwish) and ratio >= 127.999:
            raise Inexpressible(
                f"its input's scale is {ratio:.4g} times the result's, and TFLite needs a ratio below 128. Give the "
                "result a larger scale."
            )
        if isinstance(op, Rsqrt):
            rewriter.check_no_wrap(2**20, 2**-20 / math.sqrt(rewriter.scale(x)) / float(out.scale))
        return rewriter.add(op, [x], out)

    if isinstance(op, Rsqrt):
        # The device stops at a negative value, for which the graph gives what it gives for zero.
        x = rewriter.shifted(inputs[0])
        inputs = [rewriter.clamped(x, int(rewriter.qparams(x).zero_point), np.iinfo(rewriter.dtype(x)).max)]
    return rewriter.in_one_type(inputs, out, build)


def rewrite_squash(rewriter: Rewriter, op: Squash, inputs: Sequence[int], out: QParams) -> int:
    (x,) = inputs
    if out.dtype == UINT8 and not rewriter.is_legacy(inputs, out):  # Micro's int8 kernel rounds otherwise
        table = apply(op, QArray(np.arange(256), rewriter.qparams(x)), out=out, target=rewriter.target)
        return tabulated(rewriter, x, np.asarray(table.codes), out)
    rewriter.require_symmetric(rewriter.qparams(x), out)
    if rewriter.scale(x) > (most := 32767 / 12288 if out.dtype == INT16 else 8):
        raise Inexpressible(
            f"its input's scale {rewriter.scale(x):.4g} could wrap around in TFLite's kernel. Keep it below {most:.3g}."
        )
    return rewriter.add(op, [x], out)


def write_clip(writer: Writer, op: Clip) -> None:
    writer.write(Builtin("RELU_N1_TO_1" if op.low else "RELU_0_TO_1", int8=1))


def write_relu(writer: Writer, op: Relu) -> None:
    writer.write(Builtin("RELU", int16=3), version=1 + (writer.x.dtype == np.uint8))


def write_leaky_relu(writer: Writer, op: LeakyRelu) -> None:
    writer.write(Builtin("LEAKY_RELU", "LeakyRelu", int8=1, int16=2), alpha=op.negative_slope)


FAMILY = Family(
    read={
        "ABS": functools.partial(read_unary, op=Abs()),
        "HARD_SWISH": functools.partial(read_unary, op=HardSwish()),
        "LEAKY_RELU": lambda reader: read_unary(reader, LeakyRelu(read_number(reader, "alpha"))),
        "LOGISTIC": functools.partial(read_unary, op=Sigmoid()),
        "NEG": read_negative,
        "PRELU": read_prelu,
        "RELU": functools.partial(read_unary, op=Relu()),
        "RELU6": read_relu6,
        "RELU_0_TO_1": functools.partial(read_unary, op=Clip(0.0, 1.0)),
        "RELU_N1_TO_1": functools.partial(read_unary, op=Clip(-1.0, 1.0)),
        "RSQRT": functools.partial(read_unary, op=Rsqrt()),
        "TANH": functools.partial(read_unary, op=Tanh()),
    },
    save={
        Abs: (rewrite_abs, bare(Builtin("ABS", int16=4))),
        Clip: (rewrite_clamp, write_clip),
        HardSwish: (rewrite_rescaling, bare(Builtin("HARD_SWISH", int8=1))),
        LeakyRelu: (rewrite_rescaling, write_leaky_relu),
        Negative: (rewrite_negative, None),
        PRelu: (rewrite_prelu, bare(Builtin("PRELU", int8=1))),
        Relu: (rewrite_clamp, write_relu),
        Relu6: (rewrite_clamp, bare(Builtin("RELU6", int16=3))),
        Rsqrt: (rewrite_rescaling, bare(Builtin("RSQRT", int16=3))),
        Sigmoid: (rewrite_squash, bare(Builtin("LOGISTIC", int16=3))),
        Tanh: (rewrite_squash, bare(Builtin("TANH", int16=3))),
    },
)
