"""Turns terms into operators, working back from the results so that the largest pattern wins."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from ..._arithmetic.floats import divide
from . import masks, patterns, products, scalar, steps
from .steps import Step, Value, affine, binary, reshape, unary
from .terms import Origin, Term, compact, derived, in_order, literal, reshaped

# A rule yields the terms that it needs and is sent their steps, so that depth costs no recursion.
Lowered: TypeAlias = Generator[Term, Step, Any]


def lower(results: Sequence[Term], stays_float: Callable[[str], bool]) -> list[Step]:
    lowering = _Lowering(results, stays_float)
    return [lowering.run(lowering.whole(result)) for result in results]


class _Lowering:
    """The step of a term has its rank, but may have size 1 where the term merely repeats values."""

    def __init__(self, results: Sequence[Term], stays_float: Callable[[str], bool]) -> None:
        terms = in_order(results, lambda term: (x for x in term.inputs if x.varies))
        self.stays_float = stays_float
        self.regions = scalar.Regions(terms, lambda term: not stays_float(term.origin.layer))
        self.mask = masks.Masks(terms, lambda term: self.run(self.whole(term)))
        self.done: dict[Term, Step] = {}

    def run(self, rule: Lowered) -> Step:
        stack: list[tuple[Any, Lowered]] = [(None, rule)]
        step: Any = None
        while stack:
            try:
                needed = stack[-1][1].send(step)
            except StopIteration as stop:
                step = self.done[stack.pop()[0]] = stop.value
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
        if self.stays_float(origin.layer) and term.op != "random_bits":
            return (yield from self._in_float(term))
        if steps.moves(term):
            if term.is_float and (pixels := patterns.repeated_pixels(term)):
                return self.resized("resize_nearest", (yield from self.whole(pixels)), term)
            return steps.moved(term, (yield term.inputs[0]))
        if (source := masks.index_source(term)) is not term:
            return (yield source)
        if not term.is_float and term.op != "argmax":
            raise origin.unsupported(f"`{term.op}` with a result of {term.dtype}, which is no mask or index")
        for pattern in (self._softmax, self._layer_norm, self._average, self._elementwise):
            if (step := (yield from pattern(term))) is not None:
                return step
        if term.op not in _RULES:
            raise origin.unsupported(f"JAX's `{term.op}`")
        return (yield from _RULES[term.op](self, term))

    def _in_float(self, term: Term) -> Lowered:
        """The term's own primitive. Masks and indices on their way to it stay plain too."""
        operands = []
        for x in term.inputs:
            if x.varies and x.inputs and not self.stays_float(x.origin.layer) and (not x.is_float or self.mask(x)):
                operands.append((yield from self._in_float(x)))
            else:
                operands.append((yield from self.whole(x)))
        return Step("float", tuple(operands), term.shape, term.origin, {"term": term})

    @staticmethod
    def resized(op: str, x: Step, term: Term) -> Step:
        return Step(op, (x,), term.shape, term.origin, {"size": term.shape[1:3], "half_pixel_centers": True})

    def _softmax(self, term: Term) -> Lowered:
        if (found := patterns.softmax(term)) is None:
            return None
        (name, logits, axis), origin, excluded = found, term.origin, []
        while (parts := self._masked(logits)) is not None:
            logits, bits = parts
            excluded.append(bits)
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
            x = binary("mask", x, masks.scaled(bits, masks.PENALTY, origin), origin, axis=axis)
        return unary(name, x, origin, axis=axis)

    def _masked(self, logits: Term) -> tuple[Term, Value] | None:
        """The logits before a mask, and the bits that are 1 where it leaves them out."""
        if logits.op == "select_n" and len(logits.inputs) == 3:
            for choice in (0, 1):
                fill, kept = logits.inputs[1 + choice].number, logits.inputs[2 - choice]
                if fill is not None and fill <= masks.EXCLUDED_LOGIT and kept.varies:
                    return kept, self._chosen(logits, choice)
        if logits.op in ("add", "sub"):
            sign = 1 if logits.op == "add" else -1
            for kept, bias in (logits.inputs, logits.inputs[::-sign]):
                mask = self.mask(bias) if kept.varies and bias.ndim else None
                for fill, rest in ((mask.off, mask.on), (mask.on, mask.off)) if mask else ():
                    if mask and sign * fill <= masks.EXCLUDED_LOGIT and rest == 0:
                        return kept, mask.where(fill, logits.origin)
        return None

    def _chosen(self, select: Term, choice: int) -> Value:
        """The bits that are 1 where a `select_n` takes its case number `choice`."""
        mask = self.mask(select.inputs[0])
        if mask is None or len(select.inputs) != 3:
            raise select.origin.unsupported("a `where` whose condition is no mask made of the model's inputs")
        if mask.off == mask.on:
            return literal(np.full((1,) * select.ndim, mask.on == choice))
        return mask.where(choice, select.origin)

    def _layer_norm(self, term: Term) -> Lowered:
        if (found := patterns.layer_norm(term)) is None:
            return None
        x, origin = (yield from self.whole(found.x)), term.origin
        order = [*(axis for axis in range(x.ndim) if axis not in found.axes), *sorted(found.axes)]
        x = steps.transpose(x, order, origin)
        rows = reshape(x, (*x.shape[: -len(found.axes)], math.prod(x.shape[-len(found.axes) :])), origin)
        y = Step("layer_norm", (rows, None, None), rows.shape, origin, {"epsilon": found.epsilon})
        y = steps.transpose(reshape(y, x.shape, origin), np.argsort(order).tolist(), origin)
        for scale in found.scales:
            y = affine(y, compact(scale, y.ndim), None, origin)
        return y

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
        if (found := self.regions.operator(term)) is not None:
            argument, (name, options) = found
            if not any(self.regions.needs_table(argument, x) for x in self.regions.arguments(argument)[:1]):
                return unary(name, (yield argument), term.origin, **options)
        for argument in self.regions.arguments(term)[:1]:
            if self.regions.needs_table(term, argument):
                formula = scalar.Formula.between(term, argument)
                return unary("lookup", (yield argument), term.origin, function=formula)
        return None

    def arithmetic(self, term: Term) -> Lowered:
        origin, op = term.origin, term.op
        a = yield from self.operand(term.inputs[0], term.ndim)
        if scalar.is_square(term):
            return binary("multiply", a, a, origin)
        if op in ("neg", "abs"):
            negated = affine(a, literal(np.full((1,) * a.ndim, -1)), None, origin)
            return negated if op == "neg" else binary("maximum", a, negated, origin)
        if op in ("pow", "integer_pow"):
            raise origin.unsupported("a power whose exponent is not one number")
        b = yield from self.operand(term.inputs[1], term.ndim)
        if op == "div":
            op, b = "mul", derived(_reciprocal, b.shape, b) if isinstance(b, Term) else _inverted(b, origin)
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
            below = unary("clip", x, origin, low=-np.inf, high=0.0)
            return binary("add", unary("relu", x, origin), affine(below, compact(slope, x.ndim), None, origin), origin)
        parts: list[Any] = []
        for choice, case in enumerate(cases):
            if case.number is not None and abs(case.number) >= -masks.EXCLUDED:
                raise origin.unsupported(f"a `where` that fills in {case.number:g} other than just before a softmax")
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
        x = yield from self.whole(term.inputs[0])
        return Step("argmax", (x,), term.shape, term.origin, {"axis": int(term.params["axes"][0])})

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
        if value is None or config[:, 2].any():
            raise term.origin.unsupported("padding between elements, or with a value that is not one number")
        x = yield from self.whole(term.inputs[0])
        crops = {at: slice(max(-a, 0), min(b, 0) or None) for at, (a, b, _) in enumerate(config.tolist())}
        x, widths = steps.sliced(x, crops, term.origin), np.maximum(config[:, :2], 0).tolist()
        if value != 0 and np.isfinite(value):
            # Joining puts the value into the range; padding would saturate it.
            for axis, sides in enumerate(widths):
                before, after = (literal(np.full((*x.shape[:axis], n, *x.shape[axis + 1 :]), value)) for n in sides)
                parts = [part for part in (before, x, after) if part.shape[axis]]
                x = steps.concatenate(parts, axis, term.origin) if any(sides) else x
            return x
        options = {"widths": widths, "value": value}
        return Step("pad", (x,), term.shape, term.origin, options) if np.any(widths) else x

    def gather(self, term: Term) -> Lowered:
        origin, (table, indices), numbers = term.origin, term.inputs, term.params["dimension_numbers"]
        axis, shape = numbers.start_index_map[0], indices.shape[:-1]
        whole_rows = (*table.shape[:axis], 1, *table.shape[axis + 1 :])
        takes = (
            numbers.start_index_map == numbers.collapsed_slice_dims == (axis,)
            and tuple(term.params["slice_sizes"]) == whole_rows
            and numbers.offset_dims == (*range(axis), *range(axis + len(shape), term.ndim))
        )
        if not takes:
            raise origin.unsupported("indexing along more than one axis at a time")
        x = yield from self.whole(table)
        if indices.is_fixed:
            positions = np.clip(indices.value.reshape(shape), 0, table.shape[axis] - 1)
            return steps.take(x, literal(positions, np.int32), axis, origin)
        if not indices.varies:
            positions = Term("rows", (indices,), shape, indices.dtype, compute=lambda rows: rows.reshape(shape))
            return steps.take(x, positions, axis, origin)
        ids = reshape((yield from self.whole(indices)), shape, origin)
        if isinstance(x, Term):
            return Step("embed", (x, ids), term.shape, origin, {"axis": axis})
        return steps.take(x, ids, axis, origin)


def _reciprocal(x: Any) -> Any:
    return divide(1, x)


def _inverted(x: Step, origin: Origin) -> Step:
    return unary("lookup", x, origin, function=jnp.reciprocal)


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
    "pad": _Lowering.pad,
    "select_n": _Lowering.select,
    "tile": _Lowering.tile,
}
