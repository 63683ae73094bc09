"""Integer inputs, and the masks that are made of them: arrays of two values, carried as codes 0 and 1."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from .._arrays.qparams import QParams
from .._ops.elementwise import Minimum, Multiply, Subtract
from .._ops.reduce import ReduceMin
from . import moves
from .operators import Embed, Integers
from .origins import Origin
from .scalar import Formula
from .terms import ELEMENTWISE, Term, compact, derived, literal
from .wires import Value, Wire, emit

# A number this low stands for minus infinity.
EXCLUDED = -1e4
# Just before a softmax, so does this one, which Swin's masks use.
EXCLUDED_LOGIT = -100.0
# How far the ids that pad a sequence may lie beyond their table, or beyond an id that the model names.
ID_MARGIN = 128
_LARGEST_NAMED_ID = 1 << 16
# What a model does to floats that are a mask. Other functions, such as a logarithm, show that they are real values.
_ON_FLOAT_MASKS = frozenset("add sub mul div neg max min lt le gt ge eq ne convert_element_type".split())  # noqa: SIM905


def unit_grid(dtype: Any) -> QParams:
    return QParams(1.0, 0, dtype)


def pixel_grid(dtype: Any) -> QParams:
    return QParams(1.0, -128 if dtype == np.int8 else 0, dtype)


def _grid_holding(value: float, dtype: Any) -> QParams:
    return QParams.from_range(-abs(value), abs(value), dtype=dtype, symmetric=True)


class Mask(NamedTuple):
    """An array that is `on` where `bits` is 1 and `off` where it is 0. `bits` may stand for its broadcast."""

    bits: Value
    off: float = 0.0
    on: float = 1.0
    # Whether it is an input of floats, of which only calibration can tell that it is a mask.
    of_floats: bool = False

    def where(self, value: float, origin: Origin) -> Value:
        """The bits that are 1 where the array is `value`."""
        if value == self.on:
            return self.bits
        if isinstance(self.bits, Term):
            return derived(lambda bits: 1 - bits, self.bits.shape, self.bits)
        return moves.each(Subtract(), literal(np.ones((1,) * self.bits.ndim)), self.bits, origin=origin, grid=unit_grid)


def scaled(bits: Value, value: float, origin: Origin) -> Value:
    """bits · value, in parameters that hold both values whatever the calibration data had."""
    if isinstance(bits, Term):
        return derived(lambda x: x * np.float32(value), bits.shape, bits)
    factor, grid = literal(np.full((1,) * bits.ndim, value)), functools.partial(_grid_holding, value)
    return bits if value == 1 else moves.each(Multiply(), bits, factor, origin=origin, grid=grid)


def without_whole_rows(bits: Value, axis: int, origin: Origin) -> Value:
    """Zero in the rows along `axis` that are all 1: a softmax ignores what is added to every logit."""
    if isinstance(bits, Term):
        return derived(lambda x: x - x.min(axis, keepdims=True), bits.shape, bits)
    least = emit(ReduceMin((axis,), keepdims=True), [bits], origin)
    return moves.each(Subtract(), bits, least, origin=origin, grid=unit_grid, name=origin.path_of("partial_rows"))


def compares_values(origin: Origin, of: str = "values that the model computes or is given") -> ValueError:
    return origin.unsupported(
        origin.naming(f"a choice by a comparison of {of}, which rounding could turn the other way"),
        "Compute the condition before the model and pass it as an input of booleans",
    )


def integers(x: Wire, dtype: Any, origin: Origin, *, is_mask: bool = False) -> Wire:
    """An input whose values are its own codes."""
    grid = pixel_grid if dtype == np.uint8 and not is_mask else unit_grid
    return moves.each(Integers(is_mask, dtype), x, origin=origin, grid=grid)


def wrapped(term: Term) -> tuple[Term, int] | None:
    """The indices and the size, if `term` counts the negative ones from the end of an axis."""
    if term.op == "select_n" and not term.is_float and term.inputs[0].op == "lt" and term.inputs[2].op == "add":
        (x, zero), (again, size) = term.inputs[0].inputs, term.inputs[2].inputs
        if zero.number == 0 and term.inputs[1] is x and again is x and size.number is not None:
            return x, int(size.number)
    return None


def of_ids(ids: Wire, function: Callable[[np.ndarray], Any], low: int, high: int, origin: Origin) -> Wire:
    """The bits of a function of ids from `low` to `high`, by a table whose end holds the negative ones."""
    table = literal(function(np.concatenate([np.arange(high + 1), np.arange(low, 0)])))
    return emit(Embed(0, (low, high)), (table, ids), origin, ids.shape, grid=unit_grid)


def _input_under(term: Term, *, wraps: bool = False) -> Term:
    while moves.only_moves(term) or (wraps and wrapped(term)):
        term = term.inputs[term.op == "select_n"]
    return term


class Masks:
    """Reads terms as masks.

    Args:
        terms: the whole model.
        indices: gives the wire of an input, or of a rearranged one.
    """

    def __init__(self, terms: list[Term], indices: Callable[[Term], Wire]) -> None:
        self._indices = indices
        self._found: dict[Term, Mask | None] = {}
        # Inputs that are looked up in a table are ids, and no masks.
        self._vocabularies: dict[Term, int] = {}
        for term in terms:
            if term.op == "gather" and (ids := _input_under(term.inputs[1], wraps=True)).varies:
                size = term.inputs[0].shape[term.params["dimension_numbers"].start_index_map[0]]
                self._vocabularies[ids] = max(size, self._vocabularies.get(ids, 0))
        # What real weights reach is no mask. Finding that out in running order spares a deep recursion.
        for term in terms:
            learned = (x for x in term.inputs if x.learned)
            if term.varies and any(x in self._found if x.varies else self(x) is None for x in learned):
                self._found[term] = None

    def __call__(self, term: Term) -> Mask | None:
        if term not in self._found:
            self._found[term] = self._read(term)
        return self._found[term]

    def _read(self, term: Term) -> Mask | None:
        if term.is_fixed:
            values = compact(term, term.ndim).value
            low, high = float(values.min()), float(values.max())
            two_valued = np.all((values == low) | (values == high))
            return Mask(literal(values == high), low, high) if two_valued else None
        if not term.varies:
            return self._stored(term)
        if term.op == "input":
            bits = integers(self._indices(term), term.dtype, term.origin, is_mask=True)
            return None if term in self._vocabularies else Mask(bits, of_floats=term.is_float)
        if moves.only_moves(term):
            mask: Any = self(term.inputs[0])
            return mask and mask._replace(bits=moves.moved(term, mask.bits))
        if term.op not in ELEMENTWISE:
            return None
        operands = _arrays_in(term)
        if len(operands) == 1 and (size := self._vocabularies.get(_input_under(operands[0]))):
            return self._of_tokens(term, operands[0], size)
        return self._of_masks(term, operands)

    def _stored(self, term: Term) -> Mask | None:
        """A mask among the model's variables. Its bits are computed from them, so they follow a checkpoint."""
        if term.dtype == jnp.bool_:
            off, on = 0.0, 1.0
        elif moves.only_moves(term) and (source := self(term.inputs[0])):
            off, on = source.off, source.on
        elif (
            term.op in ELEMENTWISE and len(operands := _arrays_in(term)) == 1 and (y := self._of_masks(term, operands))
        ):
            off, on = y.off, y.on
        else:
            return None
        values = compact(term, term.ndim)
        return Mask(derived(lambda x: (x == np.float32(on)).astype(np.float32), values.shape, values), off, on)

    def _of_masks(self, term: Term, operands: list[Term]) -> Mask | None:
        masks: list[Any] = [*map(self, operands)]
        if None in masks or len(masks) > 2:
            return None
        of_floats = term.is_float and any(mask.of_floats for mask in masks)
        if of_floats and term.op not in _ON_FLOAT_MASKS:
            return None
        corners = ([0, 1, 0, 1], [0, 0, 1, 1])
        arguments = [
            np.where(corner, mask.on, mask.off).astype(np.float32 if x.is_float else x.dtype)
            for x, mask, corner in zip(operands, masks, corners)
        ]
        table = Formula.between(term, *operands).table(*arguments).astype(float).tolist()
        if len(masks) == 2:
            return (joined := _joined(masks, table, term.origin)) and joined._replace(of_floats=of_floats)
        # A function that cannot tell 0 from 1 is meant for other values, of which two say nothing.
        return None if table[0] == table[1] else Mask(masks[0].bits, table[0], table[1], of_floats)

    def _of_tokens(self, term: Term, tokens: Term, size: int) -> Mask | None:
        if term.dtype != jnp.bool_:
            return None
        named = [int(x.number) for x in term.inputs if x.number is not None and abs(x.number) < _LARGEST_NAMED_ID]
        low, high = min([0, *named]) - ID_MARGIN, max([size, *named]) + ID_MARGIN
        ids, formula = self._indices(tokens), Formula.between(term, tokens)
        return Mask(of_ids(ids, lambda values: formula.table(values.astype(tokens.dtype)), low, high, term.origin))


def _arrays_in(term: Term) -> list[Term]:
    return list(dict.fromkeys(x for x in term.inputs if x.number is None))


def _joined(masks: list[Mask], table: list[float], origin: Origin) -> Mask | None:
    """A function of two masks that differs at one corner only, as `and` and `or` do."""
    table = [max(value, EXCLUDED) for value in table]
    odd = [corner for corner, value in enumerate(table) if table.count(value) == 1]
    if len(odd) != 1 or len(set(table)) != 2:
        return None
    a, b = (Mask(mask.bits).where(bit, origin) for mask, bit in zip(masks, (odd[0] & 1, odd[0] >> 1)))
    return Mask(moves.each(Minimum(), a, b, origin=origin, grid=unit_grid), table[odd[0] - 1], table[odd[0]])
