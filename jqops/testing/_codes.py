"""Comparing integer codes."""

from __future__ import annotations

from typing import Any

import chex
import jax
import numpy as np

from .._arrays.qarray import QArray

_LISTED = 5


def assert_codes_equal(actual: Any, expected: Any) -> None:
    """Raises AssertionError unless the codes are equal, saying how many differ, by how much and where.

    Only shapes and codes are compared. To compare parameters too, assert `a.qparams == b.qparams`.

    Args:
        actual: a QArray, an integer array (such as an interpreter's output), or a pytree of them.
        expected: the same, with the same structure.

    >>> import jqops as jq
    >>> from jqops import testing
    >>> testing.assert_codes_equal(jq.quantize([0.5, 1.0, 1.5], jq.QParams(0.5)), [1, 4, 3])
    Traceback (most recent call last):
    AssertionError: 1 of 3 codes differ (33.3%), by at most 2. The largest differences:
      index (1,): got 2, expected 4
    """
    actual, expected = _codes(actual), _codes(expected)
    chex.assert_trees_all_equal_structs(actual, expected)
    chex.assert_trees_all_equal_shapes(actual, expected)
    reports = [
        (f"{jax.tree_util.keystr(path)}: " if path else "") + _report(got, wanted)
        for (path, got), wanted in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected))
        if not np.array_equal(got, wanted)
    ]
    if reports:
        raise AssertionError("\n".join(reports))


def _codes(tree: Any) -> Any:
    def is_array(x: Any) -> bool:
        return isinstance(x, QArray) or (
            isinstance(x, list) and all(isinstance(leaf, int | float) for leaf in jax.tree.leaves(x))
        )

    def widened(x: Any) -> np.ndarray:
        codes = np.asarray(x.codes if isinstance(x, QArray) else x)
        if codes.dtype.kind not in "iu":
            raise TypeError(
                f"assert_codes_equal: expected QArrays or integer arrays, got {codes.dtype} of shape "
                f"{codes.shape}. Quantize real values with jq.quantize first."
            )
        return codes.astype(np.int64)

    return jax.tree.map(widened, tree, is_leaf=is_array)


def _report(got: np.ndarray, wanted: np.ndarray) -> str:
    distance = np.abs(got - wanted).ravel()
    count = np.count_nonzero(distance)
    lines = [
        f"{count} of {got.size} codes differ ({100 * count / got.size:.3g}%), by at most {distance.max()}. "
        "The largest differences:"
    ]
    for position in np.argsort(-distance, kind="stable")[: min(count, _LISTED)]:
        index = tuple(map(int, np.unravel_index(position, got.shape)))
        lines.append(f"  index {index}: got {got[index]}, expected {wanted[index]}")
    return "\n".join(lines)
