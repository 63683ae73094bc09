"""Blocked layouts: each physical axis is one digit of a logical index."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._arithmetic.staging import Value

_TERM = re.compile(r"([a-zA-Z])(?:%([1-9]\d*))?(?:/([1-9]\d*))?")


class Digit(NamedTuple):
    """The physical index (i % modulus) // step, for the index i along a logical axis."""

    # Counted from the end, so that it holds when `vmap` adds or takes leading axes.
    axis: int
    step: int = 1
    modulus: int | None = None

    @property
    def is_whole(self) -> bool:
        return self.step == 1 and self.modulus is None


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a logical array lies in memory.

    Args:
        axes: one letter for each logical axis.
        index_map: the physical index, outermost first. A term is `c` (a whole axis), `c/32` (which block),
            `c%32` (where in the block) or `w%4/2` (a digit in between). `|` is an axis separator.

    >>> from jqops import layouts
    >>> tiles = layouts.Layout("hw", "h/2 w/4 | h%2 w%4")
    >>> layouts.pack([[1, 2, 3], [4, 5, 6]], tiles).data[0, 0]
    Array([[1, 2, 3, 0],
           [4, 5, 6, 0]], dtype=int32)
    """

    axes: str = dataclasses.field(compare=False)
    index_map: str = dataclasses.field(compare=False)
    # For each separator, how many physical axes come before it.
    axis_separators: tuple[int, ...] = dataclasses.field(init=False, repr=False)
    _digits: tuple[Digit, ...] = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.axes, str) and isinstance(self.index_map, str)):
            raise TypeError(f"{self}: expected two strings, as in Layout('nc', 'n c/8 c%8').")
        if not self.axes.isalpha() or len(set(self.axes)) != len(self.axes):
            raise ValueError(f"{self}: name each logical axis with a letter of its own.")
        digits: list[Digit] = []
        separators = []
        for term in self.index_map.replace("|", " | ").replace(",", " ").split():
            if term == "|":
                separators.append(len(digits))
            elif (match := _TERM.fullmatch(term)) and match[1] in self.axes:
                axis = self.axes.index(match[1]) - len(self.axes)
                digits.append(Digit(axis, int(match[3] or 1), int(match[2]) if match[2] else None))
            else:
                raise ValueError(
                    f"{self}: cannot read {term!r}. Expected a letter of {self.axes!r}, alone or as in c/8, "
                    "c%8 or c%8/2."
                )
        for axis, letter in enumerate(self.axes, -len(self.axes)):
            own = sorted((d for d in digits if d.axis == axis), key=_significance)
            chained = [d.step for d in own] == [1, *(d.modulus for d in own[:-1])]
            if not chained or any(d.modulus and d.modulus % d.step for d in own):
                raise ValueError(
                    f"{self}: the terms of {letter!r} must hold each part of its index once, as `{letter}` "
                    f"does, or `{letter}/8 {letter}%8`, or `{letter}/8 {letter}%8/2 {letter}%2`."
                )
        self.__dict__.update(axis_separators=tuple(separators), _digits=tuple(digits))

    def _digits_at(self, extra: int) -> tuple[Digit, ...]:
        """The digits of an array with `extra` more leading axes, or fewer."""
        rank = len(self.axes)
        if extra >= 0:
            return *map(Digit, range(-rank - extra, -rank)), *self._digits
        if self._digits[:-extra] != tuple(map(Digit, range(-rank, -rank - extra))):
            raise ValueError(
                f"Data packed as {self} has lost a blocked axis. Map over a leading axis that is not "
                "blocked, or unpack it first."
            )
        return self._digits[-extra:]


@dataclasses.dataclass(frozen=True)
class Blocking:
    """A layout applied to one logical shape."""

    layout: Layout
    shape: tuple[int, ...]
    # Axes of size 1 that are to broadcast against other packed data, and so get no padding.
    broadcast: tuple[int, ...] = ()

    @property
    def digits(self) -> tuple[Digit, ...]:
        return self.layout._digits_at(len(self.shape) - len(self.layout.axes))

    @property
    def physical_shape(self) -> tuple[int, ...]:
        return tuple(
            1 if axis in self.broadcast else -(-(modulus or self.shape[axis]) // step)
            for axis, step, modulus in self.digits
        )

    def positions(self, axis: int) -> tuple[int, ...]:
        """The physical axes that hold a logical one, most significant first."""
        own = [at for at, digit in enumerate(self.digits) if (digit.axis - axis) % len(self.shape) == 0]
        return tuple(sorted(own, key=lambda at: _significance(self.digits[at]), reverse=True))

    def indices(self, axis: int) -> np.ndarray:
        """The logical index along `axis` of every physical element, shaped to broadcast."""
        grids = np.indices(self.physical_shape, np.int32, sparse=True)
        return np.asarray(sum(grids[at] * self.digits[at].step for at in self.positions(axis)))

    def overfull_axis(self) -> int | None:
        """An axis that is longer than the layout allows, as the height is in n11c unless it is 1."""
        limits = (self.digits[self.positions(axis)[0]].modulus for axis in range(len(self.shape)))
        return next((axis for axis, most in enumerate(limits) if most and self.shape[axis] > most), None)

    def pack(self, x: Value) -> jax.Array:
        return _pack(self, x)

    def unpack(self, data: Value) -> jax.Array:
        return _unpack(self, data)

    def filled(self, data: Value, value: Value = 0, axes: tuple[int, ...] | None = None) -> Value:
        """`data` with `value` in the padding of these logical axes. Whole blocks cost nothing."""
        for axis in range(len(self.shape)) if axes is None else axes:
            if not (inside := self.indices(axis) < self.shape[axis]).all():
                data = jnp.where(inside, data, jnp.asarray(value, data.dtype))
        return data

    def take(self, data: Value, axis: int, indices: np.ndarray) -> jax.Array:
        """Packed `data` at logical `indices` along `axis`, still packed. Padding repeats the last one."""
        result = self.resized({axis: len(indices)})
        positions = tuple(sorted(self.positions(axis)))
        others = tuple(at for at in range(data.ndim) if at not in positions)
        wanted = indices[np.minimum(result.indices(axis), len(indices) - 1)].squeeze(others)
        starts = [wanted // self.digits[at].step % data.shape[at] for at in positions]
        return jax.lax.gather(
            data,
            np.stack(starts, -1).astype(np.int32),
            jax.lax.GatherDimensionNumbers(others, positions, positions),
            [data.shape[at] if at in others else 1 for at in range(data.ndim)],
            mode="promise_in_bounds",
        )

    def resized(self, sizes: dict[int, int]) -> Blocking:
        """The same layout with other sizes along some axes."""
        return Blocking(self.layout, tuple(sizes.get(axis, size) for axis, size in enumerate(self.shape)))


def _significance(digit: Digit) -> tuple[int, float]:
    return digit.step, digit.modulus or math.inf


def _logical_order(blocking: Blocking, physical: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """The physical axes in the order of the logical index, and the logical shape with its padding."""
    groups = [blocking.positions(axis) for axis in range(len(blocking.shape))]
    return [at for group in groups for at in group], [math.prod(physical[at] for at in g) for g in groups]


@functools.partial(jax.jit, static_argnums=0)
def _pack(blocking: Blocking, x: jax.Array) -> jax.Array:
    physical = blocking.physical_shape
    order, padded = _logical_order(blocking, physical)
    widths = [(0, whole - size, 0) for whole, size in zip(padded, blocking.shape)]
    x = jax.lax.pad(x.reshape(blocking.shape), jnp.zeros((), x.dtype), widths)
    return x.reshape([physical[at] for at in order]).transpose(np.argsort(order))


@functools.partial(jax.jit, static_argnums=0)
def _unpack(blocking: Blocking, data: jax.Array) -> jax.Array:
    order, padded = _logical_order(blocking, data.shape)
    return jax.lax.slice(data.transpose(order).reshape(padded), [0] * len(padded), blocking.shape)
