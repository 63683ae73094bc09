"""For a runtime that has no mean, and whose pools keep their input's range."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._arrays.window import Window
from .._ops.pool import AvgPool
from .._ops.reduce import Mean
from . import moves
from .wires import Wire, emit, rewritten


def means_as_pools(results: Sequence[Wire]) -> list[Wire]:
    def pooled(wire: Wire, _: Any) -> Wire:
        if not (isinstance(wire.op, Mean) and wire.op.axes == (1, 2) and wire.inputs[0].ndim == 4):
            return wire
        (x,) = wire.inputs
        return moves.reshape(emit(AvgPool(Window(x.shape[1:3])), [x], wire.origin), wire.shape, wire.origin)

    return rewritten(results, pooled)
