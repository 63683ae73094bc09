"""Convolutions of codes in XLA: shifted slices if depthwise, else patches into the int8 matrix product.

No back end is asked for an integer convolution. They are slow on CPUs and missing on GPUs.
"""

from __future__ import annotations

import functools
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np

from .._arithmetic.staging import Value, array_module, known_zero, materialize, on_one_cpu
from . import cpu
from .matmul import matmul_codes
from .planes import Plane, sum_codes
from .window import Window


def convolve_codes(x: Plane, kernel: Plane, window: Window, groups: int) -> jax.Array:
    """Σ (x − x_zero)(w − w_zero) in int32, for NHWC data and an HWIO kernel. Padding adds nothing."""
    x = x._replace(codes=jnp.asarray(x.codes))
    shape = (x.codes.shape[0], *window.output(x.codes.shape[1:3]), kernel.codes.shape[3])
    if 0 in shape or 0 in kernel.codes.shape:
        return jnp.zeros(shape, jnp.int32)
    if kernel.codes.shape[2] == 1 and groups > 1:
        return _depthwise(x, kernel, window)
    if groups == 1:
        return _ungrouped(x, kernel, window, shape)

    def group(codes: jax.Array, weights: jax.Array, zero_point: Value) -> jax.Array:
        return _by_slices(x._replace(codes=codes), Plane(weights, zero_point), window)

    def split(array: Value) -> Value:
        return array.reshape(*array.shape[:3], groups, array.shape[3] // groups) if array.ndim else array

    axes = (3, 3, 3 if kernel.zero_point.ndim else None)
    return jax.vmap(group, axes, 1)(split(x.codes), split(kernel.codes), split(kernel.zero_point)).reshape(shape)


def _ungrouped(x: Plane, kernel: Plane, window: Window, shape: tuple[int, ...]) -> jax.Array:
    if not on_one_cpu(x.codes, kernel.codes) or not known_zero(kernel.zero_point) or window.span != window.size:
        return _by_slices(x, kernel, window).reshape(shape)
    if window.area > 1:
        total = cpu.multiply(*cpu.patch_matrices(x.codes, kernel.codes, window, x.zero_point))
    else:
        [(_, picked)] = window.taps(window.pad(x.codes, x.zero_point))
        total = cpu.mix_channels(picked, kernel.codes[0, 0])
    total = cpu.stored_rows(total, shape)
    offset = x.zero_point * sum_codes(kernel.codes, (0, 1, 2))
    if shape[3] > cpu.FEW_CHANNELS:
        return total - offset
    return (total.reshape(*shape[:2], -1) - array_module(offset).tile(offset[0], shape[2])).reshape(shape)


def _by_slices(x: Plane, kernel: Plane, window: Window) -> jax.Array:
    padded = window.pad(x.codes, x.zero_point)
    padded = materialize(padded) if window.area > 1 else padded
    depth, zero_point = math.prod(kernel.codes.shape[:3]), kernel.zero_point
    patches = jnp.concatenate([tap for _, tap in window.taps(padded)], 3).reshape(-1, depth)
    weights = Plane(kernel.codes.reshape(depth, -1), zero_point.reshape(1, -1) if zero_point.ndim else zero_point)
    return matmul_codes(x._replace(codes=patches), weights)


def _depthwise(x: Plane, kernel: Plane, window: Window) -> jax.Array:
    weights = kernel.codes.astype(np.int32) - kernel.zero_point
    xp, channels = array_module(weights), weights.shape[3]
    offset = x.zero_point * weights.sum((0, 1), dtype=np.int32, keepdims=True)
    multiplier = channels // x.codes.shape[3]
    codes = jnp.repeat(x.codes, multiplier, axis=3) if multiplier > 1 else x.codes
    # Unless the input is stored first, XLA computes it again for every tap.
    if channels > cpu.FEW_CHANNELS or not on_one_cpu(x.codes, kernel.codes):
        padded = materialize(window.pad(codes, x.zero_point))
    else:
        rows = cpu.pad_rows(codes, window, x.zero_point)
        padded = rows.reshape(*rows.shape[:2], -1, channels)
        if window.strides[1] == 1:
            width = window.output(codes.shape[1:3])[1]
            along_rows = Window(window.size, window.strides, (window.dilation[0], window.dilation[1] * channels))
            taps = ((at, tap[..., 0]) for at, tap in along_rows.taps(rows[..., None]))
            products = (tap.astype(np.int32) * xp.tile(weights[at][None], width) for at, tap in taps)
            total = functools.reduce(operator.add, products) - array_module(offset).tile(offset[0], width)
            return total.reshape(*total.shape[:2], width, channels)
    products = (tap.astype(np.int32) * weights[at][None, None] for at, tap in window.taps(padded))
    return functools.reduce(operator.add, products) - offset
