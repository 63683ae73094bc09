"""The whole numbers that a program takes its masks, its ids and its integer inputs to be."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .._arithmetic.staging import is_traced
from .._ops.quantization import Quantize
from . import masks
from .kinds import VIEWS
from .operators import Embed, Input
from .program import Program, label_of
from .wires import Wire


def holds(wire: Wire, values: Any) -> Any:
    """Whether `values`, the last operand of one of `Program.integer_wires`, are what it takes."""
    (low, high), values = _bounds(wire), values.astype(np.float32)
    return ((values == values.round()) & (values >= low) & (values <= high)).all()


def check_inputs(program: Program, inputs: Sequence[Any]) -> None:
    """Refuses inputs with other values, unless they are traced and so cannot be seen."""
    for wire in program.integer_wires:
        x = wire.inputs[-1]
        while isinstance(x.op, VIEWS):
            x = x.inputs[0]
        if isinstance(x.op, Input) and not is_traced(given := inputs[x.node.inputs[0]]):
            with jax.core.eval_context():
                if not holds(wire, given):
                    raise outside(program, wire, "")


def outside(program: Program, wire: Wire, where: str) -> ValueError:
    source, (low, high) = wire.inputs[-1].setter, _bounds(wire)
    problem = f"{label_of(source)!r}{where} is not all whole numbers from {low} to {high}."
    if isinstance(wire.op, Embed):
        return wire.origin.error(f"{problem} The model compares them as ids; pad with a number in that range.")
    if not wire.op.is_mask:
        return ValueError(f"quantize_model: {problem} Pass it as floats.")
    reader = wire
    for later in program.wires:
        if reader in later.inputs and (isinstance(reader.op, VIEWS) or not reader.origin.tracebacks):
            reader = later
    if any(other.inputs[0] == source for other in program.of_type(Quantize)):
        return masks.compares_values(reader.origin, f"the input {label_of(source)!r}")
    return reader.origin.error(
        f"{problem} The model uses it as a mask; compute the mask outside, and pass it as an input of its own."
    )


def _bounds(wire: Wire) -> tuple[int, int]:
    if ids := getattr(wire.op, "ids", None):
        return ids
    grid = wire.grid(wire.code_type)
    return (0, 1) if wire.op.is_mask else (grid.qmin - int(grid.zero_point), grid.qmax - int(grid.zero_point))
