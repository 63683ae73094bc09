"""LayerNorm, GroupNorm, RMSNorm and unit vectors, in Flax's spelling or another."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from .patterns import Reduced, bare, exponent, mean, summed
from .terms import RESHAPES, Term, is_square, literal, unbroadcast_shape

# A floor under a length, or a number added to it, is taken for the usual epsilon if it is no larger than this.
_NEGLIGIBLE_LENGTH = 1.0001e-5


class Normalized(NamedTuple):
    # Has the elements of the result in their order, and perhaps another shape.
    x: Term
    axes: tuple[int, ...]
    epsilon: float
    centered: bool
    # Constants that multiply the result.
    scales: list[Term]
    # Whether it is the textbook LayerNorm, whose range goes by the name of its layer.
    is_layer_norm: bool


def normalized(term: Term) -> Normalized | None:
    """x or x − mean, over the root of a sum of its squares and an epsilon, times constants, in any order."""
    if term.op not in ("mul", "div"):
        return None
    factors: list[tuple[Term, float]] = []
    scales, pending = [], [(term, 1.0)]
    while pending:
        part, power = pending.pop()
        if not part.varies and power == 1:
            scales.append(part)
        elif part.op in ("mul", "div") and len(factors) + len(pending) < 4 and not _is_row_of(part, pending, factors):
            pending += [(part.inputs[0], power), (part.inputs[1], power if part.op == "mul" else -power)]
        elif not (part.number == 1 or part.varies):
            return None
        elif part.varies:
            factors.append((part, power))
    if len(factors) != 2:
        return None
    for (row, power), spread in (factors, factors[::-1]):
        if power == 1 and row.shape == term.shape and (found := _divided(row, *spread)):
            return found._replace(scales=scales + found.scales)
    return None


def _is_row_of(part: Term, *others: list[tuple[Term, float]]) -> bool:
    """Whether a product is itself what another factor measures, and so must stay whole."""
    lengths = (_length(*factor) for factors in others for factor in factors if factor[0].varies)
    return any(length and length.rows.x is part for length in lengths)


class _Length(NamedTuple):
    """√(share · the sum of the squares of `rows` + epsilon) + floor, brought to another shape by `reshapes`."""

    rows: Reduced
    centered: bool
    share: float
    epsilon: float
    floor: float
    reshapes: list[Term]


def _divided(row: Term, spread: Term, power: float) -> Normalized | None:
    length = _length(spread, power)
    if length is None or not _lines_up(spread, length.reshapes, length.rows, row.shape):
        return None
    (x, axes), centered = length.rows, length.centered
    if row.op == "sub" and row.inputs[1].number == 0:  # Flax's RMSNorm
        row = row.inputs[0]
    if not (_centering(row) == length.rows if centered else _holds(x, row)):
        return None
    weight = length.share * math.prod(x.shape[axis] for axis in axes)
    gains = [] if math.isclose(weight, 1) else [literal(weight**-0.5)]
    textbook = centered and x.shape == row.shape and not gains and not length.floor
    return Normalized(x, axes, (length.epsilon + length.floor**2) / (weight if gains else 1), centered, gains, textbook)


def _length(spread: Term, power: float) -> _Length | None:
    """The length that `spread` to the `power` divides by."""
    reshapes: list[Term] = []
    root, floor = _without_epsilon(spread, reshapes)
    if exponent(root) * power != -0.5 or (floor and (power > 0 or floor > _NEGLIGIBLE_LENGTH)):
        return None
    inner = _unreshaped(root.inputs[0], reshapes)
    variance, epsilon = _without_epsilon(inner, reshapes)
    if inner.op == "max" and epsilon > _NEGLIGIBLE_LENGTH**2:
        return None
    if variance.op == "max" and 0 in [x.number for x in variance.inputs]:
        variance = _unreshaped(next(x for x in variance.inputs if x.varies), reshapes)
    found = _variance(variance)
    return found and _Length(*found, epsilon, floor, reshapes)


def _variance(term: Term) -> tuple[Reduced, bool, float] | None:
    if term.op == "sub" and (squares := mean(term.inputs[0])) is not None and is_square(squares.x):
        rows, second = Reduced(squares.x.inputs[0], squares.axes), bare(term.inputs[1])
        share = 1 / math.prod(rows.x.shape[axis] for axis in rows.axes)
        return (rows, True, share) if is_square(second) and mean(second.inputs[0]) == rows else None
    divisor = term.inputs[1].number if term.op == "div" else 1.0
    squares = summed(term.inputs[0] if term.op == "div" else term)
    if squares is None or not is_square(squares.x) or divisor is None or divisor <= 0:
        return None
    x = squares.x.inputs[0]
    x = x.inputs[0] if x.op == "abs" else x
    if (centered := _centering(x)) is not None and centered.axes == squares.axes and centered.x.shape == x.shape:
        return centered, True, 1 / divisor
    return Reduced(x, squares.axes), False, 1 / divisor


def _centering(term: Term) -> Reduced | None:
    """The rows whose means `term` subtracts from them."""
    reshapes: list[Term] = []
    rows = mean(_unreshaped(term.inputs[1], reshapes)) if term.op == "sub" else None
    fits = rows and _holds(rows.x, term.inputs[0]) and _lines_up(term.inputs[1], reshapes, rows, term.shape)
    return rows if fits else None


def _holds(x: Term, source: Term) -> bool:
    return x is source or (x.op == "reshape" and x.inputs[0] is source)


def _without_epsilon(term: Term, reshapes: list[Term]) -> tuple[Term, float]:
    term = _unreshaped(term, reshapes)
    for x, number in (term.inputs, term.inputs[::-1]) if term.op in ("add", "max") else ():
        if number.number is not None and number.number >= 0:
            return _unreshaped(x, reshapes), number.number
    return term, 0.0


def _unreshaped(term: Term, reshapes: list[Term]) -> Term:
    """`term` without the reshapes and broadcasts around it, which are added to the list."""
    while True:
        if term.op in RESHAPES:
            reshapes.append(term)
            term = term.inputs[0]
        elif term.op == "select_n" and (choice := term.inputs[0].number) is not None:
            term = term.inputs[1 + int(choice)]
        else:
            return term


def _lines_up(statistic: Term, reshapes: list[Term], rows: Reduced, shape: tuple[int, ...]) -> bool:
    """Whether a statistic of each row, so reshaped and then broadcast to `shape`, meets that row's own elements."""
    kept = [1 if axis in rows.axes else size for axis, size in enumerate(rows.x.shape)]
    numbers, first = np.arange(math.prod(kept)).reshape(kept), reshapes[-1].inputs[0] if reshapes else statistic
    if math.prod(first.shape) != numbers.size:
        return False
    arrived = numbers.reshape(first.shape)
    for term in reversed(reshapes):
        spreads = term.op == "broadcast_in_dim"
        arrived = arrived.reshape(unbroadcast_shape(term) if spreads else term.shape)
        arrived = np.broadcast_to(arrived, term.shape)
    if shape == rows.x.shape and arrived.shape == numbers.shape:
        return np.array_equal(arrived, numbers)
    if math.prod(shape) != math.prod(rows.x.shape) or arrived.ndim not in (0, len(shape)):
        return False
    return np.array_equal(np.broadcast_to(arrived, shape).ravel(), np.broadcast_to(numbers, rows.x.shape).ravel())
