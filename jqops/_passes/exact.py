"""The small exact steps from which stand-ins are built, whatever the file format."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._arrays.qarray import QArray, assemble
from .._arrays.qparams import QParams
from .._arrays.window import Pair
from .._core.operator import Codes, Context, Operator, Shape
from .._ir.ir import Builder
from .._ops.elementwise import Maximum, Minimum
from .._ops.joining import Concatenate, Pad
from .._ops.quantization import Requantize
from .._ops.shape import Movement, Reshape, Transpose
from .._ops.slicing import StridedSlice
from .._targets import Target

INT8, UINT8, INT16, INT32 = map(np.dtype, ("int8", "uint8", "int16", "int32"))
MAX_UNROLLED = 256


class Inexpressible(ValueError):
    """No operators of the format compute this node exactly."""


@dataclasses.dataclass(frozen=True)
class WideMaximum(Maximum):
    """It compares int32 codes too, which clamps need."""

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


def as_type(qparams: QParams, dtype: np.dtype) -> QParams:
    """Parameters of another type at the same scale, which give the same real values where both reach."""
    if dtype == qparams.dtype:
        return qparams
    if dtype.itemsize > qparams.dtype.itemsize:
        return QParams(qparams.scale, 0, dtype, qparams.axis)
    shift = 128 if dtype == UINT8 else -128
    return QParams(qparams.scale, qparams.zero_point + shift, dtype, qparams.axis)


class View:
    """A graph that is being built. Tensors are indices into `builder`."""

    def __init__(self, target: Target) -> None:
        self.builder, self.target = Builder(), target
        # What new tensors are named after.
        self.name = ""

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


class Exact(View):
    """Every method gives a tensor, by nodes that lose no code. A format's subclass keeps to the forms that it has."""

    # The most axes that its kernels take, and the most operands of a concatenation.
    most_axes = most_joined = 2**16

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        # For each new tensor, the name of the node that it helps to stand for.
        self.origins: dict[int, str] = {}
        # The lowest and the highest code, where they are known to be closer than the type's.
        self.limits: dict[int, Pair] = {}
        self._converted: dict[tuple[int, np.dtype], int] = {}

    def code_range(self, x: int) -> Pair:
        if (codes := self.data(x)) is not None and codes.size:
            return int(codes.min()), int(codes.max())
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
        return self.builder.constant(f"{self.name}/{role}", data if qparams is None else assemble(data, qparams))

    def add(self, op: Operator, inputs: Sequence[int], out: QParams | None = None) -> int:
        y = self.builder.node(f"{self.name}/{op.name}", op, inputs, out, self.target)
        self.origins[y] = self.name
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

    def signed(self, x: int) -> int:
        """`x` in a type that the format's kernels take."""
        return x

    def clamped(self, x: int, low: int, high: int) -> int:
        """`x` with its codes kept within [low, high]."""
        least, most = self.code_range(x)
        if low > least or high < most:
            x = self._clamp(x, low, high)
            self.limits[x] = min(max(low, least), high), max(min(high, most), low)
        return x

    def _clamp(self, x: int, low: int, high: int) -> int:
        (least, most), own = self.code_range(x), self.qparams(x)
        if low > least:
            x = self.broadcast(comparison(Maximum, own.dtype), [x, self.constant("low", low, own)], own)
        if high < most:
            x = self.broadcast(comparison(Minimum, own.dtype), [x, self.constant("high", high, own)], own)
        return x

    def reshaped(self, x: int, shape: Sequence[int]) -> int:
        if (source := self.builder.producers.get(x)) and isinstance(source.op, Reshape):
            x = source.inputs[0]
        if self.shape(x) == tuple(shape):
            return x
        if (codes := self.data(x)) is not None and getattr(self.qparams(x), "axis", None) is None:
            return self.constant("reshaped", codes.reshape(shape), self.qparams(x))
        return self.add(Reshape.to(shape), [x])

    def broadcast(self, op: Operator, operands: Sequence[int], out: QParams, inner: int = 0) -> int:
        """`op` within the axes that kernels take. The last `inner` axes are not broadcast."""
        rank = max(len(self.shape(x)) for x in operands)
        if rank <= self.most_axes:
            return self.add(op, operands, out)
        shapes, cut = [(1,) * (rank - len(self.shape(x))) + self.shape(x) for x in operands], rank - inner
        outer = np.broadcast_shapes(*(shape[:cut] for shape in shapes))
        runs = merged_axes([[size == 1 for size in sizes] for sizes in zip(*shapes)], outer) or [[0]]
        operands = [
            self.reshaped(x, [*(math.prod(shape[axis] for axis in run) for run in runs), *shape[cut:]])
            for x, shape in zip(operands, shapes)
        ]
        if len(runs) + inner <= self.most_axes:
            y = self.add(op, operands, out)
        elif (size := max(self.shape(x)[0] for x in operands)) <= MAX_UNROLLED:
            examples = ([self.example(x, min(at, self.shape(x)[0] - 1)) for x in operands] for at in range(size))
            y = self.stacked([self.broadcast(op, example, out, inner) for example in examples])
        else:
            raise Inexpressible(
                f"kernels broadcast over {self.most_axes} axes, and {shapes} need more. Transpose them."
            )
        return self.reshaped(y, (*outer, *self.shape(y)[len(runs) :]))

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
        if len(shape) <= self.most_axes:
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
        if len(axes) > self.most_axes:  # the first axis that is out of place moves on its own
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
            part = codes[np.ix_(*(r or range(n) for r, n in zip(ranges, codes.shape)))]
            return self.constant("sliced", part, self.qparams(x))
        if len(ranges) <= self.most_axes and any(ranges):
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
        if len(widths) <= self.most_axes and any(map(any, widths)):
            return self.add(Pad(tuple(widths), value), [x])
        for axis, sides in enumerate(widths):
            if any(sides):
                inner = ((0, 0), (0, 0), sides, (0, 0))
                x = self.along(x, axis, lambda y, inner=inner: self.padded(y, inner, value))  # type: ignore[misc]
        return x

    def joined(self, parts: Sequence[int], axis: int) -> int:
        """Joins tensors that have the same parameters."""
        while len(parts) > 1:
            groups = [parts[at : at + self.most_joined] for at in range(0, len(parts), self.most_joined)]
            parts = [self.add(Concatenate(axis), group) if len(group) > 1 else group[0] for group in groups]
        return parts[0]


def merged_axes(kinds: Sequence[Any], shape: Shape) -> list[list[int]]:
    """The axes longer than 1, grouped into runs of one kind."""
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    return [list(run) for _, run in itertools.groupby(axes, kinds.__getitem__)]
