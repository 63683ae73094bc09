"""Pools over whole rows through the Pallas kernel."""

import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp

from ..._arithmetic.staging import Value
from ..._arrays.layout import Layout
from ..._arrays.qarray import QArray, assemble
from ..._core.backend import result_shape
from ..._core.operator import Codes, Context, Operator, Shape
from ..._core.tiles import tiles_of
from ..._ops.adaptive_pool import BlockedAverage, GlobalAvgPool, GlobalMaxPool
from ..._ops.reduce import Reduction
from .shared import PALLAS, as_codes, require_fixed_sizes

_CHUNKS = Layout("ncw", "n c/32 w/64 | c%32 w%64")


@PALLAS.computes("integer", GlobalAvgPool)
def _average(op: GlobalAvgPool, context: Context, x: QArray) -> Codes:
    return _reduce_axes(op, context, x, "sum", lambda total: op.finish(context, x, total, op.count(x.shape)))


@PALLAS.computes("integer", GlobalMaxPool)
def _maximum(op: GlobalMaxPool, context: Context, x: QArray) -> Codes:
    return _reduce_axes(op, context, x, "max", lambda largest: Codes(largest.astype(x.dtype)))


@PALLAS.computes("integer", BlockedAverage)
def _blocked_average(op: BlockedAverage, context: Context, x: QArray) -> Codes:
    if (op.blocking.layout, op.pool.axes) != (_CHUNKS, (2,)):
        return _average(op.pool, context, assemble(op.blocking.unpack(x.codes), x.qparams))
    return _reduce_rows(op.pool, context, x.codes, op.blocking.shape, "sum", lambda total: op.finish(context, x, total))


def _reduce_axes(op: Reduction, context: Context, x: QArray, combine: Any, finish: Any) -> Codes:
    rows = jnp.moveaxis(x.codes, op.axes, range(-len(op.axes), 0))
    rows = rows.reshape(rows.shape[0], math.prod(rows.shape[1 : -len(op.axes)]), op.count(x.shape))
    codes = _reduce_rows(op, context, rows, rows.shape, combine, finish)
    return jax.tree.map(lambda y: y.reshape(result_shape(op, x)), codes)


def _reduce_rows(
    op: Operator,
    context: Context,
    codes: Value,
    shape: Shape,
    combine: Literal["sum", "max"],
    finish: Callable[[jax.Array], Codes],
) -> Codes:
    """`finish` of the int32 sum or maximum along W, with shape (N, C, 1).

    Args:
        codes: `ncw-32c64w-2d` data, whose padding may hold anything, or NCW data, which is packed first.
        shape: the logical (N, C, W).
        finish: elementwise; it may close over scalars, concrete or traced.
    """
    from .pool_kernels import CHANNELS, WIDTH, reduce_chunks

    require_fixed_sizes(op, shape)
    if (tiles := tiles_of(context.implementation)).n is not None:
        raise op.error(f"got {tiles}, but a pool's tile has only channels (m) and width (k). Leave out n.")
    batch, channels, width = shape
    bands, length = -(-channels // CHANNELS), -(-width // WIDTH)
    if codes.ndim == 3:
        codes = jnp.pad(codes, [(0, 0), (0, -channels % CHANNELS), (0, -width % WIDTH)])
        codes = codes.reshape(batch, bands, CHANNELS, length, WIDTH).swapaxes(2, 3)
    chunks = codes.reshape(batch * bands, length, CHANNELS, WIDTH)
    results = reduce_chunks(op.name, chunks, width, combine, finish, tiles)
    return as_codes([x.reshape(batch, bands * CHANNELS, 1)[:, :channels] for x in results])
