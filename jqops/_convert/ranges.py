"""The parameters of a range, and how it follows the data in training."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, get_args

import jax
import jax.numpy as jnp
import numpy as np

from .._arithmetic.floats import unfused
from .._arithmetic.staging import Value
from .._arrays.qparams import QParams

RangeMode: TypeAlias = Literal["moving", "elastic", "learned", "fixed"]
MODES = get_args(RangeMode)
# An elastic bound that a batch reaches less than half of keeps this much of itself.
_ELASTIC_SHRINK = np.float32(0.8)
MOMENTUM = 0.95


def covering(low: Value, high: Value, dtype: Any, bits: int | None = None) -> QParams:
    """int16 is symmetric, as devices want."""
    return QParams.from_range(low, high, dtype=dtype, symmetric=dtype == np.int16, bits=bits)


def followed(mode: RangeMode, state: Sequence[Value], values: Value, momentum: float = MOMENTUM) -> list[jax.Array]:
    """The lower bound, the upper bound and the count of batches, after a batch of real values."""
    (low, high, batches), values = state, jax.lax.stop_gradient(jnp.asarray(values, jnp.float32))
    weight, bounds = (
        averaging_weight(batches, momentum) if mode == "moving" else batches == 0,
        (values.min(), values.max()),
    )
    if mode == "elastic":
        weight, bounds = jnp.ones(()), _elastic(low, high, *bounds)
    return averaged(state, bounds, jnp.asarray(weight, jnp.float32))


def averaged(state: Sequence[Value], values: Sequence[Any], weight: jax.Array) -> list[jax.Array]:
    """Averages, each moved toward its value, and then their count. Nothing moves if any value is NaN or infinite."""
    finite = jnp.stack([jnp.isfinite(value).all() for value in values]).all()
    moved = (jnp.where(weight == 1, value, old + unfused(weight * (value - old))) for old, value in zip(state, values))
    return [*(jnp.where(finite, new, old) for old, new in zip(state, moved)), state[-1] + finite.astype(jnp.float32)]


def _elastic(low: jax.Array, high: jax.Array, least: jax.Array, most: jax.Array) -> tuple[jax.Array, jax.Array]:
    def extent(old: jax.Array, wanted: jax.Array) -> jax.Array:
        return jnp.maximum(wanted, jnp.minimum(jnp.maximum(2 * wanted, _ELASTIC_SHRINK * old), old))

    blank = (least == 0) & (most == 0)  # says nothing of the size of other batches
    return jnp.where(blank, low, -extent(-low, -least)), jnp.where(blank, high, extent(high, most))


def averaging_weight(batches: Value, momentum: float) -> jax.Array:
    return jnp.maximum(1 / (batches + 1), 1 - momentum)
