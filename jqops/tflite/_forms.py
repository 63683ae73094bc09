"""What TFLite's kernels ask of the steps that all stand-ins share."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from .._arithmetic.fixed_point import Rounding
from .._arithmetic.floats import INT32_MAX
from .._arrays.qparams import QParams
from .._arrays.window import Window
from .._core.operator import Operator
from .._ops.activations import Clip, Relu, Relu6
from .._ops.conv import Conv
from .._ops.elementwise import Add, Maximum
from .._ops.joining import Concatenate
from .._ops.quantization import Requantize
from .._ops.reinterpret import Reinterpret
from .._ops.shape import Transpose
from .._passes.exact import INT8, INT16, INT32, UINT8, Exact, Inexpressible, as_type
from .._targets import Target
from ._runtimes import runtime_of
from .model import ACTIVATIONS

MAX_RANK = 6


def fusable(activation: str | None) -> str | None:
    """As much of an activation as TFLite can fuse. The clamp after each node does the rest."""
    return activation if activation in ACTIVATIONS else "relu"


class Forms(Exact):
    """It adds only nodes that TFLite has, in forms that every build computes alike."""

    most_axes, most_joined = 4, 10

    def __init__(self, target: Target, packed: Container[str]) -> None:
        super().__init__(target)
        self.runtime = runtime_of(target)
        # The names of the nodes whose kernels are to be stored in 4 bits.
        self.packed = packed

    def add(self, op: Operator, inputs: Sequence[int], out: QParams | None = None) -> int:
        if isinstance(op, Transpose):
            self.require(inputs[0], INT8, UINT8, INT16)
        elif isinstance(op, Concatenate) and self.qparams(inputs[0]) is not None:
            self.require_symmetric(self.qparams(inputs[0]))
        y = super().add(op, inputs, out)
        if len(self.shape(y)) > MAX_RANK:
            raise Inexpressible(f"it needs shape {self.shape(y)}, and TFLite stops at {MAX_RANK} axes. Merge some.")
        return y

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

    def shifted(self, x: int) -> int:
        """`x`, as int8 if it is uint8."""
        if self.dtype(x) == UINT8 and self.qparams(x) is None:
            raise Inexpressible("TFLite Micro cannot move plain uint8 data. Quantize it, or cast it to int32.")
        return self.converted(x, INT8) if self.dtype(x) == UINT8 else x

    def signed(self, x: int) -> int:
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

    def _clamp(self, x: int, low: int, high: int) -> int:
        if self.dtype(x) == UINT8 and not self.is_legacy([x]):
            return self.converted(self.clamped(self.converted(x, INT8), low - 128, high - 128), UINT8)
        qparams = self.qparams(x)
        has_relu = qparams.dtype.itemsize == 1 or (qparams.dtype == INT16 and not qparams.zero_point)
        # Vela fuses these into the operator before. Micro lacks the last two, but they always run on the NPU.
        builtins: dict[str, Operator] = {"relu": Relu(), "relu6": Relu6()}
        if self.runtime.unit_clamps and self.shape(x):
            builtins |= {"relu_n1_to_1": Clip(-1.0, 1.0), "relu_0_to_1": Clip(0.0, 1.0)}
        if has_relu and (name := next((n for n in builtins if self.bounds(qparams, n) == (low, high)), None)):
            return self.add(builtins[name], [x])
        return super()._clamp(x, low, high)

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

    def broadcast(self, op: Operator, operands: Sequence[int], out: QParams, inner: int = 0) -> int:
        """CMSIS-NN skips every other value of an operand that has one for each row, unless the rows are one pixel."""
        shapes = [(1,) * (4 - len(self.shape(x))) + self.shape(x) for x in operands]
        if not isinstance(op, Maximum) or out.dtype != INT8 or max(map(len, shapes)) > 4:
            return super().broadcast(op, operands, out, inner)
        result = np.broadcast_shapes(*map(self.shape, operands))
        by_row = any(height > 1 and width == channels == 1 for _, height, width, channels in shapes)
        if not by_row or result[-2] == 1:
            return self.add(op, operands, out)
        rows = [self.reshaped(x, (*shape[:2], 1, shape[2] * shape[3])) for x, shape in zip(operands, shapes)]
        return self.reshaped(self.add(op, rows, out), result)


def with_fusable(op: Any) -> Any:
    return dataclasses.replace(op, activation=fusable(op.activation))
