"""Sums of products for any code types, from int8 × int8 kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._arithmetic.staging import Value, array_module, known_zero, materialize, staged
from .._arithmetic.wide import Wide
from .qarray import QArray
from .qparams import aligned


class Plane(NamedTuple):
    """One int8 digit of an array: it stands for (codes − zero_point) · 2^shift."""

    codes: Value
    zero_point: Value
    shift: int = 0


def planes(x: QArray) -> list[Plane]:
    """int8 digits that add up to code − zero_point. Concrete codes stay concrete."""
    codes, zero_point = staged(x.codes), aligned(x.qparams, x.ndim)[1]
    if x.dtype == np.int8:
        return [Plane(codes, zero_point)]
    codes = materialize(codes) if x.dtype == np.int16 else codes  # read by both planes and their sums
    low = Plane(((codes & 0xFF) ^ 0x80).astype(np.uint8).view(np.int8), (zero_point & 0xFF) - 128)
    return [low] if x.dtype == np.uint8 else [low, Plane((codes >> 8).astype(np.int8), zero_point >> 8, 8)]


def sum_products(contract: Callable[[Plane, Plane], jax.Array], a: QArray, b: QArray) -> jax.Array | Wide:
    """Σ (a − a_zero)(b − b_zero), given that sum for int8 planes: int32 for 8-bit codes, else wide."""
    parts = [(contract(p, q), p.shift + q.shift) for p in planes(a) for q in planes(b)]
    if len(parts) == 1:
        return parts[0][0]
    return functools.reduce(Wide.plus, (Wide.of(part, shift) for part, shift in parts))


def sum_codes(codes: Value, axis: int | tuple[int, ...]) -> Value:
    """An int32 sum that keeps its axes, done while tracing if the codes are concrete."""
    return array_module(codes).sum(codes, axis, dtype=np.int32, keepdims=True)


def matmul_codes(a: Plane, b: Plane) -> jax.Array:
    """Σ_k (a − a_zero)(b − b_zero) in int32, for (..., M, K) and (..., K, N); b_zero may vary along N."""
    total = jnp.matmul(a.codes, b.codes, preferred_element_type=jnp.int32)
    # Zero points come off afterwards, so that the product itself stays int8 × int8.
    if not known_zero(a.zero_point):
        total -= a.zero_point * sum_codes(b.codes, -2)
    if not known_zero(b.zero_point):
        total -= b.zero_point * (sum_codes(a.codes, -1) - a.zero_point * np.int32(a.codes.shape[-1]))
    return total
