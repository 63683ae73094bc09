"""Reshape and transpose, and the base of all operators that only move codes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays.qarray import QArray
from .._arrays.qparams import CODE_DTYPES, QParams
from .._core.apply import apply
from .._core.operator import Codes, Context, Operand, Operator, Shape, as_operand, normalize_axes


@dataclasses.dataclass(frozen=True)
class Movement(Operator):
    """An operator whose float meaning, run on codes, is its integer forward."""

    dtypes = CODE_DTYPES
    keeps_qparams = True
    rounds = False

    def integer(self, context: Context, x: QArray, *plain: Any) -> Codes:
        return Codes(self.meaning(jnp.asarray(x.codes), *plain))


@dataclasses.dataclass(frozen=True)
class Reshape(Movement):
    """The leading size is −1 wherever that is unambiguous, so that it follows the batch."""

    shape: Shape
    name = "reshape"
    regroups_examples = True
    per_channel = True

    @staticmethod
    def to(shape: Sequence[int]) -> Reshape:
        """A reshape to exactly `shape`, which holds no −1."""
        return Reshape((-1, *map(int, shape[1:])) if len(shape) and math.prod(shape) else tuple(map(int, shape)))

    def meaning(self, x: jax.Array) -> jax.Array:
        return x.reshape(self.shape)

    def default_out(self, x: QArray) -> QParams:
        if x.qparams.axis is None:
            return x.qparams
        axis, shape = x.qparams.axis % x.ndim, _resolve(x.shape, self.shape)
        for new_axis, size in enumerate(shape):
            if size == x.shape[axis] and math.prod(shape[:new_axis]) == math.prod(x.shape[:axis]):
                return x.qparams.replace(axis=new_axis)
        raise self.error(
            f"going from {x.shape} to {shape} splits or merges axis {axis}, which has per-channel parameters. "
            "Keep that axis whole, or requantize to per-tensor parameters first."
        )


@dataclasses.dataclass(frozen=True)
class Transpose(Movement):
    axes: tuple[int, ...]
    name = "transpose"
    per_channel = True

    def meaning(self, x: jax.Array) -> jax.Array:
        return jnp.transpose(x, self.axes)

    def default_out(self, x: QArray) -> QParams:
        axis = x.qparams.axis
        return x.qparams if axis is None else x.qparams.replace(axis=self.axes.index(axis % x.ndim))


def reshape(x: Operand, shape: int | Sequence[int]) -> Operand:
    """The same codes in another shape, in row-major order. One size may be −1.

    >>> import jqops as jq
    >>> jq.reshape(jq.QArray([1, 2, 3, 4], jq.QParams(1.0)), (2, -1)).shape
    (2, 2)
    """
    x = as_operand("reshape", x)
    return apply(Reshape.to(_resolve(x.shape, shape)), x)


def transpose(x: Operand, axes: Sequence[int] | None = None) -> Operand:
    """Permutes the axes; by default, reverses them. Per-channel parameters follow their axis.

    >>> import jqops as jq
    >>> jq.transpose(jq.QArray([[1, 2, 3]], jq.QParams(1.0))).shape
    (3, 1)
    """
    x = as_operand("transpose", x)
    order = normalize_axes("transpose", range(x.ndim)[::-1] if axes is None else axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"transpose: got axes={axes!r} for shape {x.shape}. Name each of the {x.ndim} axes once.")
    return apply(Transpose(order), x)


def _resolve(old: Shape, new: int | Sequence[int]) -> Shape:
    try:
        return np.broadcast_to(False, old).reshape(new).shape
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"reshape: cannot make shape {new!r} of shape {old}. Give integer sizes whose product is "
            f"{math.prod(old)}, with at most one −1."
        ) from error
