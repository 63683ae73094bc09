"""Which results need 16 bits by their place in the model, whatever its data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from .._ops.elementwise import Multiply
from .._ops.joining import Concatenate
from .._ops.linear import Linear
from .._ops.lookup import Lookup
from .._ops.quantization import Dequantize, Requantize
from .._ops.sigmoid import Squash
from .kinds import TABLES
from .operators import Divide, Embed, Input, Normalize, Probabilities
from .scalar import Formula
from .terms import in_order
from .wires import Wire

# Probabilities in steps of 1/256 are a few percent off in rows of this length, and worse in longer ones.
LONGEST_8_BIT_SOFTMAX = 32
# The width of their operands does not limit what they can tell apart near zero.
_SOURCES = (Linear, *TABLES, Normalize, Probabilities)


def jumps(op: object) -> bool:
    return isinstance(op, Lookup) and isinstance(op.function, Formula) and op.function.jumps


def wide_wires(readers: Mapping[Wire, Sequence[Wire | None]]) -> set[Wire]:
    """The results that only lead to a divisor, a root or a jump, where the last bits count."""
    wide: set[Wire] = set()

    def needs_bits(reader: Wire | None, x: Wire) -> bool:
        if reader is None:
            return False
        if isinstance(reader.op, Divide):
            return x == reader.inputs[-1]
        is_square = isinstance(reader.op, Multiply) and reader.inputs[0] == reader.inputs[1]
        return jumps(reader.op) or (reader in wide and not isinstance(reader.op, _SOURCES) and not is_square)

    for wire in reversed(list(readers)):
        if (
            wire.grid is None
            and not isinstance(wire.op, Embed)
            and all(needs_bits(reader, wire) for reader in readers[wire])
        ):
            wide.add(wire)
    # An input has no error yet, so more bits keep it on the right side of a jump whatever else reads it.
    jumping = [wire.inputs[0] for wire in readers if jumps(wire.op)]
    return wide.union(*((x, x.setter) for x in jumping if isinstance(x.setter.op, Input)))


def wide_joins(results: Sequence[Wire]) -> set[Wire]:
    """The concatenations that put scores beside values of any size in one result, as a detector's does."""
    wide: set[Wire] = set()
    for result in results:
        joins, parts = joined_parts(result)
        if len({isinstance(part.op, Squash | Probabilities) for part in parts}) == 2:
            wide.update(joins)
    return wide


def joined_parts(result: Wire) -> tuple[list[Wire], list[Wire]]:
    """The concatenations that end in `result`, and the parts that they join."""

    def sources(wire: Wire) -> Iterator[Wire]:
        if isinstance(wire.op, Concatenate):
            yield from wire.sources
        elif wire.kind.moves or isinstance(wire.op, Dequantize | Requantize):
            yield wire.inputs[0]

    found = in_order([result], sources)
    return [wire for wire in found if isinstance(wire.op, Concatenate)], [
        wire for wire in found if not [*sources(wire)]
    ]
