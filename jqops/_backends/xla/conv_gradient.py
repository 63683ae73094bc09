"""The gradient of a convolution's kernel on one CPU."""

from __future__ import annotations

import functools
import math
import operator

import jax
import jax.numpy as jnp
from jax import lax

from ..._arithmetic.staging import materialize
from ..._arrays.window import Window
from ..._ops.conv import Conv
from ..._ops.conv_reference import is_depthwise
from . import cpu

# Slices of the batch that one loop multiplies and adds before the kernel gradient is reduced.
_BATCH_FOLD = 8
# Output pixels whose patches are gathered at a time, so that they stay in cache.
_PATCH_ROWS = 2048


@cpu.XLA.computes("kernel_gradient", Conv)
def _kernel_gradient(op: Conv, x: jax.Array, kernel: jax.Array, cotangent: jax.Array) -> jax.Array:
    window, groups = op.window, op.groups
    if cotangent.size and is_depthwise(kernel, groups) and kernel.shape[3] == groups:
        return _depthwise_kernel_gradient(x, cotangent, window)
    if (
        cotangent.size
        and groups == 1
        and window.area > 1
        and window.span == window.size
        and x.shape[3] > cpu.FEW_CHANNELS
    ):
        return _kernel_gradient_by_patches(x, cotangent, window)
    return op.kernel_gradient(x, kernel, cotangent)


def _kernel_gradient_by_patches(x: jax.Array, cotangent: jax.Array, window: Window) -> jax.Array:
    batch, (height, width), channels, outputs = x.shape[0], window.size, x.shape[3], cotangent.shape[3]
    most = max(_PATCH_ROWS // math.prod(cotangent.shape[1:3]), 1)
    size = max(divisor for divisor in range(1, most + 1) if batch % divisor == 0)

    def add_slice(total: jax.Array, pair: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        patches = cpu.gather_patches(pair[0], window, 0)
        product = pair[1].reshape(-1, outputs).T @ patches.reshape(len(patches), -1)
        return total + product.reshape(outputs, height, -1)[..., : width * channels], None

    slices = tuple(array.reshape(batch // size, size, *array.shape[1:]) for array in (x, cotangent))
    total, _ = lax.scan(add_slice, jnp.zeros((outputs, height, width * channels), x.dtype), slices)
    return total.transpose(1, 2, 0).reshape(height, width, channels, outputs)


def _depthwise_kernel_gradient(x: jax.Array, cotangent: jax.Array, window: Window) -> jax.Array:
    padded = materialize(window.pad(x, 0))
    size = x.shape[0] // math.gcd(x.shape[0], _BATCH_FOLD)
    parts = [
        [tap * cotangent[start : start + size] for _, tap in window.taps(padded, slice(start, start + size))]
        for start in range(0, x.shape[0], size)
    ]
    folded = materialize([functools.reduce(operator.add, products) for products in zip(*parts)])
    return jnp.stack([part.sum((0, 1, 2)) for part in folded]).reshape(*window.size, 1, x.shape[3])
