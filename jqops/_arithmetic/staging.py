"""Keeps concrete values concrete.

Inside `jit` every `jax.numpy` call is staged, even on constants. Parameters therefore go through NumPy when
they are known, so that multipliers are derived once and formulations can depend on their values.
"""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

# A NumPy array or scalar, a JAX array, or a tracer.
Value: TypeAlias = Any


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def array_module(*trees: Any) -> Any:
    """NumPy if every leaf is concrete, else `jax.numpy`."""
    return jnp if is_traced(*trees) else np


def staged(value: Value, dtype: Any = None) -> Value:
    """`value` as a NumPy array if it is concrete, else as a tracer."""
    return array_module(value).asarray(value, dtype)


def always(condition: Value) -> bool:
    """Whether `condition` is known, while tracing, to hold everywhere."""
    return not is_traced(condition) and bool(np.all(condition))


def known_zero(value: Value) -> bool:
    return not is_traced(value) and not np.any(np.asarray(value))


def on_one_cpu(*operands: Value) -> bool:
    """Whether to use the formulations tuned for a CPU. They are right anywhere, but do not shard, even in name."""
    sharded = any(any(jax.typeof(x).sharding.spec) for x in operands)
    return jax.default_backend() == "cpu" and jax.device_count() == 1 and not sharded


def materialize(tree: Any) -> Any:
    """Has XLA compute `tree` once, instead of again inside each loop that reads it."""
    if not is_traced(tree):
        return tree
    return _fence(tree) if _BARRIERS_FUSE and jax.default_backend() == "cpu" else jax.lax.optimization_barrier(tree)


# Before jax 0.12, XLA's CPU back end drops barriers ahead of fusion.
_BARRIERS_FUSE = jax.__version_info__ < (0, 12)


@jax.custom_jvp
@jax.jit
def _fence(tree: Any) -> Any:
    # Nothing fuses across a loop, and one that never runs copies nothing.
    def body(state: Any) -> Any:
        return np.False_, jax.tree.map(lambda x: x + x, state[1])

    return jax.lax.while_loop(lambda state: state[0], body, (jax.lax.optimization_barrier(np.False_), tree))[1]


_fence.defjvp(lambda primals, tangents: (_fence(*primals), tangents[0]))
