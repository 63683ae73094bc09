"""The gradient of a convolution's kernel on one CPU."""

from __future__ import annotations

import functools
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._arithmetic.staging import materialize
from ..._arrays.window import Window
from ..._core.backend import Backend
from ..._ops.conv import Conv
from ..._ops.conv_reference import is_depthwise

XLA = Backend("xla", suits=lambda platform: platform.is_one_cpu, tunes=True)

# With at most this many channels, XLA's own convolution is faster than patches.
_FEW_CHANNELS = 8
# Slices of the batch that one loop multiplies and adds before the kernel gradient is reduced.
_BATCH_FOLD = 8
# Output pixels whose patches are gathered at a time, so that they stay in cache.
_PATCH_ROWS = 2048


@XLA.computes("kernel_gradient", Conv)
def _kernel_gradient(op: Conv, x: jax.Array, kernel: jax.Array, cotangent: jax.Array) -> jax.Array:
    window, groups = op.window, op.groups
    if cotangent.size and is_depthwise(kernel, groups) and kernel.shape[3] == groups:
        return _depthwise_kernel_gradient(x, cotangent, window)
    if cotangent.size and groups == 1 and window.area > 1 and window.span == window.size and x.shape[3] > _FEW_CHANNELS:
        return _kernel_gradient_by_patches(x, cotangent, window)
    return op.kernel_gradient(x, kernel, cotangent)


def _kernel_gradient_by_patches(x: jax.Array, cotangent: jax.Array, window: Window) -> jax.Array:
    batch, (height, width), channels, outputs = x.shape[0], window.size, x.shape[3], cotangent.shape[3]
    most = max(_PATCH_ROWS // math.prod(cotangent.shape[1:3]), 1)
    size = max(divisor for divisor in range(1, most + 1) if batch % divisor == 0)

    def add_slice(total: jax.Array, pair: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        patches = _patches(pair[0], window)
        product = pair[1].reshape(-1, outputs).T @ patches.reshape(len(patches), -1)
        return total + product.reshape(total.shape), None

    slices = tuple(array.reshape(batch // size, size, *array.shape[1:]) for array in (x, cotangent))
    total, _ = lax.scan(add_slice, jnp.zeros((outputs, height, width * channels), x.dtype), slices)
    return total.transpose(1, 2, 0).reshape(height, width, channels, outputs)


def _patches(x: jax.Array, window: Window) -> jax.Array:
    """What the window covers at each output. Each of its rows is one run of memory, which a gather copies whole."""
    # Stored before the reshape, which would keep the loop that computes `x` from vectorizing.
    padded = materialize(window.pad(x, 0))
    grid, (down, across) = (len(x), *window.output(x.shape[1:3]), 1), window.strides
    example, row, column = (lax.broadcasted_iota(np.int32, grid, axis) for axis in range(3))
    starts = jnp.concatenate([example * padded.shape[1] + row * down, column * (across * x.shape[3])], 3)
    patches = lax.gather(
        padded.reshape(-1, math.prod(padded.shape[2:])),
        materialize(starts.reshape(-1, 2)),
        lax.GatherDimensionNumbers(offset_dims=(1, 2), collapsed_slice_dims=(), start_index_map=(0, 1)),
        (window.size[0], window.size[1] * x.shape[3]),
        mode="promise_in_bounds",
    )
    # Fused with a reshape, the copy would find each value by a division.
    return materialize(patches)


def _depthwise_kernel_gradient(x: jax.Array, cotangent: jax.Array, window: Window) -> jax.Array:
    padded = materialize(window.pad(x, 0))
    size = x.shape[0] // math.gcd(x.shape[0], _BATCH_FOLD)
    parts = [
        [tap * cotangent[start : start + size] for _, tap in window.taps(padded, slice(start, start + size))]
        for start in range(0, x.shape[0], size)
    ]
    folded = materialize([functools.reduce(operator.add, products) for products in zip(*parts)])
    return jnp.stack([part.sum((0, 1, 2)) for part in folded]).reshape(*window.size, 1, x.shape[3])
