"""TRANSPOSE_CONV."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._arrays.qparams import QParams
from ..._arrays.window import Pair, Window, pair
from ..._core.operator import Shape
from ..._ops.conv import Conv, ConvTranspose
from ..._ops.slicing import StridedSlice
from ..._passes.exact import INT8, INT16
from .._forms import Forms
from .._reader import Reader
from .._writer import Builtin, Writer
from ..model import PADDINGS
from ..unpack import check_size
from .convolution import convolved
from .family import Family
from .weights import read_kernel, read_linear, rewrite_linear, with_codes, write_bias, write_kernel
from .windows import LONGEST_AXIS


def read_transposed_convolution(reader: Reader) -> int:
    x, kernel = reader.quantized(2, rank=4), read_kernel(reader, (1, 2, 3, 0), flipped=True)
    # Micro goes by the declared shape, and never reads the shape operand.
    result = reader.result.shape
    if len(result) != 4 or (reader.known(0) is not None and min(result) < 1):
        result = tuple(reader.integers(0))
    if len(result) != 4 or min(result) < 1:
        raise ValueError(f"its result has shape {result}. Expected 4 axes, none empty.")
    batch, *extent, channels = reader.shape(x)
    strides = pair("TRANSPOSE_CONV", "strides", (reader.option("strideH"), reader.option("strideW")))
    size: Any = reader.shape(kernel)[:2]
    check_size("its spread input", (batch, *(max(n * s, r) for n, s, r in zip(extent, strides, result[1:3])), channels))
    window = transposed_window(size, strides, reader.padding(), extent, result[1:3])
    # Where the result is smaller than what the input touches, compute it all and crop.
    (top, bottom), (left, right) = window.padding
    whole = Window(size, padding=((max(top, 0), max(bottom, 0)), (max(left, 0), max(right, 0))))
    y = read_linear(reader, ConvTranspose(window=whole, upsampling=strides), x, kernel, 3)
    if whole == window:
        return y
    crops = [slice(max(-before, 0), max(-before, 0) + n) for before, n in zip((top, left), result[1:3])]
    return reader.add(StridedSlice.of(reader.shape(y), [slice(None), *crops]), [y])


def transposed_window(size: Pair, strides: Pair, padding: str, extent: Sequence[int], result: Sequence[int]) -> Window:
    """The window over the spread input that TFLite's TRANSPOSE_CONV amounts to. Negative padding crops."""
    pads = []
    for taps, stride, length, wanted in zip(size, strides, extent, result):
        # TFLite pads as a forward convolution of the result would.
        forward = -(-wanted // stride) if padding == "SAME" else int((wanted + stride - taps) / stride)
        before = taps - 1 - max((forward - 1) * stride + taps - wanted, 0) // 2
        pads.append((before, wanted + taps - 1 - before - ((length - 1) * stride + 1)))
    return Window(size, padding=(pads[0], pads[1]))


def transposed_padding(op: ConvTranspose, extent: Sequence[int], result: Sequence[int]) -> str | None:
    """Which padding makes TRANSPOSE_CONV compute `op`, with a result of the size that TFLite expects."""
    size, strides = op.window.size, op.upsampling
    for name in reversed(PADDINGS):
        forward = [(n + s - (1 if name == "SAME" else k)) // s for n, s, k in zip(result, strides, size)]
        if forward == list(extent) and transposed_window(size, strides, name, extent, result) == op.window:
            return name
    return None


def _transposed(forms: Forms, op: ConvTranspose, x: int, weights: Sequence[int], out: QParams) -> int:
    (batch, height, width, channels), (kernel, *bias) = forms.shape(x), weights
    extent, strides, window = (height, width), op.upsampling, op.window
    result = window.output([(length - 1) * stride + 1 for length, stride in zip(extent, strides)])

    narrow = forms.dtype(x) == INT16 and op.accumulator_bits == 32
    long = forms.dtype(x) == INT8 and max(*result, height * strides[0], width * strides[1]) > LONGEST_AXIS
    if forms.data(kernel) is None or op.groups > 1 or narrow or long:
        # TRANSPOSE_CONV cannot do these, so the zeros are put in by hand.
        x = forms.reshaped(x, (1, batch * height * width, 1, channels))
        x = forms.padded(x, ((0, 0), (0, 0), (0, strides[1] - 1), (0, 0)))
        x = forms.reshaped(x, (batch * height, 1, width * strides[1], channels))
        x = forms.padded(x, ((0, 0), (0, strides[0] - 1), (0, 0), (0, 0)))
        x = forms.reshaped(x, (batch, height * strides[0], width * strides[1], channels))
        pads = tuple((before, after - stride + 1) for (before, after), stride in zip(window.padding, strides))
        plain = Conv(
            window=dataclasses.replace(window, padding=pads),  # type: ignore[arg-type]
            groups=op.groups,
            activation=op.activation,
            accumulator_bits=op.accumulator_bits,
        )
        return convolved(forms, plain, x, [kernel, *bias], out)
    # CMSIS-NN drops the activation; the clamp after each node stands in.
    op = dataclasses.replace(op, activation=None)
    if window.dilation != (1, 1):
        op, kernel = _with_zeros(forms, op, kernel, window.span)
    if transposed_padding(op, extent, result) and not _fails_on_cmsis(op, forms.shape(x), forms.dtype(x), result):
        return forms.add(op, [x, kernel, *bias], out)
    rows, columns = map(max, op.window.size, strides)
    op, kernel = _with_zeros(forms, op, kernel, (rows, columns))
    window, size = op.window, op.window.size

    # Compute all that the input touches, with more zeros around it where the result reaches further; then crop.
    extra = [
        (max(-((taps - 1 - before) // stride), 0), max(-((taps - 1 - after) // stride), 0))
        for (before, after), taps, stride in zip(window.padding, size, strides)
    ]
    x = forms.padded(x, ((0, 0), *extra, (0, 0)))
    whole = Window(size, padding=((size[0] - 1,) * 2, (size[1] - 1,) * 2))
    y = forms.add(dataclasses.replace(op, window=whole), [x, kernel, *bias], out)
    starts = [
        taps - 1 + more[0] * stride - pads[0] for taps, more, stride, pads in zip(size, extra, strides, window.padding)
    ]
    return forms.sliced(y, (None, *(range(start, start + n) for start, n in zip(starts, result)), None))


def _fails_on_cmsis(op: ConvTranspose, shape: Shape, dtype: np.dtype, result: Pair) -> bool:
    """Its int8 kernel for few channels or long strides fills a buffer of rows, and writes whole strides of them."""
    (_, height, width, channels), (rows, columns), (down, across) = shape, op.window.size, op.upsampling
    if dtype != INT8 or (channels > 16 and max(down, across) <= 2):
        return False
    top = rows - 1 - op.window.padding[0][0]
    whole_rows = top % down == 0 and top < height * down <= top + result[0] <= (height - 1) * down + max(rows, down)
    wide_enough = across <= max(down, columns) and result[1] <= (width - 1) * across + max(columns, across)
    return not (whole_rows and wide_enough)


def _with_zeros(forms: Forms, op: ConvTranspose, kernel: int, size: Pair) -> tuple[ConvTranspose, int]:
    """The same, undilated, with a kernel that zeros before and between its taps bring to `size`."""
    window, codes = op.window, forms.data(kernel)
    (top, left), (rows, columns) = (taps - span for taps, span in zip(size, window.span)), window.padding
    wide = np.full((*size, *codes.shape[2:]), np.ravel(forms.qparams(kernel).zero_point)[0], codes.dtype)
    wide[top :: window.dilation[0], left :: window.dilation[1]] = codes
    window = Window(size, padding=((rows[0] + top, rows[1]), (columns[0] + left, columns[1])))
    return dataclasses.replace(op, window=window), with_codes(forms, kernel, wide)


def write_transposed(writer: Writer, op: ConvTranspose) -> None:
    shape, (rows, columns) = writer.y.shape, op.upsampling
    padding = PADDINGS.index(transposed_padding(op, writer.x.shape[1:3], shape[1:3]))  # type: ignore[arg-type]
    kernel = write_kernel(writer, (3, 0, 1, 2), flipped=True)
    inputs = [writer.constant("shape", shape), kernel, writer.operand(0), write_bias(writer, op)]
    builtin = Builtin("TRANSPOSE_CONV", "TransposeConv")
    writer.write(builtin, inputs, version=3, padding=padding, strideH=rows, strideW=columns)


FAMILY = Family(
    read={"TRANSPOSE_CONV": read_transposed_convolution},
    save={ConvTranspose: (functools.partial(rewrite_linear, _transposed), write_transposed)},
)
