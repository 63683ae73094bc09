"""Operators that work on packed data as it lies."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .._arrays.layout import Blocking
from .._arrays.packed import Packed, moved, unpacked
from .._arrays.qarray import QArray, assemble
from .backend import compute
from .operator import Codes, Context, Operand, Operator, Wrapper


@dataclasses.dataclass(frozen=True)
class Blocked(Wrapper):
    """`op` on physical arrays, with the padding kept out of its gradients and zero in its result."""

    operands: tuple[Blocking | None, ...]
    # None if the result is a logical array.
    result: Blocking | None
    name = "blocked"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.__dict__.update(quantizes=self.op.quantizes)

    def meaning(self, *operands: Any) -> jax.Array:
        return _meaning(self, *operands)

    def integer(self, context: Context, *operands: Any) -> Codes:
        codes, passes = compute(self.op, context, *operands)
        return Codes(_cleared(self.result, codes), passes)


@functools.partial(jax.jit, static_argnums=0)
def _meaning(op: Blocked, *operands: Any) -> jax.Array:
    return _cleared(op.result, op.op.meaning(*map(_cleared, op.operands, operands)))


def _cleared(blocking: Blocking | None, data: Any) -> Any:
    return data if blocking is None else blocking.filled(data)


def leading_blocking(op: Operator, operands: Sequence[Operand]) -> Blocking | None:
    """The blocking of the packed operand that decides the result's layout, if one does."""
    if not any(isinstance(x, Packed) for x in operands):
        return None
    if not op.elementwise:
        return operands[0]._blocking if isinstance(operands[0], Packed) else None
    arrays = [x for at, x in enumerate(operands) if _is_elementwise_operand(op, at, x)]
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    return next((x._blocking for x in arrays if isinstance(x, Packed) and x.shape == shape), None)


def on_physical_data(
    op: Operator, context: Context, operands: Sequence[Operand], blocking: Blocking
) -> tuple[Blocked, list[Operand]] | None:
    """The operator and the operands that do the same work in `blocking`; None if it has to unpack."""
    parameters = [context.out, *(getattr(x, "qparams", None) for x in operands)]
    if any(qparams is not None and qparams.axis is not None for qparams in parameters):
        return None
    if (found := op.on_blocks(context, blocking)) is None:
        return None
    blockings: list[Blocking | None] = []
    physical = []
    for at, x in enumerate(operands):
        if isinstance(x, Packed) and x._blocking == blocking:
            blockings.append(blocking)
            physical.append(x._physical)
        elif _is_elementwise_operand(op, at, x):
            blockings.append(own := _broadcasting(blocking, x.shape))
            physical.append(moved(unpacked(x), own.pack))
        else:
            blockings.append(None)
            physical.append(unpacked(x))
    return Blocked(found[0], tuple(blockings), found[1]), physical


def logical_type(x: Operand) -> Operand:
    """For packed data, a stand-in for the logical array that checks can look at."""
    if not isinstance(x, Packed):
        return x
    data = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return assemble(data, x.qparams) if isinstance(x._physical, QArray) else data


def _is_elementwise_operand(op: Operator, position: int, x: Operand) -> bool:
    return op.elementwise and x is not None and (position == 0 or position not in op.plain_operands)


def _broadcasting(blocking: Blocking, shape: tuple[int, ...]) -> Blocking:
    rank = len(blocking.shape)
    shape = (1,) * (rank - len(shape)) + shape
    return Blocking(blocking.layout, shape, tuple(a for a in range(-rank, 0) if shape[a] != blocking.shape[a]))
