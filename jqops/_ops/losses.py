"""Losses."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arithmetic.staging import is_traced
from .._arrays.qarray import QArray, real_values
from .._arrays.qparams import CODE_DTYPES
from .._core.apply import apply
from .._core.operator import Codes, Context, Operand, Operator, Shape, as_operand


@dataclasses.dataclass(frozen=True)
class SoftmaxCrossEntropy(Operator):
    name = "softmax_cross_entropy"
    dtypes = CODE_DTYPES
    plain_operands = (1,)
    per_channel = True
    gives = "reals"
    rounds = False

    def check_shapes(self, logits: Shape, labels: Shape) -> None:
        if not logits or logits[-1] == 0 or labels not in (logits, logits[:-1]):
            raise self.error(
                f"got logits of shape {logits} and labels of shape {labels}. Expected logits of shape "
                "(..., classes), with integer labels of shape (...) or probabilities of shape (..., classes)."
            )

    def meaning(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        dtype = np.float64 if logits.dtype == np.float64 else np.float32
        surprise = -jax.nn.log_softmax(logits.astype(dtype))
        if labels.shape == logits.shape:
            # A class that is masked with −∞ and never right adds nothing.
            masked = (labels == 0) & jnp.isinf(surprise)
            return jnp.sum(labels.astype(dtype) * jnp.where(masked, 0, surprise), -1)
        index = labels.astype(jnp.int32)[..., None]
        chosen = jnp.take_along_axis(surprise, jnp.clip(index, 0, logits.shape[-1] - 1), -1)
        return jnp.where((index >= 0) & (index < logits.shape[-1]), chosen, np.nan)[..., 0]

    def integer(self, context: Context, logits: QArray, labels: jax.Array) -> Codes:
        return Codes(self.meaning(real_values(logits), labels))

    def mixes_examples(self, logits: Shape | None, labels: Shape | None) -> bool:
        return logits is not None and len(logits) == 1


def softmax_cross_entropy(logits: Operand, labels: Any) -> jax.Array:
    """−Σ labels · log_softmax(logits) along the last axis: a float loss for each example.

    It works on the logits' exact values, less their maximum, so nothing overflows and no probability is
    rounded to zero. The gradient is softmax(logits) − labels, for labels that sum to one.

    Args:
        logits: quantized or float, of shape (..., classes).
        labels: integers of shape (...), or probabilities of shape (..., classes). An integer that is no class
            is an error, or gives NaN if it is traced.

    >>> import jqops as jq
    >>> jq.softmax_cross_entropy(jq.QArray([[100, -100]], jq.QParams(50.0)), [1])
    Array([10000.], dtype=float32)
    """
    op = SoftmaxCrossEntropy()
    logits, labels = as_operand(op.name, logits), as_operand(op.name, labels)
    op.check_shapes(logits.shape, labels.shape)
    if labels.ndim < logits.ndim and not isinstance(labels, QArray):
        if not jnp.issubdtype(labels.dtype, jnp.integer):
            raise TypeError(
                f"{op.name}: labels of shape {labels.shape} are class indices, but have dtype {labels.dtype}. Cast "
                f"them to integers, or give probabilities of shape {logits.shape}."
            )
        if not is_traced(labels):
            indices = np.asarray(labels)
            if (bad := indices[(indices < 0) | (indices >= logits.shape[-1])]).size:
                raise op.error(f"got label {bad[0]}. Expected classes in [0, {logits.shape[-1]}).")
    return apply(op, logits, labels)
