"""Arrays in a blocked layout."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._arithmetic.staging import Value, is_traced
from .layout import Blocking, Layout
from .qarray import QArray, assemble, carrier_of, new_carrier
from .qparams import QParams


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Packed:
    """An array or a QArray in a blocked layout, made by `pack` or `from_data`.

    It is a pytree, and operators take it wherever they take the logical array. `shape`, `codes` and `qparams`
    are those of the logical array; `data`, `strides` and `axis_separators` describe the physical one.

    >>> import jax.numpy as jnp
    >>> from jqops import layouts
    >>> p = layouts.pack(jnp.ones((1, 2, 3, 20)), "NHCWB16")
    >>> p.shape, p.data.shape, p.strides
    ((1, 2, 3, 20), (1, 2, 2, 3, 16), (192, 96, 48, 16, 1))
    """

    # The physical array, or a QArray of it whose parameters still refer to the logical axes.
    _physical: Any
    layout: Layout
    # The logical sizes of the blocked axes. The data shows the others, so they may change, as under `vmap`.
    _extents: tuple[tuple[int, int], ...]

    @property
    def data(self) -> jax.Array:
        """The physical array: the codes of a QArray, else the values."""
        return opaque(self._array)

    @property
    def shape(self) -> tuple[int, ...]:
        """The logical shape."""
        return self._blocking.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self._physical.dtype

    @property
    def qparams(self) -> QParams | None:
        """None for a packed plain array."""
        return getattr(self._physical, "qparams", None)

    @property
    def codes(self) -> jax.Array:
        """The codes in logical order."""
        if self.qparams is None:
            raise AttributeError("A packed plain array has no codes. Use .data, or layouts.unpack.")
        return unpacked(self).codes

    @property
    def axis_separators(self) -> tuple[int, ...]:
        """For each separator, how many physical axes come before it."""
        return tuple(at + self.ndim - len(self.layout.axes) for at in self.layout.axis_separators)

    @property
    def strides(self) -> tuple[int, ...]:
        """The distance in elements between neighbours along each physical axis."""
        shape = self._physical.shape
        return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))

    def vmap_axes(self) -> Any:
        """An `in_axes` or `out_axes` entry for `jax.vmap` that maps the leading axis and shares parameters."""
        return dataclasses.replace(self, _physical=0 if self.qparams is None else self._physical.vmap_axes())

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise TypeError("Packed data is not an array: use p.data for its memory or layouts.unpack(p).")

    def __repr__(self) -> str:
        return f"Packed({self._physical!r}, {self.layout!r})"

    def tree_flatten_with_keys(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        return ((jax.tree_util.GetAttrKey("_physical"), self._physical),), (self.layout, self._extents)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], children: Any) -> Packed:
        return cls(children[0], *static)

    @property
    def _array(self) -> Value:
        return getattr(self._physical, "codes", self._physical)

    @property
    def _blocking(self) -> Blocking:
        physical = self._physical.shape
        digits = self.layout._digits_at(len(physical) - len(self.layout._digits))
        sizes = {digit.axis: size for digit, size in zip(digits, physical)} | dict(self._extents)
        blocking = Blocking(self.layout, tuple(sizes[axis] for axis in sorted(sizes)))
        if blocking.physical_shape != physical:
            raise ValueError(
                f"Data of shape {physical} no longer fits {self.layout}. Map, slice or stack packed data only "
                "along axes that are not blocked, or unpack it first."
            )
        return blocking


def holding(physical: Any, blocking: Blocking) -> Packed:
    """Packed data from a physical array or QArray that is known to fit."""
    blocked = sorted({digit.axis for digit in blocking.digits if not digit.is_whole})
    return Packed(physical, blocking.layout, tuple((axis, blocking.shape[axis]) for axis in blocked))


def packed(x: Any, blocking: Blocking) -> Packed:
    return holding(moved(x, blocking.pack), blocking)


def unpacked(x: Any) -> Any:
    """The logical array of packed data. Anything else is returned as it is."""
    return moved(x._physical, x._blocking.unpack) if isinstance(x, Packed) else x


def moved(x: Any, move: Callable[[Value], jax.Array]) -> Any:
    """An array or a QArray in another layout. Gradients take the same move backward."""
    source = x.codes if isinstance(x, QArray) else x
    data = move(source)
    if is_traced(source):
        data = relayout_p.bind(data, source)
    if not isinstance(x, QArray):
        return data
    if (carrier := carrier_of(x)) is not None:
        carrier = move(carrier) if is_traced(carrier) else new_carrier(data)
    return assemble(data, x.qparams, carrier)


def opaque(data: Value) -> Value:
    """`data`, but not as the same traced value, which `capture` would take for the logical array."""
    return data * jnp.ones((), data.dtype) if is_traced(data) else data


# An identity on its first operand. It tells `capture` that the second is the same tensor, in another layout.
relayout_p = Primitive("jqops_relayout")


def _batch(_: Any, values: Sequence[Any], axes: Sequence[Any]) -> tuple[Any, Any]:
    # Being the same tensor, they need the same mapped axis.
    axis = None if axes[0] is None else min(axes[1], values[0].ndim - 1)
    return relayout_p.bind(values[0] if axis is None else jnp.moveaxis(values[0], axes[0], axis), values[1]), axis


relayout_p.def_impl(lambda result, _: result)
relayout_p.def_abstract_eval(lambda result, _: result)
mlir.register_lowering(relayout_p, lambda _, result, __: [result])
ad.primitive_jvps[relayout_p] = lambda primals, tangents: (relayout_p.bind(*primals), tangents[0])
batching.fancy_primitive_batchers[relayout_p] = _batch
