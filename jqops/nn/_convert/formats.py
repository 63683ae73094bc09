"""Gives each step its name, its code type and its range, and puts conversions between unlike types."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from .rules import Rule, chosen
from .steps import INHERITING, LINEAR, MOVES, PRESCRIBED, SHARING, Step, count_readers, ordered, sole_producer

_INT8, _INT16 = np.dtype(np.int8), np.dtype(np.int16)
_UNQUANTIZED = ("input", "float", "dequantize", "argmax")


def operator_path(step: Step) -> str:
    return "/".join(filter(None, (step.origin.layer, step.op)))


def assign(results: Sequence[Step], rules: Sequence[Rule]) -> list[Step]:
    """The results as floats, with every step before them complete."""
    formats = _Formats(rules)
    for step in ordered(results):
        formats.add(step)
    results = [*map(formats.result, results)]
    for step in ordered(results):
        if _has_own_range(step) or (step.op in SHARING and step.grid is None):
            step.range_name = formats.group(step).name
    _mark_rectified(results)
    return results


def _mark_rectified(results: Sequence[Step]) -> None:
    readers = count_readers(results)
    for step in readers:
        if step.op == "add" and step.options.get("activation") in ("relu", "relu6"):
            for position, x in enumerate(step.inputs):
                producer, views = sole_producer(x, lambda x: readers[x] == 1)  # a constant has no readers
                if producer is not None and _has_own_range(producer) and producer.op != "quantize":
                    step.rectified[position] = producer, views


def _has_own_range(step: Step) -> bool:
    given = step.op in INHERITING or step.op in SHARING or step.op in PRESCRIBED or step.grid is not None
    return step.dtype is not None and not given


def grid_setter(step: Step) -> Step:
    while step.op in INHERITING:
        step = step.inputs[0]
    return step


class _Formats:
    """Ranges go by their steps' names, which must not depend on the batch size: checkpoints hold them."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._names: collections.Counter[str] = collections.Counter()
        self._conversions: dict[tuple[Step, Any, bool], Step] = {}
        self._joined: dict[Step, Step] = {}

    def add(self, step: Step) -> None:
        path = operator_path(step)
        step.weight_bits = chosen(self._rules, path, "weight_bits", 8)
        dtype = self._code_type(step)
        if step.op in MOVES:
            step.dtype = step.inputs[0].dtype
        elif step.op in ("embed", "integers"):
            step.dtype = _INT8 if step.op == "embed" else dtype
        else:
            wanted, shares = None if step.op == "float" else dtype, step.op in SHARING and step.grid is None
            step.inputs = tuple(self.converted(x, wanted, shares) if isinstance(x, Step) else x for x in step.inputs)
            step.dtype = None if step.op in _UNQUANTIZED else dtype
            if shares:
                first, *others = map(self.group, step.sources)
                self._joined.update({member: first for member in (step, *others) if member is not first})
        is_layer = step.op in LINEAR or step.op in ("embed", "layer_norm")
        self._name(step, step.options.get("name") or (is_layer and step.origin.layer) or path)

    def result(self, x: Step) -> Step:
        """`x` as floats. A float input that is only rearranged goes through codes too, as it must in a file."""
        if (
            x.dtype is None
            and grid_setter(x).options.get("is_float")
            and not chosen(self._rules, "", "keep_float", False)
        ):
            x = self.converted(x, self._code_type(x))
        return self.converted(x, None)

    def _code_type(self, step: Step) -> np.dtype:
        return _INT16 if chosen(self._rules, operator_path(step), "activation_bits", 8) == 16 else _INT8

    def group(self, step: Step) -> Step:
        """The step whose name the range of `step` has."""
        step = grid_setter(step)
        while step in self._joined:
            step = self._joined[step]
        return step

    def converted(self, x: Step, dtype: Any, needs_range: bool = False) -> Step:
        """`x` with codes of `dtype`, or as floats for None; if asked, under a range that others may share."""
        setter = grid_setter(x)
        prescribed = setter.op in PRESCRIBED or setter.grid is not None
        if x.dtype is dtype and not (needs_range and prescribed):
            return x
        key = x, dtype, needs_range and prescribed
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

    def _name(self, step: Step, name: str) -> None:
        step.name = name
        while self._names[step.name]:
            step.name = f"{name}_{self._names[name]}"
            self._names[name] += self._names[step.name] > 0
        self._names[step.name] += 1
