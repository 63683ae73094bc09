"""The whole numbers that a program takes its masks, its ids and its integer inputs to be."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .._arithmetic.staging import is_traced
from . import masks
from .program import Program, label_of
from .steps import VIEWS, Step


def holds(step: Step, values: Any) -> Any:
    """Whether `values`, the last operand of one of `Program.integer_steps`, are what it takes."""
    (low, high), values = _bounds(step), values.astype(np.float32)
    return ((values == values.round()) & (values >= low) & (values <= high)).all()


def check_inputs(program: Program, inputs: Sequence[Any]) -> None:
    """Refuses inputs with other values, unless they are traced and so cannot be seen."""
    for step in program.integer_steps:
        x = step.inputs[-1]
        while x.op in VIEWS:
            x = x.inputs[0]
        if x.op == "input" and not is_traced(given := inputs[x.options["index"]]):
            with jax.core.eval_context():
                if not holds(step, given):
                    raise outside(program, step, "")


def outside(program: Program, step: Step, where: str) -> ValueError:
    source, (low, high) = step.inputs[-1].setter, _bounds(step)
    problem = f"{label_of(source)!r}{where} is not all whole numbers from {low} to {high}."
    if "ids" in step.options:
        return step.origin.error(f"{problem} The model compares them as ids; pad with a number in that range.")
    if not step.options["is_mask"]:
        return ValueError(f"quantize_model: {problem} Pass it as floats.")
    reader = step
    for later in program.steps:
        reader = (
            later if reader in later.inputs and not (reader.origin.tracebacks and reader.op not in VIEWS) else reader
        )
    if any(other.op == "quantize" and other.inputs[0] is source for other in program.steps):
        return masks.compares_values(reader.origin, f"the input {label_of(source)!r}")
    return reader.origin.error(
        f"{problem} The model uses it as a mask; compute the mask outside, and pass it as an input of its own."
    )


def _bounds(step: Step) -> tuple[int, int]:
    if "ids" in step.options:
        return step.options["ids"]
    grid = step.grid(step.dtype)  # type: ignore[misc]
    return (0, 1) if step.options["is_mask"] else (grid.qmin - int(grid.zero_point), grid.qmax - int(grid.zero_point))
