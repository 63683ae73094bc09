"""AVERAGE_POOL_2D and MAX_POOL_2D."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._arrays.qparams import QParams
from ..._arrays.window import Window
from ..._ops.pool import AVERAGE_FRACTION_BITS, AvgPool, MaxPool, Pool
from ..._passes.exact import INT16, UINT8, Inexpressible
from .._forms import Forms, fusable
from .._reader import Reader
from .._writer import Builtin, Writer, fused
from ..unpack import check_size
from .family import Family
from .windows import named_padding, read_window, tiled, window_options

# ESP-NN counts rows and columns in 16 bits.
_LONGEST_POOL = 2**16 - 1


def read_pool(reader: Reader, kind: type[Pool]) -> int:
    x = reader.reinterpreted(reader.quantized(0, rank=4), reader.out())
    size: Any = reader.option("filterHeight"), reader.option("filterWidth")
    if reader.padding() == "SAME":
        # From every position, a window this long already covers the whole input.
        size = tuple(min(taps, 2 * length + 1) for taps, length in zip(size, reader.shape(x)[1:3]))
    window = read_window(reader, x, size, 1)
    for count, taps in zip(window.output(reader.shape(x)[1:3]), size):
        check_size("its set of windows", (count, taps, 16))
    return reader.add(kind(window, reader.activation()), [x])


def rewrite_max_pool(forms: Forms, op: MaxPool, inputs: Sequence[int], out: QParams) -> int:
    (x,) = inputs
    activation = fusable(op.activation) if forms.qparams(x) == out else None
    pooled = _pool(forms, MaxPool(op.window, activation), forms.signed(x), -np.inf)
    return forms.requantized(pooled, out)


def rewrite_avg_pool(forms: Forms, op: AvgPool, inputs: Sequence[int], out: QParams) -> int:
    (x,) = inputs
    working, activation = forms.qparams(x), None
    if working != out and working.dtype.itemsize == 1:
        working = QParams(working.scale * np.float32(2.0**-AVERAGE_FRACTION_BITS), 0, INT16)
    elif working.dtype == UINT8 and not forms.is_legacy([x]):
        # Ties round away from code 0, so the raw codes must stay as they are.
        working = working.replace(dtype=INT16)
    elif working == out:
        activation = fusable(op.activation)
    fill = 0.0 if op.count_padding else None
    return forms.requantized(_pool(forms, AvgPool(op.window, activation), forms.signed(x), fill, working), out)


def _pool(forms: Forms, op: Pool, x: int, fill: float | None, working: QParams | None = None) -> int:
    """Pools in the `working` parameters. `fill` is a value that may stand in the padding, if there is one."""
    window, extent = op.window, forms.shape(x)[1:3]
    if window.size == (1, 1):
        window = dataclasses.replace(window, dilation=(1, 1))
    name, kept = named_padding(window, extent), [None, None]
    name = None if name == "SAME" and fill is not None and max(extent) > _LONGEST_POOL else name
    if name == "VALID":
        window = window.unpadded()
    elif fill is not None and (name is None or fill == 0 or window.dilation != (1, 1)):
        x, window = forms.padded(x, ((0, 0), *window.padding, (0, 0)), fill), window.unpadded()
    elif name is None or window.dilation != (1, 1):
        window, kept = _among_every_position(window, extent)
    if window.dilation != (1, 1):
        x, window = _side_by_side(forms, x, window), Window(window.size, window.size)
    x = x if working is None else forms.requantized(x, working)
    return forms.sliced(_in_parts(forms, dataclasses.replace(op, window=window), x), (None, *kept, None))


def _in_parts(forms: Forms, op: Pool, x: int) -> int:
    if max(extent := forms.shape(x)[1:3]) <= _LONGEST_POOL:
        return forms.add(op, [x])
    if op.window.is_padded:
        raise Inexpressible(
            f"ESP-NN pools at most {_LONGEST_POOL} rows or columns, and parts of {extent} cannot leave out the "
            "padding. Use count_padding=True, or no padding."
        )
    return tiled(forms, op.window, x, functools.partial(_in_parts, forms, op))


def _among_every_position(window: Window, extent: Sequence[int]) -> tuple[Window, list[Any]]:
    """For an average that leaves out other padding than SAME's: a SAME window at stride 1, and what to keep."""
    every = Window.resolve("save", extent, window.size, 1, 1, "SAME")
    kept = [
        range(same[0] - own[0], same[0] - own[0] + (count - 1) * stride + 1, stride)
        for same, own, count, stride in zip(every.padding, window.padding, window.output(extent), window.strides)
    ]
    if window.dilation != (1, 1) or any(r[0] < 0 or r[-1] >= length for r, length in zip(kept, extent)):
        raise Inexpressible(
            f"TFLite cannot leave padding {window.padding} out of an average over a window of {window.size} with "
            f"dilation {window.dilation}. Use count_padding=True, or less padding."
        )
    return every, kept


def _side_by_side(forms: Forms, x: int, window: Window) -> int:
    """The windows of a dilated pool laid out next to each other, undilated."""
    for axis, count, taps, stride, step in zip(
        (1, 2), window.output(forms.shape(x)[1:3]), window.size, window.strides, window.dilation
    ):
        shape, ranges = list(forms.shape(x)), [None] * 4
        parts = [
            forms.sliced(x, [*ranges[:axis], range(at, at + (count - 1) * stride + 1, stride), *ranges[axis + 1 :]])
            for at in range(0, taps * step, step)
        ]
        shape[axis] = count * taps
        x = forms.reshaped(forms.joined(parts, axis + 1), shape)
    return x


def write_pool(writer: Writer, op: Pool) -> None:
    builtin = Builtin("MAX_POOL_2D" if isinstance(op, MaxPool) else "AVERAGE_POOL_2D", "Pool2D", int16=3)
    height, width = op.window.size
    writer.write(
        builtin, filterHeight=height, filterWidth=width, **fused(op), **window_options(op.window, writer.x.shape)
    )


FAMILY = Family(
    read={
        "AVERAGE_POOL_2D": functools.partial(read_pool, kind=AvgPool),
        "MAX_POOL_2D": functools.partial(read_pool, kind=MaxPool),
    },
    save={AvgPool: (rewrite_avg_pool, write_pool), MaxPool: (rewrite_max_pool, write_pool)},
)
