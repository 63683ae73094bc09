"""A float model's steps for inputs of given shapes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._graph.tuning import capturing
from . import formats, fusion, lowering, patterns
from .rules import Rule, check_used, chosen
from .sources import Source
from .steps import Step, ordered
from .terms import Flattener, Origin, Term, dropout


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    steps: list[Step]
    results: list[Step]
    output_tree: Any

    @functools.cached_property
    def ranges(self) -> dict[str, Step]:
        """For each range, the first step that has it."""
        return {step.range_name: step for step in reversed(self.steps) if step.range_name is not None}

    @functools.cached_property
    def maskable_ranges(self) -> set[str | None]:
        """The ranges where an additive mask has a use: of what a softmax reads, and of sums that a maximum reads."""

        def read_by(*ops: str) -> list[Step]:
            return [formats.grid_setter(step.inputs[0]) for step in self.steps if step.op in ops]

        sums = (x for x in read_by("reduce_max", "max_pool2d", "argmax") if x.op in ("add", "subtract"))
        return {x.range_name for x in (*read_by("softmax", "log_softmax"), *sums)}

    @functools.cached_property
    def integer_steps(self) -> list[Step]:
        """The steps that take an input's whole numbers as codes."""
        return [step for step in self.steps if step.op == "integers"]

    @functools.cached_property
    def has_dropout(self) -> bool:
        return any(step.op == "dropout" for step in self.steps)


class Converter:
    """Converts a model anew for each shape of its inputs, since a jaxpr has its sizes written into it."""

    def __init__(self, source: Source, weights: Sequence[Any], rules: Sequence[Rule]) -> None:
        self.source, self._rules = source, rules
        self._weights = [_type_of(weight) for weight in weights]
        self._programs: dict[Any, Program] = {}

    def __deepcopy__(self, _: Any) -> Converter:
        return self

    def __repr__(self) -> str:
        return f"Converter(rules={list(self._rules)})"

    def prepare(self, arguments: Sequence[Any]) -> tuple[Program, list[Any]]:
        """The program for these arguments, and their arrays."""
        leaves, tree = jax.tree.flatten(tuple(arguments))
        inputs = [*map(_as_input, leaves)]
        key = tree, *(_type_of(x, np.float32 if jnp.issubdtype(x.dtype, jnp.floating) else None) for x in inputs)
        if key not in self._programs:
            self._programs[key] = self._convert(tree, key[1:])
        return self._programs[key], inputs

    def _stays_float(self, layer: str) -> bool:
        return chosen(self._rules, layer, "keep_float", False)

    def _convert(self, tree: Any, types: Sequence[jax.ShapeDtypeStruct]) -> Program:
        def model(weights: Any, inputs: Any) -> Any:
            return self.source(weights, tree.unflatten(inputs))

        try:
            jaxpr, shapes = jax.make_jaxpr(model, return_shape=True)(self._weights, types)
        except (TypeError, ValueError) as error:
            given = ", ".join(f"{x.dtype}{list(x.shape)}" for x in types)
            error.add_note(
                f"quantize_model: the float model raised this on the arrays ({given}). A batch holds its positional "
                "arguments, without labels, and calibration takes a list of batches. Pass flags in call_kwargs."
            )
            raise
        arguments = [Term("weight", (), x.shape, x.dtype, {"index": at}) for at, x in enumerate(self._weights)]
        for at, x in enumerate(types):
            arguments.append(
                Term("input", (), x.shape, x.dtype, {"index": at, "name": f"input_{at}" if at else "input"})
            )
        terms = Flattener(self._annotated).read(jaxpr, arguments, Origin())
        if not terms or not all(term.varies for term in terms):
            raise ValueError(
                f"quantize_model: the model returns {shapes}, not all of which depends on its inputs. Return only "
                "arrays that do."
            )
        results = fusion.fuse(lowering.lower(terms, functools.cache(self._stays_float)))
        if not self._programs:
            check_used(self._rules, self.source.layers, [*map(formats.operator_path, ordered(results))])
        results = formats.assign(results, self._rules)
        program = Program(ordered(results), results, jax.tree.structure(shapes))
        _check_same_integers(program, next(iter(self._programs.values()), program))
        return program

    def _annotated(self, name: str, inputs: Sequence[Term], result: Term) -> Term:
        """Adds what the primitives alone do not show: resizing, and the dropout of attention weights."""
        layer = result.origin.layer
        if name == "_resize" and result.varies and not self._stays_float(layer):
            op = patterns.resize(inputs[0], result)
            return result if op is None else Term(op, (inputs[0],), result.shape, result.dtype, origin=result.origin)
        if name == "div" and layer in self.source.attention_dropouts and patterns.softmax(result):
            rate, shared = self.source.attention_dropouts[layer]
            return dropout(result, rate, range(result.ndim - 2) if shared else (), result.origin)
        return result


def _check_same_integers(program: Program, first: Program) -> None:
    """uint8 has codes of its own, so the same numbers in another type would saturate."""
    for step, calibrated in zip(program.integer_steps, first.integer_steps):
        if step.grid is not calibrated.grid:
            raise TypeError(
                f"quantize_model: {formats.grid_setter(step.inputs[0]).name!r} is {step.options['given']}, but was "
                f"{calibrated.options['given']} in the first calibration batch. Cast it to that type."
            )


def _as_input(x: Any) -> Any:
    array = x if isinstance(x, jax.Array) else np.asarray(x)
    if jnp.issubdtype(array.dtype, jnp.floating):
        # A graph has no conversions among floats; its input is quantized from whichever comes.
        return array if array.dtype == np.float32 or capturing.get() else array.astype(np.float32)
    if array.dtype.kind not in "iub":
        raise TypeError(f"quantize_model: expected inputs of floats, integers or booleans, got {x!r:.80}.")
    return array


def _type_of(x: Any, dtype: Any = None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(dtype or x.dtype))
