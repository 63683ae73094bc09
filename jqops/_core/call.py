"""One application of an operator, split into what is known while tracing and what is not."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from .._arithmetic.staging import Value, is_traced
from .operator import Context, Operand, Operator


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """Holds the concrete leaves itself, so that they stay concrete inside `custom_vjp` and in a jaxpr."""

    op: Operator
    # Without its `out`, which is among the leaves.
    context: Context
    structure: Any
    # The leaves of (operands, out), with None for each traced one.
    known: tuple[Value | None, ...]

    @staticmethod
    def split(op: Operator, context: Context, operands: Sequence[Operand]) -> tuple[Call, list[jax.Array]]:
        leaves, structure = jax.tree.flatten((tuple(operands), context.out))
        known = tuple(None if is_traced(leaf) else leaf for leaf in leaves)
        return Call(op, context.with_out(None), structure, known), [leaf for leaf in leaves if is_traced(leaf)]

    def join(self, traced: Sequence[Any]) -> tuple[Context, tuple[Operand, ...]]:
        """The context and the operands, with `traced` in the places of the traced leaves."""
        rest = iter(traced)
        operands, out = self.structure.unflatten([next(rest) if leaf is None else leaf for leaf in self.known])
        return self.context.with_out(out), operands

    # JAX's caches hold a primitive's callable parameters weakly, and would keep any other, with its weights.
    __call__ = join

    def __repr__(self) -> str:
        return repr(self.op)
