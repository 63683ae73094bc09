"""The int8 matmul on an NVIDIA GPU: one block for each tile of the result."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..._arithmetic.staging import Value
from ..._core.tiles import Tiles, fitted
from .mosaic_gpu import COMPILER_PARAMS, capability, load, unsupported_gpu
from .product import Product
from .tensor_cores import STRIP, WARPGROUP_SUMS, Blackwell, Hopper, swizzled

_MULTIPROCESSORS = 132  # an H100's


def matmul(product: Product, tiles: Tiles, *, interpret: Any) -> list[jax.Array]:
    block, epilogue = _block(product, tiles), product.epilogue
    m, n, height = block.m, block.n, block.m // block.warpgroups
    a, b, table, row_terms = product.padded(m, n, block.k)
    counts = a.shape[1] // m, b.shape[2] // n

    def kernel(a_ref: Any, b_ref: Any, table_ref: Any, row_refs: Any, *refs: Any) -> None:
        out_refs, buffers = refs[: len(epilogue.dtypes)], refs[len(epilogue.dtypes) :]
        index, per_matrix = lax.axis_index("block"), np.int32(math.prod(counts))
        matrix = lax.div(index, per_matrix)
        a_matrix, b_matrix = product.sources(matrix)
        # Blocks that run together share rows and columns, which then come from the L2 cache.
        i, j = plgpu.planar_snake(lax.rem(index, per_matrix), counts, 1, 8)

        def results_of(total: jax.Array, rows: Any, columns: Any) -> list[jax.Array]:
            def spread(ref: Any, axis: int) -> jax.Array:
                vector = load(ref, block.layout.reduce(1 - axis))
                return plgpu.layout_cast(lax.broadcast_in_dim(vector, total.shape, [axis]), block.layout)

            def read(row: int, uniform: bool = False) -> jax.Array:
                if uniform:
                    return lax.broadcast(table_ref[b_matrix, row, 0], total.shape)
                return spread(table_ref.at[b_matrix, row, columns], 1)

            return epilogue(
                total,
                read,
                lambda: spread(row_refs[0].at[a_matrix, rows], 0),
                lambda: read(len(epilogue.table)),
            )

        def finish(group: Value, strip: Callable[[int], jax.Array]) -> None:
            for start in range(0, n, STRIP):
                rows, columns = pl.ds(i * m + group * height, height), pl.ds(j * n + start, STRIP)
                results = results_of(strip(start), rows, columns)
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                for buffer, result in zip(buffers, results):
                    buffer[group] = result
                plgpu.commit_smem()
                for buffer, out_ref in zip(buffers, out_refs):
                    plgpu.copy_smem_to_gmem(buffer.at[group], out_ref.at[matrix, rows, columns])
            plgpu.wait_smem_to_gmem(0)

        block.run((a_ref.at[a_matrix], b_ref.at[b_matrix]), (i, j), finish)

    matrices, strips = math.prod(product.batch), (block.warpgroups, height, STRIP)
    call = plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct((matrices, a.shape[1], b.shape[2]), t) for t in epilogue.dtypes],
        scratch_types=[plgpu.SMEM(strips, t, transforms=swizzled(STRIP, t)) for t in epilogue.dtypes],
        grid=(matrices * math.prod(counts),),
        grid_names=("block",),
        compiler_params=COMPILER_PARAMS,
        interpret=interpret,
        kernel_name="jqops_matmul",
        **block.launch,
    )
    # For 8-bit types, wgmma needs both operands contiguous along K.
    return product.unpadded(call(a, b.swapaxes(1, 2), table, [terms[..., 0] for terms in row_terms]))


def _block(product: Product, tiles: Tiles) -> Hopper | Blackwell:
    k, result_bytes = tiles.k or 128, sum(dtype.itemsize for dtype in product.epilogue.dtypes)
    if capability() == (10, 0):
        return Blackwell(tiles.m or 128, tiles.n or 128, k, result_bytes)
    if capability() != (9, 0):
        raise unsupported_gpu("the Pallas matmul needs the int8 tensor cores of an H100, an H200 or a B200")
    rows, columns, depth = product.sizes
    waves = math.prod(product.batch) * rows * columns / (WARPGROUP_SUMS * _MULTIPROCESSORS)
    m = tiles.m or (fitted(rows, 64, 128) if waves >= 1 else 64)
    # A wide tile loads less but cannot hide its epilogue, which pays only for deep products.
    wide = tiles == Tiles() and m == 128 and waves >= 4 and depth >= 4096 and columns % 256 == 0
    return Hopper(m, tiles.n or (256 if wide else 128), k, result_bytes)
