"""Operators that reach a jaxpr as several primitives: means, softmax, quotients and resizing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._ops.resize import Resize, ResizeBilinear, ResizeNearest
from .moves import without_ones
from .operators import AlongAxis, LogProbabilities, Probabilities
from .terms import RESHAPES, Term, in_order

# In pixels. A device adds up a rounded step, so its samples drift along a row.
_MOST_DRIFT = 1 / 64


class Reduced(NamedTuple):
    x: Term
    axes: tuple[int, ...]


def bare(term: Term) -> Term:
    """`term`, without the reshapes around it that only add or drop axes of size 1."""
    while True:
        if term.op in RESHAPES and without_ones(term.shape) == without_ones(term.inputs[0].shape):
            term = term.inputs[0]
        elif term.op == "select_n" and (choice := term.inputs[0].number) is not None:
            term = term.inputs[1 + int(choice)]
        else:
            return term


def summed(term: Term) -> Reduced | None:
    term = bare(term)
    return Reduced(term.inputs[0], tuple(map(int, term.params["axes"]))) if term.op == "reduce_sum" else None


def mean(term: Term) -> Reduced | None:
    term = bare(term)
    if term.op != "div" or (total := summed(term.inputs[0])) is None:
        return None
    return total if term.inputs[1].number == math.prod(total.x.shape[axis] for axis in total.axes) else None


def _lines_up(statistic: Term, reduced: Reduced) -> bool:
    """Whether a statistic has the shape that `keepdims` gives it."""
    return statistic.shape == tuple(1 if at in reduced.axes else n for at, n in enumerate(reduced.x.shape))


def softmax(term: Term) -> tuple[AlongAxis, Term] | None:
    """The operator and the logits, if `term` is a softmax or its logarithm."""
    op: type[AlongAxis]
    if term.op == "div" and term.inputs[0].op == "exp":
        op, shifted, total = Probabilities, term.inputs[0].inputs[0], summed(term.inputs[1])
    elif term.op == "sub" and bare(term.inputs[1]).op == "log":
        op, shifted, total = LogProbabilities, term.inputs[0], summed(bare(term.inputs[1]).inputs[0])
    else:
        return None
    if total is None or len(total.axes) != 1 or not _lines_up(term.inputs[1], total):
        return None
    (axis,), powers = total.axes, total.x
    logits = shifted
    if shifted.op == "sub" and shifted.inputs[0].shape == shifted.shape:
        # Softmax ignores whatever is the same along its axis.
        logits = shifted.inputs[0] if shifted.inputs[1].shape[axis : axis + 1] in ((), (1,)) else shifted
    if powers.op == "select_n" and powers.inputs[1].number == 0 and logits.op == "select_n":
        same_mask = _unbroadcast(powers.inputs[0]) is _unbroadcast(logits.inputs[0])
        powers = powers.inputs[2] if same_mask and logits.inputs[1].number == -np.inf else powers  # `where=`
    return (op(axis), logits) if powers.op == "exp" and powers.inputs[0] is shifted else None


def _unbroadcast(term: Term) -> Term:
    while term.op == "broadcast_in_dim":
        term = term.inputs[0]
    return term


class Reciprocal(NamedTuple):
    """Constants times `x` to the power of minus `power`, and then `moves`, innermost first."""

    x: Term
    power: float
    scales: list[Term]
    moves: list[Term]


def reciprocal(term: Term) -> Reciprocal | None:
    """`term` as 1 / x or 1 / √x, whose range is no guide to its precision."""
    if not term.varies:
        return None
    if term.op in RESHAPES and (found := reciprocal(term.inputs[0])):
        return None if any(x.number is None for x in found.scales) else found._replace(moves=[*found.moves, term])
    if (power := -exponent(term)) in (0.5, 1):
        return Reciprocal(term.inputs[0], power, [], [])
    constants = [x for x in term.inputs if not x.varies]
    if term.op == "div" and constants == [term.inputs[0]]:
        return Reciprocal(term.inputs[1], 1, constants, [])
    if term.op == "mul" and constants:
        varying = next(x for x in term.inputs if x.varies)
        found = None if varying.op == "mul" else reciprocal(varying)
        return found and found._replace(scales=found.scales + constants)
    return None


def exponent(term: Term) -> float:
    """The power to which `term` raises its first operand; 0 if it is no power."""
    if term.op in ("pow", "integer_pow"):
        return term.params.get("y") or term.inputs[-1].number or 0
    return {"sqrt": 0.5, "rsqrt": -0.5}.get(term.op, 0)


def is_length(term: Term) -> bool:
    """Whether it is the square root of a sum, such as a norm or a deviation."""
    if exponent(term) != 0.5:
        return False
    x = bare(term.inputs[0])
    while x.op in ("add", "sub", "mul", "div", "max") and x.varies:
        x = bare(next(operand for operand in x.inputs if operand.varies))
    return x.op == "reduce_sum"


def resize(x: Term, result: Term) -> Term:
    """A call of `jax.image.resize`, as our operator if a device samples where the call does, and else as it is."""
    if x.ndim != 4 or result is x or x.shape[::3] != result.shape[::3]:
        return result

    # The indices, or the weights of each axis before an einsum joins them in whatever order suits the batch size.
    def is_constant(term: Term) -> bool:
        return not term.varies and (term.op == "select_n" or not term.is_float)

    terms = in_order([result], lambda term: () if term is x or is_constant(term) else term.inputs)
    constants = [term.value for term in terms if is_constant(term)]
    size = result.shape[1], result.shape[2]
    sizes = [(old, new) for old, new in zip(x.shape, result.shape) if old != new]
    if any(term.op == "gather" for term in terms if term is not x):
        op: Resize = ResizeNearest(size, half_pixel_centers=True)
        expected = [np.minimum(np.floor(op.float_positions(old, new)), old - 1)[:, None] for old, new in sizes]
    else:
        op = ResizeBilinear(size, half_pixel_centers=True)
        positions = [(np.arange(new) + 0.5) * old / new - 0.5 for old, new in sizes]
        drifts = [np.abs(op.fixed_positions(*pair) / 1024 - exact).max() for pair, exact in zip(sizes, positions)]
        if max(drifts) > _MOST_DRIFT:
            return result
        rows = [(np.clip(exact, 0, old - 1), np.arange(old)[:, None]) for (old, _), exact in zip(sizes, positions)]
        expected = [np.maximum(1 - np.abs(exact - pixels), 0) for exact, pixels in rows]
    if not _are(constants, expected):
        return result
    return Term("resize", (x,), result.shape, result.dtype, {"op": op}, op.meaning, result.origin)


def _are(found: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> bool:
    return len(found) == len(expected) and all(
        any(a.shape == b.shape and np.allclose(a, b, rtol=0, atol=1e-4) for a in found) for b in expected
    )


def repeated_pixels(term: Term) -> Term | None:
    """The NHWC array whose rows or columns `term` repeats, as `jnp.repeat` does."""
    if term.op != "reshape" or term.ndim != 4 or (spread := term.inputs[0]).op != "broadcast_in_dim":
        return None
    x, kept = spread.inputs[0], spread.params["broadcast_dimensions"]
    if x.ndim != 4 or spread.ndim != 5 or x.shape != tuple(spread.shape[axis] for axis in kept):
        return None
    (added,) = set(range(5)).difference(kept)
    expected = tuple(size * spread.shape[added] if at == added - 1 else size for at, size in enumerate(x.shape))
    return (repeated_pixels(x) or x) if added in (2, 3) and term.shape == expected else None
