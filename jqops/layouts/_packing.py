"""Into and out of a layout."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from .._arrays.layout import Blocking, Layout
from .._arrays.packed import Packed, holding, opaque, packed
from .._arrays.qarray import QArray, assemble
from .._arrays.qparams import QParams, check_fits
from .._core.operator import as_operand
from ._named import get_layout


def pack(x: Any, layout: str | Layout) -> Packed:
    """Puts an array, a QArray or other packed data into a layout. Partial blocks are padded with zeros.

    The gradient is the unpacked cotangent.

    >>> import jax.numpy as jnp
    >>> from jqops import layouts
    >>> p = layouts.pack(jnp.ones((1, 40, 64)), "ncw-32c64w-2d")
    >>> p.data.shape, p.axis_separators
    ((1, 2, 1, 32, 64), (3,))
    """
    x = as_operand("pack", x)
    return packed(x, _checked_blocking("pack", layout, x.shape))


def unpack(x: Any) -> Any:
    """The logical array or QArray, without the padding. One that is not packed is returned as it is.

    >>> from jqops import layouts
    >>> layouts.unpack(layouts.pack([[1.0, 2.0]], "nc-512c-2d"))
    Array([[1., 2.]], dtype=float32)
    """
    return as_operand("unpack", x)


def from_data(data: Any, layout: str | Layout, shape: Sequence[int], qparams: QParams | None = None) -> Packed:
    """Wraps a physical array, such as a device's buffer. Its padding may hold anything.

    Args:
        data: values, or codes if `qparams` is given, in the physical shape.
        layout: a name or a `Layout`.
        shape: the logical shape.
        qparams: the parameters of the logical array.

    >>> from jqops import layouts
    >>> pairs = layouts.Layout("c", "c/2 c%2")
    >>> layouts.unpack(layouts.from_data([[1, 2], [3, 99]], pairs, shape=[3]))
    Array([1, 2, 3], dtype=int32)
    """
    blocking = _checked_blocking("from_data", layout, tuple(map(operator.index, shape)))
    data = as_operand("from_data", data)
    if data is None or isinstance(data, QArray):
        raise TypeError("from_data: expected a plain array. Pass codes as `data`, and their `qparams`.")
    if data.shape != blocking.physical_shape:
        raise ValueError(
            f"from_data: got data of shape {data.shape}, but {layout!r} stores the logical shape "
            f"{blocking.shape} as {blocking.physical_shape}. Reshape a flat buffer to that."
        )
    if qparams is None:
        return holding(jnp.asarray(opaque(data)), blocking)
    check_fits("from_data", qparams, blocking.shape)
    # The padding may hold any value of the type, even where the codes are narrower.
    codes = QArray(opaque(data), QParams(1.0, dtype=qparams.dtype)).codes
    return holding(assemble(jnp.asarray(codes), qparams), blocking)


def _checked_blocking(who: str, name: str | Layout, shape: tuple[int, ...]) -> Blocking:
    layout = get_layout(name)
    if len(shape) != len(layout.axes) or min(shape) < 0:
        raise ValueError(
            f"{who}: layout {name!r} is for arrays with the {len(layout.axes)} axes {layout.axes.upper()}; got "
            f"shape {shape}. Reshape the array, or map over extra axes with jax.vmap."
        )
    blocking = Blocking(layout, shape)
    if (axis := blocking.overfull_axis()) is not None:
        raise ValueError(
            f"{who}: layout {name!r} holds at most {blocking.digits[blocking.positions(axis)[0]].modulus} along "
            f"axis {layout.axes[axis].upper()}; got shape {shape}. Choose another layout."
        )
    return blocking
