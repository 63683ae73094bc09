"""The geometry of a window that slides over the height and width of NHWC data."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._arithmetic.staging import Value

Pair: TypeAlias = tuple[int, int]
Sizes: TypeAlias = int | Sequence[int]
Padding: TypeAlias = str | int | Sequence[int | Sequence[int]]


@dataclasses.dataclass(frozen=True)
class Window:
    size: Pair
    strides: Pair = (1, 1)
    dilation: Pair = (1, 1)
    # ((top, bottom), (left, right))
    padding: tuple[Pair, Pair] = ((0, 0), (0, 0))

    @staticmethod
    def resolve(
        who: str, extent: Sequence[int], size: Sizes, strides: Sizes, dilation: Sizes, padding: Padding
    ) -> Window:
        """Checks a user's options, and makes the padding explicit for an input of height and width `extent`."""
        window = Window(pair(who, "window", size), pair(who, "strides", strides), pair(who, "dilation", dilation))
        if isinstance(padding, str) and padding.upper() in ("SAME", "VALID"):
            pads = lax.padtype_to_pads(tuple(extent), window.span, window.strides, padding.upper())
            padding = [(int(before), int(after)) for before, after in pads]
        window = dataclasses.replace(window, padding=explicit_padding(who, padding))
        if min(window.output(extent)) < 1 <= min(extent):
            raise ValueError(
                f"{who}: the window spans {window.span}, more than the input's {tuple(extent)} with padding "
                f"{window.padding}. Use a smaller window, or more padding."
            )
        return window

    @property
    def span(self) -> Pair:
        """The height and width that the dilated window covers."""
        return (self.size[0] - 1) * self.dilation[0] + 1, (self.size[1] - 1) * self.dilation[1] + 1

    @property
    def area(self) -> int:
        return self.size[0] * self.size[1]

    @property
    def is_padded(self) -> bool:
        return self.padding != ((0, 0), (0, 0))

    def unpadded(self) -> Window:
        return dataclasses.replace(self, padding=((0, 0), (0, 0)))

    def output(self, extent: Sequence[int]) -> Pair:
        height, width = (
            max((length + sum(pads) - span) // stride + 1, 0)
            for length, pads, span, stride in zip(extent, self.padding, self.span, self.strides)
        )
        return height, width

    def pad(self, x: jax.Array, value: Value) -> jax.Array:
        if not self.is_padded:
            return x
        config = [(0, 0, 0), (*self.padding[0], 0), (*self.padding[1], 0), (0, 0, 0)]
        return lax.pad(x, jnp.asarray(value).astype(x.dtype), config)

    def taps(self, padded: jax.Array, examples: slice = slice(None)) -> Iterator[tuple[Pair, jax.Array]]:
        """For each position in the window, the values that it meets in already padded data."""
        first, last, _ = examples.indices(padded.shape[0])
        counts = self.unpadded().output(padded.shape[1:3])
        for tap in itertools.product(range(self.size[0]), range(self.size[1])):
            starts = [index * step if min(counts) else 0 for index, step in zip(tap, self.dilation)]
            stops = [start + max((n - 1) * step + 1, 0) for start, n, step in zip(starts, counts, self.strides)]
            bounds = (first, *starts, 0), (last, *stops, padded.shape[3])
            yield (tap[0], tap[1]), lax.slice(padded, *bounds, (1, *self.strides, 1))

    def reduce(self, combine: Callable[[jax.Array, jax.Array], jax.Array], padded: jax.Array) -> jax.Array:
        """Folds shifted slices along each axis in turn: height + width steps, which XLA vectorizes."""
        (height, width), (down, across), (tall, wide) = self.size, self.strides, self.dilation
        for part in (Window((height, 1), (down, 1), (tall, 1)), Window((1, width), (1, across), (1, wide))):
            padded = functools.reduce(combine, (tap for _, tap in part.taps(padded)))
        return padded

    def coverage(self, extent: Sequence[int]) -> np.ndarray:
        """How many taps fall inside the input, for each output position: shape (1, height, width, 1)."""
        counts = []
        for axis, outputs in enumerate(self.output(extent)):
            starts = np.arange(outputs) * self.strides[axis] - self.padding[axis][0]
            positions = starts[:, None] + np.arange(self.size[axis]) * self.dilation[axis]
            counts.append(((positions >= 0) & (positions < extent[axis])).sum(1))
        return np.outer(*counts).astype(np.int32)[None, :, :, None]


def pair(who: str, option: str, value: Any) -> Pair:
    values = _two(value)
    if values is None or not all(isinstance(v, int | np.integer) and v >= 1 for v in values):
        raise ValueError(f"{who}: got {option}={value!r}. Expected a positive integer, or one for each spatial axis.")
    return int(values[0]), int(values[1])


def explicit_padding(who: str, padding: Any) -> tuple[Pair, Pair]:
    sides: list[Any] = [_two(side) for side in _two(padding) or [None]]
    if None in sides or not all(isinstance(n, int | np.integer) and n >= 0 for side in sides for n in side):
        raise ValueError(
            f"{who}: got padding={padding!r}. Expected 'SAME', 'VALID', a count, or (before, after) counts for "
            "each spatial axis, none negative."
        )
    return (int(sides[0][0]), int(sides[0][1])), (int(sides[1][0]), int(sides[1][1]))


def _two(value: Any) -> tuple[Any, Any] | None:
    if isinstance(value, int | np.integer):
        return value, value
    return (value[0], value[1]) if isinstance(value, tuple | list | np.ndarray) and len(value) == 2 else None
