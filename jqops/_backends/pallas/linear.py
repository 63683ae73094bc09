"""Dense layers, matrix products and 1×1 convolutions through the Pallas matmul."""

from typing import Any

import jax
import jax.numpy as jnp

from ..._arrays.planes import Plane, planes
from ..._arrays.qarray import QArray
from ..._core.operator import EIGHT_BIT, Codes, Context
from ..._core.tiles import tiles_of
from ..._ops.conv import Conv
from ..._ops.linear import Linear
from ..._ops.matmul import BatchMatmul, Dense
from .shared import PALLAS, as_codes, require_fixed_sizes


def _obstacle(op: Linear, x: QArray, kernel: QArray) -> str | None:
    if x.dtype not in EIGHT_BIT or kernel.dtype not in EIGHT_BIT:
        return f"multiplies int8 and uint8 codes, but got {x.dtype} and {kernel.dtype}"
    if type(op) not in (Dense, BatchMatmul, Conv):
        return "serves only dense, batch_matmul and 1×1 convolutions"
    if isinstance(op, Conv) and (op.window.size, op.groups) != ((1, 1), 1):
        return f"serves 1×1 convolutions with groups=1, but got a {op.window.size} window and groups={op.groups}"
    return None


@PALLAS.computes("integer", Linear)
def _integer(op: Linear, context: Context, x: QArray, kernel: QArray, *biases: QArray) -> Codes:
    from .matmul import matmul

    def finish(total: jax.Array) -> Codes:
        return op.finish(context, total, x, kernel, *biases)

    if obstacle := _obstacle(op, x, kernel):
        raise op.error(f"the Pallas kernel {obstacle}. Drop implementation=.")
    require_fixed_sizes(op, x.shape, kernel.shape)
    (a,), (b,) = planes(x), planes(kernel)
    left, right = _matrices(op, a, b)
    a, b = a._replace(codes=left), Plane(right, b.zero_point.reshape(1, -1))
    results = matmul(op.name, a, b, finish, tiles_of(context.implementation))
    return as_codes([result[0] if x.ndim == 1 else result for result in results])


def _matrices(op: Linear, x: Plane, kernel: Plane) -> tuple[Any, Any]:
    """Both operands' codes at one rank, as (..., M, K) and (..., K, N)."""
    if isinstance(op, BatchMatmul):
        return op.matrices(x.codes, kernel.codes)
    rows = x.codes[None] if x.codes.ndim == 1 else x.codes
    if isinstance(op, Conv):
        ((_, rows),) = op.window.taps(op.window.pad(jnp.asarray(rows), x.zero_point))
    return rows, kernel.codes.reshape(*[1] * (rows.ndim - 2), *kernel.codes.shape[-2:])
