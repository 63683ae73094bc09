"""Tile sizes for the Pallas kernels. This module does not import Pallas."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiles:
    """Pass one as `implementation=` to run the Pallas kernel with these tile sizes. The codes are the same.

    A size left as None comes from the shape and the back end, as all do with `implementation="pallas"`.

    Args:
        m: rows of a matrix product, or channels of a pool; a multiple of 64.
        n: columns of a matrix product; a multiple of 128. Pools have none.
        k: how much of the reduced axis one step takes; a multiple of 128.

    >>> import jqops as jq
    >>> a = jq.QArray([[3, 4]], jq.QParams(1.0))
    >>> jq.batch_matmul(a, a, transpose_b=True, out=a.qparams, implementation=jq.Tiles(m=64, k=256)).codes
    Array([[25]], dtype=int8)
    """

    m: int | None = None
    n: int | None = None
    k: int | None = None

    def __post_init__(self) -> None:
        # Interpreters take any tile; these multiples are what both a TPU and a GPU can also load.
        for name, multiple in (("m", 64), ("n", 128), ("k", 128)):
            size = getattr(self, name)
            if size is not None and not (isinstance(size, int | np.integer) and size > 0 == size % multiple):
                raise ValueError(f"Tiles: got {name}={size!r}. Expected a positive multiple of {multiple}, or None.")


def wants_pallas(implementation: object) -> bool:
    return implementation == "pallas" or isinstance(implementation, Tiles)


def tiles_of(implementation: object) -> Tiles:
    return implementation if isinstance(implementation, Tiles) else Tiles()


def fitted(size: int, multiple: int, largest: int) -> int:
    """The tile that covers `size` in the fewest steps, and then with the least padding."""
    size = max(size, 1)
    steps = -(-size // largest)
    return -(-size // (steps * multiple)) * multiple
