"""3×3 convolutions by Winograd's F(2×2, 3×3): 16 products for a square of four pixels, in place of 36.

With its halves doubled, the transform is whole numbers that fit in 16 bits, and gives exactly four times each sum.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...._arithmetic.staging import Value, array_module
from ...._core.operator import Shape
from ..code import Index, Register
from ..machine import InstructionSet
from ..memory import View
from .kernel import BEGIN, END, Kernel, Place, Store, power_of_two, tile_count
from .lanes import cost
from .tile import Multiplier, Tile

_POINTS = 16
# With fewer channels the transforms cost more than they save. With more, four times a sum may pass 32 bits.
_DEPTHS = range(8, 2**31 // (4 * 9 * 255 * 255) + 1)
# With fewer squares, fetching the larger weights takes longer than the products that they save.
_FEWEST_SQUARES = 4


@dataclasses.dataclass(frozen=True)
class Winograd:
    """Sums of shape (N, H, W, channels), from padded row-major int16 steps of 8-bit codes, `depth` to a pixel."""

    shape: Shape
    depth: int
    tile: Tile

    @staticmethod
    def of(instructions: InstructionSet, shape: Shape, depth: int) -> Winograd | None:
        squares = shape[0] * tile_count(shape[1], 2) * tile_count(shape[2], 2)
        if min(shape[1:3]) < 2 or squares < _FEWEST_SQUARES or depth not in _DEPTHS or shape[3] < _DEPTHS.start:
            return None
        tile = Tile.fitting(instructions, squares, (1, depth, shape[3]), instructions.word_group, may_pair=True)
        return Winograd(shape, depth, tile)

    @property
    def reads_past_the_end(self) -> bool:
        return self.depth % self.tile.group != 0

    def packed(self, weights: Value) -> list[Value]:
        xp, weights = array_module(weights), weights.astype(np.int16)
        for _ in range(2):
            a, b, c = weights
            weights = xp.stack([a + a, a + b + c, a - b + c, c + c]).swapaxes(0, 1)
        return self.tile.packed(weights.reshape(_POINTS, 1, self.depth, -1))

    def write(self, kernel: Kernel, operands: Sequence[View], stores: Sequence[Store]) -> None:
        (x, *packed), tile, (batch, height, width, channels) = operands, self.tile, self.shape
        grid, depth = (batch, tile_count(height, 2), tile_count(width, 2)), self.depth + -self.depth % tile.group
        multiplier = Multiplier(kernel, tile, x.dtype, (), depth, packed)
        tiles = tile_count(math.prod(grid), tile.rows)
        groups, row_bytes, sum_bytes = multiplier.groups(tiles, _POINTS), 2 * depth, 4 * tile.width
        points, sums, row_terms = (kernel.stack(_POINTS * tile.rows * size) for size in (row_bytes, sum_bytes, 4))
        corners, square = kernel.stack(24 * tile.rows), kernel.stack(4 * sum_bytes)

        kernel.items = groups * tiles
        each_vector = _POINTS * (multiplier.work + 4) + 4 * cost([y for _, y in stores], tile.lanes)
        kernel.work = multiplier.panels * tiles * tile.rows * tile.vectors * each_vector
        with kernel.loop(END, BEGIN) as item:
            group, number = kernel.split(item, groups, tiles)
            first = kernel.tile_start(number, tile.rows, math.prod(grid))
            with kernel.loop(tile.rows) as row:
                example, down, across = kernel.split(kernel.sum((first, 1), (row, 1)), *grid)
                corner = [example, kernel.tile_start(down, 2, height), kernel.tile_start(across, 2, width)]
                for axis, index in enumerate(corner):
                    kernel.store(kernel.at(corners, (row, 24), (axis, 8)), kernel.sum((index, 1)))
                source = kernel.pointer(x, *(Place(index, [axis]) for axis, index in enumerate(corner)))
                _to_points(
                    kernel, source, x.strides[1:3], depth, kernel.at(points, (row, row_bytes)), tile.rows * row_bytes
                )
            if tile.paired:
                with kernel.loop(_POINTS * tile.rows) as at:
                    kernel.store(kernel.at(row_terms, (at, 4)), multiplier.row_term(kernel.at(points, (at, row_bytes))))
            with multiplier.panels_of(group, groups) as panel:
                with kernel.loop(_POINTS) as point:
                    rows = [
                        kernel.at(points, (point, tile.rows * row_bytes), (at, row_bytes)) for at in range(tile.rows)
                    ]
                    terms, own = (
                        kernel.at(base, (point, tile.rows * size)) for base, size in ((row_terms, 4), (sums, sum_bytes))
                    )
                    multiplier.multiply(rows, terms, kernel.sum((point, multiplier.panels), (panel, 1)), own)
                start = kernel.tile_start(panel, tile.width, channels)
                with kernel.loop(tile.rows) as row:
                    _to_square(kernel, tile, kernel.at(sums, (row, sum_bytes)), square)
                    corner = [kernel.load(kernel.at(corners, (row, 24), (axis, 8)), "i64") for axis in range(3)]
                    tile.finish(kernel, stores, square, start, 4, functools.partial(_in_square, kernel, corner))


def _in_square(kernel: Kernel, corner: Sequence[Index], pixel: Index) -> list[Place]:
    steps = [0, *kernel.split(pixel, 2, 2)]
    return [Place(kernel.sum((corner[axis], 1), (steps[axis], 1)), [axis]) for axis in range(3)]


def _to_points(kernel: Kernel, source: Register, strides: Shape, depth: int, points: Register, stride: int) -> None:
    add, subtract = (functools.partial(kernel.binary, name) for name in ("add", "sub"))
    lanes = min(2 * kernel.instructions.lanes, power_of_two(depth + 1) // 2)
    with kernel.loop(tile_count(depth, lanes)) as vector:
        start = (kernel.tile_start(vector, lanes, depth), 2)
        patch = [kernel.at(source, start, *zip(place, strides)) for place in itertools.product(range(4), repeat=2)]
        values = [kernel.load(pointer, "i16", lanes, invariant=True) for pointer in patch]
        values = _along_both_axes(
            lambda a, b, c, d: (subtract(a, c), add(b, c), subtract(c, b), subtract(b, d)), values
        )
        for point, value in enumerate(values):
            kernel.store(kernel.at(points, start, (point, stride)), value)


def _to_square(kernel: Kernel, tile: Tile, sums: Register, square: Register) -> None:
    add, subtract = (functools.partial(kernel.binary, name) for name in ("add", "sub"))
    with kernel.loop(tile.vectors) as vector:
        start = (vector, 4 * tile.lanes)
        pointers = (kernel.at(sums, start, (point, 4 * tile.rows * tile.width)) for point in range(_POINTS))
        values = [kernel.load(pointer, "i32", tile.lanes) for pointer in pointers]
        values = _along_both_axes(lambda a, b, c, d: (add(add(a, b), c), subtract(subtract(b, c), d)), values)
        for pixel, value in enumerate(values):
            kernel.store(kernel.at(square, start, (pixel, 4 * tile.width)), kernel.binary("ashr", value, 2))


def _along_both_axes(transform: Callable[..., Any], values: list[Register]) -> list[Register]:
    """For a 4×4 patch in row-major order."""
    columns = [transform(*values[column::4]) for column in range(4)]
    return [value for row in zip(*columns) for value in transform(*row)]
