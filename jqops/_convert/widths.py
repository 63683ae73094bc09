"""Which results need 16 bits by their place in the model, whatever its data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from .steps import LINEAR, MOVES, Step
from .terms import in_order

# Probabilities in steps of 1/256 are a few percent off in rows of this length, and worse in longer ones.
LONGEST_8_BIT_SOFTMAX = 32
TABLES = frozenset({"lookup", "gelu", "exp", "hard_swish"})
# The width of their operands does not limit what they can tell apart near zero.
_SOURCES = LINEAR | TABLES | {"batch_matmul", "layer_norm", "softmax", "divide"}
_BOUNDED = frozenset({"sigmoid", "tanh", "softmax"})


def wide_steps(readers: Mapping[Step, Sequence[Step | None]]) -> set[Step]:
    """The steps that only lead to a divisor, a root or a jump, where the last bits count."""
    wide: set[Step] = set()

    def needs_bits(reader: Step | None, x: Step) -> bool:
        if reader is None:
            return False
        if reader.op in ("divide", "sqrt"):
            return x is reader.inputs[-1]
        if reader.op == "lookup":
            return reader.options["function"].jumps
        is_square = reader.op == "multiply" and reader.inputs[0] is reader.inputs[1]
        return reader in wide and reader.op not in _SOURCES and not is_square

    for step in reversed(list(readers)):
        if step.grid is None and step.op != "embed" and all(needs_bits(reader, step) for reader in readers[step]):
            wide.add(step)
    # An input has no error yet, so more bits keep it on the right side of a jump whatever else reads it.
    jumping = [step.inputs[0] for step in readers if step.op == "lookup" and step.options["function"].jumps]
    return wide.union(*((x, x.setter) for x in jumping if x.setter.op == "input"))


def wide_joins(results: Sequence[Step]) -> set[Step]:
    """The concatenations that put scores beside values of any size in one result, as a detector's does."""
    wide: set[Step] = set()
    for result in results:
        joins, parts = joined_parts(result)
        if len({part.op in _BOUNDED for part in parts}) == 2:
            wide.update(joins)
    return wide


def joined_parts(result: Step) -> tuple[list[Step], list[Step]]:
    """The concatenations that end in `result`, and the steps that they join."""

    def sources(step: Step) -> Iterator[Step]:
        if step.op == "concatenate":
            yield from step.sources
        elif step.op in MOVES or step.op in ("dequantize", "requantize"):
            yield step.inputs[0]

    found = in_order([result], sources)
    return [step for step in found if step.op == "concatenate"], [step for step in found if not [*sources(step)]]
