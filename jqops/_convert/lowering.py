"""Turns terms into operators, working back from the results so that the largest pattern wins."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Generator, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from .._arithmetic.floats import divide
from . import gathers, masks, norms, patterns, products, scalar, steps
from .origins import Origin
from .steps import Measured, Step, Value, affine, binary, reshape, unary
from .terms import Term, compact, derived, in_order, is_square, literal, reshaped

# Below this, adding a mask's fill to a float32 logit leaves nothing of the logit.
_SWAMPING_FILL = -1e6
_AS_GOOD_AS_INFINITE = 1e30

# A rule yields the terms that it needs and is sent their steps, so that depth costs no recursion.
Lowered: TypeAlias = Generator[Term, Step, Any]


def lower(results: Sequence[Term], stays_float: Callable[[Origin], bool]) -> list[Step]:
    terms = in_order(results, lambda term: (x for x in term.inputs if x.varies))
    for term in terms:
        if term.op == "random_bits":
            what = f"JAX's `random.{term.origin.call or 'bits'}`"
            raise term.origin.error(f"cannot convert {what}: a device draws nothing. Pass the numbers as an input.")
    lowering = _Lowering(terms, _kept_in_float(terms, results, stays_float))
    return [lowering.run(lowering.whole(result)) for result in results]


def _kept_in_float(terms: Sequence[Term], results: Sequence[Term], stays_float: Callable[[Origin], bool]) -> set[Term]:
    """What the rules keep in float, and what has no weights and only joins that to more of it."""
    kept = {term for term in terms if term.op != "input" and stays_float(term.origin)}
    between: set[Term] = set()
    for term in terms:
        operands = [x for x in term.inputs if x.varies or x.learned]
        follows = [x in kept or x in between for x in operands]
        if term not in kept and any(follows) and all(ok or x.op == "input" for x, ok in zip(operands, follows)):
            between.add(term)
    between.difference_update(results)
    for term in reversed(terms):
        if term not in kept and term not in between:
            between.difference_update(term.inputs)
    return kept | between


class _Lowering:
    """The step of a term has its rank, but may have size 1 where the term merely repeats values."""

    def __init__(self, terms: list[Term], in_float: Collection[Term]) -> None:
        self.in_float = in_float
        self.regions = scalar.Regions(terms, lambda term: term not in in_float and not patterns.is_length(term))
        self.mask = masks.Masks(terms, lambda term: self.run(self.whole(term)))
        self.done: dict[Term, Step] = {}

    def run(self, rule: Lowered) -> Step:
        stack: list[tuple[Any, Lowered]] = [(None, rule)]
        step: Any = None
        while stack:
            try:
                needed = stack[-1][1].send(step)
            except StopIteration as stop:
                term, step = stack.pop()[0], stop.value
                self.done[term] = step
                if term is not None and step.term is None and step.shape == term.shape:
                    step.term = term
                continue
            if (step := self.done.get(needed)) is None:
                stack.append((needed, self.rule(needed)))
        return step

    def whole(self, term: Term) -> Lowered:
        """The term at its full shape; a constant stays a term."""
        return steps.broadcast((yield term), term.shape, term.origin) if term.varies else term

    def each(self, terms: Sequence[Term]) -> Lowered:
        values = []
        for term in terms:
            values.append((yield from self.whole(term)))
        return values

    def operand(self, term: Term, ndim: int) -> Lowered:
        """The term, ready to broadcast at rank `ndim`."""
        if not term.varies:
            return compact(term, ndim)
        x = yield term
        return x if x.ndim == ndim else reshape(x, (1,) * ndim, term.origin)

    def rule(self, term: Term) -> Lowered:
        origin = term.origin
        if term.op == "input":
            return Step("input", (), term.shape, origin, {**term.params, "is_float": term.is_float})
        if term.op == "dropout":
            return unary("dropout", (yield from self.whole(term.inputs[0])), origin, **term.params)
        if term.op == "measured":
            x = yield from self.whole(term.inputs[0])
            op, operands = ("measure", (x,)) if term in self.in_float else ("affine", (x, None, None))
            return Step(op, operands, term.shape, origin, norms=(Measured(term),))
        if term in self.in_float:
            return (yield from self._in_float(term))
        if steps.moves(term):
            if term.is_float and (pixels := patterns.repeated_pixels(term)):
                return self.resized("resize_nearest", (yield from self.whole(pixels)), term)
            return steps.moved(term, (yield term.inputs[0]))
        if not term.is_float and term.op != "argmax":
            what = f"`{term.op}` with a result of {term.dtype}"
            raise origin.unsupported(origin.naming(what), "Compute it before the model and pass it as an input")
        for pattern in (self._softmax, self._normalized, self._average, self._quotient, self._elementwise):
            if (step := (yield from pattern(term))) is not None:
                return step
        if term.op not in _RULES:
            raise origin.unsupported(origin.naming(f"JAX's `{term.op}`"))
        return (yield from _RULES[term.op](self, term))

    def _in_float(self, term: Term) -> Lowered:
        """The term's own primitive. Masks and indices on their way to it stay plain too."""
        operands = []
        for x in term.inputs:
            if x.varies and x.inputs and x not in self.in_float and (not x.is_float or self.mask(x)):
                operands.append((yield from self._in_float(x)))
            else:
                operands.append((yield from self.whole(x)))
        return Step("float", tuple(operands), term.shape, term.origin, {"term": term})

    @staticmethod
    def resized(op: str, x: Step, term: Term) -> Step:
        return Step(op, (x,), term.shape, term.origin, {"size": term.shape[1:3], "half_pixel_centers": True})

    def _softmax(self, term: Term) -> Lowered:
        is_logarithm = term.op == "log" and term.inputs[0] not in self.in_float
        if (found := patterns.softmax(term.inputs[0] if is_logarithm else term)) is None:
            return None
        (name, logits, axis), origin, excluded, swamps = found, term.origin, [], False
        if is_logarithm and name != "softmax":
            return None
        while (parts := self._masked(logits)) is not None:
            logits, bits, fill = parts
            excluded.append(bits)
            swamps |= fill < _SWAMPING_FILL
        x = steps.broadcast((yield logits), term.shape, origin)
        if excluded:
            bits = excluded[0]
            for other in excluded[1:]:
                if isinstance(bits, Term) and isinstance(other, Term):
                    bits = derived(
                        lambda a, b: a + b - a * b, np.broadcast_shapes(bits.shape, other.shape), bits, other
                    )
                else:
                    bits = binary("maximum", bits, other, origin, masks.unit_grid)
            bits = bits if swamps else masks.without_whole_rows(bits, axis, origin)
            x = binary("mask", x, masks.scaled(bits, masks.PENALTY, origin), origin, axis=axis)
        return unary("log_softmax" if is_logarithm else name, x, origin, axis=axis)

    def _masked(self, logits: Term) -> tuple[Term, Value, float] | None:
        """The logits before a mask, the bits that are 1 where it leaves them out, and what it adds there."""
        if logits.op == "select_n" and len(logits.inputs) == 3:
            for choice in (0, 1):
                fill, kept = logits.inputs[1 + choice].number, logits.inputs[2 - choice]
                if fill is not None and fill <= masks.EXCLUDED_LOGIT and kept.varies:
                    return kept, self._chosen(logits, choice), -math.inf
        if logits.op in ("add", "sub"):
            sign = 1 if logits.op == "add" else -1
            for kept, bias in (logits.inputs, logits.inputs[::-sign]):
                mask = self.mask(bias) if kept.varies and bias.ndim else None
                for fill, rest in ((mask.off, mask.on), (mask.on, mask.off)) if mask else ():
                    if mask and sign * fill <= masks.EXCLUDED_LOGIT and rest == 0:
                        return kept, mask.where(fill, logits.origin), sign * fill
        return None

    def _chosen(self, select: Term, choice: int) -> Value:
        """The bits that are 1 where a `select_n` takes its case number `choice`."""
        mask = self.mask(select.inputs[0])
        if mask is None or len(select.inputs) != 3:
            raise masks.compares_values(select.origin)
        if mask.off == mask.on:
            return literal(np.full((1,) * select.ndim, mask.on == choice))
        return mask.where(choice, select.origin)

    def _normalized(self, term: Term) -> Lowered:
        if (found := norms.normalized(term)) is None:
            return None
        x, origin = (yield from self.whole(found.x)), term.origin
        order = [*(axis for axis in range(x.ndim) if axis not in found.axes), *sorted(found.axes)]
        x = steps.transpose(x, order, origin)
        rows = reshape(x, (*x.shape[: -len(found.axes)], math.prod(x.shape[-len(found.axes) :])), origin)
        options: dict[str, Any] = {"epsilon": found.epsilon, "centered": found.centered}
        if not found.is_layer_norm:
            options["name"] = steps.path_of(origin, "normalize")
        y = Step("layer_norm", (rows, None, None), rows.shape, origin, options)
        y = steps.transpose(reshape(y, x.shape, origin), np.argsort(order).tolist(), origin)
        return self._scaled(reshape(y, term.shape, origin), found.scales, origin)

    @staticmethod
    def _scaled(x: Step, scales: Sequence[Term], origin: Origin) -> Step:
        for scale in scales:
            x = affine(x, compact(scale, x.ndim), None, origin)
        return x

    def _quotient(self, term: Term) -> Lowered:
        """A division by an array, or by its root, and the root of a sum."""
        origin = term.origin
        if patterns.is_length(term):
            return unary("sqrt", (yield term.inputs[0]), origin)
        if term.op not in ("mul", "div") or term in self.regions.arguments:
            return None
        if term.op == "div":
            pairs = [(term.inputs[0], patterns.Reciprocal(term.inputs[1], 1, [], []))] if term.inputs[1].varies else []
        else:
            pairs = [(a, found) for a, b in (term.inputs, term.inputs[::-1]) if (found := patterns.reciprocal(b))]
        if not pairs or (term.op == "mul" and any(x in self.in_float for x in term.inputs)):
            return None
        dividend, (x, power, scales, moves) = pairs[0]
        if power == 1 and patterns.exponent(x) == 0.5 and x not in self.in_float:
            x, power = x.inputs[0], 0.5
        divisor = yield from (self.whole(x) if moves else self.operand(x, term.ndim))
        for move in moves:
            divisor = steps.moved(move, divisor)
        divisor = divisor if divisor.ndim == term.ndim else reshape(divisor, (1,) * term.ndim, origin)
        options = {"power": power, "signed": power == 1 and not x.never_negative}
        y = binary("divide", (yield from self.operand(dividend, term.ndim)), divisor, origin, **options)
        return self._scaled(y, scales, origin)

    def _average(self, term: Term) -> Lowered:
        if term.op != "div":
            return None
        if (reduced := patterns.mean(term)) is not None:
            return (yield from self.reduced("mean", *reduced, term))
        total = patterns.bare(term.inputs[0])
        if total.op != "reduce_window_sum":
            return None
        divisor = term.inputs[1]
        counted = products.counts_padding(total, divisor if divisor.ndim == total.ndim else patterns.bare(divisor))
        if counted is None:
            return None
        y = products.pool("avg_pool2d", total, (yield from self.whole(total.inputs[0])), count_padding=counted)
        return reshape(y, term.shape, term.origin)

    def reduced(self, op: str, x: Term, axes: Sequence[int], term: Term) -> Lowered:
        options = {"axis": tuple(map(int, axes)), "keepdims": term.ndim == x.ndim}
        kept = [1 if at in axes else n for at, n in enumerate(x.shape) if options["keepdims"] or at not in axes]
        y = Step(op, ((yield from self.whole(x)),), tuple(kept), term.origin, options)
        return reshape(y, term.shape, term.origin)

    def _elementwise(self, term: Term) -> Lowered:
        if self.regions.needs_table(term):
            scalar.check_roundable(term, argument := self.regions.arguments[term])
            return unary("lookup", (yield argument), term.origin, function=scalar.Formula.between(term, argument))
        if (found := self.regions.operator(term)) is None:
            return None
        argument, (name, options) = found
        scalar.check_roundable(term, argument)
        options = options | {"slope_at_zero": 0 in options.values()} if name == "clip" else options
        return unary(name, (yield argument), term.origin, **options)

    def arithmetic(self, term: Term) -> Lowered:
        origin, op = term.origin, term.op
        a = yield from self.operand(term.inputs[0], term.ndim)
        if is_square(term):
            return binary("multiply", a, a, origin)
        if op in ("neg", "abs"):
            negated = affine(a, literal(np.full((1,) * a.ndim, -1)), None, origin)
            return negated if op == "neg" else binary("maximum", a, negated, origin, slope_at_zero=True)
        if op in ("pow", "integer_pow"):
            raise origin.unsupported("a power whose exponent is not one number")
        b = yield from self.operand(term.inputs[1], term.ndim)
        if op == "div":
            op, b = "mul", derived(_reciprocal, b.shape, b)
        if op in ("max", "min") or (isinstance(a, Step) and isinstance(b, Step)):
            names = {"add": "add", "sub": "subtract", "mul": "multiply", "max": "maximum", "min": "minimum"}
            return binary(names[op], a, b, origin)
        if op == "sub" and isinstance(a, Term):
            return affine(b, literal(np.full((1,) * a.ndim, -1)), a, origin)
        if op == "sub":
            return affine(a, None, derived(lambda offset: -offset, b.shape, b), origin)
        x, constant = (a, b) if isinstance(a, Step) else (b, a)
        return affine(x, constant, None, origin) if op == "mul" else affine(x, None, constant, origin)

    def select(self, term: Term) -> Lowered:
        origin, (condition, *cases) = term.origin, term.inputs
        if condition.number is not None:
            return (yield cases[int(condition.number)])
        if (slope := _learned_slope(term)) is not None:
            x = yield cases[1]
            below = unary("clip", x, origin, low=-np.inf, high=0.0, slope_at_zero=True)
            return binary("add", unary("relu", x, origin), affine(below, compact(slope, x.ndim), None, origin), origin)
        parts: list[Any] = []
        for choice, case in enumerate(cases):
            if case.number is not None and abs(case.number) >= -masks.EXCLUDED:
                what = f"a `where` that fills in {case.number:g} other than just before a softmax"
                raise origin.unsupported(origin.naming(what))
            if case.number != 0:
                bits, x = self._chosen(term, choice), (yield from self.operand(case, term.ndim))
                if case.number is not None:
                    parts.append(masks.scaled(bits, case.number, origin))
                elif isinstance(bits, Term) and isinstance(x, Term):
                    parts.append(derived(lambda a, b: a * b, np.broadcast_shapes(bits.shape, x.shape), bits, x))
                else:
                    parts.append(binary("multiply", x, bits, origin))
        return parts[0] if len(parts) == 1 else binary("add", parts[0], parts[1], origin)

    def to_float(self, term: Term) -> Lowered:
        return (yield from self._numbers(term.inputs[0], term.origin))

    def _numbers(self, term: Term, origin: Origin) -> Lowered:
        """Integers or booleans as codes, from before they are rearranged: a file's input is then those codes."""
        if steps.moves(term):
            return steps.moved(term, (yield from self._numbers(term.inputs[0], origin)))
        if term.op == "reduce_sum":
            x = steps.broadcast((yield from self._numbers(term.inputs[0], origin)), term.inputs[0].shape, origin)
            return Step(term.op, (x,), term.shape, origin, {"axis": tuple(map(int, term.params["axes"]))})
        mask = self.mask(term) if term.inputs or term.dtype == jnp.bool_ else None
        if mask is not None and (mask.off == 0) != (mask.on == 0):
            return masks.scaled(mask.where(value := mask.off + mask.on, origin), value, origin)
        return masks.integers((yield term), term.dtype, origin)

    def reduction(self, term: Term) -> Lowered:
        return (yield from self.reduced(term.op, term.inputs[0], term.params["axes"], term))

    def argmax(self, term: Term) -> Lowered:
        x, axis = (yield from self.whole(term.inputs[0])), int(term.params["axes"][0])
        if x.op in ("softmax", "log_softmax") and x.options["axis"] == axis:  # rounded, they have more ties
            x = x.inputs[0]
        return Step("argmax", (x,), term.shape, term.origin, {"axis": axis})

    def guided(self, term: Term) -> Lowered:
        return Step("guided", tuple((yield from self.each(term.inputs))), term.shape, term.origin, {"term": term})

    def convolution(self, term: Term) -> Lowered:
        return products.convolution(term, *(yield from self.each(term.inputs)))

    def product(self, term: Term) -> Lowered:
        return products.product(term, *(yield from self.each(term.inputs)))

    def pool(self, term: Term) -> Lowered:
        x = yield from self.whole(term.inputs[0])
        if term.op == "reduce_window_max":
            return products.pool("max_pool2d", term, x)
        geometry = products.window(term)[0]
        y = products.pool("avg_pool2d", term, x, count_padding=geometry.is_padded)
        return affine(y, literal(np.full((1,) * y.ndim, geometry.area)), None, term.origin)

    def resize(self, term: Term) -> Lowered:
        return self.resized(term.op, (yield from self.whole(term.inputs[0])), term)

    def join(self, term: Term) -> Lowered:
        parts = yield from self.each([x for x in term.inputs if 0 not in x.shape])
        axis = int(term.params["dimension" if term.op == "concatenate" else "axis"])
        if term.op == "stack":
            shape = (*term.shape[:axis], 1, *term.shape[axis + 1 :])
            parts = [reshaped(x, shape) if isinstance(x, Term) else reshape(x, shape, term.origin) for x in parts]
        return steps.concatenate(parts, axis, term.origin)

    def tile(self, term: Term) -> Lowered:
        x = yield from self.whole(term.inputs[0])
        for axis, count in enumerate(term.params["reps"]):
            x = x if count == 1 else steps.concatenate([x] * count, axis, term.origin)
        return x

    def pad(self, term: Term) -> Lowered:
        config, value = np.array(term.params["padding_config"]), term.inputs[1].number
        if value is None:
            raise term.origin.unsupported("padding with a value that is not one number")
        x = yield from self.whole(term.inputs[0])
        crops = {at: slice(max(-a, 0), min(b, 0) or None) for at, (a, b, _) in enumerate(config.tolist())}
        x, widths = steps.sliced(x, crops, term.origin), np.maximum(config[:, :2], 0).tolist()
        if value != 0 and abs(value) < _AS_GOOD_AS_INFINITE:
            # Joining puts the value into the range; padding would saturate it.
            for axis, sides in enumerate(widths):
                before, after = (literal(np.full((*x.shape[:axis], n, *x.shape[axis + 1 :]), value)) for n in sides)
                parts = [part for part in (before, x, after) if part.shape[axis]]
                x = steps.concatenate(parts, axis, term.origin) if any(sides) else x
            return x
        options = {"widths": widths, "value": value}
        return Step("pad", (x,), term.shape, term.origin, options) if np.any(widths) else x

    def gather(self, term: Term) -> Lowered:
        axis, (table, indices) = gathers.axis_of(term), term.inputs
        x = yield from self.whole(table)
        if not indices.varies:
            return gathers.at_constants(term, x, axis)
        moves, wraps = [], []
        while steps.moves(indices) or masks.wrapped(indices):
            if found := masks.wrapped(indices):
                indices = found[0]
                wraps.append(found[1])
            else:
                moves.append(indices)
                indices = indices.inputs[0]
        ids = yield indices
        for move in reversed(moves):
            ids = steps.moved(move, ids)
        ids = steps.broadcast(ids, term.inputs[1].shape, term.origin)
        may_be_negative = indices.op != "argmax" and jnp.issubdtype(indices.dtype, jnp.signedinteger)
        return gathers.at_ids(term, x, ids, axis, wraps, may_be_negative)


def _reciprocal(x: Any) -> Any:
    return divide(1, x)


def _learned_slope(select: Term) -> Term | None:
    """The slope of a PReLU: where(x ≥ 0, x, slope · x)."""
    condition, *cases = select.inputs
    if condition.op not in ("ge", "gt") or condition.inputs[1].number != 0 or cases[0].op != "mul":
        return None
    x, others = condition.inputs[0], [factor for factor in cases[0].inputs if not factor.varies]
    return others[0] if cases[1] is x and x in cases[0].inputs and others else None


_RULES: dict[str, Callable[[_Lowering, Term], Lowered]] = {
    **dict.fromkeys(("add", "sub", "mul", "div", "max", "min", "neg", "abs"), _Lowering.arithmetic),
    **dict.fromkeys(("square", "integer_pow", "pow"), _Lowering.arithmetic),
    **dict.fromkeys(("reduce_sum", "reduce_max", "reduce_min"), _Lowering.reduction),
    **dict.fromkeys(("reduce_window_sum", "reduce_window_max"), _Lowering.pool),
    **dict.fromkeys(("resize_nearest", "resize_bilinear"), _Lowering.resize),
    **dict.fromkeys(("concatenate", "stack"), _Lowering.join),
    "argmax": _Lowering.argmax,
    "conv_general_dilated": _Lowering.convolution,
    "convert_element_type": _Lowering.to_float,
    "dot_general": _Lowering.product,
    "gather": _Lowering.gather,
    "guided": _Lowering.guided,
    "pad": _Lowering.pad,
    "select_n": _Lowering.select,
    "tile": _Lowering.tile,
}
