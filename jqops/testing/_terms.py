"""The terms of a loss. Their sum rounds away the small ones, whose gradients could then be anything."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from .._util.walk import walk


def terms_of(function: Callable[[list[Any]], Any], values: list[Any]) -> dict[str, jax.Array]:
    """The arrays that `function(values)`, a list of one scalar, finally sums or averages."""
    terms = _terms(jax.make_jaxpr(function)(values), values, 0)
    return {f"summand {number} of the output": array for number, array in enumerate(terms)}


def _terms(closed: Any, arguments: Sequence[Any], output: int) -> list[jax.Array]:
    jaxpr, get = closed.jaxpr, walk(closed, arguments)[1]
    producers = {result: equation for equation in jaxpr.eqns for result in equation.outvars}

    def unsummed(atom: Any) -> list[jax.Array]:
        if isinstance(atom, core.Literal):
            return []
        if (equation := producers.get(atom)) is None:
            return [get(atom)]
        name, operands = equation.primitive.name, equation.invars
        if name == "jit":
            return _terms(equation.params["jaxpr"], [*map(get, operands)], equation.outvars.index(atom))
        if name == "reduce_sum":
            return [get(operands[0])]
        constant = [isinstance(operand, core.Literal) for operand in operands]
        if name in ("add", "sub", "neg") or (name == "mul" and any(constant)) or (name == "div" and constant[1]):
            return [term for operand in operands for term in unsummed(operand)]
        return [get(atom)]

    return unsummed(jaxpr.outvars[output])
