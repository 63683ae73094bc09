"""Convolutions of codes on one CPU."""

from __future__ import annotations

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np

from ..._arithmetic.staging import array_module, known_zero
from ..._arrays.planes import Plane, sum_codes
from ..._arrays.window import Window
from ..._ops.conv import Conv
from ..._ops.conv_reference import convolve_codes, depthwise_terms, is_depthwise, sum_taps
from . import cpu


def convolve(op: Conv, x: Plane, kernel: Plane) -> jax.Array:
    x, window = x._replace(codes=op.spread(jnp.asarray(x.codes), x.zero_point)), op.window
    shape = (x.codes.shape[0], *window.output(x.codes.shape[1:3]), kernel.codes.shape[3])
    if 0 not in (*shape, *kernel.codes.shape):
        if is_depthwise(kernel.codes, op.groups) and shape[3] <= cpu.FEW_CHANNELS:
            return _depthwise_by_rows(x, kernel, window, shape)
        if op.groups == 1 and known_zero(kernel.zero_point) and window.span == window.size:
            return _ungrouped(x, kernel, window, shape)
    return convolve_codes(x, kernel, window, op.groups)


def _ungrouped(x: Plane, kernel: Plane, window: Window, shape: tuple[int, ...]) -> jax.Array:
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


def _depthwise_by_rows(x: Plane, kernel: Plane, window: Window, shape: tuple[int, ...]) -> jax.Array:
    (codes, weights, offset), (width, channels) = depthwise_terms(x, kernel), shape[2:]
    rows = cpu.pad_rows(codes, window, x.zero_point)
    if window.strides[1] != 1:
        return sum_taps(rows.reshape(*rows.shape[:2], -1, channels), weights, window) - offset
    along_rows = Window(window.size, window.strides, (window.dilation[0], window.dilation[1] * channels))
    taps = ((at, tap[..., 0]) for at, tap in along_rows.taps(rows[..., None]))
    products = (tap.astype(np.int32) * array_module(weights).tile(weights[at][None], width) for at, tap in taps)
    return (functools.reduce(operator.add, products) - array_module(offset).tile(offset[0], width)).reshape(shape)
