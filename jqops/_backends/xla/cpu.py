"""What XLA's CPU back end needs in order to vectorize work on int8 images. All of it was measured."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._arithmetic.staging import Value, array_module, is_traced, materialize
from ..._arrays.window import Window
from ..._core.backend import Backend

XLA = Backend("xla", suits=lambda platform: platform.is_one_cpu, tunes=True)

# With at most this many channels, loops run over whole image rows instead.
FEW_CHANNELS = 8
# The int8 product wastes lanes on fewer columns than this.
FULL_COLUMNS = 16
# Up to this depth, a product that widens its rows threefold waits on its stores, and less so in float32.
_SHALLOW = 32
# LLVM unrolls a copy of so many bytes into scalar moves, but vectorizes it as a loop over pairs.
_PAIRED_RUNS = range(16, 80)
# Added to a float32 integer below 2^22, this leaves it in the low bits. XLA's own conversion checks for overflow.
_INTEGER_BIAS = np.float32(1.5 * 2**23)


def multiply(rows: jax.Array, weights: Value) -> jax.Array:
    """The int32 product of two int8 matrices."""
    depth, columns = weights.shape
    if depth > _SHALLOW or columns < 3 * depth:
        return jnp.matmul(rows, weights, preferred_element_type=jnp.int32)
    # Every partial sum is an integer of at most 2^19, so it is exact in any order.
    total = jnp.matmul(rows.astype(np.float32), weights.astype(np.float32), precision=lax.Precision.HIGHEST)
    return lax.bitcast_convert_type(total + _INTEGER_BIAS, np.int32) - _INTEGER_BIAS.view(np.int32)


def row_major(matrices: Value) -> Value:
    """An operand of the int8 product, stored as it is. XLA would fold a transpose into a far slower int32 product."""
    if not is_traced(matrices):
        return matrices
    return materialize(materialize(matrices).ravel()).reshape(matrices.shape)


def mix_channels(x: jax.Array, weights: Value) -> jax.Array:
    """NHWC data times a (C, outputs) matrix. For few channels, one loop that fuses with what follows is fastest."""
    channels, outputs = weights.shape
    if channels <= FEW_CHANNELS < outputs:
        wide, weights = stored_rows(x.astype(np.int32), x.shape), weights.astype(np.int32)
        return functools.reduce(
            jnp.add, (wide[..., at, None] * weights[at][None, None, None] for at in range(channels))
        )
    pixels = pixels_per_row(channels, outputs, x.shape[2])
    blocks = array_module(weights).kron(np.eye(pixels, dtype=np.int8), weights)
    return multiply(stored_rows(x, x.shape).reshape(-1, pixels * channels), blocks)


def pad_rows(x: jax.Array, window: Window, fill: Value, spare: int = 0) -> jax.Array:
    """Padded NHWC data, stored as (N, H, W · C), with `spare` more pixels at the end of each row."""
    batch, height, width, channels = x.shape
    (top, bottom), (left, right) = window.padding
    right += spare
    shape = batch, top + height + bottom, (left + width + right) * channels
    if channels > FEW_CHANNELS or not (top or bottom or left or right):
        # Stored before the reshape, which would keep the loop that computes `x` from vectorizing.
        return materialize(Window(window.size, padding=((top, bottom), (left, right))).pad(x, fill)).reshape(shape)
    # A pad of so few channels is scalar code, and XLA would make one of an update at known offsets.
    corner = lax.optimization_barrier(tuple(np.array([0, top, left * channels], np.uint32)))
    # Under `jax.set_mesh`, the sum gives the rows the mesh that the filling has. XLA drops it.
    rows = materialize(x.reshape(batch, height, width * channels)) + np.zeros((), x.dtype)
    return materialize(lax.dynamic_update_slice(jnp.full(shape, fill).astype(x.dtype), rows, corner))


def stored_rows(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """`x` in the NHWC `shape`. With few channels it is stored by rows, or loops over it would be scalar."""
    if shape[3] <= FEW_CHANNELS:
        x = materialize(x.reshape(*shape[:2], -1))
    return x.reshape(shape)


def pixels_per_row(channels: int, outputs: int, width: int) -> int:
    """How many neighbouring output pixels one row of the matrix product should make."""
    pixels = 1
    while max(channels, outputs) <= FEW_CHANNELS and pixels * outputs < FULL_COLUMNS and width % (2 * pixels) == 0:
        pixels *= 2
    return pixels


def gather_patches(x: jax.Array, window: Window, fill: Value, pixels: int = 1) -> jax.Array:
    """What an undilated window covers at each `pixels` neighbouring outputs: shape (groups, height, run).

    Each row of a window is one run of memory, so a gather copies it whole. Runs of awkward length are slower, so
    they are lengthened; the extra values are to be ignored.
    """
    (batch, _, _, channels), (height, width) = x.shape, window.size
    (rows, columns), (down, across) = window.output(x.shape[1:3]), window.strides
    needed, step = ((pixels - 1) * across + width) * channels, pixels * across * channels
    run = next(n for n in (4, 8, 12, 16, 32, -(-needed // 8) * 8) if n >= needed)
    unit = 2 if run in _PAIRED_RUNS and step % 2 == 0 else 1
    spare = -(-(run - needed) // channels)
    spare += (x.shape[2] + sum(window.padding[1]) + spare) * channels % unit

    padded = pad_rows(x, window, fill, spare)
    grid = (batch, rows, columns // pixels, 1)
    example, row, column = (lax.broadcasted_iota(np.int32, grid, axis) for axis in range(3))
    starts = jnp.concatenate([example * padded.shape[1] + row * down, column * (step // unit)], 3)
    patches = lax.gather(
        padded.reshape(-1, padded.shape[2] // unit, unit),
        materialize(starts.reshape(-1, 2)),
        lax.GatherDimensionNumbers(offset_dims=(1, 2, 3), collapsed_slice_dims=(), start_index_map=(0, 1)),
        (height, run // unit, unit),
        mode="promise_in_bounds",
    )
    # Fused with the reshape, the copy finds each byte by a division: 20 times slower with AVX-512.
    return materialize(patches).reshape(-1, height, run)


def patch_matrices(x: jax.Array, weights: Value, window: Window, fill: Value) -> tuple[jax.Array, Value]:
    """Two matrices whose product is the undilated convolution, in row-major order."""
    height, width, channels, outputs = weights.shape
    pixels = pixels_per_row(channels, outputs, window.output(x.shape[1:3])[1])
    patches = gather_patches(x, window, fill, pixels)
    run, step = patches.shape[2], window.strides[1] * channels
    xp, flat = array_module(weights), weights.reshape(height, width * channels, outputs)
    shifted = [xp.pad(flat, ((0, 0), (at * step, run - flat.shape[1] - at * step), (0, 0))) for at in range(pixels)]
    return patches.reshape(-1, height * run), xp.concatenate(shifted, 2).reshape(height * run, -1)
