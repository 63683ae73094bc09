"""Functions of one array's elements, each by itself: which are operators, and which need a table."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._core.operator import Operator
from .._ops.activations import Clip, HardSwish, LeakyRelu, Relu, Relu6
from .._ops.lookup import Exp, Gelu, Rsqrt
from .._ops.sigmoid import Sigmoid, Tanh
from . import algebra
from .algebra import Expression, Function
from .terms import ELEMENTWISE, Term, in_order, is_square

# No activation is written in more steps, and the limit keeps the search linear in the model.
_LONGEST_ACTIVATION = 16
_STAIRS = frozenset({"floor", "ceil", "round", "rem"})
_COMPARISONS = frozenset({"lt", "le", "gt", "ge", "eq", "ne", "sign"})


@dataclasses.dataclass(frozen=True)
class Formula:
    """An elementwise function, as primitives whose operands are numbers or the results of earlier ones."""

    # (primitive's name, its parameters, operands): each is the index of a value, or (number, dtype).
    lines: tuple[tuple[str, tuple[Any, ...], tuple[Any, ...]], ...]

    @staticmethod
    def between(result: Term, *arguments: Term) -> Formula:
        inner = in_order([result], lambda term: () if term in arguments else (x for x in term.inputs if x.varies))
        terms = [term for term in inner if term not in arguments]
        places = {term: at for at, term in enumerate((*arguments, *terms))}

        def operand(x: Term) -> Any:
            return places[x] if x in places else (x.number, np.dtype(np.float32 if x.is_float else x.dtype))

        def line(term: Term) -> Any:
            params = {key: value for key, value in term.params.items() if key != "position"}
            if term.op == "convert_element_type":
                params |= {"new_dtype": np.dtype(np.float32) if term.is_float else term.dtype, "sharding": None}
            return term.op, tuple(params.items()), tuple(map(operand, term.inputs))

        return Formula(tuple(map(line, terms)))

    @property
    def primitives(self) -> set[str]:
        return {primitive for primitive, _, _ in self.lines}

    def __call__(self, *arguments: Any) -> Any:
        values = list(arguments)
        for primitive, params, operands in self.lines:
            given = (values[x] if isinstance(x, int) else jnp.full_like(values[0], *x) for x in operands)
            values.append(getattr(jax.lax, f"{primitive}_p").bind(*given, **dict(params)))
        return values[-1]

    def __repr__(self) -> str:
        return f"<{' '.join(primitive for primitive, _, _ in self.lines)}>"

    def table(self, *arguments: np.ndarray) -> np.ndarray:
        with jax.core.eval_context():
            return np.asarray(_run(self, *arguments))

    def symbolic(self, x: Expression) -> Expression:
        values = [x]
        for primitive, params, operands in self.lines:
            given = [values[at] if isinstance(at, int) else x.like(at[0]) for at in operands]
            values.append(algebra.applied(primitive, dict(params), given))
        return values[-1]

    @functools.cached_property
    def jumps(self) -> bool:
        """Whether it may be discontinuous, so that rounding its argument can change its result a lot."""
        casts = (dict(params)["new_dtype"] for name, params, _ in self.lines if name == "convert_element_type")
        if self.primitives & _STAIRS or any(dtype.kind != "f" for dtype in casts):
            return True
        if not self.primitives & _COMPARISONS:
            return False
        try:
            corners = np.array([low for low, _, _ in algebra.pieces(self.symbolic)[1:]], np.float32)
        except algebra.Undecided:
            return True
        near = 1e-5 * np.maximum(np.abs(corners), 1)
        around = self.table(np.stack([corners, corners - near, corners + near]))
        return not np.allclose(around[1:], around[0], rtol=1e-3, atol=1e-3)


@functools.partial(jax.jit, static_argnums=0)
def _run(formula: Formula, *arguments: jax.Array) -> jax.Array:
    return jnp.asarray(formula(*arguments))


_KNOWN: list[tuple[Operator, Function]] = [
    (HardSwish(), lambda x: x * (x + 3).clipped(0, 6) * (1 / 6)),
    (Sigmoid(), lambda x: algebra.applied("logistic", {}, [x])),
    (Sigmoid(), lambda x: ((x * -1).under("exp") + 1) ** -1),
    (Tanh(), lambda x: x.under("tanh")),
    (Exp(), lambda x: x.under("exp")),
    (Rsqrt(), lambda x: x**-0.5),
    (Gelu(False), lambda x: x * 0.5 * ((x * 0.5**0.5).under("erf") + 1)),
    (Gelu(True), lambda x: x * 0.5 * (((x + x**3 * 0.044715) * (2 / math.pi) ** 0.5).under("tanh") + 1)),
]


@functools.lru_cache(maxsize=1024)
def recognize(formula: Formula) -> Operator | None:
    """The operator that `formula` can be shown to equal."""
    if formula.primitives <= {"add", "sub", "mul", "neg"}:
        return None
    try:
        return next((known for known, f in _candidates(formula) if algebra.same(formula.symbolic, f)), None)
    except algebra.Undecided:
        return None


def _candidates(formula: Formula) -> Iterator[tuple[Operator, Function]]:
    found = algebra.pieces(formula.symbolic)
    left, right = found[0][2][0], found[-1][2][0]
    low, high = -math.inf if left.number is None else left.number, math.inf if right.number is None else right.number
    if low < high:
        named: dict[Any, Operator] = {op.bounds: op for op in (Relu(), Relu6())}
        yield named.get((low, high), Clip(low, high)), lambda x: x.clipped(low, high)
    if len(left.terms) == 1 and 0 < (slope := float(np.float32(*left.terms.values()))) < math.inf:
        yield LeakyRelu(slope), lambda x: x * slope if x.holds("lt", 0) else x
    yield from _KNOWN


def check_roundable(result: Term, argument: Term) -> None:
    """Refuses a function that picks out one value, which rounding would hide from it. Zero has a code of its own."""
    for term in in_order([result], lambda term: () if term is argument else (x for x in term.inputs if x.varies)):
        if term is argument or term.op not in ("eq", "ne", "is_finite") or not term.inputs[0].is_float:
            continue
        if term.op == "is_finite" or term.inputs[0] is term.inputs[1]:
            of_nan, of_zero = Formula.between(result, argument).table(np.array([np.nan, 0], np.float32))
            picked = None if np.isnan(of_nan) or of_nan == of_zero else "NaN"
        else:
            fixed, varying = sorted(term.inputs, key=lambda x: x.varies)
            exact = fixed.number in (math.inf, -math.inf) or (fixed.number == 0 and _keeps_zero(varying, argument))
            picked = None if exact else "one value" if fixed.number is None else f"exactly {fixed.number:g}"
        if picked:
            raise term.origin.unsupported(
                term.origin.naming(f"a test for {picked}, which rounding hides"),
                "Replace such values before the model, or pass their places as an input of booleans",
            )


def _keeps_zero(term: Term, argument: Term) -> bool:
    return term is argument or Formula.between(term, argument).table(np.zeros(1, np.float32))[0] == 0


class Regions:
    """Finds the stretches of a model that are a function of one array's elements, each by itself."""

    def __init__(self, terms: list[Term], may_join: Callable[[Term], bool]) -> None:
        # The nearest term that each is such a function of, how many there are, and the farthest that is float.
        self._nearest: dict[Term, Term] = {}
        self._depths: dict[Term, int] = {}
        self.arguments: dict[Term, Term] = {}
        self._operators: dict[Term, tuple[Term, Operator] | None] = {}
        self._needs_table: set[Term] = set()
        for term in terms:
            varying = [x for x in term.inputs if x.varies]
            if not (varying and term.op in ELEMENTWISE and may_join(term) and _has_only_numbers(term)):
                continue
            if (nearest := functools.reduce(self._common, varying[1:], varying[0])) is None:
                continue
            self._nearest[term], self._depths[term] = nearest, self._depths.get(nearest, 0) + 1
            if (argument := self.arguments.get(nearest, nearest)).is_float:
                self.arguments[term] = argument
                found = self.operator(term)
                sources = varying if found is None else [found[0]]
                if (found is None and not _is_arithmetic(term)) or self._needs_table.intersection(sources):
                    self._needs_table.add(term)

    def operator(self, term: Term) -> tuple[Term, Operator] | None:
        """The longest stretch ending in `term` that is one of our operators, with its argument."""
        if term not in self._operators:
            chain = itertools.accumulate(range(_LONGEST_ACTIVATION), lambda x, _: self._nearest.get(x, x), initial=term)
            arguments = [x for x in dict.fromkeys(chain) if x is not term and x.is_float and term.is_float]
            known = ((x, recognize(Formula.between(term, x))) for x in reversed(arguments))
            self._operators[term] = next(((x, found) for x, found in known if found is not None), None)
        return self._operators[term]

    def needs_table(self, term: Term) -> bool:
        """Whether operators that devices have cannot make `term` of its argument."""
        return term in self._needs_table

    def _common(self, a: Any, b: Any) -> Any:
        while a is not b and a is not None and b is not None:
            a, b = (self._nearest.get(a), b) if self._depths.get(a, 0) >= self._depths.get(b, 0) else (b, a)
        return a if a is b else None


def _is_arithmetic(term: Term) -> bool:
    if term.op == "div":
        return not term.inputs[1].varies
    return is_square(term) or term.op in ("add", "sub", "mul", "neg", "abs", "max", "min")


def _has_only_numbers(term: Term) -> bool:
    return all(x.shape == term.shape if x.varies else x.number is not None for x in term.inputs)
