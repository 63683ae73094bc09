"""Where TFLite puts the windows of convolutions and pools."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..._arrays.window import Window
from ..._passes.exact import Inexpressible
from .._forms import Forms
from .._reader import Reader
from ..model import PADDINGS
from ..unpack import check_size

# CMSIS-NN and ESP-NN count rows and columns in 16 bits, some kernels with a sign.
LONGEST_AXIS = 2**15 - 1


def named_padding(window: Window, extent: Sequence[int]) -> str | None:
    """Which of TFLite's two paddings puts the windows where `window` does, if either."""
    for name in reversed(PADDINGS):
        if name == "SAME" or all(span <= length for span, length in zip(window.span, extent)):
            named = Window.resolve("save", extent, window.size, window.strides, window.dilation, name)
            starts_alike = all(a[0] == b[0] for a, b in zip(named.padding, window.padding))
            if starts_alike and named.output(extent) == window.output(extent):
                return name
    return None


def read_window(reader: Reader, x: int, size: Any, dilation: Any) -> Window:
    batch, *extent, channels = reader.shape(x)
    strides = reader.option("strideH"), reader.option("strideW")
    window = Window.resolve(reader.operator.code, extent, size, strides, dilation, reader.padding())
    check_size("its padded input", (batch, *(n + sum(pads) for n, pads in zip(extent, window.padding)), channels))
    return window


def window_options(window: Window, shape: Sequence[int]) -> dict[str, Any]:
    padding = PADDINGS.index(named_padding(window, shape[1:3]))  # type: ignore[arg-type]
    return {"padding": padding, "strideH": window.strides[0], "strideW": window.strides[1]}


def tiled(forms: Forms, window: Window, x: int, build: Callable[[int], int]) -> int:
    """`build`, which slides an unpadded window, on overlapping parts of the longer of the height and the width."""
    extent = forms.shape(x)[1:3]
    axis = int(extent[1] > extent[0])
    count, span, stride = window.output(extent)[axis], window.span[axis], window.strides[axis]
    if span > LONGEST_AXIS:
        raise Inexpressible(f"its window spans {span}, and CMSIS-NN and ESP-NN stop at {LONGEST_AXIS}. Split it.")
    most, parts = (LONGEST_AXIS - span) // stride + 1, []
    for first in range(0, count, most):
        kept = range(first * stride, (min(first + most, count) - 1) * stride + span)
        parts.append(build(forms.sliced(x, (None, None, kept, None) if axis else (None, kept, None, None))))
    return forms.joined(parts, 1 + axis)
