"""A float model's steps for inputs of given shapes."""

from __future__ import annotations

import dataclasses
import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arithmetic.staging import is_traced
from . import formats, fusion, lowering
from .origins import Origin
from .rules import Rule, check_used, chosen
from .steps import LINEAR, Step, ordered
from .terms import Term, in_order
from .tracing import Source, Trace, trace


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    steps: list[Step]
    results: list[Step]
    trace: Trace
    # The float model's results, for its weights and the inputs' arrays.
    reference: Callable[[Any, Any], list[Any]]

    @functools.cached_property
    def ranges(self) -> dict[str, Step]:
        """For each range, the first step that has it."""
        return {step.range_name: step for step in reversed(self.steps) if step.range_name is not None}

    @functools.cached_property
    def integer_steps(self) -> list[Step]:
        """The steps that hold only for some whole numbers: inputs that are their own codes, and tables of ids."""
        return [step for step in self.steps if step.op == "integers" or "ids" in step.options]

    @functools.cached_property
    def has_dropout(self) -> bool:
        return any(step.op == "dropout" for step in self.steps)

    @functools.cached_property
    def has_batch_norm(self) -> bool:
        return any(step.norms for step in self.steps)

    @functools.cached_property
    def statistics(self) -> dict[int, Term]:
        """What the BatchNorms store while they are live, by the index of the weight."""
        writes = self.trace.writes.items()
        return {at: y for at, y in writes if any(x.op == "running" for x in in_order([y], lambda x: x.inputs))}

    @functools.cached_property
    def fingerprint(self) -> int:
        """Stands for all that the rules chose. It is stored in checkpoints, so it must never change."""
        products = (step for step in self.steps if step.op in LINEAR | {"embed", "batch_matmul"})
        weighted = (step for step in products if len(step.sources) < len(step.inputs))
        choices = {f"{step.name}={step.weight_bits}" for step in weighted if step.weight_bits != 8 and not step.grid}
        choices |= {f"{name}=wide" for name, step in self.ranges.items() if step.dtype == np.int16}
        choices |= {f"{step.origin.layer}=float" for step in self.steps if step.op == "float"}
        return zlib.crc32("\n".join(sorted(choices)).encode())


@dataclasses.dataclass(frozen=True)
class _Settled:
    """What the first shapes decide for all the others."""

    ranges: dict[str, np.dtype]
    rescaling_pools: frozenset[str]
    # For each input that is its own codes, its type.
    integers: tuple[np.dtype, ...]

    @staticmethod
    def by(program: Program) -> _Settled:
        return _Settled(
            {name: step.dtype for name, step in program.ranges.items()},
            frozenset(step.name for step in program.steps if step.rescales),
            tuple(step.options["given"] for step in program.steps if step.op == "integers"),
        )


class Converter:
    """Converts a model anew for each shape of its inputs, since a jaxpr has its sizes written into it."""

    def __init__(self, source: Source, weights: Sequence[Any], rules: Sequence[Rule]) -> None:
        self.source, self.rules = source, rules
        self._weights = [_type_of(weight) for weight in weights]
        self._programs: dict[Any, Program] = {}
        self._settled: _Settled | None = None
        self._first: Any = None

    def __deepcopy__(self, _: Any) -> Converter:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_programs": {}}  # they hold tracebacks, and are made again when needed

    def __repr__(self) -> str:
        return f"Converter(rules={list(self.rules)})"

    @property
    def first_program(self) -> Program:
        """That of the first calibration batch."""
        return self._program(self._first)

    @property
    def fits_format_1(self) -> bool:
        """Whether checkpoint format 1 had every range that the model has."""
        steps = [step for step in self.first_program.steps if step.range_name is not None]
        return not any(
            step.rescales
            or step.op in ("divide", "sqrt")
            or step.family.rpartition("/")[2] in ("copy", "fill", "normalize")
            or (step.dtype == np.int16 and not any(rule.activation_bits == 16 for rule in self.rules))
            for step in steps
        )

    def prepare(self, arguments: Sequence[Any]) -> tuple[Program, list[Any]]:
        """The program for these arguments, and their arrays."""
        leaves, tree = jax.tree.flatten(tuple(arguments))
        inputs = [*map(_as_input, leaves)]
        key = tree, *(_type_of(x, np.float32 if jnp.issubdtype(x.dtype, jnp.floating) else None) for x in inputs)
        self._first = self._first or key
        return self._program(key), inputs

    def _program(self, key: Any) -> Program:
        if key not in self._programs:
            self._programs[key] = self._convert(key[0], key[1:])
        return self._programs[key]

    def _convert(self, tree: Any, types: Sequence[jax.ShapeDtypeStruct]) -> Program:
        kept = functools.cache(lambda paths: chosen(self.rules, paths, "keep_float", False))

        def stays_float(origin: Origin) -> bool:
            return kept(origin.paths)

        def reference(weights: Any, inputs: Any) -> list[Any]:
            return jax.tree.leaves(self.source.call(weights, tree.unflatten(inputs), None)[0])

        traced = trace(self.source, self._weights, tree, types, stays_float)
        results = fusion.fuse(lowering.lower(traced.results, stays_float))
        if (settled := self._settled) is None:
            operators = [path for step in ordered(results) for path in formats.operator_paths(step)]
            check_used(self.rules, self.source.layers, operators)
        results = formats.assign(results, self.rules, None if settled is None else settled.rescaling_pools)
        program = Program(ordered(results), results, traced, reference)
        self._settled = settled or _Settled.by(program)
        _check_same_operators(program, self._settled, types)
        return program


def label_of(step: Step) -> str:
    """What the model calls the input that `step` rearranges."""
    return step.setter.options.get("label", step.setter.name)


def _check_same_operators(program: Program, settled: _Settled, types: Sequence[Any]) -> None:
    if different := sorted({name for name, _ in settled.ranges.items() ^ _Settled.by(program).ranges.items()}):
        raise ValueError(
            f"quantize_model: on inputs of shapes {[x.shape for x in types]} the model has other operators than on "
            f"the first calibration batch: see {different[:4]}. Use shapes and types that take the same path."
        )
    # uint8 has codes of its own, so the same numbers in another type would saturate.
    for step, calibrated in zip((step for step in program.steps if step.op == "integers"), settled.integers):
        if not step.options["is_mask"] and (step.options["given"] == np.uint8) != (calibrated == np.uint8):
            raise TypeError(
                f"quantize_model: {label_of(step.inputs[0])!r} is {step.options['given']}, but was {calibrated} in "
                "the first calibration batch. Cast it to that type."
            )


def _as_input(x: Any) -> Any:
    array = x if isinstance(x, jax.Array) else np.asarray(x)
    if jnp.issubdtype(array.dtype, jnp.floating):
        # A graph has no conversions among floats; its input is quantized from whichever comes.
        return array if array.dtype == np.float32 or is_traced(array) else array.astype(np.float32)
    if array.dtype.kind not in "iub":
        raise TypeError(f"quantize_model: expected inputs of floats, integers or booleans, got {x!r:.80}.")
    return array


def _type_of(x: Any, dtype: Any = None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(dtype or x.dtype))
