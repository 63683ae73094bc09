"""The int8 matmul on a TPU. It is also the kernel that a CPU interprets."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ..._core.tiles import Tiles, fitted
from .product import Product

# The rows of an int8 register. The epilogue takes that many at a time, to keep its values in registers.
_STRIP = 32


def matmul(product: Product, tiles: Tiles, *, interpret: Any) -> list[jax.Array]:
    rows, columns, depth = product.sizes
    # The largest defaults need about 12 MiB of the 16 that every TPU allows a kernel.
    m = tiles.m or fitted(rows, _STRIP, 512)
    n = tiles.n or fitted(columns, 128, 1024)
    k = tiles.k or fitted(depth, 128, 1024)
    a, b, table, row_terms = product.padded(m, n, k)
    grid = (math.prod(product.batch), a.shape[1] // m, b.shape[2] // n, a.shape[2] // k)
    epilogue, first = product.epilogue, np.int32(0)

    def kernel(a_ref: Any, b_ref: Any, table_ref: Any, row_refs: Any, *refs: Any) -> None:
        *out_refs, total_ref = refs

        @pl.when(pl.program_id(3) == 0)
        def _() -> None:
            total_ref[...] = jnp.zeros((m, n), np.int32)

        total_ref[...] += jnp.dot(
            a_ref[...], b_ref[...], precision=lax.Precision.DEFAULT, preferred_element_type=np.int32
        )

        def read(row: int, uniform: bool = False) -> jax.Array:
            return jnp.broadcast_to(table_ref[row : row + 1, :], (_STRIP, n))

        def finish(_: Any, start: jax.Array) -> jax.Array:
            strip = pl.ds(pl.multiple_of(start, _STRIP), _STRIP)
            results = epilogue(
                total_ref[strip, :],
                read,
                lambda: jnp.broadcast_to(row_refs[0][strip, :], (_STRIP, n)),
                lambda: read(len(epilogue.table)),
            )
            for out_ref, result in zip(out_refs, results):
                out_ref[strip, :] = result
            return start + _STRIP

        @pl.when(pl.program_id(3) == grid[3] - 1)
        def _() -> None:
            # With x64 on, the loop's own counter would be an int64.
            lax.fori_loop(0, m // _STRIP, finish, first)

    row_spec = pl.BlockSpec((None, m, 1), lambda p, i, j, s: (product.sources(p)[0], i, first))
    results = pl.pallas_call(
        kernel,
        out_shape=[jax.ShapeDtypeStruct((grid[0], a.shape[1], b.shape[2]), t) for t in epilogue.dtypes],
        grid=grid,
        in_specs=[
            pl.BlockSpec((None, m, k), lambda p, i, j, s: (product.sources(p)[0], i, s)),
            pl.BlockSpec((None, k, n), lambda p, i, j, s: (product.sources(p)[1], s, j)),
            pl.BlockSpec((None, table.shape[1], n), lambda p, i, j, s: (product.sources(p)[1], first, j)),
            [row_spec for _ in row_terms],
        ],
        out_specs=[pl.BlockSpec((None, m, n), lambda p, i, j, s: (p, i, j)) for _ in epilogue.dtypes],
        scratch_shapes=[pltpu.VMEM((m, n), np.dtype("int32"))],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "parallel", "arbitrary")),
        interpret=interpret,
        name="jqops_matmul",
    )(a, b, table, row_terms)
    return product.unpadded(results)
