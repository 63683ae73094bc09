"""Gives each step its name, its code type and its range, and puts conversions between unlike types."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from .._arrays.qparams import QParams
from .._ops.unary import PROBABILITIES
from . import masks, widths
from .rules import Rule, chosen
from .steps import IDENTITIES, LINEAR, MOVES, PRESCRIBED, VIEWS, Step, ordered, path_of, readers_of

_INT8, _INT16 = np.dtype(np.int8), np.dtype(np.int16)
_UNQUANTIZED = ("input", "float", "dequantize", "argmax")
# An average of more values than this is so much smaller than they are that it needs a range of its own.
_LARGEST_INHERITING_POOL = 16
# These read codes of either width, so that more bits on one side cost no further range.
_MIXING = LINEAR | widths.TABLES | {"add", "subtract", "multiply", "batch_matmul", "mean", "reduce_sum", "layer_norm"}
_MIXING |= {"divide", "sqrt", "clip", "relu", "relu6", "requantize", "dequantize"}


def operator_paths(step: Step) -> list[str]:
    return ["/".join(filter(None, (path, step.op))) for path in step.origin.paths]


def assign(results: Sequence[Step], rules: Sequence[Rule], rescaling_pools: Collection[str] | None) -> list[Step]:
    """The results as floats, with every step before them complete.

    Args:
        rescaling_pools: the names of the average pools with a range, if other shapes have settled that.
    """
    formats = _Formats(results, rules, rescaling_pools)
    for step in ordered(results):
        formats.add(step)
    results = [*map(formats.result, results)]
    for step in ordered(results):
        if step.shares or not (step.dtype is None or step.inherits or _is_prescribed(step)):
            step.range_name = formats.group(step).name
    formats.widen_softmaxes(results)
    return results


def _is_prescribed(step: Step) -> bool:
    return step.op in PRESCRIBED or step.grid is not None


def _averaged(step: Step) -> int:
    """How many of the values that its range was made for go into one result of an average pool."""
    count = 1
    while step.inherits:
        count *= math.prod(step.options["window"]) if step.op == "avg_pool2d" else 1
        step = step.inputs[0]
    return count


def _holds_bits(step: Step) -> bool:
    return step.grid is masks.unit_grid and step.options.get("is_mask", True)


def _probabilities(dtype: Any) -> QParams:
    return PROBABILITIES[np.dtype(dtype)]


class _Formats:
    """Ranges go by their steps' names, which must not depend on the inputs' sizes: checkpoints hold them."""

    def __init__(self, results: Sequence[Step], rules: Sequence[Rule], rescaling_pools: Collection[str] | None) -> None:
        self._rules, self._rescaling_pools = rules, rescaling_pools
        self._readers = readers_of(results)
        self._wide = widths.wide_steps(self._readers) | widths.wide_joins(results)
        self._names: collections.Counter[str] = collections.Counter()
        self._conversions: dict[tuple[Step, Any, bool], Step] = {}
        self._joined: dict[Step, Step] = {}
        # The sharing steps that have the range of an operand with other readers.
        self._borrowing: set[Step] = set()

    def add(self, step: Step) -> None:
        is_layer = step.op in LINEAR or step.op in ("embed", "layer_norm")
        name = step.options.get("name") or (is_layer and step.origin.layer) or path_of(step.origin, step.op)
        step.weight_bits = chosen(self._rules, operator_paths(step), "weight_bits", 8)
        dtype = self._code_type(step, 16 if step in self._wide else 8)
        # In 16 bits, a product with a mask could overflow for all that a file knows of the mask's codes.
        dtype = _INT8 if _holds_bits(step) else dtype
        if step.op in MOVES:
            step.dtype = step.inputs[0].dtype
        elif step.op in ("embed", "integers"):
            step.dtype = _INT8 if step.op == "embed" else dtype
        else:
            if step.op == "avg_pool2d":
                large, known = _averaged(step) > _LARGEST_INHERITING_POOL, self._rescaling_pools
                step.rescales = large if known is None else self._unused(name) in known
            step.inputs = self._shared(step, dtype) if step.shares else self._operands(step, dtype)
            step.dtype = None if step.op in _UNQUANTIZED else dtype
            if step.shares:
                first, *others = map(self.group, step.sources)
                self._joined.update({member: first for member in (step, *others) if member is not first})
        self._name(step, name)

    def _operands(self, step: Step, dtype: np.dtype) -> tuple[Any, ...]:
        def wanted(x: Step) -> np.dtype | None:
            if step.op == "float":
                return None
            if step.op not in _MIXING or step.op in LINEAR:
                return dtype
            own = _INT8 if _holds_bits(step) or _holds_bits(x.setter) else self._code_type(step)
            # A table on 16 bits is large, so only a jump gets one.
            takes_wide = step.op not in widths.TABLES or (step.op == "lookup" and step.options["function"].jumps)
            if x in self._wide and takes_wide and x.dtype is not _INT8:
                return x.dtype or self._code_type(step, 16)
            return x.dtype or own if step.op in ("divide", "sqrt") else own

        return tuple(self.converted(x, wanted(x)) if isinstance(x, Step) else x for x in step.inputs)

    def _shared(self, step: Step, dtype: np.dtype) -> tuple[Any, ...]:
        """The operands, under ranges that may become one without making anything else coarser."""
        alone = len({x.setter if isinstance(x, Step) else x for x in step.inputs}) == 1
        alone |= bool(step.options.get("slope_at_zero"))  # |x| has the size of x
        copies: dict[Step, Step] = {}
        for x in dict.fromkeys(step.sources):
            y = self.converted(x, dtype, needs_range=True)
            if alone and self._is_read_beside(x, step):
                self._borrowing.add(step)
            elif self._is_read_beside(x, step):
                source = y.inputs[0] if y.op == "requantize" and y is not x else y
                y = Step("requantize", (source,), x.shape, x.origin, dtype=dtype)
                self._name(y, f"{x.setter.name}/copy")
            copies[x] = y
        return tuple(copies.get(x, x) for x in step.inputs)

    def _is_read_beside(self, x: Step, reader: Step) -> bool:
        """Whether the range of `x` matters to anything but `reader`."""
        setter = x.setter
        if _is_prescribed(setter):  # it gets a range anyway, which only another sharing step can have too
            return any(other and other.shares and other is not reader for other in self._readers.get(x, ()))
        while setter not in self._readers:  # a conversion, which all the readers of its operand may have
            setter = setter.inputs[0].setter
        if setter in self._borrowing:
            return True
        pending = [setter]
        while pending:
            for other in self._readers.get(pending.pop(), ()):
                if other is None or not (other is reader or other.inherits):
                    return True
                pending += [other] * (other is not reader)
        return False

    def result(self, x: Step) -> Step:
        """`x` as floats. A float input that is only rearranged goes through codes too, as it must in a file."""
        if x.dtype is None and x.setter.options.get("is_float") and not chosen(self._rules, [""], "keep_float", False):
            x = self.converted(x, self._code_type(x))
        return self.converted(x, None)

    def _code_type(self, step: Step, default: int = 8) -> np.dtype:
        return _INT16 if chosen(self._rules, operator_paths(step), "activation_bits", default) == 16 else _INT8

    def group(self, step: Step) -> Step:
        """The step whose name the range of `step` has."""
        step = step.setter
        while step in self._joined:
            step = self._joined[step]
        return step

    def converted(self, x: Step, dtype: Any, needs_range: bool = False) -> Step:
        """`x` with codes of `dtype`, or as floats for None; if asked, under a range that others may share."""
        setter = x.setter
        needs_range &= _is_prescribed(setter)
        if x.dtype is dtype and not needs_range:
            return x
        key = x, dtype, needs_range
        if x.op == "input" and x in self._wide and dtype is _INT8 and self._code_type(x, 16) is _INT16:
            return self.converted(self.converted(x, _INT16), dtype)  # a file's input has one type
        if key not in self._conversions:
            if x.dtype is None and x.op in MOVES:
                # Quantize first, so that a file's input is its codes.
                step = dataclasses.replace(x, inputs=(self.converted(x.inputs[0], dtype), *x.inputs[1:]))
            else:
                op = "dequantize" if dtype is None else "quantize" if x.dtype is None else "requantize"
                grid = None if needs_range or dtype is None else setter.grid
                step = Step(op, (x,), x.shape, x.origin, grid=grid)
                self._name(step, f"{setter.name}/{op}")
            step.dtype = dtype
            self._conversions[key] = step
        return self._conversions[key]

    def widen_softmaxes(self, results: Sequence[Step]) -> None:
        """Gives long rows 16-bit probabilities. No range comes or goes, so the length may change from call to call."""
        widened: set[Step] = set()
        for step, readers in readers_of(results).items():
            if step.op == "softmax" and step.dtype is _INT8 and self._code_type(step, 16) is _INT16:
                is_long = step.shape[step.options["axis"]] > widths.LONGEST_8_BIT_SOFTMAX
                if is_long or any(reader and reader.op in ("lookup", "clip") for reader in readers):
                    step.dtype, step.grid = _INT16, _probabilities
                    widened.add(step)
            elif step.op in VIEWS | IDENTITIES | {"strided_slice", "reduce_max"} and step.inputs[0] in widened:
                step.dtype = _INT16
                widened.add(step)
            elif step.op not in _MIXING and step.op != "guided":
                step.inputs = tuple(self._narrowed(x) if x in widened else x for x in step.inputs)

    def _narrowed(self, x: Step) -> Step:
        step = Step("requantize", (x,), x.shape, x.origin, grid=_probabilities, dtype=_INT8)
        self._name(step, f"{x.setter.name}/narrow")
        return step

    def _unused(self, name: str) -> str:
        candidate = name
        while self._names[candidate]:
            candidate = f"{name}_{self._names[name]}"
            self._names[name] += self._names[candidate] > 0
        return candidate

    def _name(self, step: Step, name: str) -> None:
        step.name, step.family = self._unused(name), name
        self._names[step.name] += 1
