"""Dense layers and batched matrix products."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays.planes import Plane, matmul_codes
from .._arrays.qarray import QArray
from .._core.apply import require_per_tensor
from .._core.operator import Operand, Shape, as_operand
from .._targets import DEFAULT_TARGET, TargetLike
from .linear import Linear
from .linear_call import Implementation, LinearOut, apply_linear


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dense(Linear):
    name = "dense"

    def check_shapes(self, x: Shape, kernel: Shape, *biases: Shape) -> None:
        if len(kernel) != 2 or not x or x[-1] != kernel[0]:
            raise self.error(
                f"got an input of shape {x} and a kernel of shape {kernel}. Expected (..., features) and "
                "(features, outputs); transpose a kernel that is stored outputs first."
            )

    def product(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        return jnp.tensordot(x, kernel, 1)

    def contract(self, x: Plane, kernel: Plane) -> jax.Array:
        *batch, features = x.codes.shape
        rows = x._replace(codes=x.codes.reshape(math.prod(batch), features))
        return matmul_codes(rows, kernel).reshape(*batch, kernel.codes.shape[1])


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchMatmul(Linear):
    transpose_a: bool = False
    transpose_b: bool = False
    name = "batch_matmul"

    def check_shapes(self, a: Shape, b: Shape) -> None:
        fits = len(a) >= 2 and len(b) >= 2 and a[-1 - self.transpose_a] == b[-2 + self.transpose_b]
        if not fits or any(m != n and 1 not in (m, n) for m, n in zip(a[-3::-1], b[-3::-1])):
            raise self.error(
                f"got shapes {a} and {b} with transpose_a={self.transpose_a} and transpose_b={self.transpose_b}. "
                "Expected (..., M, K) and (..., K, N) once transposed, with batch axes that broadcast."
            )

    def check_types(self, a: QArray, b: QArray) -> None:
        require_per_tensor(self, "the second operand", b.qparams)
        super().check_types(a, b)

    def depth(self, a: Operand, b: Operand) -> int:
        return a.shape[-1 - self.transpose_a]

    def bound(self, a: QArray, b: QArray, bias: Any = 0) -> int:
        return min(self.depth(a, b) * 255 * 255, 2**31)

    def matrices(self, a: Any, b: Any) -> tuple[Any, Any]:
        """Both arrays at one rank, as (..., M, K) and (..., K, N)."""
        rank = max(a.ndim, b.ndim)
        a, b = (x.reshape((1,) * (rank - x.ndim) + x.shape) for x in (a, b))
        return a.swapaxes(-1, -2) if self.transpose_a else a, b.swapaxes(-1, -2) if self.transpose_b else b

    def product(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.matmul(*self.matrices(a, b))

    def contract(self, a: Plane, b: Plane) -> jax.Array:
        left, right = self.matrices(a.codes, b.codes)
        return matmul_codes(a._replace(codes=left), b._replace(codes=right))


def dense(
    x: Operand,
    kernel: Operand,
    bias: Any = None,
    *,
    out: LinearOut = None,
    activation: str | None = None,
    bias_bits: int | None = None,
    target: TargetLike = DEFAULT_TARGET,
    implementation: Implementation = None,
) -> Operand:
    """A fully connected layer, as TFLite's FULLY_CONNECTED.

    The accumulator Σ (x − x_zero)(w − w_zero) + bias is multiplied by x_scale · w_scale / out_scale in
    fixed point, then clamped. Gradients are those of `x @ kernel + bias`, and zero where the clamp acts.

    Args:
        x: shape (..., features), per-tensor.
        kernel: shape (features, outputs), per-tensor or per-channel along the last axis.
        bias: shape (outputs,): a float array of real values, or an integer array of accumulator codes.
        out: the result's parameters, or "accumulator" for the raw int32 sums with their own scales.
        activation: None, "relu", "relu6", "relu_n1_to_1", "relu_0_to_1" or "sigmoid".
        bias_bits: the width of the bias and the accumulator with an int16 input, which changes the
            rounding: 64 unless the bias is an int32 array, or 32.
        target: whose arithmetic to use.
        implementation: None for the fastest known, "native", "xla" or "pallas". The codes are the same.

    >>> import jqops as jq
    >>> x = jq.quantize([[1.0, 2.0]], jq.QParams(0.1))
    >>> kernel = jq.quantize([[0.5], [-1.0]], jq.QParams(0.01))
    >>> jq.dense(x, kernel, [2.0], out=jq.QParams(0.1)).codes
    Array([[5]], dtype=int8)
    """
    x, kernel = as_operand("dense", x), as_operand("dense", kernel)
    return apply_linear(
        Dense(),
        x,
        kernel,
        bias,
        out=out,
        activation=activation,
        bias_bits=bias_bits,
        target=target,
        implementation=implementation,
    )


def batch_matmul(
    a: Operand,
    b: Operand,
    *,
    out: LinearOut = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    target: TargetLike = DEFAULT_TARGET,
    implementation: Implementation = None,
) -> Operand:
    """Matrix products over broadcast batch axes, as TFLite's BATCH_MATMUL.

    Both operands are per-tensor and may have zero points. With an int16 operand the accumulator has 64 bits.
    `out`, `target`, `implementation` and the gradients are as for `dense`.

    >>> import jqops as jq
    >>> a = jq.QArray([[[3, 4]]], jq.QParams(1.0, zero_point=1))
    >>> jq.batch_matmul(a, a, transpose_b=True, out="accumulator").codes
    Array([[[13]]], dtype=int32)
    """
    a, b = as_operand("batch_matmul", a), as_operand("batch_matmul", b)
    return apply_linear(
        BatchMatmul(transpose_a=bool(transpose_a), transpose_b=bool(transpose_b)),
        a,
        b,
        None,
        out=out,
        activation=None,
        bias_bits=64 if isinstance(a, QArray) and a.dtype == np.int16 else None,
        target=target,
        implementation=implementation,
    )
