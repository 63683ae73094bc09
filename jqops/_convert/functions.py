"""What each kind of step calls, on codes and on floats."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays.qarray import QArray
from .._arrays.qparams import QParams
from .._core.operator import Codes, Context, Operand, Operator, Shape
from .._ops import (
    activations,
    conv,
    elementwise,
    joining,
    lookup,
    matmul,
    pool,
    reduce,
    resize,
    shape,
    sigmoid,
    slicing,
    softmax,
)
from .._ops.division import Quotient, quotient
from .._ops.layer_norm import normalize
from .._ops.quantization import dequantize, quantize, requantize
from .._targets import Target
from .masks import PENALTY
from .steps import IDENTITIES, Step
from .terms import ELEMENTWISE, RESHAPES, Term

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


def _divide(a: Any, b: Any, *, power: float, signed: bool, out: QParams | None = None, target: Any = None) -> Operand:
    if out is not None:
        return quotient(Quotient(power, signed), a, b, out, target)
    a, b = jnp.broadcast_arrays(jnp.asarray(a, jnp.float32), b)
    return a / b if power == 1 else a * jax.lax.rsqrt(b)


def _sqrt(x: Any, *, out: QParams | None = None, target: Any = None) -> Operand:
    return jnp.sqrt(x) if out is None else quotient(Quotient(0.5, signed=False), x, x, out, target)


def _affine(x: jax.Array, scale: Any, offset: Any) -> jax.Array:
    x = x if scale is None else x * scale
    return x if offset is None else x + offset


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        *(activations.clip, activations.hard_swish, activations.leaky_relu, activations.relu, activations.relu6),
        *(conv.conv2d, conv.conv_transpose2d, matmul.batch_matmul, matmul.dense, pool.avg_pool2d, pool.max_pool2d),
        *(elementwise.add, elementwise.maximum, elementwise.minimum, elementwise.multiply, elementwise.subtract),
        *(lookup.exp, lookup.gelu, lookup.lookup, lookup.rsqrt, sigmoid.sigmoid, sigmoid.tanh),
        *(reduce.argmax, reduce.mean, reduce.reduce_max, reduce.reduce_min, reduce.reduce_sum),
        *(joining.concatenate, joining.pad, shape.reshape, shape.transpose, slicing.gather, slicing.strided_slice),
        *(resize.resize_bilinear, resize.resize_nearest, softmax.log_softmax, softmax.softmax),
        *(dequantize, requantize),
    )
}
_FUNCTIONS |= {"mask": elementwise.add, "embed": slicing.gather, "layer_norm": normalize}
_FUNCTIONS |= {"affine": _affine, "divide": _divide, "sqrt": _sqrt}


@functools.cache
def _parameters(op: str) -> frozenset[str]:
    return frozenset(inspect.signature(_FUNCTIONS[op]).parameters)


def _call(step: Step, operands: Sequence[Any], **options: Any) -> Operand:
    """Calls the step's function with those options that it takes."""
    options = {key: value for key, value in (step.options | options).items() if key in _parameters(step.op)}
    return _FUNCTIONS[step.op](*([list(operands)] if step.op == "concatenate" else operands), **options)


def in_integers(step: Step, operands: Sequence[Any], out: Any, target: Target) -> Operand:
    if step.op in ("quantize", "integers"):
        return quantize(operands[0], out, target=target)
    if step.op == "batch_matmul" and operands[1].dtype == np.int16 and operands[0].dtype != np.int16:
        # The first operand sets the accumulator's width.
        first: QArray = operands[0]
        wide = QParams(jax.lax.stop_gradient(first.qparams.scale), 0, np.int16)
        operands = requantize(first, wide, target=target), operands[1]
    return _call(step, operands, out=out, target=target)


def in_float(step: Step, operands: Sequence[Any]) -> jax.Array:
    """The step with nothing rounded."""
    if step.op in IDENTITIES:
        return operands[0]
    if step.op in ("quantize", "integers", "requantize"):
        return jnp.asarray(operands[0]).astype(jnp.float32)
    if step.op == "mask":  # in integers the sum saturates, and so is the same for every masked logit
        logits, penalty = jnp.broadcast_arrays(*operands)
        return jnp.where(penalty < 0, np.float32(PENALTY), logits)
    return _call(step, operands)
