"""One function of a native program, and the addresses that it works at."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from ..code import Code, Index, Register
from ..expression import Expression
from ..machine import InstructionSet
from ..memory import Buffer, View, aligned, merged

Store: TypeAlias = tuple[View, Expression]
SIGNATURE = "ptr %bases, ptr %operands, i64 %begin, i64 %end"
BEGIN, END = Register("%begin", "i64"), Register("%end", "i64")


class Place(NamedTuple):
    """A position along some axes, counted in row-major order."""

    number: Index
    axes: Sequence[int]


class Kernel(Code):
    """Computes the items from `BEGIN` to `END`, any of which may run beside any other.

    Its operands are pairs of a base's number and an offset, so the same code serves every layer of its shape.
    The first operand holds its constants.
    """

    def __init__(self, instructions: InstructionSet) -> None:
        super().__init__()
        self.instructions = instructions
        self.items = 1
        # Roughly how many vector instructions all the items take.
        self.work = 0
        self.constants: dict[Buffer, int] = {}
        self.constant_bytes = 0
        self.buffers: dict[Buffer, Register] = {}
        self._constant_base = self._operand(0)

    def pointer(self, view: View, *places: Place) -> Register:
        buffer = view.buffer
        if buffer.data is None:
            if buffer not in self.buffers:
                self.buffers[buffer] = self._operand(1 + len(self.buffers))
            base, offset = self.buffers[buffer], view.offset
        else:
            if buffer not in self.constants:
                self.constants[buffer] = self.constant_bytes
                self.constant_bytes += aligned(buffer.size)
            base, offset = self._constant_base, self.constants[buffer] + view.offset
        return self.at(base, *(term for place in places for term in self._terms(view, place)), (offset, 1))

    def split(self, index: Index, *sizes: int) -> list[Index]:
        """The digits of `index`, which counts through `sizes` in row-major order."""
        digits: list[Index] = []
        for at in reversed(range(len(sizes))):
            leading = math.prod(sizes[:at]) == 1
            digits.append(0 if sizes[at] == 1 else index if leading else self.binary("urem", index, sizes[at]))
            index = index if leading else self._quotient(index, sizes[at])
        return digits[::-1]

    def tile_start(self, tile: Index, size: int, length: int, tiles: int | None = None) -> Index:
        """Where a tile begins. The last one moves back to end with the axis, and so repeats some results."""
        start = self.sum((tile, size))
        return start if (tiles or -(-length // size)) * size == length else self.minimum(start, max(length - size, 0))

    def _terms(self, view: View, place: Place) -> list[tuple[Index, int]]:
        runs = merged(*([each[axis] for axis in place.axes] for each in (view.shape, view.strides)))
        terms, inner, carried = [], 1, 0
        for size, stride in reversed(runs):
            # Each step of an outer axis corrects what the inner one has run on by, so no remainder is needed.
            terms.append((self._quotient(place.number, inner), stride - carried))
            inner, carried = inner * size, size * stride
        return terms[::-1]

    def _quotient(self, index: Index, divisor: int) -> Index:
        if not isinstance(index, Register):
            return index // divisor
        return index if divisor == 1 else self.binary("udiv", index, divisor)

    def _operand(self, number: int) -> Register:
        with self.at_entry():
            pair = self.at(Register("%operands", "ptr"), (number, 16))
            base = self.load(self.at(Register("%bases", "ptr"), (self.load(pair, "i64"), 8)), "ptr")
            return self.at(base, (self.load(self.at(pair, (1, 8)), "i64"), 1))


def tile_count(length: int, size: int) -> int:
    return -(-length // size)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
