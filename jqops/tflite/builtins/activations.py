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
from ..._passes.exact import INT8, INT16, UINT8, Inexpressible, as_type
from .._forms import Forms
from .._reader import Reader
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


def rewrite_clamp(forms: Forms, op: Clamp, inputs: Sequence[int], out: QParams) -> int:
    (x,) = inputs
    if isinstance(op, Relu6) and not op.rescales:
        x = forms.signed(x)
        own, out = forms.qparams(x), as_type(out, forms.dtype(x))
        return forms.broadcast(Reinterpret.between(own, out), [forms.add(Relu6(), [x])], out)
    # Vela derives the multiplier of a RELU otherwise than that of a QUANTIZE, so neither stands in for the other.
    formula = forms.target._formula(op.name, out.dtype)
    as_relu, as_quantize = (formula is forms.target._formula(name, out.dtype) for name in ("relu", "requantize"))
    if not as_quantize and forms.dtype(x) == out.dtype == UINT8:
        x, out = forms.shifted(x), as_type(out, INT8)
    with np.errstate(over="ignore"):
        steps = (np.array(op.bounds, np.float32) / out.scale).clip(-(2**17), 2**17)
    low, high = map(int, (round_half_away(steps) + out.zero_point).clip(out.qmin, out.qmax))
    own = forms.qparams(x)
    symmetric = out.dtype == INT8 or not (out.dtype == UINT8 or own.zero_point or out.zero_point)
    has_relu = as_relu and own.dtype == out.dtype and symmetric and own.scale < out.scale * 2**12
    has_relu = has_relu and not (as_quantize and _precision_matters(own, 1, out, 1))
    if own != out and low == out.zero_point and has_relu:
        x = forms.add(Relu(), [x], out)
        forms.limits[x] = low, out.qmax
    elif not as_quantize and own.scale != out.scale:
        raise Inexpressible(f"TFLite's RELU cannot go from {own} to {out}. Drop `out`, and add a jq.requantize.")
    return forms.clamped(forms.requantized(x, out), low, high)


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


def _leaky_relu(forms: Forms, op: LeakyRelu, x: int, out: QParams) -> int:
    """As two lines, where the versions of LEAKY_RELU differ, or a negative multiplier would fail an assertion."""
    own, slope = forms.qparams(x), op.negative_slope
    if forms.target._formula(op.name, out.dtype) or out.dtype == UINT8:
        return forms.add(op, [x], out)
    if slope >= 0 and not (_precision_matters(own, 1, out, 1) or _precision_matters(own, slope, out, -1)):
        return forms.add(op, [x], out)
    factor = forms.constant("slope", slope != 0, QParams(abs(slope) or 1.0, 0, out.dtype))
    mirrored = out.replace(zero_point=-1 - out.zero_point) if slope < 0 and out.dtype == INT8 else out
    line = forms.broadcast(Multiply(), [x, factor], mirrored)
    if slope < 0:
        line = forms.broadcast(Multiply(), [line, forms.constant("sign", -1, QParams(1.0, 0, out.dtype))], out)
    return forms.broadcast(Maximum() if slope <= 1 else Minimum(), [forms.requantized(x, out), line], out)


def _times_sign(forms: Forms, x: int, sign: int, out: QParams, activation: str | None = None) -> int:
    forms.check_no_wrap(forms.reach(x), forms.scale(x) / float(out.scale))
    factor = forms.constant("sign", sign + 128 * (out.dtype == UINT8), as_type(QParams(1.0), out.dtype))
    return forms.broadcast(Multiply(activation), [x, factor], out)


def rewrite_negative(forms: Forms, op: Negative, inputs: Sequence[int], out: QParams) -> int:
    return forms.in_one_type(inputs, out, lambda operands, out: _times_sign(forms, operands[0], -1, out))


def rewrite_abs(forms: Forms, op: Abs, inputs: Sequence[int], out: QParams) -> int:
    """ABS where its versions agree, and it rounds as the target's MUL does. Else the larger of x and −x."""

    def build(operands: list[int], out: QParams) -> int:
        (x,) = operands
        own = forms.qparams(x)
        forms.check_no_wrap(forms.reach(x), forms.scale(x) / float(out.scale))
        as_multiply = own.scale == out.scale or not forms.target._formula(op.arithmetic, out.dtype)
        magnitudes = own.replace(zero_point=own.qmin)
        if as_multiply and out.dtype != UINT8 and not _precision_matters(magnitudes, 1, out, 1):
            return forms.add(op, [x], out)
        return forms.broadcast(Maximum(), [_times_sign(forms, x, sign, out) for sign in (1, -1)], out)

    return forms.in_one_type(inputs, out, build)


def rewrite_prelu(forms: Forms, op: PRelu, inputs: Sequence[int], out: QParams) -> int:
    """PRELU takes int8 slopes, and Vela builds it in ways of its own. Else a sum, of which one term is zero."""

    def build(operands: list[int], out: QParams) -> int:
        x, slope = operands[0], forms.shifted(inputs[1]) if is_builtin else operands[1]
        ratio = forms.scale(x) / float(out.scale)
        forms.check_no_wrap(forms.reach(x), ratio)
        forms.check_no_wrap(forms.reach(x) * forms.reach(slope), ratio * forms.scale(slope))
        if is_builtin:
            return forms.broadcast(op, [x, slope], out)
        own = forms.qparams(x)
        below = forms.broadcast(Multiply(), [forms.clamped(x, own.qmin, int(own.zero_point)), slope], out)
        return forms.broadcast(Add(), [_times_sign(forms, x, 1, out, "relu"), below], out)

    shape, other = map(forms.shape, inputs)
    is_builtin = forms.dtype(inputs[1]).itemsize == 1 and np.broadcast_shapes(shape, other) == shape
    is_builtin &= not (forms.target._formula(op.arithmetic, out.dtype) or forms.is_legacy(inputs[:1], out))
    return forms.in_one_type(inputs[:1] if is_builtin else inputs, out, build)


def rewrite_rescaling(forms: Forms, op: LeakyRelu | HardSwish | Rsqrt, inputs: Sequence[int], out: QParams) -> int:
    def build(operands: list[int], out: QParams) -> int:
        (x,) = operands
        ratio = float(forms.scale(x)) / float(out.scale)
        if isinstance(op, LeakyRelu):
            forms.check_no_wrap(forms.reach(x), ratio * max(abs(op.negative_slope), 1))
            return _leaky_relu(forms, op, x, out)
        if isinstance(op, HardSwish) and ratio >= 127.999:
            raise Inexpressible(
                f"its input's scale is {ratio:.4g} times the result's, and TFLite needs a ratio below 128. Give the "
                "result a larger scale."
            )
        if isinstance(op, Rsqrt):
            forms.check_no_wrap(2**20, 2**-20 / math.sqrt(forms.scale(x)) / float(out.scale))
        return forms.add(op, [x], out)

    if isinstance(op, Rsqrt):
        # The device stops at a negative value, for which the graph gives what it gives for zero.
        x = forms.shifted(inputs[0])
        inputs = [forms.clamped(x, int(forms.qparams(x).zero_point), np.iinfo(forms.dtype(x)).max)]
    return forms.in_one_type(inputs, out, build)


def rewrite_squash(forms: Forms, op: Squash, inputs: Sequence[int], out: QParams) -> int:
    (x,) = inputs
    if out.dtype == UINT8 and not forms.is_legacy(inputs, out):  # Micro's int8 kernel rounds otherwise
        table = apply(op, QArray(np.arange(256), forms.qparams(x)), out=out, target=forms.target)
        return tabulated(forms, x, np.asarray(table.codes), out)
    forms.require_symmetric(forms.qparams(x), out)
    if forms.scale(x) > (most := 32767 / 12288 if out.dtype == INT16 else 8):
        raise Inexpressible(
            f"its input's scale {forms.scale(x):.4g} could wrap around in TFLite's kernel. Keep it below {most:.3g}."
        )
    return forms.add(op, [x], out)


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
