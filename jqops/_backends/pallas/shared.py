"""What the operators that have a Pallas kernel share."""

from collections.abc import Sequence

import jax

from ..._core.backend import Backend
from ..._core.operator import Codes, Operator, Shape

PALLAS = Backend("pallas", suits=lambda _: False)


def require_fixed_sizes(op: Operator, *shapes: Shape) -> None:
    for shape in shapes:
        if any(map(jax.export.is_symbolic_dim, shape)):
            raise op.error(
                f"the Pallas kernels choose their tiles from the shape, but {shape} has a symbolic size. "
                "Export with fixed sizes, or drop implementation=."
            )


def as_codes(results: Sequence[jax.Array]) -> Codes:
    """A kernel's results: the codes, then the gradient's mask in bytes if the epilogue made one."""
    return Codes(results[0], *(mask != 0 for mask in results[1:]))
