"""Keeps weights that have diverged out of a graph, where quantizing would make codes of them."""

from __future__ import annotations

from typing import Any

import numpy as np
from jax.ad_checkpoint import checkpoint_name

from .._arithmetic.staging import is_traced

_PREFIX = "jqops finite: "


def finite(values: Any, what: str) -> Any:
    """`values`. NaN or infinity in them is an error now, or if they are traced, when they are captured."""
    if is_traced(values):
        return checkpoint_name(values, _PREFIX + what)
    if values is not None and not np.isfinite(np.asarray(values, np.float32)).all():
        raise diverged(what)
    return values


def required_by(equation: Any) -> str | None:
    """What `finite` called the operand of this equation, if it made the equation."""
    name = equation.params["name"] if equation.primitive.name == "name" else ""
    return name.removeprefix(_PREFIX) if name.startswith(_PREFIX) else None


def diverged(what: str) -> ValueError:
    return ValueError(
        f"{what} holds NaN or infinity, so training has diverged. Go back to an earlier checkpoint, and lower the "
        "learning rate or clip the gradients."
    )
