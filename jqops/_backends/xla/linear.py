"""Dense layers, matrix products and convolutions on one CPU."""

import functools
from typing import Any

import jax

from ..._arrays.planes import Plane, matmul_codes, sum_products
from ..._arrays.qarray import QArray
from ..._core.operator import Codes, Context
from ..._ops.conv import Conv
from ..._ops.linear import Linear
from ..._ops.linear_call import Summed
from ..._ops.matmul import BatchMatmul, Dense
from .conv import convolve
from .cpu import FEW_CHANNELS, XLA, row_major


@XLA.computes("integer", Linear)
def _integer(op: Linear, context: Context, x: QArray, kernel: QArray, *biases: QArray) -> Codes:
    return _finish(op, context, _accumulate(op, x, kernel), x, kernel, *biases)


@XLA.computes("integer", Summed)
def _from_sums(summed: Summed, context: Context, total: QArray, *operands: QArray) -> Codes:
    return _finish(summed.op, context, total.codes, *operands)


@XLA.computes("accumulate", Linear)
def _accumulate(op: Linear, x: QArray, kernel: QArray) -> Any:
    return sum_products(functools.partial(XLA.rule("contract", op) or type(op).contract, op), x, kernel)


@XLA.computes("contract", Dense)
def _dense(op: Dense, x: Plane, kernel: Plane) -> jax.Array:
    return op.contract(x, kernel._replace(codes=row_major(kernel.codes)))


@XLA.computes("contract", BatchMatmul)
def _batch_matmul(op: BatchMatmul, a: Plane, b: Plane) -> jax.Array:
    left, right = op.matrices(a.codes, b.codes)
    if right.shape[-1] != 1:  # a product with one column is a plain loop
        left, right = row_major(left), row_major(right)
    return matmul_codes(a._replace(codes=left), b._replace(codes=right))


XLA.computes("contract", Conv)(convolve)


def _finish(op: Linear, context: Context, total: Any, *operands: QArray) -> Codes:
    """`op.finish`, over whole image rows if there are too few channels to fill a vector."""
    shape = jax.tree.leaves(total)[0].shape
    if len(shape) != 4 or shape[3] > FEW_CHANNELS or op.raw or 0 in shape:
        return op.finish(context, total, *operands)
    rows = jax.tree.map(lambda words: words.reshape(*shape[:2], -1), total)
    return jax.tree.map(lambda y: y.reshape(shape), op.finish(context, rows, *operands))
