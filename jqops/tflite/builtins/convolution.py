"""CONV_2D and DEPTHWISE_CONV_2D."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._arithmetic.floats import INT32_MAX
from ..._arrays.qparams import QParams
from ..._arrays.window import Pair, Window
from ..._ops.conv import Conv
from ..._passes.exact import INT8, INT16, UINT8, Inexpressible
from .._forms import Forms
from .._reader import Reader
from .._writer import Builtin, Writer, fused
from .family import Family
from .weights import (
    bias_type,
    largest_sums,
    output_channels,
    read_kernel,
    read_linear,
    reshaped_kernel,
    rewrite_linear,
    with_codes,
    write_bias,
    write_kernel,
)
from .windows import LONGEST_AXIS, named_padding, read_window, tiled, window_options

# Groups of fewer channels share a CONV_2D, since an operator takes more of the file than the zeros between them.
_LEAST_CHANNELS = 8
# Past this, Vela fails on a PAD that it can merge into the convolution.
_LONGEST_NPU_STRIDE = 3


def read_convolution(reader: Reader, depthwise: bool) -> int:
    x, kernel = reader.quantized(0, rank=4), read_kernel(reader, (1, 2, 0, 3) if depthwise else (1, 2, 3, 0))
    *size, depth, _ = reader.shape(kernel)
    window = read_window(reader, x, size, (reader.option("dilationHFactor", 1), reader.option("dilationWFactor", 1)))
    return read_linear(reader, Conv(window=window, groups=max(reader.shape(x)[3] // depth, 1)), x, kernel, 2)


def is_depthwise(op: Conv, channels: int, dtype: np.dtype) -> bool:
    """Micro's int16 depthwise kernel has no 32-bit accumulator."""
    return op.groups == channels and (dtype != INT16 or op.accumulator_bits == 64) and channels > 1


def convolved(forms: Forms, op: Conv, x: int, weights: Sequence[int], out: QParams) -> int:
    """A convolution in the forms that every build computes alike."""
    (_, height, width, channels), dtype = forms.shape(x), forms.dtype(x)
    dilation: Any = tuple(step if taps > 1 else 1 for step, taps in zip(op.window.dilation, op.window.size))
    window = dataclasses.replace(op.window, dilation=dilation)
    op, depthwise = dataclasses.replace(op, window=window), is_depthwise(op, channels, dtype)
    if dtype == INT8 and op.groups == 1 and _fails_on_helium(window, height, width, channels):
        return _upright(forms, op, x, weights, out)
    if min(map(min, window.padding)) < 0 or named_padding(window, (height, width)) is None:
        x, op = forms.padded(x, ((0, 0), *window.padding, (0, 0))), dataclasses.replace(op, window=window.unpadded())
    if max(size + sum(pads) for size, pads in zip((height, width), window.padding)) > LONGEST_AXIS:
        x, op = _padded_first(forms, op, x, (0, 0))
        return tiled(forms, op.window, x, lambda part: convolved(forms, op, part, weights, out))
    if op.groups > 1 and not depthwise:
        return _by_groups(forms, op, x, weights, out)
    result, (*taps, depth, outputs) = window.output((height, width)), forms.shape(weights[0])
    if (dtype == INT8 or depthwise) and (most := max(channels, outputs)) >= 2**16:
        raise Inexpressible(f"it has {most} channels, and CMSIS-NN and ESP-NN count only 65535. Split them.")
    if dtype == INT8 and window.dilation == (1, 1):
        x, op = _for_esp32_s3(forms, op, x, outputs, depthwise)
    # CMSIS-NN takes pixels in pairs, and sums one that is left over in 32 bits, with a 16-bit counter.
    wraps = op.accumulator_bits == 64 and largest_sums(forms, weights[0], 2**15).max() > INT32_MAX
    if not depthwise and math.prod(result) % 2 and (wraps or math.prod(taps) * depth >= 2**16):
        x, op = _padded_first(
            forms, op, x, (window.strides[0], 0) if result[0] >= result[1] else (0, window.strides[1])
        )
    return forms.sliced(forms.add(op, [x, *weights], out), (None, *map(range, result), None))


def _fails_on_helium(window: Window, height: int, width: int, channels: int) -> bool:
    """Its kernel for a single row is right only at stride 1, or if the windows cover the row exactly."""
    taps, stride = window.size[1], window.strides[1]
    one_row = height + sum(window.padding[0]) == window.size[0] == 1 and window.dilation[1] == 1
    covers = window.padding[1] == (0, 0) and (width - taps) % stride == 0
    return one_row and taps > 1 and stride > 1 and stride * channels % 4 == 0 and not covers


def _upright(forms: Forms, op: Conv, x: int, weights: Sequence[int], out: QParams) -> int:
    """A convolution along one row, as one along a column."""
    window, (kernel, *bias) = op.window, weights
    x = forms.transposed(forms.padded(x, ((0, 0), window.padding[0], (0, 0), (0, 0))), (0, 2, 1, 3))
    kernel = reshaped_kernel(forms, kernel, (*window.size[::-1], *forms.shape(kernel)[2:]))
    window = Window(window.size[::-1], (window.strides[1], 1), padding=(window.padding[1], (0, 0)))
    y = convolved(forms, dataclasses.replace(op, window=window), x, [kernel, *bias], out)
    return forms.transposed(y, (0, 2, 1, 3))


def _by_groups(forms: Forms, op: Conv, x: int, weights: Sequence[int], out: QParams) -> int:
    """CMSIS-NN ignores groups in int16, and ESP-NN in int8."""
    *_, depth, channels = forms.shape(weights[0])
    width, is_constant = channels // op.groups, forms.data(weights[0]) is not None
    together = max(_LEAST_CHANNELS // depth, 1) if is_constant and forms.dtype(x) != UINT8 else 1
    results = []
    for first in range(0, op.groups, together):
        last = min(first + together, op.groups)
        kernel, *bias = (output_channels(forms, each, range(first * width, last * width)) for each in weights)
        if (count := last - first) > 1:
            own = np.kron(np.eye(count, dtype=np.int8), np.ones((depth, width), np.int8))
            kernel = with_codes(forms, kernel, np.tile(forms.data(kernel), (1, 1, count, 1)) * own)
        part = forms.sliced(x, (None, None, None, range(first * depth, last * depth)))
        results.append(convolved(forms, dataclasses.replace(op, groups=1), part, [kernel, *bias], out))
    return forms.joined(results, 3)


def _for_esp32_s3(forms: Forms, op: Conv, x: int, outputs: int, depthwise: bool) -> tuple[int, Conv]:
    """Pads first wherever its kernels would pad wrongly, or past the end of their scratch memory."""
    window, (_, *extent, channels), more = op.window, forms.shape(x), (0, 0)
    before, after = zip(*_reached(window, extent, more))
    if not depthwise:
        unfolds = window.size[1] * channels < 16 <= window.area * channels
        fails = not unfolds and any(before) and any(a > b for a, b in zip(after, before))
    elif outputs != channels or channels % (16 if window.size == (3, 3) else 8):
        fails = False
    elif window.size == (3, 3):
        # Without leading padding it fills up the last stride, but past 40 KB keeps no room for that.
        filled = [count * stride + 2 for count, stride in zip(window.output(extent), window.strides)]
        if large := math.prod(filled) * channels > 40 * 1024:
            more = window.strides[0] - 1, window.strides[1] - 1
        fails = before[0] != before[1] or (large and not any(before) and filled != extent)
    else:
        in_rows = (math.prod(extent) + window.area) * channels > 24 * 1024
        fails = in_rows and after[0] > 0 and forms.qparams(x).zero_point != 0
    return _padded_first(forms, op, x, more) if fails else (x, op)


def _reached(window: Window, extent: Sequence[int], more: Pair) -> list[Pair]:
    """The padding that some window covers, or that lies within `more` rows and columns after the last."""
    axes = zip(window.padding, window.output(extent), window.strides, window.span, extent, more)
    return [
        (before, max((count - 1) * stride + span + extra - size - before, 0))
        for (before, _), count, stride, span, size, extra in axes
    ]


def _padded_first(forms: Forms, op: Conv, x: int, more: Pair) -> tuple[int, Conv]:
    """The input with its padding, and with `more` rows and columns after the last window."""
    window, (batch, height, width, channels) = op.window, forms.shape(x)
    rows, columns = _reached(window, (height, width), more)
    if max(window.strides) <= _LONGEST_NPU_STRIDE:
        x = forms.padded(x, ((0, 0), rows, columns, (0, 0)))
    else:
        x = forms.reshaped(x, (batch, height, width * channels))
        x = forms.padded(x, ((0, 0), rows, (columns[0] * channels, columns[1] * channels)))
        x = forms.reshaped(x, (batch, height + sum(rows), width + sum(columns), channels))
    return x, dataclasses.replace(op, window=window.unpadded())


def write_convolution(writer: Writer, op: Conv) -> None:
    x, (rows, columns) = writer.x, op.window.dilation
    options = fused(op) | window_options(op.window, x.shape) | {"dilationHFactor": rows, "dilationWFactor": columns}
    if is_depthwise(op, x.shape[3], x.dtype):
        # CMSIS-NN's general 4-bit kernel loses track of the nibbles in an odd number of channels.
        multiplier = writer.y.shape[3] // op.groups
        takes_int4 = op.groups % 2 == 0 or multiplier == rows == columns == x.shape[0] == 1
        inputs = [writer.operand(0), write_kernel(writer, (2, 0, 1, 3), takes_int4=takes_int4), write_bias(writer, op)]
        builtin = Builtin("DEPTHWISE_CONV_2D", "DepthwiseConv2D", int8=3, int16=5, int4=7)
        writer.write(builtin, inputs, version=1 + (rows * columns > 1), depthMultiplier=multiplier, **options)
    else:
        inputs = [writer.operand(0), write_kernel(writer, (3, 0, 1, 2), takes_int4=True), write_bias(writer, op)]
        builtin, narrow = Builtin("CONV_2D", "Conv2D", int8=3, int16=4, int4=7), bias_type(writer, op)
        writer.write(builtin, inputs, version=8 if narrow else 1, quantizedBiasType=narrow, **options)


FAMILY = Family(
    read={
        "CONV_2D": functools.partial(read_convolution, depthwise=False),
        "DEPTHWISE_CONV_2D": functools.partial(read_convolution, depthwise=True),
    },
    save={
        Conv: (functools.partial(rewrite_linear, convolved), write_convolution),
    },
)
