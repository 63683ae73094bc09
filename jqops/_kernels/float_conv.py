"""Float convolutions, and the formulations of their gradients that are fast on a CPU."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._arithmetic.staging import materialize, on_one_cpu
from . import cpu
from .window import Window

# Slices of the batch that one loop multiplies and adds before the kernel gradient is reduced.
_BATCH_FOLD = 8
# Output pixels whose patches are gathered at a time, so that they stay in cache.
_PATCH_ROWS = 2048


def convolve_reals(x: jax.Array, kernel: jax.Array, window: Window, groups: int) -> jax.Array:
    """The convolution of NHWC data with an HWIO kernel."""
    if _is_depthwise(kernel, groups):
        # XLA's own depthwise convolution is a hundred times slower on a CPU.
        padded = window.pad(x, 0)
        if (multiplier := kernel.shape[3] // groups) > 1:
            padded = jnp.repeat(padded, multiplier, axis=3)
        return _total(tap * kernel[at][None, None] for at, tap in window.taps(padded))
    if window.area == 1 and groups == 1:
        [(_, picked)] = window.taps(window.pad(x, 0))
        rows = picked.reshape(math.prod(picked.shape[:3]), picked.shape[3])
        return (rows @ kernel[0, 0]).reshape(*picked.shape[:3], kernel.shape[3])
    return lax.conv_general_dilated(
        x, kernel, window.strides, window.padding, None, window.dilation, ("NHWC", "HWIO", "NHWC"), groups
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def convolve_for_backward(x: jax.Array, kernel: jax.Array, window: Window, groups: int) -> jax.Array:
    """`convolve_reals` with a tuned reverse pass, and so without forward-mode derivatives."""
    return convolve_reals(x, kernel, window, groups)


def _forward(x: jax.Array, kernel: jax.Array, window: Window, groups: int) -> tuple[jax.Array, Any]:
    return convolve_reals(x, kernel, window, groups), (x, kernel)


def _backward(window: Window, groups: int, saved: Any, cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved
    cotangent = materialize(cotangent)
    dx, dw = jax.vjp(lambda x, kernel: convolve_reals(x, kernel, window, groups), x, kernel)[1](cotangent)
    if on_one_cpu(x, kernel) and cotangent.size:
        if _is_depthwise(kernel, groups) and kernel.shape[3] == groups:
            dw = _depthwise_kernel_gradient(x, cotangent, window)
        elif groups == 1 and window.area > 1 and window.span == window.size and x.shape[3] > cpu.FEW_CHANNELS:
            dw = _kernel_gradient_by_patches(x, cotangent, window)
    return dx, dw


convolve_for_backward.defvjp(_forward, _backward)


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
    folded = materialize([_total(products) for products in zip(*parts)])
    return jnp.stack([part.sum((0, 1, 2)) for part in folded]).reshape(*window.size, 1, x.shape[3])


def _is_depthwise(kernel: jax.Array, groups: int) -> bool:
    return kernel.shape[2] == 1 and groups > 1


def _total(terms: Any) -> jax.Array:
    return functools.reduce(operator.add, terms)
