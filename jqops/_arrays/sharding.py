"""Runs a whole model under a mesh with explicit axes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec


def automatically_sharded(
    function: Callable[[Sequence[Any], Any], tuple[list[Any], Any]], inputs: Sequence[Any], state: Any
) -> tuple[list[Any], Any]:
    """`function(inputs, state)`, with the compiler choosing the shardings inside it.

    Explicit axes want every table lookup and scatter annotated. The results are sharded as the first input is,
    along the leading axes whose sizes they share with it; what `function` returns besides is replicated.
    This is `jax.sharding.auto_axes`, which would need the results' shapes beforehand.
    """
    types = [*map(jax.typeof, jax.tree.leaves((inputs, state)))]
    mesh = next((x.sharding.mesh for x in types if any(x.sharding.spec)), None)  # types show explicit axes only
    if mesh is None:
        return function(inputs, state)
    automatic = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    with jax.sharding.use_abstract_mesh(automatic):
        results, rest = function(*jax.sharding.reshard((inputs, state), PartitionSpec()))

    def like_first_input(y: jax.Array) -> jax.Array:
        axes = zip(types[0].sharding.spec, types[0].shape, y.shape)
        spec = (name for name, _, _ in itertools.takewhile(lambda axis: axis[1] == axis[2], axes))
        return jax.sharding.reshard(y, NamedSharding(mesh, PartitionSpec(*spec)))

    return jax.tree.map(like_first_input, results), jax.sharding.reshard(rest, NamedSharding(mesh, PartitionSpec()))
