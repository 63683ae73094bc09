"""Readers for the builtins that compute. Each gives the tensor of its result."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._kernels.window import Window, pair
from .._ops.bias import WIDE_BIAS_LIMIT, accumulator_qparams, integer_bias
from .._ops.conv import Conv, ConvTranspose
from .._ops.elementwise import Add, Binary, Maximum, Minimum, Multiply, Subtract
from .._ops.linear import Linear
from .._ops.matmul import BatchMatmul, Dense
from .._ops.operator import normalize_axes
from .._ops.pool import AvgPool, MaxPool, Pool
from .._ops.quantization import Dequantize, Quantize, Requantize
from .._ops.reduce import Argmax, Mean, ReduceMax, ReduceMin, Reduction, Sum
from .._ops.shape import Transpose
from .._ops.slicing import StridedSlice
from .._qparams import QParams
from ._lower_linear import transposed_window
from ._lowering import comparison
from ._model import SCHEMA_INT32
from ._reading import Reading, kernel_qparams
from ._unpack import check_size


def _kernel(reading: Reading, axes: tuple[int, ...], flipped: bool = False) -> int:
    """The second operand, with its axes in our order."""
    tensor, data = reading.declared(1), reading.known(1)
    if len(tensor.shape) != len(axes) or min(tensor.shape) < 1:
        raise ValueError(
            f"the weights {tensor.name!r} have shape {tensor.shape}. Expected {len(axes)} axes, none empty."
        )
    # Of the signed kernels, only the per-tensor FULLY_CONNECTED looks at the zero point.
    heeded = tensor.dtype == "uint8" or (len(axes) == 2 and tensor.scale is not None and tensor.scale.size == 1)
    qparams = kernel_qparams(tensor, tensor.shape[axes[-1]], heeded)
    if data is not None:
        data = data.transpose(axes)
        return reading.constant(tensor.name, data[::-1, ::-1] if flipped else data, qparams)
    if qparams.axis is not None:
        raise ValueError(f"the weights {tensor.name!r} are per-channel and not constant, which is not supported.")
    kernel = reading.add(Transpose(axes), [reading.reinterpreted(reading.quantized(1), qparams)])
    if flipped:
        kernel = reading.add(StridedSlice.of(reading.shape(kernel), [slice(None, None, -1)] * 2), [kernel])
    return kernel


def _linear(reading: Reading, op: Linear, x: int, kernel: int, bias_position: int) -> int:
    out, sixteen = reading.out(), reading.qparams(x).dtype == np.int16
    bias = reading.declared(bias_position) if reading.has(bias_position) else None
    heeds_option = reading.target.name == "litert" or not isinstance(op, ConvTranspose)
    narrow = bias.dtype == "int32" if bias else heeds_option and reading.option("quantizedBiasType") == SCHEMA_INT32
    op = dataclasses.replace(op, activation=reading.activation(), accumulator_bits=64 if sixteen and not narrow else 32)
    if sixteen and isinstance(op, Conv):
        # These kernels take every zero point for 0.
        x, out = reading.reinterpreted(x, reading.qparams(x).replace(zero_point=0)), out.replace(zero_point=0)
        if op.activation and out != reading.out():
            raise ValueError(f"its int16 result has {reading.out()} and an activation. Expected zero point 0.")
    inputs = [x, kernel]
    if bias:
        # The kernels never read the bias's own scales, and converters have filled them in many ways.
        qparams, codes = accumulator_qparams(reading.qparams(x), reading.qparams(kernel)), reading.known(bias_position)
        types, channels = ("int16", "int32", "int64") if sixteen else ("int32",), reading.shape(kernel)[-1]
        if bias.dtype not in types or math.prod(bias.shape) != channels:
            raise ValueError(
                f"the bias {bias.name!r} is {bias.dtype} of shape {bias.shape}. Expected {channels} values of "
                f"{' or '.join(types)}."
            )
        if codes is None:
            if bias.dtype != "int32" or qparams.axis is not None:
                raise ValueError(f"the bias {bias.name!r} is not constant, which needs int32 and per-tensor weights.")
            inputs.append(
                reading.reshaped(reading.reinterpreted(reading.quantized(bias_position), qparams), [channels])
            )
        else:
            if (largest := np.abs(codes.astype(np.float64)).max()) > WIDE_BIAS_LIMIT:
                raise ValueError(f"the bias {bias.name!r} reaches {largest:.3g}, past the limit of 2^46.")
            halves = integer_bias(codes.ravel(), qparams, wide=largest >= 2**31 and sixteen)
            inputs += [reading.constant(bias.name, half.codes, half.qparams) for half in halves]
    return reading.reinterpreted(reading.add(op, inputs, out), reading.out())


def _window(reading: Reading, x: int, size: Any, dilation: Any) -> Window:
    batch, *extent, channels = reading.shape(x)
    strides = reading.option("strideH"), reading.option("strideW")
    window = Window.resolve(reading.operator.code, extent, size, strides, dilation, reading.padding())
    check_size("its padded input", (batch, *(n + sum(pads) for n, pads in zip(extent, window.padding)), channels))
    return window


def _convolution(reading: Reading, depthwise: bool) -> int:
    x, kernel = reading.quantized(0, rank=4), _kernel(reading, (1, 2, 0, 3) if depthwise else (1, 2, 3, 0))
    *size, depth, _ = reading.shape(kernel)
    window = _window(reading, x, size, (reading.option("dilationHFactor", 1), reading.option("dilationWFactor", 1)))
    return _linear(reading, Conv(window=window, groups=max(reading.shape(x)[3] // depth, 1)), x, kernel, 2)


def _transposed_convolution(reading: Reading) -> int:
    x, kernel = reading.quantized(2, rank=4), _kernel(reading, (1, 2, 3, 0), flipped=True)
    # Micro goes by the declared shape, and never reads the shape operand.
    result = reading.result.shape
    if len(result) != 4 or (reading.known(0) is not None and min(result) < 1):
        result = tuple(reading.integers(0))
    if len(result) != 4 or min(result) < 1:
        raise ValueError(f"its result has shape {result}. Expected 4 axes, none empty.")
    batch, *extent, channels = reading.shape(x)
    strides = pair("TRANSPOSE_CONV", "strides", (reading.option("strideH"), reading.option("strideW")))
    size: Any = reading.shape(kernel)[:2]
    check_size("its spread input", (batch, *(max(n * s, r) for n, s, r in zip(extent, strides, result[1:3])), channels))
    window = transposed_window(size, strides, reading.padding(), extent, result[1:3])
    # Where the result is smaller than what the input touches, compute it all and crop.
    (top, bottom), (left, right) = window.padding
    whole = Window(size, padding=((max(top, 0), max(bottom, 0)), (max(left, 0), max(right, 0))))
    y = _linear(reading, ConvTranspose(window=whole, upsampling=strides), x, kernel, 3)
    if whole == window:
        return y
    crops = [slice(max(-before, 0), max(-before, 0) + n) for before, n in zip((top, left), result[1:3])]
    return reading.add(StridedSlice.of(reading.shape(y), [slice(None), *crops]), [y])


def _fully_connected(reading: Reading) -> int:
    if reading.option("weightsFormat"):
        raise ValueError("its weights are shuffled, which is not supported. Export them in the default format.")
    x, kernel = reading.quantized(0), _kernel(reading, (1, 0))
    shape, features = reading.shape(x), reading.shape(kernel)[0]
    if math.prod(shape) % features:
        raise ValueError(f"an input of shape {shape} does not divide into rows of {features} features.")
    if shape[-1:] != (features,):
        x = reading.reshaped(x, (math.prod(shape) // features, features))
    return _linear(reading, Dense(), x, kernel, 2)


def _batch_matmul(reading: Reading) -> int:
    a, b = reading.quantized(0), reading.quantized(1)
    bits = 64 if reading.qparams(a).dtype == np.int16 else 32
    op = BatchMatmul(
        transpose_a=bool(reading.option("adjX")), transpose_b=bool(reading.option("adjY")), accumulator_bits=bits
    )
    return reading.add(op, [a, b], reading.out())


def _binary(reading: Reading, kind: type[Binary]) -> int:
    operands, out = [reading.quantized(0), reading.quantized(1)], reading.out()
    if reading.target.name == "litert" and out.dtype == np.int16 and reading.option("potScaleInt16"):
        scales = [out.scale, *(reading.qparams(x).scale for x in operands)]
        if np.all(np.abs(np.log2(scales) - np.round(np.log2(scales))) < 1e-3):
            raise ValueError("LiteRT's kernel for int16 with power-of-two scales is not modelled. Use 'tflite_micro'.")
    return reading.add(kind(reading.activation()), operands, out)


def _extreme(reading: Reading, kind: type[Maximum]) -> int:
    reading.quantized(0), reading.quantized(1)
    out = reading.out()
    return reading.add(comparison(kind, out.dtype), [reading.copied(0), reading.copied(1)], out)


def _squared_difference(reading: Reading) -> int:
    """Its steps, one for one: 7 more fraction bits, a common scale, the difference, and its square."""
    operands = [reading.quantized(0), reading.quantized(1)]
    if any(reading.qparams(x).dtype != np.int8 for x in operands):
        raise ValueError("it is supported only for int8.")
    common = QParams(max(reading.qparams(x).scale for x in operands) / np.float32(64), 0, np.int16)
    fine = [
        reading.add(Requantize(), [x], QParams(reading.qparams(x).scale / np.float32(128), 0, np.int16))
        for x in operands
    ]
    difference = reading.add(Subtract(), [reading.add(Requantize(), [x], common) for x in fine], common)
    return reading.add(Multiply(), [difference, difference], reading.out())


def _pool(reading: Reading, kind: type[Pool]) -> int:
    x = reading.reinterpreted(reading.quantized(0, rank=4), reading.out())
    size: Any = reading.option("filterHeight"), reading.option("filterWidth")
    if reading.padding() == "SAME":
        # From every position, a window this long already covers the whole input.
        size = tuple(min(taps, 2 * length + 1) for taps, length in zip(size, reading.shape(x)[1:3]))
    window = _window(reading, x, size, 1)
    for count, taps in zip(window.output(reading.shape(x)[1:3]), size):
        check_size("its set of windows", (count, taps, 16))
    return reading.add(kind(window, reading.activation()), [x])


def _axes(reading: Reading, x: int) -> tuple[int, ...]:
    rank = len(reading.shape(x))
    return tuple(sorted({normalize_axes("axes", axis, rank)[0] for axis in set(reading.integers(1))}))


def _reduction(reading: Reading, kind: type[Reduction]) -> int:
    x = reading.quantized(0)
    op = kind(_axes(reading, x), bool(reading.option("keepDims")))
    return reading.add(op, [x], reading.out()) if isinstance(op, Sum) else reading.add(op, [reading.copied(0)])


def _argmax(reading: Reading) -> int:
    x = reading.quantized(0)
    return reading.add(Argmax(normalize_axes("axis", reading.integer(1), len(reading.shape(x)))), [x])


def _quantize(reading: Reading) -> int:
    if reading.declared(0).dtype == "float32":
        return reading.add(Quantize(), [reading.operand(0)], reading.out())
    return reading.add(Requantize(), [reading.quantized(0)], reading.out())


def _dequantize(reading: Reading) -> int:
    return reading.add(Dequantize(), [reading.quantized(0)])


READERS: dict[str, Callable[[Reading], Any]] = {
    "ADD": functools.partial(_binary, kind=Add),
    "ARG_MAX": _argmax,
    "AVERAGE_POOL_2D": functools.partial(_pool, kind=AvgPool),
    "BATCH_MATMUL": _batch_matmul,
    "CONV_2D": functools.partial(_convolution, depthwise=False),
    "DEPTHWISE_CONV_2D": functools.partial(_convolution, depthwise=True),
    "DEQUANTIZE": _dequantize,
    "FULLY_CONNECTED": _fully_connected,
    "MAXIMUM": functools.partial(_extreme, kind=Maximum),
    "MAX_POOL_2D": functools.partial(_pool, kind=MaxPool),
    "MEAN": functools.partial(_reduction, kind=Mean),
    "MINIMUM": functools.partial(_extreme, kind=Minimum),
    "MUL": functools.partial(_binary, kind=Multiply),
    "QUANTIZE": _quantize,
    "REDUCE_MAX": functools.partial(_reduction, kind=ReduceMax),
    "REDUCE_MIN": functools.partial(_reduction, kind=ReduceMin),
    "SQUARED_DIFFERENCE": _squared_difference,
    "SUB": functools.partial(_binary, kind=Subtract),
    "SUM": functools.partial(_reduction, kind=Sum),
    "TRANSPOSE_CONV": _transposed_convolution,
}
