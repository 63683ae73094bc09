"""What the activations share."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arithmetic.staging import is_traced
from .._arrays.qparams import QParams
from .._core.gradient import without_gradient
from .._core.operator import UP_TO_16_BITS, Context, Operand, as_operand
from .._targets import TargetLike
from .quantization import requantize

# TFLite's fixed parameters for values in [0, 1], by the type of the codes.
PROBABILITIES: dict[np.dtype, QParams] = {
    np.dtype("int8"): QParams(2**-8, -128),
    np.dtype("uint8"): QParams(2**-8, 0, np.uint8),
    np.dtype("int16"): QParams(2**-15, 0, np.int16),
}


def qparams_of(x: Operand) -> Any:
    """The parameters of a QArray or of packed codes; None for floats."""
    return getattr(x, "qparams", None)


def floating(x: Any) -> jax.Array:
    x = jnp.asarray(x)
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(jnp.float32)


def static_number(who: str, name: str, value: Any, *, finite: bool = True) -> float:
    """An option that is part of the operator, as a Python float."""
    if is_traced(value) or np.ndim(value) or not isinstance(np.asarray(value).item(), numbers.Real):
        raise TypeError(f"{who}: got {name}={value!r}. Expected one real number that is known while tracing.")
    if math.isnan(value) or (finite and abs(value) > float(np.finfo(np.float32).max)):
        raise ValueError(f"{who}: got {name}={value!r}. Expected a {'finite ' * finite}number.")
    return float(value)


def unsaturated(context: Context, codes: jax.Array, real: Callable[[], jax.Array]) -> jax.Array | None:
    """Where the gradient passes, for codes that come clamped; `real` gives the unrounded result."""
    if not context.for_gradient:
        return None
    out = context.out
    position = real() / out.scale + jnp.asarray(out.zero_point, jnp.float32)
    inside = (codes > out.qmin) & (codes < out.qmax) & jnp.isfinite(position)
    return inside | ((position > out.qmin - 0.5) & (position < out.qmax + 0.5))


def changes_type(x: Operand, out: Any) -> bool:
    """Whether `x` and `out` are valid per-tensor operands of different types. `apply` reports invalid ones."""
    if not (qparams_of(x) is not None and isinstance(out, QParams)):
        return False
    return x.dtype != out.dtype and all(q.dtype in UP_TO_16_BITS and q.axis is None for q in (x.qparams, out))


def widened(x: Operand, target: TargetLike, extra_bits: int = 0) -> Operand:
    """The very same values in int16."""
    if x.dtype == np.int16:
        return x
    scale = without_gradient(x.qparams.scale)
    return requantize(x, QParams(scale * np.float32(2.0**-extra_bits), 0, np.int16), target=target)


def in_one_type(
    who: str,
    function: Callable[[Operand, QParams | None], Operand],
    x: Operand,
    out: Any,
    target: TargetLike,
) -> Operand:
    """`function(x, out)`. Devices keep the type of the codes, so a change of type is made around int16."""
    x = as_operand(who, x, keep_packed=True)
    if not changes_type(x, out):
        return function(x, out)
    if out.dtype == np.int16:
        return function(widened(x, target), out)
    scale = without_gradient(out.scale)
    return requantize(function(widened(x, target), QParams(scale, 0, np.int16)), out, target=target)


def converted(y: Operand, out: QParams | None, target: TargetLike) -> Operand:
    """A result in a kernel's fixed parameters, in `out` if that is given and differs."""
    return y if out is None or out == y.qparams else requantize(y, out, target=target)
