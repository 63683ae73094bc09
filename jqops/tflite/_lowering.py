"""The graph that lowering builds, and the small exact steps that its rules share."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._arithmetic.floats import INT32_MAX
from .._graph.ir import Builder
from .._kernels.window import Pair
from .._ops.activations import Clip, Relu, Relu6
from .._ops.elementwise import Maximum, Minimum
from .._ops.joining import Concatenate, Pad
from .._ops.operator import Codes, Context, Operator, Shape
from .._ops.quantization import Requantize
from .._ops.shape import Movement, Reshape, Transpose
from .._ops.slicing import StridedSlice
from .._qarray import QArray, assemble
from .._qparams import QParams
from .._targets import Target
from ._model import ACTIVATIONS

INT8, UINT8, INT16, INT32 = map(np.dtype, ("int8", "uint8", "int16", "int32"))
MAX_RANK = 6
MAX_JOINED = 10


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


def check_no_wrap(bound: Any, ratio: Any) -> None:
    """Refuses unless values up to `bound` survive TFLite's left shift, which does not saturate."""
    shift = np.maximum(np.frexp(np.asarray(ratio, np.float64) * (1 + 2.0**-22))[1], 0)
    if np.any(wraps := (np.ldexp(np.maximum(bound, 1.0), shift) > INT32_MAX - 2**16) & (shift > 0)):
        worst = np.broadcast_to(ratio, wraps.shape).ravel()[np.argmax(wraps)]
        raise Inexpressible(
            f"its scale ratio of {worst:.4g} could wrap around (overflow) in TFLite's 32-bit rescale. Give the "
            "result a larger scale."
        )


class Lowering:
    """Tensors are indices into `builder`. Every method gives one, and adds only nodes that TFLite has."""

    def __init__(self, target: Target) -> None:
        self.builder, self.target = Builder(), target
        # The node being lowered.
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
        if op.activation:
            self.limits[y] = self.bounds(self.qparams(y), op.activation)
        elif isinstance(op, Movement) and not isinstance(op, Pad) and op.gives == "codes" and inputs[0] in self.limits:
            self.limits[y] = self.limits[inputs[0]]
        return y

    def require(self, x: int, *dtypes: np.dtype) -> None:
        if self.dtype(x) not in dtypes:
            raise Inexpressible(
                f"TFLite has this operator for {' and '.join(map(str, dtypes))}, not for {self.dtype(x)}. "
                "Convert the operand with jq.requantize."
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
        return self.target.name == "litert" and all(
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
                low, high = self.code_range(x)
                self.limits[y] = low + shift, high + shift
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
        check_no_wrap(self.reach(x), ratio)
        # LiteRT reaches int32 only from int16, and takes no zero points from int16 to int16.
        if self.target.name == "litert":
            if (self.dtype(x), out.dtype) == (INT8, INT32):
                x = self.converted(x, INT16)
            elif self.dtype(x) == out.dtype == INT16 and (zero_point or out.zero_point):
                x = self.converted(x, INT32)
        return self.add(Requantize(), [x], out)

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
        if self.target.name == "ethos_u" and self.shape(x):
            builtins |= {"relu_n1_to_1": Clip(-1.0, 1.0), "relu_0_to_1": Clip(0.0, 1.0)}
        if has_relu and (name := next((n for n in builtins if self.bounds(qparams, n) == (low, high)), None)):
            y = self.add(builtins[name], [y])
        else:
            if low > least:
                y = self.add(comparison(Maximum, qparams.dtype), [y, self.constant("low", low, qparams)], qparams)
            if high < most:
                y = self.add(comparison(Minimum, qparams.dtype), [y, self.constant("high", high, qparams)], qparams)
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
        if len(runs) > 5:
            raise Inexpressible(f"TFLite transposes at most 5 axes, and it moves {len(runs)}. Use two transposes.")
        order = sorted(runs)
        x = self.reshaped(x, [math.prod(shape[axis] for axis in run) for run in order])
        return self.reshaped(self.add(Transpose(tuple(map(order.index, runs))), [x]), result)

    def along(self, x: int, axis: int, build: Callable[[int], int]) -> int:
        """`build` on `x` seen as (1, before, axis, after), for kernels that take no more than four axes."""
        shape = self.shape(x)
        before, after = shape[:axis], shape[axis + 1 :]
        y = build(self.reshaped(x, (1, math.prod(before), shape[axis], math.prod(after))))
        return self.reshaped(y, (*before, self.shape(y)[2], *after))

    def sliced(self, x: int, ranges: Sequence[range | None]) -> int:
        ranges = [None if kept == range(size) else kept for kept, size in zip(ranges, self.shape(x))]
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
