"""A batch of matrix products, as both matmul kernels take it."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from ..._arithmetic.staging import Value, array_module
from .epilogue import Epilogue


class Product(NamedTuple):
    """The epilogue of (a @ b, row_terms, column_terms). Batch axes have one rank, and broadcast."""

    a: Value  # int8 (..., M, K)
    b: Value  # int8 (..., K, N)
    row_terms: Value | None  # int32 (..., M, 1), with the batch of `a`; None if the epilogue ignores them
    column_terms: Value  # int32 (..., 1, N), with the batch of `b`
    epilogue: Epilogue

    @property
    def batch(self) -> tuple[int, ...]:
        return np.broadcast_shapes(self.a.shape[:-2], self.b.shape[:-2])

    @property
    def sizes(self) -> tuple[int, int, int]:
        """M, N and K."""
        return self.a.shape[-2], self.b.shape[-1], self.a.shape[-1]

    @property
    def results(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct((*self.batch, *self.sizes[:2]), dtype) for dtype in self.epilogue.dtypes]

    def padded(self, m: int, n: int, k: int) -> tuple[Value, Value, Value, list[Value]]:
        """a, b, the table and the row terms (if any), in whole tiles and with one batch axis.

        Zeros add nothing to a product. The table's last row is the column terms.
        """
        table, columns = self.epilogue.table, self.column_terms
        xp = array_module(table, columns)
        table = xp.concatenate([xp.broadcast_to(table, (*columns.shape[:-2], *table.shape)), columns], -2)
        rows = [] if self.row_terms is None else [_whole_tiles(self.row_terms, m, 1)]
        return _whole_tiles(self.a, m, k), _whole_tiles(self.b, k, n), _whole_tiles(table, 1, n), rows

    def unpadded(self, arrays: list[jax.Array]) -> list[jax.Array]:
        m, n, _ = self.sizes
        return [x[:, :m, :n].reshape(*self.batch, m, n) for x in arrays]

    def sources(self, index: jax.Array) -> tuple[Value, Value]:
        """Which matrices of `a` and of `b` make result number `index`, so that no broadcast is copied."""

        def source(shape: tuple[int, ...]) -> Value:
            if shape == self.batch:
                return index
            position: Value = np.int32(0)
            for axis, size in enumerate(shape):
                if size > 1:
                    outer = lax.div(index, np.int32(math.prod(self.batch[axis + 1 :])))
                    position = position * np.int32(size) + lax.rem(outer, np.int32(size))
            return position

        return source(self.a.shape[:-2]), source(self.b.shape[:-2])


def _whole_tiles(x: Value, height: int, width: int) -> Value:
    x = x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])
    extra = [(0, -size % tile if size else tile) for size, tile in zip(x.shape[1:], (height, width))]
    return array_module(x).pad(x, [(0, 0), *extra]) if np.any(extra) else x
