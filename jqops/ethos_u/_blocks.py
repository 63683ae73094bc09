"""The NPU's blocks, as compositions of the ordinary operators in Ethos-U arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._arrays.qarray import QArray
from .._arrays.qparams import QParams
from .._arrays.window import Padding, Sizes
from .._core.apply import apply
from .._core.operator import Operand, as_operand
from .._ops import conv, elementwise
from .._ops.joining import pad
from .._ops.pool import AvgPool, MaxPool, pool_window
from .._ops.quantization import requantize
from .._ops.resize import resize_nearest
from .._ops.shape import reshape
from .._targets import get_target
from . import _unscaled as unscaled
from ._average import ScaledAverage
from ._output import TARGET, Output, choice

_SCALED: dict[str, Callable[..., Operand]] = {
    "ADD": elementwise.add,
    "SUB": elementwise.subtract,
    "MUL": elementwise.multiply,
    "MIN": elementwise.minimum,
    "MAX": elementwise.maximum,
}
_UNSCALED = {
    "ADD": unscaled.UnscaledAdd(),
    "SUB": unscaled.UnscaledSubtract(),
    "MUL": unscaled.UnscaledMultiply(),
    "SHL": unscaled.ShiftLeft(),
    "SHR": unscaled.ShiftRight(),
}


def pooling(
    x: Operand,
    kind: str,
    window: Sizes,
    *,
    out: QParams | None = None,
    strides: Sizes | None = None,
    padding: Padding = "VALID",
    upscale: str | None = None,
    activation: str | None = None,
    clip: tuple[float | None, float | None] | None = None,
    lut: Any = None,
    table_input: QParams | None = None,
    rounding: str | None = None,
    layout: str = "NHWC",
) -> Any:
    """The pooling block: upscale, pad, pool, rescale, activate.

    An unpadded average is Σ (code − zero_point) times one multiplier that holds the count and the ratio of
    scales, rounded once. The NPU cannot rescale a maximum or a padded average, so there an `identity` follows.
    Padding never counts. Gradients are those of the float pool and activation, and zero where codes saturate.

    Args:
        x: NHWC data, or data packed as NHCWB16.
        kind: "AVG" or "MAX".
        window: one size, or (height, width).
        out: the result's parameters. By default the input's, or TFLite's fixed ones after TANH and SIGMOID.
        strides: by default, the window.
        padding: as for `jq.conv2d`, or the four counts (top, left, bottom, right).
        upscale: doubles the height and width first. "NEAREST" repeats each value; "ZEROS" puts a real zero
            after it.
        activation: "NONE", "CLIP", "TANH", "SIGMOID" or "LUT".
        clip: the real bounds (low, high) of CLIP; either may be None.
        lut: for LUT, an elementwise function, or the 256 result codes of an 8-bit table, lowest input first.
            The gradient of such a table is the slope between its entries.
        table_input: the parameters of the codes that TANH, SIGMOID or LUT reads; by default the input's.
        rounding: "TFL", "TRUNCATE" or "NATURAL". By default, the one that Vela chooses.
        layout: "NHWC" for a QArray, or "NHCWB16" for a packed one.

    >>> import numpy as np, jqops as jq
    >>> from jqops import ethos_u
    >>> x = jq.QArray(np.array([1, 2, 2, 2]).reshape(1, 2, 2, 1), jq.QParams(1.0))
    >>> ethos_u.pooling(x, "AVG", 2, out=jq.QParams(0.5), rounding="TRUNCATE").codes.ravel()
    Array([3], dtype=int8)
    """
    output = Output("ethos_u.pooling", out, activation, clip, lut, table_input, rounding, layout)
    kind = choice(output.who, "kind", kind, ("AVG", "MAX"))
    x, geometry = pool_window(output.who, _upscaled(output.who, x, upscale), window, strides, 1, _sides(padding))
    inner = output.rescales_to(x)
    if kind == "MAX":
        return output.finish(_rescaled(apply(MaxPool(geometry), x, target=TARGET), inner, output))
    fused = None if geometry.is_padded or not isinstance(x, QArray) or inner == x.qparams else inner
    if fused is None and output.rounding != "TRUNCATE":
        y = apply(AvgPool(geometry), x, target=TARGET)  # the multiplier gives exactly TFLite's quotient
    else:
        target = get_target(TARGET, rounding=output.rounding or "NATURAL")
        y = apply(ScaledAverage(geometry), x, out=fused, target=target)
    return output.finish(y if fused is not None else _rescaled(y, inner, output))


def binary_elementwise(
    a: Operand,
    b: Operand,
    kind: str,
    *,
    out: QParams | None = None,
    reversed_operands: bool = False,
    activation: str | None = None,
    clip: tuple[float | None, float | None] | None = None,
    lut: Any = None,
    table_input: QParams | None = None,
    rounding: str | None = None,
    layout: str = "NHWC",
) -> Any:
    """The elementwise block: `a` ∘ `b` with broadcasting, or `b` ∘ `a` with `reversed_operands`.

    On 8- and 16-bit codes "ADD", "SUB", "MUL", "MIN" and "MAX" are `jq.add` and its kin. int32 codes are not
    rescaled: ADD and SUB need one scale throughout, MUL gives the product of the scales, and all saturate.

    "SHL" and "SHR" multiply and divide int32 codes by a power of two, at their own scale; SHR rounds. The
    second operand holds the bit counts, 0 to 31, as integers or as a QArray's codes, and gets no gradient.

    Before TANH, SIGMOID or LUT the result has the parameters `table_input`. The rest is as for `pooling`.

    >>> import jqops as jq
    >>> from jqops import ethos_u
    >>> x = jq.QArray([-6, 6], jq.QParams(1.0, dtype="int32"))
    >>> ethos_u.binary_elementwise(x, 2, "SHR", rounding="NATURAL").codes
    Array([-1,  2], dtype=int32)
    """
    output = Output("ethos_u.binary_elementwise", out, activation, clip, lut, table_input, rounding, layout)
    kind = choice(output.who, "kind", kind, (*_SCALED, "SHL", "SHR"))
    a, b = (as_operand(output.who, x) for x in ((b, a) if reversed_operands else (a, b)))
    inner = output.rescales_to(a, required=kind not in ("MIN", "MAX"))
    if kind in ("SHL", "SHR") and isinstance(b, QArray):
        b = b.codes
    wide = isinstance(a, QArray) and a.dtype == np.int32
    if kind in _UNSCALED and (wide or kind not in _SCALED):
        return output.finish(apply(_UNSCALED[kind], a, b, out=inner, target=output.target))
    return output.finish(_SCALED[kind](a, b, out=inner, target=output.target))


def identity(
    x: Operand,
    *,
    out: QParams | None = None,
    activation: str | None = None,
    clip: tuple[float | None, float | None] | None = None,
    lut: Any = None,
    table_input: QParams | None = None,
    rounding: str | None = None,
    layout: str = "NHWC",
) -> Any:
    """A copy through the pooling block, which may rescale, activate and change the layout.

    The rescale is `jq.requantize`. The arguments are as for `pooling`; NHWC here means any shape.

    >>> import jqops as jq
    >>> from jqops import ethos_u
    >>> ethos_u.identity(jq.QArray([-3, 3], jq.QParams(1.0)), out=jq.QParams(2.0), rounding="NATURAL").codes
    Array([-1,  2], dtype=int8)
    """
    output = Output("ethos_u.identity", out, activation, clip, lut, table_input, rounding, layout)
    x = as_operand(output.who, x)
    return output.finish(_rescaled(x, output.rescales_to(x), output))


def conv2d(
    x: Operand,
    kernel: Operand,
    bias: Any = None,
    *,
    out: QParams | None = None,
    strides: Sizes = 1,
    padding: Padding = "SAME",
    dilation: Sizes = 1,
    upscale: str | None = None,
    activation: str | None = None,
    clip: tuple[float | None, float | None] | None = None,
    lut: Any = None,
    table_input: QParams | None = None,
    rounding: str | None = None,
    layout: str = "NHWC",
) -> Any:
    """The convolution block: `jq.conv2d` with an HWIO kernel, between the stages that `pooling` describes.

    With int16 input, NATURAL (the default) has a 64-bit accumulator and a 15-bit multiplier, and the other
    modes have 32 and 31 bits. Before TANH, SIGMOID or LUT the result has the parameters `table_input`.

    >>> import numpy as np, jqops as jq
    >>> from jqops import ethos_u
    >>> x, kernel = (jq.QArray(np.full((1, 1, 1, 1), 3), jq.QParams(1.0)) for _ in range(2))
    >>> ethos_u.conv2d(x, kernel, out=jq.QParams(1.0), upscale="ZEROS").codes.ravel()
    Array([9, 0, 0, 0], dtype=int8)
    """
    output = Output("ethos_u.conv2d", out, activation, clip, lut, table_input, rounding, layout)
    x = _upscaled(output.who, x, upscale)
    return _convolved(output, x, kernel, bias, padding, strides=strides, dilation=dilation)


def depthwise_conv2d(
    x: Operand,
    kernel: Operand,
    bias: Any = None,
    *,
    out: QParams | None = None,
    strides: Sizes = 1,
    padding: Padding = "SAME",
    dilation: Sizes = 1,
    upscale: str | None = None,
    activation: str | None = None,
    clip: tuple[float | None, float | None] | None = None,
    lut: Any = None,
    table_input: QParams | None = None,
    rounding: str | None = None,
    layout: str = "NHWC",
) -> Any:
    """The depthwise block: `conv2d` of each channel alone, with a kernel of shape (H, W, 1, channels).

    >>> import numpy as np, jqops as jq
    >>> from jqops import ethos_u
    >>> x = jq.QArray(np.array([2, 3]).reshape(1, 1, 1, 2), jq.QParams(1.0))
    >>> ethos_u.depthwise_conv2d(x, x, out=jq.QParams(1.0)).codes.ravel()
    Array([4, 9], dtype=int8)
    """
    output = Output("ethos_u.depthwise_conv2d", out, activation, clip, lut, table_input, rounding, layout)
    x = _upscaled(output.who, x, upscale)
    return _convolved(output, x, kernel, bias, padding, strides=strides, dilation=dilation, groups=x.shape[3])


def _convolved(output: Output, x: Operand, kernel: Operand, bias: Any, padding: Padding, **options: Any) -> Any:
    target = output.target
    if isinstance(x, QArray) and x.dtype == np.int16 and output.rounding is not None:
        options["bias_bits"] = 64 if output.rounding == "NATURAL" else 32
        target = TARGET if output.rounding == "NATURAL" else target  # a 64-bit accumulator always rounds so
    inner = output.rescales_to(x, required=True)
    return output.finish(conv.conv2d(x, kernel, bias, out=inner, padding=_sides(padding), target=target, **options))


def _rescaled(x: Operand, out: QParams | None, output: Output) -> Operand:
    if out is None or (isinstance(x, QArray) and x.qparams == out):
        return x
    return requantize(x, out, target=output.target)


def _upscaled(who: str, x: Any, upscale: str | None) -> Operand:
    x, mode = as_operand(who, x), choice(who, "upscale", upscale, ("NONE", "NEAREST", "ZEROS"))
    if x is None or x.ndim != 4:
        raise ValueError(
            f"{who}: got an input of shape {getattr(x, 'shape', None)}. Expected NHWC; add a batch axis, or wrap "
            "an NHCWB16 buffer with layouts.from_data."
        )
    batch, height, width, channels = x.shape
    if mode == "NEAREST":
        return resize_nearest(x, (2 * height, 2 * width), half_pixel_centers=True)
    if mode == "ZEROS":
        # Doubled channels read as a zero after each pixel, and doubled rows as a row of zeros after each.
        doubled = pad(x, ((0, 0), (0, 0), (0, width), (0, channels)))
        return reshape(doubled, (batch, 2 * height, 2 * width, channels))
    return x


def _sides(padding: Any) -> Padding:
    if isinstance(padding, Sequence) and not isinstance(padding, str) and len(padding) == 4:
        top, left, bottom, right = padding
        return (top, bottom), (left, right)
    return padding
