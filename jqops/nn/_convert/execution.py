"""Runs steps: in integers with given ranges, or in float for calibration."""

from __future__ import annotations

import collections
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jqops as jq

from ..._arithmetic.floats import divide, unfused
from ..._arithmetic.staging import array_module
from ..._graph.ir import naming
from ..._ops.apply import apply
from ..._ops.gradient import real
from ..._ops.linear_call import Observed
from ..._ops.operator import Codes, Context, Operand, Operator, Shape
from ..._qarray import QArray, assemble, carrier_of
from ..._qparams import QParams
from ..._targets import Target
from .masks import PENALTY
from .rounding import balanced
from .steps import LINEAR, SHARING, Step
from .terms import ELEMENTWISE, RESHAPES, Term, constant_value

_FUNCTIONS = {"mask": "add", "embed": "gather", "integers": "quantize"}
# If one of these works along the leading axis, its result's shape shows it.
_TRANSPARENT = ELEMENTWISE | RESHAPES | {"dot_general", "slice", "stop_gradient", "transpose"}


@dataclasses.dataclass(frozen=True)
class FloatPrimitive(Operator):
    """One primitive of a layer that a rule keeps in float. A captured graph runs it; no file can."""

    term: Term
    name = "float"
    rounds = False

    def meaning(self, *operands: jax.Array) -> jax.Array:
        result = self.term.compute(*operands)
        return result.astype(jnp.float32) if self.term.is_float else result

    def mixes_examples(self, *shapes: Shape | None) -> bool:
        op, params = self.term.op, self.term.params
        if op in _TRANSPARENT or (op == "gather" and shapes[0] is None):
            return False
        if op == "conv_general_dilated":
            return params["dimension_numbers"].lhs_spec[0] != 0
        if "window_dimensions" in params:
            return params["window_dimensions"][0] != 1
        # A primitive that does not name its axes may work along any.
        axes = next((params[key] for key in ("axis", "axes", "dimension", "dimensions") if key in params), 0)
        return 0 in np.ravel(axes)

    def integer(self, context: Context, *operands: Any) -> Codes:
        raise self.error(f"`{self.term.op}` has no integer form.")


@dataclasses.dataclass
class Run:
    """One pass through a model.

    Args:
        weights: the float model's variables.
        ranges: each range's parameters; None runs the model in float.
        watched: the ranges whose real values to collect in `seen`.
        dropout_key: None leaves dropout out.
    """

    weights: Sequence[jax.Array]
    inputs: Sequence[jax.Array]
    target: Target
    ranges: Mapping[str, QParams] | None = None
    watched: frozenset[str] = frozenset()
    dropout_key: jax.Array | None = None

    def __post_init__(self) -> None:
        self.seen: dict[str, list[jax.Array]] = collections.defaultdict(list)
        self.values: dict[Any, Any] = {None: None}

    def execute(self, steps: Sequence[Step]) -> None:
        for step in steps:
            operands = [
                constant_value(x, self.weights, self.values) if isinstance(x, Term) else self.values[x]
                for x in step.inputs
            ]
            with naming(step.name), jax.named_scope(step.name):
                self.values[step] = self._result(step, operands)

    def _result(self, step: Step, operands: list[Any]) -> Operand:
        if step.op == "input":
            return self.inputs[step.options["index"]]
        if step.op == "float":
            return apply(FloatPrimitive(step.options["term"]), *map(jnp.asarray, operands))
        if step.op == "stop_gradient":
            return operands[0].frozen() if isinstance(operands[0], QArray) else jax.lax.stop_gradient(operands[0])
        if step.op == "dropout":
            if self.dropout_key is None:
                return operands[0]
            self.dropout_key, key = jax.random.split(self.dropout_key)
            return _dropout(operands[0], key, **step.options)
        if step.op in SHARING:
            for constant in (value for value, x in zip(operands, step.inputs) if isinstance(x, Term)):
                self._watch(step, lambda constant=constant: jnp.asarray(constant, jnp.float32))  # type: ignore[misc]
        for position, (producer, views) in step.rectified.items():
            self._forget_rectified(producer, views, operands[1 - position])
        if self.ranges is None:
            result = _in_float(step, operands)
            if step.op not in SHARING:
                self._watch(step, lambda: result)
            return result
        return self._in_integers(step, operands, self.ranges)

    def _in_integers(self, step: Step, operands: list[Any], ranges: Mapping[str, QParams]) -> Operand:
        out: Any = step.grid(step.dtype) if step.grid else ranges.get(step.range_name or "")
        if step.op in ("quantize", "integers"):
            self._watch(step, lambda: operands[0])
            return jq.quantize(operands[0], out, target=self.target)
        if step.op in SHARING and step.grid is None and self.dropout_key is not None:
            out = _covering_dropout(out, operands)
        operands = _quantized_constants(step, operands, out)
        if step.range_name in self.watched and (step.op in LINEAR or step.op == "batch_matmul"):

            def choose(reals: jax.Array, qparams: QParams = out) -> QParams:
                self._watch(step, lambda: reals)
                return qparams

            out = Observed(choose)
        elif step.op not in SHARING:
            self._watch(step, lambda: _in_float(step, [*map(real, operands)]))
        return _call(step, operands, out=out, target=self.target)

    def _forget_rectified(self, producer: Step, views: Sequence[Step], other: Operand) -> None:
        """relu(x + other) is zero for every x below −other, so the range of x need not tell those apart."""
        if producer.range_name is not None and producer.range_name in self.watched:
            (x,) = self.seen[producer.range_name]
            for view in reversed(views):
                x = _call(view, [x])
            floor = jnp.minimum(-jax.lax.stop_gradient(jnp.asarray(real(other), jnp.float32)), 0)
            self.seen[producer.range_name] = [jnp.where(x < floor, floor, x)]

    def _watch(self, step: Step, reals: Callable[[], jax.Array]) -> None:
        if step.range_name is not None and step.range_name in self.watched:
            values = jax.lax.stop_gradient(reals())
            self.seen[step.range_name].append(_relevant_logits(step, values) if step.op == "mask" else values)


@functools.cache
def _function(op: str) -> tuple[Callable[..., Any], frozenset[str]]:
    function = getattr(jq, _FUNCTIONS.get(op, op))
    return function, frozenset(inspect.signature(function).parameters)


def _call(step: Step, operands: Sequence[Any], **options: Any) -> Operand:
    """Calls the step's public function with those options that it takes."""
    function, takes = _function(step.op)
    options = {key: value for key, value in (step.options | options).items() if key in takes}
    return function(list(operands), **options) if step.op == "concatenate" else function(*operands, **options)


def _in_float(step: Step, operands: Sequence[Any]) -> jax.Array:
    if step.op in ("quantize", "integers", "requantize"):
        return jnp.asarray(operands[0]).astype(jnp.float32)
    return _call(step, operands)


def _quantized_constants(step: Step, operands: list[Any], out: QParams) -> list[Any]:
    if step.op in LINEAR:
        x, kernel, bias = operands
        codes = jq.quantize_kernel(kernel, bits=step.weight_bits, bias=bias, input_qparams=x.qparams)
        return [x, balanced(codes, kernel) if step.op == "conv2d" else codes, bias]
    if step.op in ("layer_norm", "gather"):
        return operands

    def quantized(constant: Any) -> QArray:
        if step.op in SHARING or (step.op == "embed" and step.grid):
            return jq.quantize(constant, out)
        if step.op in ("embed", "batch_matmul"):
            return jq.quantize_kernel(constant, bits=step.weight_bits, axis=None)
        values = constant if array_module(constant) is np else jax.lax.stop_gradient(constant)
        covering = QParams.from_range(values.min(), values.max(), dtype=step.dtype, symmetric=step.dtype == np.int16)
        return jq.quantize(constant, covering)

    return [quantized(value) if isinstance(x, Term) else value for value, x in zip(operands, step.inputs)]


def _relevant_logits(step: Step, logits: jax.Array) -> jax.Array:
    """The bounds that masked logits need: the lowest code lies so far below each row's largest that it is nothing."""
    axis = step.options["axis"]
    margin = math.log(logits.shape[axis]) + math.log(2) * (8 * step.dtype.itemsize + 1)
    largest = logits.max(axis)
    lowest = jnp.where(largest > PENALTY / 2, largest, np.float32(0)).min()  # a row may be masked whole
    return jnp.stack([lowest - np.float32(margin), jnp.maximum(largest.max(), 0)])


def _dropout(x: Operand, key: jax.Array, rate: float, shared_axes: tuple[int, ...]) -> Operand:
    """Codes are dropped to the zero point and the scale grows, so nothing is rounded again."""
    shape = [1 if axis in shared_axes else size for axis, size in enumerate(x.shape)]
    keep, gain = jax.random.bernoulli(key, np.float32(1 - rate), shape), np.float32(1 - rate or 1)

    def thinned(values: jax.Array) -> jax.Array:
        return jnp.where(keep, values / gain, np.float32(0))

    if not isinstance(x, QArray):
        return thinned(x)
    codes, carrier = jnp.where(keep, x.codes, x.qparams.zero_point.astype(x.dtype)), carrier_of(x)
    qparams = x.qparams.replace(scale=unfused(divide(x.qparams.scale, gain)))
    return assemble(codes, qparams, None if carrier is None else thinned(carrier))


def _covering_dropout(shared: QParams, operands: Sequence[Any]) -> QParams:
    """The operands' shared parameters, with the widest scale that a dropout gave any. A narrower one would clip."""
    grown = [x.qparams.scale for x in operands if isinstance(x, QArray) and x.qparams != shared]
    return shared.replace(scale=functools.reduce(jnp.maximum, grown, shared.scale)) if grown else shared
