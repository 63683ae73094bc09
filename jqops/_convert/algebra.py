"""Decides whether two functions of one number are the same, by algebra on each interval between their corners.

Values at some points would say nothing of the others. What this cannot show counts as different.
"""

from __future__ import annotations

import collections
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

# The unknown, or (function, argument's terms, exponent). A monomial is a sorted tuple of them.
Factor: TypeAlias = Any
Function: TypeAlias = Callable[["Expression"], "Expression"]

_X = "x"
_MOST_TERMS = _MOST_CORNERS = 16
_TOLERANCE = 1e-5
_NUMERIC: dict[str, Callable[[float], float]] = {"exp": math.exp, "tanh": math.tanh, "erf": math.erf}
_ORDERINGS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}


class Undecided(Exception):
    """The function is beyond this algebra."""


class Expression:
    """A polynomial in the unknown and in smooth functions of such polynomials, valid near the point `at`.

    Every comparison adds the place where it would come out otherwise to `corners`.
    """

    def __init__(self, terms: Mapping[tuple[Factor, ...], float], at: float, corners: set[float]) -> None:
        self.terms, self.at, self.corners = {key: value for key, value in terms.items() if value != 0}, at, corners
        if len(self.terms) > _MOST_TERMS or any(len(key) > _MOST_TERMS for key in self.terms):
            raise Undecided

    @property
    def number(self) -> float | None:
        return self.terms.get((), 0.0) if self.terms.keys() <= {()} else None

    def like(self, value: Any) -> Expression:
        return value if isinstance(value, Expression) else Expression({(): float(value)}, self.at, self.corners)

    def __add__(self, other: Any) -> Expression:
        terms = self.like(other).terms
        sums = {key: self.terms.get(key, 0) + terms.get(key, 0) for key in (*self.terms, *terms)}
        return Expression(sums, self.at, self.corners)

    def __mul__(self, other: Any) -> Expression:
        terms: dict[tuple[Factor, ...], float] = collections.defaultdict(float)
        for (a, first), (b, second) in itertools.product(self.terms.items(), self.like(other).terms.items()):
            terms[tuple(sorted(a + b, key=repr))] += first * second
        return Expression(terms, self.at, self.corners)

    def __sub__(self, other: Any) -> Expression:
        return self + self.like(other) * -1

    def __pow__(self, exponent: float) -> Expression:
        if self.number is not None:
            return self.like(math.pow(self.number, exponent))
        if exponent in range(_MOST_TERMS):
            return math.prod([self] * int(exponent), start=self.like(1))
        (factors, gain), *others = self.terms.items()
        if exponent == -1 and not others and len(factors) == 1 and factors[0][0] == "pow":
            return Expression({(("pow", factors[0][1], -factors[0][2]),): 1 / gain}, self.at, self.corners)
        return self.under("pow", exponent)

    def under(self, function: str, exponent: float = 1) -> Expression:
        if self.number is not None:
            return self.like(_NUMERIC[function](self.number))
        terms = tuple(sorted(self.terms.items(), key=repr))
        if function in ("tanh", "erf") and terms[0][1] < 0:  # odd, so one sign will do
            return (self * -1).under(function) * -1
        return Expression({((function, terms, exponent),): 1.0}, self.at, self.corners)

    def holds(self, ordering: str, other: Any) -> bool:
        difference = (self - other).terms
        if not difference.keys() <= {(), (_X,)}:
            raise Undecided
        offset, slope = difference.get((), 0.0), difference.get((_X,), 0.0)
        if slope and math.isfinite(offset / slope):
            self.corners.add(-offset / slope + 0.0)
        return _ORDERINGS[ordering](slope * self.at + offset, 0)

    def clipped(self, low: Any, high: Any) -> Expression:
        above = self.like(low) if self.holds("lt", low) else self
        return self.like(high) if above.holds("gt", high) else above


_RULES: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": lambda a, b: a * b**-1,
    "neg": lambda a: a * -1,
    "square": lambda a: a * a,
    "sqrt": lambda a: a**0.5,
    "rsqrt": lambda a: a**-0.5,
    "max": lambda a, b: a if a.holds("ge", b) else b,
    "min": lambda a, b: a if a.holds("le", b) else b,
    "abs": lambda a: a if a.holds("ge", 0) else a * -1,
    "sign": lambda a: a.holds("gt", 0) - a.holds("lt", 0),
    "clamp": lambda low, a, high: a.clipped(low, high),
    "logistic": lambda a: (a * 0.5).under("tanh") * 0.5 + 0.5,
    "erfc": lambda a: a.under("erf") * -1 + 1,
    "select_n": lambda choice, *cases: cases[int(choice.number)],
    "not": lambda a: not a.number,
    "and": lambda a, b: bool(a.number and b.number),
    "or": lambda a, b: bool(a.number or b.number),
}


def applied(primitive: str, params: Mapping[str, Any], operands: Sequence[Expression]) -> Expression:
    """A JAX primitive on floats and booleans."""
    x = operands[0]
    if primitive in _RULES:
        return x.like(_RULES[primitive](*operands))
    if primitive in _ORDERINGS:
        return x.like(x.holds(primitive, operands[1]))
    if primitive in ("pow", "integer_pow") and (y := params.get("y", operands[-1].number)) is not None:
        return x**y
    if primitive == "convert_element_type" and params["new_dtype"].kind == "f":
        return x
    if len(operands) > 1 or primitive in ("convert_element_type", "is_finite"):
        raise Undecided
    return x.under(primitive)


def pieces(*functions: Function) -> list[tuple[float, float, list[Expression]]]:
    """From left to right, the open intervals without a corner, and each function on them."""
    corners: set[float] = set()
    while len(corners) <= _MOST_CORNERS:
        known = len(corners)
        found = [
            (low, high, [_value(function, Expression({(_X,): 1.0}, at, corners)) for function in functions])
            for low, high, at in _intervals(corners)
        ]
        if len(corners) == known:
            return found
    raise Undecided


def same(first: Function, second: Function) -> bool:
    """Whether they agree everywhere, up to the rounding of the numbers in them."""
    try:
        for low, high, (a, b) in pieces(first, second):
            if math.isfinite(low) and not _agree_at(first, second, low):
                return False
            # Rounded constants leave a sliver between corners that are meant to be one.
            if not (_agree_at(first, second, a.at) if _close(low, high) else _alike(_sorted(a), _sorted(b))):
                return False
    except Undecided:
        return False
    return True


def _intervals(corners: set[float]) -> Iterator[tuple[float, float, float]]:
    far = 2 * max(map(abs, corners), default=0) + 1
    for low, high in itertools.pairwise([-math.inf, *sorted(corners), math.inf]):
        yield low, high, (max(low, -far) + min(high, far)) / 2


def _value(function: Function, x: Expression) -> Expression:
    try:
        return function(x)
    except (ArithmeticError, ValueError, KeyError) as error:  # of a number that has no such power or function
        raise Undecided from error


def _agree_at(first: Function, second: Function, point: float) -> bool:
    a, b = (_value(function, Expression({(): point}, point, set())).number for function in (first, second))
    return a is not None and b is not None and math.isclose(a, b, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)


def _sorted(expression: Expression) -> tuple[Any, ...]:
    return tuple(sorted(expression.terms.items(), key=repr))


def _close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=_TOLERANCE)


def _alike(a: Any, b: Any) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_alike, a, b))
    return _close(a, b) if isinstance(a, float | int) and isinstance(b, float | int) else a == b
