"""Matrix products of int8 planes, with the zero points and the operator's epilogue fused."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._arithmetic.staging import known_zero
from ..._arrays.planes import Plane, sum_codes
from ..._core.tiles import Tiles
from . import matmul_gpu, matmul_tpu
from .epilogue import Epilogue
from .platforms import on_platform
from .product import Product


def matmul(who: str, a: Plane, b: Plane, finish: Callable[[jax.Array], Any], tiles: Tiles) -> list[jax.Array]:
    """The arrays that `finish` makes of Σ_k (a − a_zero)(b − b_zero), for (..., M, K) and (..., K, N).

    The ranks are equal, and b_zero has shape (1, 1) or (1, N). Boolean results come as int8.
    """
    left, right = a.codes, b.codes
    shape = (*np.broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
    if math.prod(right.shape[:-2]) == 1:
        # With one matrix on the right, the whole batch is more rows.
        left, right = left.reshape(math.prod(shape[:-1]), left.shape[-1]), right.reshape(right.shape[-2:])
    row_terms, column_terms = None, np.zeros((*right.shape[:-2], 1, shape[-1]), np.int32)
    if not known_zero(a.zero_point):
        column_terms = a.zero_point * sum_codes(right, -2)
    if not known_zero(b.zero_point):
        row_terms = sum_codes(left, -1) - a.zero_point * np.int32(left.shape[-1])

    def corrected(total: jax.Array, rows: jax.Array, columns: jax.Array) -> Any:
        total = total if known_zero(a.zero_point) else total - columns
        return finish(total if row_terms is None else total - b.zero_point * rows)

    epilogue = Epilogue.of(who, corrected, max(shape[-1], 1), inputs=3)
    if 0 in shape:
        return [jnp.zeros(shape, dtype) for dtype in epilogue.dtypes]
    product = Product(left, right, row_terms, column_terms, epilogue)
    tpu, cuda = (functools.partial(kernel.matmul, product, tiles) for kernel in (matmul_tpu, matmul_gpu))
    return [x.reshape(shape) for x in on_platform(who, tpu, cuda, product.results)]
