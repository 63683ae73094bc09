"""Matrix products and convolutions, on tiles of sums that stay in registers."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...._arithmetic.staging import Value, array_module
from ...._core.operator import Shape
from ..code import Index, Register, literal
from ..machine import InstructionSet
from ..memory import View, merged
from .kernel import BEGIN, END, Kernel, Place, Store, tile_count
from .lanes import ELEMENTS, Lanes, cost

# The weights that all the pixels meet before any meets the next ones. They stay in the second-level cache.
CACHED_WEIGHTS = 128 << 10
# Each row needs a general register for its address.
_MOST_ROWS = 8
# With fewer sums than this, each waits for its own last step.
_LATENCY = 8


class Tile(NamedTuple):
    """The sums in registers: `rows` pixels by `vectors` vectors of `lanes` channels, each adding `group` products."""

    rows: int
    vectors: int
    lanes: int
    group: int

    @staticmethod
    def fitting(instructions: InstructionSet, pixels: int, channels: int, depth: int, group: int) -> Tile:
        def instruction_count(tile: Tile) -> float:
            sums = tile.rows * tile.vectors
            step = max(sums + (tile.rows + tile.vectors) / 3 + 0.5, _LATENCY if instructions.byte_type else 0)
            tiles = tile_count(pixels, tile.rows) * tile_count(channels, tile.width)
            return tiles * (step * tile_count(depth, group) + 8 * sums + 2 * tile.rows + 4 * tile.vectors + 8)

        lanes = next(lanes for lanes in (4, 8, 16) if lanes >= min(channels, instructions.lanes))
        shapes = itertools.product(range(1, min(pixels, _MOST_ROWS) + 1), (1, 2, 3, 4, 8))
        # The weights of a step stay in registers if several rows use them. Two more hold a pixel and a product.
        fit = [(m, n) for m, n in shapes if m * n + n * (m > 1) + 2 <= instructions.registers]
        return min((Tile(rows, vectors, lanes, group) for rows, vectors in fit), key=instruction_count)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def packed(self, weights: Value) -> Value:
        """(matrices, runs, run, channels) weights, in the order in which `multiply` reads them."""
        xp, (matrices, runs, run, channels) = array_module(weights), weights.shape
        if channels > self.width and channels % self.width:
            weights = xp.concatenate([weights[..., : -(channels % self.width)], weights[..., -self.width :]], -1)
        if run % self.group or channels < self.width:
            weights = xp.pad(weights, [(0, 0), (0, 0), (0, -run % self.group), (0, max(self.width - channels, 0))])
        panels = weights.reshape(matrices, -1, self.group, tile_count(channels, self.width), self.width)
        return panels.transpose(0, 3, 1, 4, 2)

    def multiply(
        self,
        kernel: Kernel,
        rows: Sequence[Register],
        axes: Sequence[tuple[int, int]],
        weights: Register,
        types: Sequence[np.dtype],
        sums: Register,
    ) -> None:
        """Stores at `sums` the products of a panel of weights with `rows`, walked by the sizes and strides of `axes`."""
        (element, stored), size = (ELEMENTS[dtype] for dtype in types), self.lanes * self.group
        totals = [[kernel.variable(literal(0, "i32", self.lanes)) for _ in range(self.vectors)] for _ in rows]
        with contextlib.ExitStack() as loops:
            steps = [loops.enter_context(kernel.loop(count)) for count, _ in axes]
            spans = [math.prod(count for count, _ in axes[at + 1 :]) for at in range(len(axes))]
            stride = size * types[1].itemsize
            weights = kernel.at(weights, *((step, span * self.vectors * stride) for step, span in zip(steps, spans)))
            columns = [kernel.load(kernel.at(weights, (at, stride)), stored, size) for at in range(self.vectors)]
            columns = [column if stored == element else kernel.cast("sext", column, element) for column in columns]
            for row, own in zip(rows, totals):
                pointer = kernel.at(row, *((step, stride) for step, (_, stride) in zip(steps, axes)))
                word = kernel.load(pointer, f"i{8 * self.group * types[0].itemsize}")
                pixel = kernel.cast("bitcast", kernel.splat(word, self.lanes), element, size)
                for total, column in zip(own, columns):
                    total.set(kernel.instructions.dot(kernel, total.get(), pixel, column))
        for at, total in enumerate(itertools.chain(*totals)):
            kernel.store(kernel.at(sums, (at, 4 * self.lanes)), total.get())

    def finish(self, kernel: Kernel, stores: Sequence[Store], places: list[Place], start: Index, sums: Register) -> None:
        """Stores what follows from one row of sums, for the channels from `start` on."""
        channels, axis = stores[0][0].shape[-1], len(stores[0][0].shape) - 1
        lanes = Lanes(kernel, [*places, Place(start, [axis])], axis, min(channels, self.width), self.width)
        lanes.store(stores, kernel.load(sums, "i32", self.width))


@dataclasses.dataclass(frozen=True)
class Product:
    """Sums of shape (..., channels), from a row-major input and packed weights. Strides count elements."""

    shape: Shape
    # For each axis of the result but the last, the step in the input, and in the list of weight matrices.
    strides: Shape
    matrix_strides: Shape
    # The sizes and strides that lead to each run of neighbouring values, and a run's length.
    taps: tuple[tuple[int, int], ...]
    run: int
    tile: Tile

    @property
    def reads_past_the_end(self) -> bool:
        """A run's last group is read whole, and the extra values meet weights of zero."""
        return self.run % self.tile.group != 0

    def write(self, kernel: Kernel, operands: Sequence[View], stores: Sequence[Store]) -> None:
        (x, weights), tile, (*shape, channels) = operands, self.tile, self.shape
        itemsize, (_, panels, steps, *_) = x.dtype.itemsize, weights.shape
        panel_bytes = steps * tile.width * tile.group * weights.dtype.itemsize
        x = _walked(x, shape, self.strides, itemsize)
        weights = _walked(weights, shape, self.matrix_strides, panels * panel_bytes)
        outer = [axis for axis, stride in enumerate(self.matrix_strides) if stride]
        inner = [axis for axis in range(len(shape)) if axis not in outer]
        matrices, pixels = (math.prod(shape[axis] for axis in axes) for axes in (outer, inner))
        tiles = tile_count(pixels, tile.rows)
        groups, together = grouped(panels, panel_bytes, matrices * tiles)
        walk = [*self.taps, (tile_count(self.run, tile.group), tile.group)]
        axes = merged([size for size, _ in walk], [stride * itemsize for _, stride in walk])
        lines = merged([shape[axis] for axis in inner], [x.strides[axis] for axis in inner]) or [(1, 0)]

        kernel.items, sums = matrices * groups * tiles, kernel.stack(4 * tile.rows * tile.width)
        each_sum = steps * (1 if kernel.instructions.byte_type else 2) + cost([y for _, y in stores], tile.lanes)
        kernel.work = matrices * panels * tiles * tile.rows * tile.vectors * each_sum
        with kernel.loop(END, BEGIN) as item:
            matrix, group, number = kernel.split(item, matrices, groups, tiles)
            first, among = kernel.tile_start(number, tile.rows, pixels), Place(matrix, outer)

            def pixel(row: Index) -> list[Place]:
                return [among, Place(kernel.sum((first, 1), (row, 1)), inner)]

            if len(lines) == 1 or lines[-1][0] % tile.rows == 0:
                rows = [kernel.at(kernel.pointer(x, *pixel(0)), (row, lines[-1][1])) for row in range(tile.rows)]
            else:
                rows = [kernel.pointer(x, *pixel(row)) for row in range(tile.rows)]
            with panel_loop(kernel, group, together, panels) as panel:
                own = kernel.at(kernel.pointer(weights, among), (panel, panel_bytes))
                tile.multiply(kernel, rows, axes, own, (x.dtype, weights.dtype), sums)
                start = kernel.tile_start(panel, tile.width, channels)
                with kernel.loop(tile.rows) as row:
                    tile.finish(kernel, stores, pixel(row), start, kernel.at(sums, (row, 4 * tile.width)))


def grouped(panels: int, panel_bytes: int, items: int) -> tuple[int, int]:
    """Into how many groups of how many panels to cut the weights: for the cache, and for threads to share."""
    groups = max(tile_count(panels, max(CACHED_WEIGHTS // panel_bytes, 1)), min(panels, tile_count(8, items)))
    together = tile_count(panels, groups)
    return tile_count(panels, together), together


def panel_loop(kernel: Kernel, group: Index, together: int, panels: int) -> Any:
    if together == panels:
        return kernel.loop(panels)
    return kernel.loop(kernel.minimum(kernel.sum((group, together), (together, 1)), panels), kernel.sum((group, together)))


def _walked(view: View, shape: Sequence[int], strides: Shape, unit: int) -> View:
    return dataclasses.replace(view, shape=tuple(shape), strides=tuple(stride * unit for stride in strides))
