"""A formulation that waits for lowering still works where nothing is lowered, and under every transformation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jqops as jq
from tests.support import random_kernel

pytestmark = pytest.mark.usefixtures("quick_compiles")
RNG = np.random.default_rng(0)
KERNEL, X = random_kernel(RNG, (3, 4)), np.float32(RNG.normal(size=(2, 2, 3)))


def layer(x, scale=0.03):
    return jq.dequantize(jq.dense(jq.quantize(x, jq.QParams(scale)), KERNEL, out=jq.QParams(0.05)))


def without_jit(x):
    with jax.disable_jit():
        return layer(x)


def by_shard(x):
    mesh = jax.make_mesh((1,), ("batch",))
    mapped = jax.shard_map(layer, mesh=mesh, in_specs=(jax.P("batch"), jax.P()), out_specs=jax.P("batch"))
    with jax.set_mesh(mesh):
        return jax.jit(mapped)(jax.device_put(x, jax.P("batch")), np.float32(0.03))


def from_its_jaxpr(x):
    closed = jax.make_jaxpr(layer)(x)
    return jax.core.eval_jaxpr(closed.jaxpr, closed.consts, x)[0]


WAYS = {
    "disable_jit": without_jit,
    "vmap": jax.vmap(layer, 1, 1),
    "vmap of jit": jax.vmap(jax.vmap(jax.jit(layer))),
    "vmap over scales": lambda x: jax.jit(jax.vmap(layer, (None, 0)))(x, np.float32([0.07, 0.03]))[1],
    "shard_map": by_shard,
    "eval_jaxpr": from_its_jaxpr,
}


@pytest.mark.parametrize("way", WAYS)
def test_the_results_are_those_of_a_plain_call(way):
    np.testing.assert_array_equal(WAYS[way](jnp.asarray(X)), layer(X), strict=True)


def test_a_small_graph_is_served_by_the_persistent_cache():
    hits = []

    def listen(event, **_):
        hits.append(event.endswith("/cache_hits"))

    first, second = (jq.capture(layer, X) for _ in range(2))
    first(X)
    jax.monitoring.register_event_listener(listen)
    try:
        second(X)
    finally:
        jax.monitoring.unregister_event_listener(listen)
    assert any(hits)
