"""The graph of nodes that TFLite has, as it is built, and the small exact steps that all rules share."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._arithmetic.fixed_point import Rounding
from .._arithmetic.floats import INT32_MAX
from .._arrays.qarray import QArray, assemble
from .._arrays.qparams import QParams
from .._arrays.window import Pair, Window
from .._core.operator import Codes, Context, Operator, Shape
from .._ir.ir import Builder
from .._ops.activations import Clip, Relu, Relu6
from .._ops.conv import Conv
from .._ops.elementwise import Add, Maximum, Minimum
from .._ops.joining import Concatenate, Pad
from .._ops.quantization import Requantize
from .._ops.reinterpret import Reinterpret
from .._ops.shape import Movement, Reshape, Transpose
from .._ops.slicing import StridedSlice
from .._targets import Target
from ._model import ACTIVATIONS
from ._runtimes import runtime_of

INT8, UINT8, INT16, INT32 = map(np.dtype, ("int8", "uint8", "int16", "int32"))
MAX_RANK = 6
MAX_JOINED = 10
MAX_UNROLLED = 256


class Inexpressible(ValueError):
    """No TFLite operators compute this node exactly."""


@dataclasses.dataclass(frozen=True)
class WideMaximum(Maximum):
    """TFLite compares int32 codes too, which clamps need."""

    dtypes = (INT32,)

    def integer(self, context: Context, a: QArray, b: QArray) -> Codes:
        return Codes(self.combine(a.codes, b.codes))


@dataclasses.dataclass(frozen=True)
class WideMinimum(WideMaximum, Minimum):
    pass


def comparison(kind: type[Maximum], dtype: np.dtype) -> Maximum:
    """A maximum or a minimum that takes codes of `dtype`."""
    if issubclass(kind, Minimum):
        return WideMinimum() if dtype == INT32 else Minimum()
    return WideMaximum() if dtype == INT32 else Maximum()


def full_range(qparams: Any) -> Any:
    """A file has no narrow ranges; clamps stand in for them."""
    return None if qparams is None else qparams.replace(bits=None, narrow=False)


def as_type(qparams: QParams, dtype: np.dtype) -> QParams:
    """Parameters of another type at the same scale, which give the same real values where both reach."""
    if dtype == qparams.dtype:
        return qparams
    if dtype.itemsize > qparams.dtype.itemsize:
        return QParams(qparams.scale, 0, dtype, qparams.axis)
    shift = 128 if dtype == UINT8 else -128
    return QParams(qparams.scale, qparams.zero_point + shift, dtype, qparams.axis)


def fusable(activation: str | None) -> str | None:
    """As much of an activation as TFLite can fuse. The clamp after each node does the rest."""
    return activation if activation in ACTIVATIONS else "relu"


class Rewriter:
    """Tensors are indices into `builder`. Every method gives one, and adds only nodes that TFLite has."""

    def __init__(self, target: Target) -> None:
        self.builder, self.target, self.runtime = Builder(), target, runtime_of(target)
        # The node being rewritten.
        self.name = ""
        self.origins: dict[int, str] = {}
        # The lowest and the highest code, where they are known to be closer than the type's.
        self.limits: dict[int, Pair] = {}
        self._converted: dict[tuple[int, np.dtype], int] = {}

    def shape(self, x: int) -> Shape:
        return self.builder.tensors[x].shape

    def dtype(self, x: int) -> np.dtype:
        return self.builder.tensors[x].dtype

    def qparams(self, x: int) -> Any:
        return self.builder.tensors[x].qparams

    def scale(self, x: int) -> Any:
        return np.asarray(self.qparams(x).scale, np.float64)

    def data(self, x: int) -> Any:
        """The codes of a constant, else None."""
        return self.builder.constants.get(x)

    def code_range(self, x: int) -> Pair:
        limits = np.iinfo(self.dtype(x))
        return self.limits.get(x, (int(limits.min), int(limits.max)))

    def reach(self, x: int) -> int:
        """The largest |code − zero_point| that can occur."""
        return max(abs(code - int(self.qparams(x).zero_point)) for code in self.code_range(x))

    def bounds(self, qparams: QParams, activation: str | None) -> Pair:
        """The codes that `qparams` and an activation allow."""
        low, high = Context(qparams, self.target).step_bounds(0, activation)
        if qparams.dtype == INT32 and activation is None:
            return qparams.qmin, qparams.qmax
        return int(low) + int(qparams.zero_point), int(high) + int(qparams.zero_point)

    def constant(self, role: str, data: Any, qparams: QParams | None = None) -> int:
        data = np.asarray(data, None if qparams is None else qparams.dtype)
        x = self.builder.constant(f"{self.name}/{role}", data if qparams is None else assemble(data, qparams))
        if qparams is not None and data.size:
            self.limits[x] = int(data.min()), int(data.max())
        return x

    def add(self, op: Operator, inputs: Sequence[int], out: QParams | None = None) -> int:
        y = self.builder.node(f"{self.name}/{op.name}", op, inputs, out, self.target)
        self.origins[y] = self.name
        if len(self.shape(y)) > MAX_RANK:
            raise Inexpressible(f"it needs shape {self.shape(y)}, and TFLite stops at {MAX_RANK} axes. Merge some.")
        if self.qparams(y) is not None and (limits := self._limits_of(op, inputs, self.qparams(y))):
            self.limits[y] = limits
        return y

    def _limits_of(self, op: Operator, inputs: Sequence[int], out: QParams) -> Pair | None:
        """What is known of a result's codes. It goes by the operators alone, so it holds again for a loaded file."""
        if op.activation:
            return self.bounds(out, op.activation)
        if (own := self.qparams(inputs[0])) is None or own.axis is not None:
            return None
        low, high = self.code_range(inputs[0])
        if isinstance(op, Requantize) and own.scale == out.scale:
            shift = int(out.zero_point) - int(own.zero_point)
            return min(max(low + shift, out.qmin), out.qmax), max(min(high + shift, out.qmax), out.qmin)
        if isinstance(op, Maximum | Concatenate) and all(self.qparams(x) == out for x in inputs):
            lows, highs = zip(*map(self.code_range, inputs))
            pick = min if isinstance(op, Minimum) else max
            return (min(lows), max(highs)) if isinstance(op, Concatenate) else (pick(lows), pick(highs))
        if isinstance(op, Pad):
            return min(low, int(op.fill(out))), max(high, int(op.fill(out)))
        return (low, high) if isinstance(op, Movement) else None

    def require(self, x: int, *dtypes: np.dtype) -> None:
        if self.dtype(x) not in dtypes:
            raise Inexpressible(
                f"TFLite has this operator for {' and '.join(map(str, dtypes))}, not for {self.dtype(x)}. "
                "Convert the operand with jq.requantize."
            )

    def check_no_wrap(self, bound: Any, ratio: Any) -> None:
        """Refuses unless values up to `bound` survive TFLite's left shift, which does not saturate."""
        # To round once, Helium shifts one bit further.
        once = self.target.rounding is Rounding.HALF_UP
        shift = np.maximum(np.frexp(np.asarray(ratio, np.float64) * (1 + 2.0**-22))[1] + once, 0)
        largest = np.maximum(np.ldexp(np.maximum(bound, 1.0), shift), np.multiply(bound, ratio) + 2**16)
        if np.any(wraps := (largest > INT32_MAX) & (shift > 0)):
            worst = np.broadcast_to(ratio, wraps.shape).ravel()[np.argmax(wraps)]
            raise Inexpressible(
                f"its scale ratio of {worst:.4g} could wrap around (overflow) in TFLite's 32-bit rescale. Give the "
                "result a larger scale."
            )

    def require_symmetric(self, *qparams: QParams) -> None:
        for each in qparams:
            if each.dtype == INT16 and np.any(each.zero_point):
                raise Inexpressible(
                    f"TFLite's int16 kernels need zero point 0, and it has {each}. Use symmetric parameters."
                )

    def is_legacy(self, inputs: Sequence[int], out: QParams | None = None) -> bool:
        """Whether LiteRT's uint8 kernels take these. Micro has none, so there uint8 is shifted to int8."""
        qparams = [*map(self.qparams, inputs), *([] if out is None else [out])]
        return self.runtime.uint8_kernels and all(
            each is not None and each.dtype == UINT8 and each.axis is None for each in qparams
        )

    def converted(self, x: int, dtype: np.dtype) -> int:
        """The same real values in a type that holds them all."""
        if self.dtype(x) == dtype:
            return x
        if (x, dtype) not in self._converted:
            old, new = self.qparams(x), as_type(self.qparams(x), dtype)
            shift = int(np.ravel(new.zero_point)[0]) - int(np.ravel(old.zero_point)[0])
            if (codes := self.data(x)) is not None:
                y = self.constant(str(dtype), codes.astype(np.int32) + shift, new)
            else:
                source = self.converted(x, INT8) if old.dtype == UINT8 and dtype != INT8 else x
                y = self.add(Requantize(), [source], new)
            self._converted[x, dtype], self._converted[y, old.dtype] = y, x
        return self._converted[x, dtype]

    def shifted(self, x: int) -> int:
        """`x`, as int8 if it is uint8."""
        if self.dtype(x) == UINT8 and self.qparams(x) is None:
            raise Inexpressible("TFLite Micro cannot move plain uint8 data. Quantize it, or cast it to int32.")
        return self.converted(x, INT8) if self.dtype(x) == UINT8 else x

    def signed(self, x: int) -> int:
        """`x` in a type that the target's kernels take."""
        return x if self.is_legacy([x]) else self.shifted(x)

    def requantized(self, x: int, out: QParams) -> int:
        """`x` under the parameters `out`, as `requantize` gives it."""
        if self.qparams(x) == out:
            return x
        if out.dtype == UINT8:
            return self.converted(self.requantized(x, as_type(out, INT8)), UINT8)
        if self.dtype(x) == UINT8:
            return self.requantized(self.converted(x, INT8), out)
        if self.dtype(x) == out.dtype == INT32:
            raise Inexpressible("TFLite cannot requantize int32 to int32. Use int16 on one side.")
        ratio, zero_point = float(self.scale(x)) / float(out.scale), int(self.qparams(x).zero_point)
        could_wrap = self.reach(x) > 2**31 or (ratio > 0.999 and self.reach(x) * ratio > 2**29)
        if could_wrap and out.dtype != INT32:
            enough = math.ceil(2**17 / ratio)  # what lies further out saturates anyway
            x = self.clamped(x, zero_point - enough, zero_point + enough)
        if self.reach(x) > 2**31:
            raise Inexpressible("an int32 code less its zero point could wrap around. Use zero point 0.")
        self.check_no_wrap(self.reach(x), ratio)
        # LiteRT reaches int32 only from int16, and takes no zero points from int16 to int16.
        if (self.dtype(x), out.dtype) == (INT8, INT32):
            x = self.converted(x, INT16)
        elif self.dtype(x) == out.dtype == INT16 and zero_point and not out.zero_point:
            return self._centered(x, out)
        elif self.runtime.requantizes_in_steps and self.dtype(x) == out.dtype == INT16 and out.zero_point:
            x = self.converted(x, INT32)
        return self.add(Requantize(), [x], out)

    def _centered(self, x: int, out: QParams) -> int:
        """Requantizes int16 codes that have a zero point, as a softmax gives them, with operators that an NPU has."""
        own, shape = self.qparams(x), self.shape(x)
        raw, offset = own.replace(zero_point=0), -int(own.zero_point)
        x = self.broadcast(Reinterpret.between(own, raw), [x], raw)
        if own.scale * 2 == out.scale and offset % 2 == 0:
            return self.broadcast(Add(), [self.requantized(x, out), self.constant("offset", offset // 2, out)], out)
        # A convolution with an int32 bias rescales as QUANTIZE does.
        count = math.prod(shape)
        width = min(count, 2**8)
        x = self.padded(self.reshaped(x, [count]), [(0, -count % width)])
        kernel = self.constant("one", np.ones((1, 1, 1, 1)), QParams(1.0))
        bias = self.constant("offset", [offset], QParams(own.scale, 0, INT32))
        image = self.reshaped(x, (1, self.shape(x)[0] // width, width, 1))
        y = self.add(Conv(window=Window((1, 1))), [image, kernel, bias], out)
        return self.reshaped(self.sliced(self.reshaped(y, self.shape(x)), [range(count)]), shape)

    def clamped(self, x: int, low: int, high: int) -> int:
        """`x` with its codes kept within [low, high]."""
        least, most = self.code_range(x)
        if low <= least and most <= high:
            return x
        if self.dtype(x) == UINT8 and not self.is_legacy([x]):
            return self.converted(self.clamped(self.converted(x, INT8), low - 128, high - 128), UINT8)
        qparams, y = self.qparams(x), x
        has_relu = qparams.dtype.itemsize == 1 or (qparams.dtype == INT16 and not qparams.zero_point)
        # Vela fuses these into the operator before. Micro lacks the last two, but they always run on the NPU.
        builtins: dict[str, Operator] = {"relu": Relu(), "relu6": Relu6()}
        if self.runtime.unit_clamps and self.shape(x):
            builtins |= {"relu_n1_to_1": Clip(-1.0, 1.0), "relu_0_to_1": Clip(0.0, 1.0)}
        if has_relu and (name := next((n for n in builtins if self.bounds(qparams, n) == (low, high)), None)):
            y = self.add(builtins[name], [y])
        else:
            if low > least:
                y = self.broadcast(comparison(Maximum, qparams.dtype), [y, self.constant("low", low, qparams)], qparams)
            if high < most:
                y = self.broadcast(
                    comparison(Minimum, qparams.dtype), [y, self.constant("high", high, qparams)], qparams
                )
        self.limits[y] = min(max(low, least), high), max(min(high, most), low)
        return y

    def in_one_type(self, inputs: Sequence[int], out: QParams, build: Callable[[list[int], QParams], int]) -> int:
        """`build` on operands and a result of one type, as TFLite's arithmetic wants, then converted to `out`."""
        if self.is_legacy(inputs, out):
            return build(list(inputs), out)
        widths = {out.dtype.itemsize, *(self.dtype(x).itemsize for x in inputs)}
        if 4 in widths:
            raise Inexpressible(
                "TFLite has this operator for int8 and int16 codes, not for int32 results or raw accumulators. "
                "Give it an int8 or int16 `out`."
            )
        dtype = INT16 if 2 in widths else INT8
        inputs = [self.converted(x, dtype) for x in inputs]
        self.require_symmetric(out, *map(self.qparams, inputs))
        return self.requantized(build(inputs, as_type(out, dtype)), out)

    def reshaped(self, x: int, shape: Sequence[int]) -> int:
        if (source := self.builder.producers.get(x)) and isinstance(source.op, Reshape):
            x = source.inputs[0]
        if self.shape(x) == tuple(shape):
            return x
        if (codes := self.data(x)) is not None and getattr(self.qparams(x), "axis", None) is None:
            return self.constant("reshaped", codes.reshape(shape), self.qparams(x))
        return self.add(Reshape.to(shape), [x])

    def broadcast(self, op: Operator, operands: Sequence[int], out: QParams, inner: int = 0) -> int:
        """`op` within the four axes that every build takes. The last `inner` axes are not broadcast."""
        rank = max(len(self.shape(x)) for x in operands)
        if rank <= 4:
            return self._compared(op, operands, out) if isinstance(op, Maximum) else self.add(op, operands, out)
        shapes, cut = [(1,) * (rank - len(self.shape(x))) + self.shape(x) for x in operands], rank - inner
        outer = np.broadcast_shapes(*(shape[:cut] for shape in shapes))
        runs = merged_axes([[size == 1 for size in sizes] for sizes in zip(*shapes)], outer) or [[0]]
        operands = [
            self.reshaped(x, [*(math.prod(shape[axis] for axis in run) for run in runs), *shape[cut:]])
            for x, shape in zip(operands, shapes)
        ]
        if len(runs) + inner <= 4:
            y = self.add(op, operands, out)
        elif (size := max(self.shape(x)[0] for x in operands)) <= MAX_UNROLLED:
            examples = ([self.example(x, min(at, self.shape(x)[0] - 1)) for x in operands] for at in range(size))
            y = self.stacked([self.broadcast(op, example, out, inner) for example in examples])
        else:
            raise Inexpressible(f"TFLite broadcasts over 4 axes, and shapes {shapes} need more. Transpose them.")
        return self.reshaped(y, (*outer, *self.shape(y)[len(runs) :]))

    def _compared(self, op: Maximum, operands: Sequence[int], out: QParams) -> int:
        """CMSIS-NN skips every other value of an operand that has one for each row, unless the rows are one pixel."""
        shapes = [(1,) * (4 - len(self.shape(x))) + self.shape(x) for x in operands]
        result = np.broadcast_shapes(*map(self.shape, operands))
        by_row = any(height > 1 and width == channels == 1 for _, height, width, channels in shapes)
        if out.dtype != INT8 or not by_row or result[-2] == 1:
            return self.add(op, operands, out)
        rows = [self.reshaped(x, (*shape[:2], 1, shape[2] * shape[3])) for x, shape in zip(operands, shapes)]
        return self.reshaped(self.add(op, rows, out), result)

    def example(self, x: int, at: int) -> int:
        """x[at]."""
        rest = self.shape(x)[1:]
        return self.reshaped(self.sliced(x, [range(at, at + 1), *[None] * len(rest)]), rest)

    def stacked(self, parts: Sequence[int]) -> int:
        return self.joined([self.reshaped(x, (1, *self.shape(x))) for x in parts], 0)

    def transposed(self, x: int, axes: Sequence[int]) -> int:
        shape = self.shape(x)
        result = [shape[axis] for axis in axes]
        moved = [axis for axis in axes if shape[axis] > 1]
        if moved == sorted(moved):
            return self.reshaped(x, result)
        self.require(x, INT8, UINT8, INT16)
        if len(shape) <= 4:
            return self.add(Transpose(tuple(axes)), [x])
        # Axes that stay neighbours travel as one.
        runs: list[list[int]] = []
        for axis in moved:
            if runs and runs[-1][-1] < axis and math.prod(shape[runs[-1][-1] + 1 : axis]) == 1:
                runs[-1].append(axis)
            else:
                runs.append([axis])
        order = sorted(runs)
        x = self.reshaped(x, [math.prod(shape[axis] for axis in run) for run in order])
        axes = [*map(order.index, runs)]
        if len(axes) > 4:  # CMSIS-NN takes four, so the first axis that is out of place moves on its own
            at = next(at for at, axis in enumerate(axes) if axis != at)
            first = [*range(at), axes[at], *(axis for axis in range(at, len(axes)) if axis != axes[at])]
            x, axes = self.transposed(x, first), [*map(first.index, axes)]
        return self.reshaped(self.transposed(x, axes), result)

    def along(self, x: int, axis: int, build: Callable[[int], int]) -> int:
        """`build` on `x` seen as (1, before, axis, after), for kernels that take no more than four axes."""
        shape = self.shape(x)
        before, after = shape[:axis], shape[axis + 1 :]
        y = build(self.reshaped(x, (1, math.prod(before), shape[axis], math.prod(after))))
        return self.reshaped(y, (*before, self.shape(y)[2], *after))

    def sliced(self, x: int, ranges: Sequence[range | None]) -> int:
        ranges = [None if kept == range(size) else kept for kept, size in zip(ranges, self.shape(x))]
        if any(ranges) and (codes := self.data(x)) is not None and getattr(self.qparams(x), "axis", None) is None:
            return self.constant(
                "sliced",
                np.asarray(codes)[np.ix_(*(r or range(n) for r, n in zip(ranges, codes.shape)))],
                self.qparams(x),
            )
        if len(ranges) <= 4 and any(ranges):
            return self.add(StridedSlice(tuple(ranges)), [x])
        for axis, kept in enumerate(ranges):
            if kept is not None:
                x = self.along(x, axis, lambda y, kept=kept: self.sliced(y, (None, None, kept, None)))  # type: ignore[misc]
        return x

    def padded(self, x: int, widths: Sequence[Pair], value: float = 0.0) -> int:
        """Negative widths crop."""
        ends = zip(widths, self.shape(x))
        kept = [range(max(-before, 0), size - max(-after, 0)) for (before, after), size in ends]
        if not all(kept):
            raise Inexpressible("its result lies wholly in the padding. Use less padding.")
        x = self.sliced(x, kept)
        widths = [(max(before, 0), max(after, 0)) for before, after in widths]
        if len(widths) <= 4 and any(map(any, widths)):
            return self.add(Pad(tuple(widths), value), [x])
        for axis, sides in enumerate(widths):
            if any(sides):
                inner = ((0, 0), (0, 0), sides, (0, 0))
                x = self.along(x, axis, lambda y, inner=inner: self.padded(y, inner, value))  # type: ignore[misc]
        return x

    def joined(self, parts: Sequence[int], axis: int) -> int:
        """Joins tensors that have the same parameters."""
        while len(parts) > 1:
            if self.qparams(parts[0]) is not None:
                self.require_symmetric(self.qparams(parts[0]))

            groups = [parts[at : at + MAX_JOINED] for at in range(0, len(parts), MAX_JOINED)]
            parts = [self.add(Concatenate(axis), group) if len(group) > 1 else group[0] for group in groups]
        return parts[0]


def merged_axes(kinds: Sequence[Any], shape: Shape) -> list[list[int]]:
    """The axes longer than 1, grouped into runs of one kind."""
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    return [list(run) for _, run in itertools.groupby(axes, kinds.__getitem__)]


def with_fusable(op: Any) -> Any:
    return dataclasses.replace(op, activation=fusable(op.activation))
