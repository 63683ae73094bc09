"""Runs steps: in integers with given ranges, or in float for calibration."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arithmetic.floats import divide, unfused
from .._arithmetic.staging import array_module
from .._arrays.qarray import QArray, assemble, carrier_of
from .._arrays.qparams import QParams
from .._core.apply import apply
from .._core.gradient import real
from .._core.operator import Operand
from .._graph.finite import finite
from .._ir.ir import naming
from .._ops.bias import quantize_kernel
from .._ops.division import Quotient
from .._ops.linear_call import Observed
from .._ops.quantization import quantize
from .._targets import Target
from .functions import FloatPrimitive, in_float, in_integers
from .observation import Observer
from .rounding import balanced
from .steps import IDENTITIES, LINEAR, SHARING, Step
from .terms import Term, constant_value


@dataclasses.dataclass
class Run:
    """One pass through a model.

    Args:
        weights: the float model's variables.
        ranges: each range's parameters; None runs the model in float.
        watched: the ranges whose real values `observer` collects.
        dropout_key: None leaves dropout out.
        live: whether BatchNorms use the batch's own statistics.
        sound: false makes the results NaN. Constants that are not finite do so too, as they would in float.
    """

    weights: Sequence[jax.Array]
    inputs: Sequence[jax.Array]
    target: Target
    ranges: Mapping[str, QParams] | None = None
    watched: frozenset[str] = frozenset()
    dropout_key: jax.Array | None = None
    live: bool = False
    sound: Any = True

    def __post_init__(self) -> None:
        self.observer = Observer(self.watched)
        self.values: dict[Any, Any] = {None: None}

    def execute(self, steps: Sequence[Step]) -> None:
        for step in steps:
            with naming(step.name), jax.named_scope(step.name):
                if self.live:
                    self._measure_statistics(step)
                operands = [*map(self.value, step.inputs)]
                self.observer.read(step, operands, functools.partial(in_float, step))
                self.values[step] = self._result(step, operands)

    def value(self, x: Any) -> Any:
        return constant_value(x, self.weights, self.values) if isinstance(x, Term) else self.values[x]

    def _result(self, step: Step, operands: list[Any]) -> Operand:
        if step.op == "input":
            return self.inputs[step.options["index"]]
        if step.op == "float":
            return apply(FloatPrimitive(step.options["term"]), *map(jnp.asarray, operands))
        if self.ranges is not None:
            return self._in_training(step, operands) if step.op in IDENTITIES else self._quantized(step, operands)
        result = in_float(step, operands)
        if not step.shares:
            self.observer.produce(step, lambda: result)
        return result

    def _in_training(self, step: Step, operands: list[Any]) -> Operand:
        x = operands[0]
        if step.op == "stop_gradient":
            return x.frozen() if isinstance(x, QArray) else jax.lax.stop_gradient(x)
        if step.op == "guided" and isinstance(x, QArray):
            guide = step.options["term"].compute(*(jnp.asarray(real(operand)) for operand in operands))
            return assemble(x.codes, x.qparams, guide.astype(jnp.float32))
        if step.op == "guided":
            return apply(FloatPrimitive(step.options["term"]), *(jnp.asarray(real(operand)) for operand in operands))
        if step.op == "dropout" and self.dropout_key is not None:
            self.dropout_key, key = jax.random.split(self.dropout_key)
            return _dropout(x, key, **step.options)
        return x

    def _quantized(self, step: Step, operands: list[Any]) -> Operand:
        out: Any = step.grid(step.dtype) if step.grid else (self.ranges or {}).get(step.range_name or "")
        if step.op == "dequantize" and self.sound is not True:
            (x,), poison = operands, jnp.where(self.sound, np.float32(1), np.float32("nan"))
            operands = [assemble(x.codes, x.qparams.replace(scale=x.qparams.scale * poison), carrier_of(x))]
        if step.shares and self.dropout_key is not None:
            out = _covering_dropout(out, operands)
        operands = _quantized_constants(step, self._finite(step, operands), out)
        if step.range_name in self.watched and (step.op in LINEAR or step.op == "batch_matmul"):

            def choose(reals: jax.Array, qparams: QParams = out) -> QParams:
                self.observer.produce(step, lambda: reals)
                return qparams

            out = Observed(choose)
        elif not step.shares:
            self.observer.produce(step, lambda: _unrounded(step, operands))
        result = in_integers(step, operands, out, self.target)
        return _with_slope_at_zero(result, operands[0]) if step.options.get("slope_at_zero") else result

    def _finite(self, step: Step, operands: list[Any]) -> list[Any]:
        checked = list(operands)
        for position, x in enumerate(step.inputs):
            if isinstance(x, Term) and x.learned and x.is_float:
                checked[position] = finite(operands[position], f"a weight of layer {step.name!r}")
                self.sound &= jnp.isfinite(operands[position]).all()
        return checked

    def _measure_statistics(self, step: Step) -> None:
        """Puts the batch's statistics in the place of the stored ones, so that they are folded in alike."""
        for mark, replay in step.norms:
            x = jnp.asarray(real(self.values[step.inputs[0]]), jnp.float32)
            for earlier in replay:
                x = in_float(earlier, [x, *map(self.value, earlier.inputs[1:])])
            axes = [axis for axis in range(x.ndim) if axis not in mark.params["axes"]]
            mean = x.mean(axes, keepdims=True)
            for at, measured in enumerate((mean, jnp.square(x - mean).mean(axes))):
                statistic, running = (mark.params["marks"][kind, at] for kind in ("statistic", "running"))
                stored, momentum = self.value(statistic.inputs[0]), running.params["momentum"]
                self.values[statistic] = measured = measured.reshape(statistic.shape)
                average = momentum * stored.astype(jnp.float32) + (1 - momentum) * jax.lax.stop_gradient(measured)
                self.values[running] = jnp.where(jnp.isfinite(average), average, stored.astype(jnp.float32))


def _unrounded(step: Step, operands: Sequence[Any]) -> jax.Array:
    """The real results of a step on codes, without the poles that rounding its operands has made it hit."""
    if step.op in ("divide", "sqrt"):
        op = Quotient(step.options.get("power", 0.5), step.options.get("signed", False))
        values = op.meaning(real(operands[0]), real(operands[-1]), operands[-1].qparams.scale)
        return jnp.where(real(operands[-1]) == 0, np.float32(0), values)
    values = in_float(step, [*map(real, operands)])
    return jnp.where(jnp.isfinite(values), values, np.float32(0)) if step.op in ("lookup", "rsqrt") else values


def _quantized_constants(step: Step, operands: list[Any], out: QParams) -> list[Any]:
    if step.op in LINEAR:
        x, kernel, bias = operands
        codes = quantize_kernel(kernel, bits=step.weight_bits, bias=bias, input_qparams=x.qparams)
        return [x, balanced(codes, kernel) if step.op == "conv2d" else codes, bias]
    if step.op in ("layer_norm", "gather"):
        return operands

    def quantized(constant: Any) -> QArray:
        if step.op in SHARING or (step.op == "embed" and step.grid):
            return quantize(constant, out)
        if step.op in ("embed", "batch_matmul"):
            return quantize_kernel(constant, bits=step.weight_bits, axis=None)
        values = constant if array_module(constant) is np else jax.lax.stop_gradient(constant)
        covering = QParams.from_range(values.min(), values.max(), dtype=step.dtype, symmetric=step.dtype == np.int16)
        return quantize(constant, covering)

    return [quantized(value) if isinstance(x, Term) else value for value, x in zip(operands, step.inputs)]


def _with_slope_at_zero(y: QArray, x: QArray) -> QArray:
    """A whole band of values has the zero code, so a corner there must not stop their gradient."""
    values, carrier = real(x), carrier_of(y)
    return y if carrier is None else assemble(y.codes, y.qparams, carrier + jnp.where(values == 0, values, 0))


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
