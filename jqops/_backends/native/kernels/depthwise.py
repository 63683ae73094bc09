"""Depthwise convolutions of int16 values, on a few neighbouring pixels that share their loads."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Sequence

from ...._arithmetic.staging import Value, array_module
from ...._arrays.window import Pair, Window
from ...._core.operator import Shape
from ..code import Index, Register, literal
from ..machine import InstructionSet
from ..memory import View
from .kernel import BEGIN, END, Kernel, Place, Store, power_of_two, tile_count
from .lanes import cost
from .tile import Tile

# The window is unrolled, so a larger one goes to the loops of a grouped convolution.
MOST_TAPS = 256


@dataclasses.dataclass(frozen=True)
class Depthwise:
    """Sums of shape (N, H, W, C), from padded row-major data."""

    shape: Shape
    window: Window
    tile: Tile

    @staticmethod
    def of(instructions: InstructionSet, shape: Shape, window: Window) -> Depthwise:
        lanes, most = min(max(power_of_two(shape[3]) // 2, 4), instructions.lanes), instructions.registers // 4
        runs = range(1, min(shape[2], most, max(128 // window.area, 1)) + 1)
        run = min(runs, key=lambda run: tile_count(shape[2], run) * (run + 0.5))
        return Depthwise(shape, window, Tile(run, 2, lanes, instructions.word_group))

    @property
    def reads_past_the_end(self) -> bool:
        return self.shape[3] < self.tile.width

    @property
    def taps(self) -> list[tuple[Pair, ...]]:
        """The taps that are multiplied at once. Those above each other serve every pixel that meets their column."""
        height, width = self.window.size
        if self.tile.group == 1:
            return [(tap,) for tap in itertools.product(range(height), range(width))]
        columns = [((y, x), (y + 1, x)) for y in range(0, height - 1, 2) for x in range(width)]
        return [*columns, *(((height - 1, x), (height - 1, x + 1)) for x in range(0, width * (height % 2), 2))]

    @property
    def order(self) -> list[int]:
        """The channel of each lane. x86 interleaves two vectors within each 128 bits."""
        channels = range(self.tile.width)
        return sorted(channels, key=lambda channel: channel & 4) if self.tile.group == 2 else [*channels]

    def packed(self, weights: Value) -> Value:
        """(height, width, channels) weights, in the order in which the kernel reads them."""
        xp, width, channels = array_module(weights), self.tile.width, self.shape[3]
        weights = xp.pad(weights, [(0, 0), (0, 1), (0, max(width - channels, 0))])
        starts = [min(start, max(channels - width, 0)) for start in range(0, channels, width)]
        stride = weights.shape[2]
        places = [
            [[(y * weights.shape[1] + x) * stride + start + lane for y, x in taps] for lane in self.order]
            for start in starts
            for taps in self.taps
        ]
        return weights.reshape(-1)[xp.asarray(places)]

    def write(self, kernel: Kernel, operands: Sequence[View], stores: Sequence[Store]) -> None:
        (x, weights), tile, (batch, height, width, channels) = operands, self.tile, self.shape
        (down, across), blocks = self.window.strides, tile_count(channels, tile.width)
        corners = x.sliced([range(batch), range(0, height * down, down), range(0, width * across, across), range(1)])
        tap_bytes, sums = 2 * tile.width * tile.group, kernel.stack(4 * tile.rows * tile.width)
        kernel.items = batch * height
        each_sum = 3 * len(self.taps) + cost([y for _, y in stores], tile.lanes)
        kernel.work = math.prod(self.shape[:3]) * 2 * blocks * each_sum
        with kernel.loop(END, BEGIN) as item, kernel.loop(blocks) as block:
            line, start = Place(item, (0, 1)), kernel.tile_start(block, tile.width, channels)
            own = kernel.at(kernel.pointer(weights), (block, len(self.taps) * tap_bytes))
            with kernel.loop(tile_count(width, tile.rows)) as run:
                first = kernel.tile_start(run, tile.rows, width)
                corner = kernel.at(kernel.pointer(corners, line, Place(first, [2])), (start, 2))
                for pixel, total in enumerate(self._sums(kernel, corner, x.strides[1:3], own)):
                    kernel.store(kernel.at(sums, (pixel, 4 * tile.width)), total)

                def places(pixel: Index) -> list[Place]:
                    return [line, Place(kernel.sum((first, 1), (pixel, 1)), [2])]

                tile.finish(kernel, stores, sums, start, tile.rows, places)

    def _sums(self, kernel: Kernel, corner: Register, strides: Shape, weights: Register) -> list[Register]:
        tile, window, order = self.tile, self.window, self.order
        last = (tile.rows - 1) * window.strides[1] + window.span[1] - 1
        # By the places that are read together, the pixels and taps that use them.
        uses = collections.defaultdict(list)
        for pixel, (number, taps) in itertools.product(range(tile.rows), enumerate(self.taps)):
            # A tap past the window has a weight of zero, and may read anything.
            places = (
                (min(pixel * window.strides[1] + x * window.dilation[1], last), y * window.dilation[0]) for y, x in taps
            )
            uses[tuple(places)].append((pixel, number))
        totals, size = [[literal(0, "i32", tile.lanes)] * 2 for _ in range(tile.rows)], tile.lanes * tile.group
        for read in sorted(uses):
            pointers = [kernel.at(corner, (y, strides[0]), (x, strides[1])) for x, y in read]
            a, *b = (kernel.reload(pointer, "i16", tile.width) for pointer in pointers)
            for half in (0, 1):
                lanes = order[half * tile.lanes :][: tile.lanes]
                values = kernel.shuffle(a, (lane + tile.width * at for lane in lanes for at in range(tile.group)), *b)
                for pixel, number in uses[read]:
                    factors = kernel.reload(kernel.at(weights, (2 * number + half, 2 * size)), "i16", size)
                    totals[pixel][half] = kernel.instructions.dot(kernel, totals[pixel][half], values, factors)
        return [kernel.shuffle(low, map(order.index, range(tile.width)), high) for low, high in totals]
