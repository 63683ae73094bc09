"""Convolutions in portable JAX: shifted slices if depthwise, else patches into a matrix product.

No platform is asked for an integer convolution. They are slow on CPUs and missing on GPUs.
"""

from __future__ import annotations

import functools
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._arithmetic.staging import Value, materialize
from .._arrays.planes import Plane, matmul_codes
from .._arrays.window import Window


def is_depthwise(kernel: Value, groups: int) -> bool:
    return kernel.shape[2] == 1 and groups > 1


def convolve_reals(x: jax.Array, kernel: jax.Array, window: Window, groups: int) -> jax.Array:
    """The convolution of NHWC data with an HWIO kernel."""
    if is_depthwise(kernel, groups):
        # XLA's own depthwise convolution is a hundred times slower on a CPU.
        padded = window.pad(x, 0)
        if (multiplier := kernel.shape[3] // groups) > 1:
            padded = jnp.repeat(padded, multiplier, axis=3)
        return functools.reduce(operator.add, (tap * kernel[at][None, None] for at, tap in window.taps(padded)))
    if window.area == 1 and groups == 1:
        [(_, picked)] = window.taps(window.pad(x, 0))
        rows = picked.reshape(math.prod(picked.shape[:3]), picked.shape[3])
        return (rows @ kernel[0, 0]).reshape(*picked.shape[:3], kernel.shape[3])
    return lax.conv_general_dilated(
        x, kernel, window.strides, window.padding, None, window.dilation, ("NHWC", "HWIO", "NHWC"), groups
    )


def convolve_codes(x: Plane, kernel: Plane, window: Window, groups: int) -> jax.Array:
    """Σ (x − x_zero)(w − w_zero) in int32, for NHWC data and an HWIO kernel. Padding adds nothing."""
    x = x._replace(codes=jnp.asarray(x.codes))
    shape = (x.codes.shape[0], *window.output(x.codes.shape[1:3]), kernel.codes.shape[3])
    if 0 in shape or 0 in kernel.codes.shape:
        return jnp.zeros(shape, jnp.int32)
    if is_depthwise(kernel.codes, groups):
        return _depthwise(x, kernel, window)
    if groups == 1:
        return _by_slices(x, kernel, window).reshape(shape)

    def group(codes: jax.Array, weights: jax.Array, zero_point: Value) -> jax.Array:
        return _by_slices(x._replace(codes=codes), Plane(weights, zero_point), window)

    def split(array: Value) -> Value:
        return array.reshape(*array.shape[:3], groups, array.shape[3] // groups) if array.ndim else array

    axes = (3, 3, 3 if kernel.zero_point.ndim else None)
    return jax.vmap(group, axes, 1)(split(x.codes), split(kernel.codes), split(kernel.zero_point)).reshape(shape)


def _by_slices(x: Plane, kernel: Plane, window: Window) -> jax.Array:
    padded = window.pad(x.codes, x.zero_point)
    padded = materialize(padded) if window.area > 1 else padded
    depth, zero_point = math.prod(kernel.codes.shape[:3]), kernel.zero_point
    patches = jnp.concatenate([tap for _, tap in window.taps(padded)], 3).reshape(-1, depth)
    weights = Plane(kernel.codes.reshape(depth, -1), zero_point.reshape(1, -1) if zero_point.ndim else zero_point)
    return matmul_codes(x._replace(codes=patches), weights)


def _depthwise(x: Plane, kernel: Plane, window: Window) -> jax.Array:
    weights = kernel.codes.astype(np.int32) - kernel.zero_point
    multiplier = weights.shape[3] // x.codes.shape[3]
    codes = jnp.repeat(x.codes, multiplier, axis=3) if multiplier > 1 else x.codes
    # Unless the input is stored first, XLA computes it again for every tap.
    taps = window.taps(materialize(window.pad(codes, x.zero_point)))
    total = functools.reduce(operator.add, (tap.astype(np.int32) * weights[at][None, None] for at, tap in taps))
    return total - x.zero_point * weights.sum((0, 1), dtype=np.int32, keepdims=True)
