"""Sums and maxima along the rows of `ncw-32c64w-2d` data, read chunk by chunk, with the epilogue fused."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

from ..._arithmetic.floats import INT32_MIN
from ..._arithmetic.staging import Value
from ..._core.tiles import Tiles, fitted
from .epilogue import Epilogue
from .mosaic_gpu import COMPILER_PARAMS, capability, load, store, unsupported_gpu
from .platforms import on_platform

CHANNELS, WIDTH = 32, 64


class Reduction(NamedTuple):
    combine: Callable[[jax.Array, jax.Array], jax.Array]
    along: Callable[..., jax.Array]
    neutral: np.int32


REDUCTIONS = {
    "sum": Reduction(lax.add, lax.reduce_sum, np.int32(0)),
    "max": Reduction(lax.max, lax.reduce_max, np.int32(INT32_MIN)),
}


class Rows(NamedTuple):
    """Bands of 32 rows, each a run of chunks. What lies past `width` in the last chunk is ignored."""

    chunks: Value  # (bands, chunks, 32, 64)
    width: int
    reduction: Reduction
    epilogue: Epilogue


def reduce_chunks(
    who: str, chunks: Value, width: int, reduction: str, finish: Callable[[jax.Array], Any], tiles: Tiles
) -> list[jax.Array]:
    """The arrays, of shape (bands, 32), that `finish` makes of each row's int32 "sum" or "max"."""
    rows = Rows(chunks, width, REDUCTIONS[reduction], Epilogue.of(who, finish, 1))
    results = [jax.ShapeDtypeStruct((len(chunks), CHANNELS), dtype) for dtype in rows.epilogue.dtypes]
    if not len(chunks):
        return [jnp.zeros_like(result) for result in results]
    tpu, cuda = (functools.partial(kernel, rows, tiles) for kernel in (on_tpu, on_gpu))
    return on_platform(who, tpu, cuda, results)


def on_tpu(rows: Rows, tiles: Tiles, *, interpret: Any) -> list[jax.Array]:
    """A step reads a few chunks of many bands, and Pallas fetches the next step's meanwhile."""
    (bands, length, _, _), (combine, along, neutral) = rows.chunks.shape, rows.reduction
    step = min(tiles.k // WIDTH, length) if tiles.k else fitted(length, 1, 16)
    height = min(tiles.m // CHANNELS, bands) if tiles.m else fitted(bands, 1, min(max(256 // step, 1), 32))
    grid, shape, first = (
        (pl.cdiv(bands, height), pl.cdiv(length, step)),
        (height, CHANNELS, WIDTH),
        np.int32(0),
    )

    def kernel(chunks_ref: Any, table_ref: Any, *refs: Any) -> None:
        *out_refs, partial_ref = refs

        @pl.when(pl.program_id(1) == 0)
        def _() -> None:
            partial_ref[...] = jnp.full(shape, neutral)

        partial, remaining = partial_ref[...], rows.width - pl.program_id(1) * (step * WIDTH)
        for index in range(step):
            chunk = chunks_ref[:, index].astype(np.int32)
            if (grid[1] - 1) * step + index >= rows.width // WIDTH:
                inside = lax.broadcasted_iota(np.int32, shape, 2) < remaining - index * WIDTH
                chunk = jnp.where(inside, chunk, neutral)
            partial = combine(partial, chunk)
        partial_ref[...] = partial

        @pl.when(pl.program_id(1) == grid[1] - 1)
        def _() -> None:
            total = along(partial_ref[...], (2,))[..., None]
            results = rows.epilogue(total, lambda row, _: jnp.full(total.shape, table_ref[0, row]))
            for out_ref, result in zip(out_refs, results):
                out_ref[...] = result

    table, dtypes = rows.epilogue.table.T, rows.epilogue.dtypes
    results = pl.pallas_call(
        kernel,
        out_shape=[jax.ShapeDtypeStruct((bands, CHANNELS, 1), dtype) for dtype in dtypes],
        grid=grid,
        in_specs=[
            pl.BlockSpec((height, step, CHANNELS, WIDTH), lambda i, s: (i, s, first, first)),
            pl.BlockSpec(table.shape, lambda i, s: (first, first), memory_space=pltpu.SMEM),
        ],
        out_specs=[pl.BlockSpec((height, CHANNELS, 1), lambda i, s: (i, first, first)) for _ in dtypes],
        scratch_shapes=[pltpu.VMEM(shape, np.dtype("int32"))],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=interpret,
        name="jqops_pool",
    )(rows.chunks, table)
    return [result[..., 0] for result in results]


def on_gpu(rows: Rows, tiles: Tiles, *, interpret: Any) -> list[jax.Array]:
    """A warpgroup reads a chunk as one 16-byte load for each thread, with a step's loads in flight together.

    Nothing is read twice, so shared memory would add nothing.
    """
    if capability() < (9, 0):
        raise unsupported_gpu("the Pallas pool needs a Hopper GPU or a later one")
    bands, (combine, along, neutral) = len(rows.chunks), rows.reduction
    step, height = (tiles.k or 512) // WIDTH, (tiles.m or CHANNELS) // CHANNELS
    whole, rest = divmod(rows.width, WIDTH)
    # A warp takes 8 rows, and four of its threads share each.
    vector, shape = 16 // rows.chunks.dtype.itemsize, (CHANNELS, WIDTH)
    tiling = plgpu.Tiling(((CHANNELS, 4 * vector), (8, 4 * vector), (vector,)))
    layout = plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)

    def kernel(chunks_ref: Any, table_ref: Any, *out_refs: Any) -> None:
        def reduce_band(band: jax.Array) -> None:
            def read(index: Value) -> jax.Array:
                return load(chunks_ref.at[band, index], layout).astype(np.int32)

            def fold(partial: jax.Array, start: Value, count: int) -> jax.Array:
                return functools.reduce(combine, [read(start + index) for index in range(count)], partial)

            partial = plgpu.layout_cast(jnp.full(shape, neutral), layout)
            if whole >= step:
                partial = lax.fori_loop(
                    np.int32(0), np.int32(whole // step), lambda s, x: fold(x, s * step, step), partial
                )
            partial = fold(partial, whole - whole % step, whole % step)
            if rest:
                inside = plgpu.layout_cast(lax.broadcasted_iota(np.int32, shape, 1), layout) < rest
                partial = combine(partial, jnp.where(inside, read(whole), neutral))
            results = rows.epilogue(along(partial, (1,)), lambda row, _: jnp.full(CHANNELS, table_ref[row, 0]))
            for out_ref, result in zip(out_refs, results):
                store(out_ref.at[band], result)

        start = lax.axis_index("block") * height
        pl.loop(start, jnp.minimum(start + height, bands))(reduce_band)

    results = plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct((bands, CHANNELS), dtype) for dtype in rows.epilogue.dtypes],
        grid=(pl.cdiv(bands, height),),
        grid_names=("block",),
        compiler_params=COMPILER_PARAMS,
        interpret=interpret,
        kernel_name="jqops_pool",
    )(rows.chunks, rows.epilogue.table)
    return list(results)
