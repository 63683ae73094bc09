"""From one scale to another, as each target does it."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from .._arithmetic.double import Double
from .._arithmetic.double_product import rescale_in_double
from .._arithmetic.fixed_point import Multiplier, rescale, rescale_64
from .._arithmetic.staging import Value, array_module, is_traced, known_zero, materialize
from .._arithmetic.wide import Wide
from .._arrays.qarray import QArray, centered
from .._arrays.qparams import QParams, aligned, reach
from .._core.operator import EIGHT_BIT, Context
from .._targets import Formula


def eight_bit_formula(name: str, context: Context, *operands: QArray) -> Formula | None:
    """The target's own formula for an operator, where it has one only for 8-bit codes."""
    narrow = context.out.dtype in EIGHT_BIT and all(x.dtype in EIGHT_BIT for x in operands)
    return context.target._formula(name, context.out.dtype) if narrow else None


def quotient_multiplier(name: str, context: Context, scale: Value, out_scale: Value) -> Multiplier:
    """scale / out_scale, for the operator called `name`."""
    ratio = Double.of(scale).over(out_scale)
    in_float32 = context.target._formula(name, context.out.dtype) is Formula.FLOAT32_RATIO
    return Multiplier.of(ratio.rounded(24) if in_float32 else ratio)


def product_ratio(name: str, context: Context, first: Value, second: Value) -> Double:
    """first · second / the output scale, rounded to float32 wherever the target rounds it."""
    product, formula = Double.of(first).times(second), context.target._formula(name, context.out.dtype)
    if formula is Formula.FLOAT32_RATIO:
        return product.rounded(24).over(context.out.scale).rounded(24)
    if formula is Formula.FLOAT32_PRODUCT or (formula is Formula.FLOAT32_PRODUCT_PER_TENSOR and np.size(second) == 1):
        product = product.rounded(24)
    return product.over(context.out.scale)


def accumulator_steps(
    name: str, context: Context, total: jax.Array | Wide, scale: Value, kernel_scale: Value, bound: int, rectified: bool
) -> jax.Array:
    """A sum of products, at most `bound` in magnitude, in steps of the output scale."""
    ratio = product_ratio(name, context, scale, kernel_scale)
    if context.target._formula(name, context.out.dtype) is Formula.DOUBLE:
        return rescale_in_double(total, materialize(ratio))
    multiplier = Multiplier.of(ratio)
    if isinstance(total, Wide):
        return rescale_64(total, multiplier)
    return rescale(total, multiplier, context.target.rounding, bound=bound, limit=context.limit, rectified=rectified)


def requantized_steps(context: Context, x: QArray, name: str = "requantize") -> jax.Array:
    """The values of `x` in steps of the output scale."""
    scale, zero_point = aligned(x.qparams, x.ndim)
    multiplier = quotient_multiplier(name, context, scale, aligned(context.out, x.ndim)[0])
    values: jax.Array | Wide
    if x.dtype != np.int32 or known_zero(zero_point):
        values = centered(x)
    else:
        values = Wide.of(jnp.asarray(x.codes)).plus(Wide.of(~zero_point).plus(Wide.of(np.int32(1))))
    return rescale(values, multiplier, context.target.rounding, bound=reach(x.qparams), limit=context.limit)


def same_values(first: QParams, second: QParams) -> Value:
    """Whether two per-tensor parameter sets give codes the same values: a bool if known, else a tracer."""
    if first == second:
        return True
    if first.dtype != second.dtype:
        return False
    pairs = [(first.scale, second.scale), (first.zero_point, second.zero_point)]
    tests = [array_module(a, b).equal(a, b) for a, b in pairs if a is not b]
    traced = [test for test in tests if is_traced(test)]
    if not all(test for test in tests if not is_traced(test)):
        return False
    return traced[0] & traced[-1] if traced else True
