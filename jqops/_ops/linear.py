"""What convolutions and matrix products share: accumulate, add the bias, rescale, clamp."""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arithmetic.floats import INT32_MAX
from .._arithmetic.staging import Value, always, array_module, is_traced, staged
from .._arithmetic.wide import Wide, saturating_add
from .._arrays.planes import Plane, sum_products
from .._arrays.qarray import QArray
from .._arrays.qparams import CODE_DTYPES, QParams, aligned, reach
from .._core.apply import require_per_tensor
from .._core.operator import UP_TO_16_BITS, Codes, Context, Operand, Operator, Shape, activate
from .bias import accumulator_qparams, wide_bias
from .rescaling import accumulator_steps


@dataclasses.dataclass(frozen=True, kw_only=True)
class Linear(Operator):
    """Operands: the input, a kernel whose last axis is the output channels, then up to two bias halves."""

    activation: str | None = None
    # 64 only with 16-bit inputs; it changes the rounding.
    accumulator_bits: int = 32
    # Whether the result is the accumulator itself, unscaled.
    raw: bool = False

    dtypes = CODE_DTYPES
    per_channel = True
    fuses_activation = True

    @abc.abstractmethod
    def product(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        """The float sums of products."""

    @abc.abstractmethod
    def contract(self, x: Plane, kernel: Plane) -> jax.Array:
        """The int32 sums of products of int8 planes, less their zero points."""

    def backward_product(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        """`product` in the form whose reverse pass is fastest."""
        return self.product(x, kernel)

    def depth(self, x: Operand, kernel: Operand) -> int:
        """How many products make one output."""
        return math.prod(kernel.shape[:-1])

    def meaning(self, x: jax.Array, kernel: jax.Array, *biases: jax.Array) -> jax.Array:
        dtype = jnp.result_type(float, x, kernel)
        return activate(_with_biases(self.product(x.astype(dtype), kernel.astype(dtype)), biases), self.activation)

    def before_activation(self, x: jax.Array, kernel: jax.Array, *biases: jax.Array) -> jax.Array:
        """What the backward pass differentiates. Being bilinear, it need not be computed for that."""
        return _with_biases(self.backward_product(x, kernel), biases)

    def default_out(self, x: QArray, kernel: QArray, *biases: QArray) -> QParams | None:
        self.check_types(x, kernel)
        return accumulator_qparams(x.qparams, kernel.qparams) if self.raw else None

    def check_types(self, x: QArray, kernel: QArray) -> None:
        for which, operand in (("input", x), ("kernel", kernel)):
            if operand.dtype not in UP_TO_16_BITS:
                raise TypeError(
                    f"{self.name}: the {which} has {operand.dtype} codes. Expected int8, uint8 or int16; "
                    "convert it with jq.requantize."
                )
        require_per_tensor(self, "the input", x.qparams)
        qparams, last = kernel.qparams, kernel.ndim - 1
        shapes = np.shape(qparams.scale), np.shape(qparams.zero_point)
        if qparams.axis not in (None, -1, last) or not {(), kernel.shape[-1:]}.issuperset(shapes):
            raise self.error(
                f"expected the kernel's float32 scale and int32 zero point to have shape (), or {kernel.shape[-1:]} "
                f"along its output axis {last}. Got shapes {shapes[0]} and {shapes[1]} along axis {qparams.axis} of a "
                f"kernel of dtype {kernel.dtype} and shape {kernel.shape}. Quantize it with axis=-1."
            )

    def check_codes(self, context: Context, x: QArray, kernel: QArray, *biases: QArray) -> None:
        self.check_types(x, kernel)
        if not self.raw:
            require_per_tensor(self, "out", context.out)
        # int16 codes are summed a byte at a time, and widened afterwards; raw sums have to fit as they are.
        largest = math.prod(reach(a.qparams) if self.raw else min(reach(a.qparams), 255) for a in (x, kernel))
        if (depth := self.depth(x, kernel)) * largest > INT32_MAX:
            raise self.error(
                f"a sum of {depth} products of {x.dtype} and {kernel.dtype} codes could overflow the 32-bit "
                f"accumulator; these types and zero points allow {INT32_MAX // largest}. Split the reduction and "
                "add the parts."
            )

    def integer(self, context: Context, x: QArray, kernel: QArray, *biases: QArray) -> Codes:
        return self.finish(context, self.accumulate(x, kernel), x, kernel, *biases)

    def accumulate(self, x: QArray, kernel: QArray) -> jax.Array | Wide:
        """Σ (x − x_zero)(w − w_zero): int32 for 8-bit codes, else wide."""
        return sum_products(self.contract, x, kernel)

    def finish(self, context: Context, total: Any, x: QArray, kernel: QArray, *biases: QArray) -> Codes:
        """From the sums of products to codes. Elementwise in `total`, so that any back end can run it."""
        if self.raw and not biases and not self.activation:
            return Codes(total.saturated() if isinstance(total, Wide) else total)
        total, bound = self.biased(total, x, kernel, *biases)
        steps = total
        if not self.raw:
            kernel_scale = _along_last(staged(kernel.qparams.scale), jax.tree.leaves(total)[0].shape)
            lowest = context.step_bounds(0, self.activation)[0]
            rectified = not context.for_gradient and always(lowest >= 0)
            steps = accumulator_steps(self.name, context, total, x.qparams.scale, kernel_scale, bound, rectified)
        real = (lambda: real_sums(total, x, kernel)) if self.activation else None
        return context.saturate(steps, self.activation, real)

    def biased(self, total: Any, x: QArray, kernel: QArray, *biases: QArray) -> tuple[Any, int]:
        """The accumulator, in the width that the target gives it, and a bound on its magnitude."""
        shape = jax.tree.leaves(total)[0].shape
        offsets = [_along_last(staged(bias.codes, np.int32), shape) for bias in biases]
        if isinstance(total, Wide):
            total = total.plus(wide_bias(*offsets)) if offsets else total
            return (total if self.accumulator_bits == 64 and not self.raw else total.saturated()), 2**31
        bound = self.bound(x, kernel, *offsets)
        if offsets:
            total = total + offsets[0] if bound <= INT32_MAX else saturating_add(total, offsets[0])
        return total, bound

    def bound(self, x: QArray, kernel: QArray, bias: Value = 0) -> int:
        """A bound on the biased accumulator of 8-bit operands, as tight as the concrete values allow."""
        if is_traced(bias):
            return 2**31
        weight = self.depth(x, kernel) * reach(kernel.qparams)
        if weight * reach(x.qparams) > 2**27 and not is_traced(kernel.codes, kernel.qparams.zero_point):
            steps = np.abs(np.asarray(kernel.codes, np.int16) - aligned(kernel.qparams, kernel.ndim)[1])
            weight = min(weight, int(steps.sum(tuple(range(kernel.ndim - 1))).max(initial=0)))
        return min(weight * reach(x.qparams) + int(np.abs(np.asarray(bias, np.int64)).max(initial=0)), 2**31)


def real_sums(total: Any, x: QArray, kernel: QArray) -> jax.Array:
    """The real values of an accumulator."""
    steps = total.to_float32() if isinstance(total, Wide) else total.astype(jnp.float32)
    return steps * (x.qparams.scale * _along_last(staged(kernel.qparams.scale), steps.shape))


def _with_biases(y: jax.Array, biases: Sequence[jax.Array]) -> jax.Array:
    for bias in biases:
        y = y + _along_last(bias, y.shape).astype(y.dtype)
    return y


def _along_last(values: Value, shape: Shape) -> Value:
    """Per-channel values, repeated to the length of the last axis of `shape`."""
    if values.size > 1:
        values = array_module(values).tile(values.ravel(), shape[-1] // values.size)
    return values.reshape(*[1] * (len(shape) - 1), values.size) if values.ndim else values
