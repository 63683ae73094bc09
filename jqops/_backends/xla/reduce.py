"""Long sums on one CPU."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._arithmetic.staging import Value, materialize
from ..._arrays.qarray import QArray
from ..._core.operator import Codes, Context
from ..._ops.adaptive_pool import BlockedAverage
from ..._ops.pool import AvgPool
from ..._ops.reduce import Sum
from .cpu import XLA

# XLA turns a longer integer reduction into a stored int32 copy and a slow windowed pass.
_SHORT_REDUCTION = 32
# The most slices to add in one loop; 16 bits hold the sum of 256 bytes.
_MOST_SLICES = 64
# The prefetcher follows one stream in each page of memory; slices that share a page are read at half the speed.
_PAGE = 4096


@XLA.computes("integer", Sum)
def _sum(op: Sum, context: Context, x: QArray) -> Codes:
    return op.finish(context, x, sum_over(x.codes, op.axes, op.keepdims), op.count(x.shape))


@XLA.computes("integer", AvgPool)
def _average(op: AvgPool, context: Context, x: QArray) -> Codes:
    return op.finish(context, x, op.sums(op.padded(x), sum_over))


@XLA.computes("integer", BlockedAverage)
def _blocked_average(op: BlockedAverage, context: Context, x: QArray) -> Codes:
    return op.finish(context, x, op.sums(x.codes, sum_over))


def sum_over(codes: Value, axes: tuple[int, ...], keepdims: bool = False) -> jax.Array:
    """The int32 sum of 8- or 16-bit codes. Long axes are first folded by adding slices."""
    x, axes = jnp.asarray(codes), tuple(sorted(axis % np.ndim(codes) for axis in axes))
    if len(axes) > 1 and axes[-1] == x.ndim - 1 and (run := _page_run(x, axis := axes[-2])) > 1:
        runs = x.reshape(*x.shape[:axis], -1, run, *x.shape[axis + 1 :])
        total = materialize(sum_over(runs, (*axes[:-1], -1), keepdims=True)).sum(axis + 1, dtype=jnp.int32)
        return total if keepdims else total.squeeze(axes)
    terms = 1
    for axis in axes:
        while (count := _slice_count(x.shape[axis], axis == x.ndim - 1)) > 1:
            terms *= count
            narrow = codes.dtype.itemsize == 1 and terms <= 256
            dtype = np.dtype(f"{codes.dtype.kind}2") if narrow else np.dtype(np.int32)
            # Slicing comes before widening, or the widened array is stored whole.
            size = x.shape[axis] // count
            parts = (lax.slice_in_dim(x, at * size, (at + 1) * size, axis=axis) for at in range(count))
            x = functools.reduce(jnp.add, (part.astype(dtype) for part in parts))
    return jnp.sum(x, axes, dtype=jnp.int32, keepdims=keepdims)


def _page_run(x: jax.Array, axis: int) -> int:
    """How many steps along `axis` to leave for a second pass, so that each slice of the first fills a page."""
    length, stride = x.shape[axis], math.prod(x.shape[axis + 1 :]) * x.dtype.itemsize
    return next((run for run in range(1, length) if length % run == 0 and run * stride >= _PAGE and x.size), 1)


def _slice_count(length: int, contiguous: bool) -> int:
    """Into how many equal slices to cut an axis. Only along the last one does XLA's own reduction vectorize."""
    if length == 0 or (contiguous and length <= _SHORT_REDUCTION):
        return 1
    counts = [count for count in range(2, _MOST_SLICES + 1) if length % count == 0]
    enough = [count for count in counts if contiguous and length // count <= _SHORT_REDUCTION]
    return enough[0] if enough else max(counts, default=1)
