"""Data-parallel training of a converted model. The tests run it in processes of its own.

python -m tests.sharded_run OUTPUT.npz DEVICES [explicit | PORT PROCESS]
"""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec


def run(mesh):
    """The ranges, codes and gradients of two steps, and the collectives of training and of inference."""
    from jqops import nn
    from tests import zoo

    def call(self, x):
        return self.head(self.dropout(nnx.relu(self.conv(x))).mean((1, 2)))

    def make(rngs):
        layers = {"conv": nnx.Conv(3, 8, (3, 3), rngs=rngs), "head": nnx.Linear(8, 4, rngs=rngs)}
        return zoo.Applies(call, dropout=nnx.Dropout(0.1), **layers)

    split, whole = NamedSharding(mesh, PartitionSpec("batch")), NamedSharding(mesh, PartitionSpec())
    # Each example is larger than the last, so no shard has the global extremes at both ends by chance.
    data = np.random.default_rng(0).normal(size=(3, 8, 6, 6, 3)) * np.arange(1, 9).reshape(8, 1, 1, 1)
    batches = [jax.make_array_from_callback(x.shape, split, x.__getitem__) for x in data.astype(np.float32)]
    model = nn.quantize_model(zoo.build(make), batches[:1], ranges="moving", calibration="percentile")
    inference, state = nnx.split(model)
    model.train()
    training = nnx.graphdef(model)

    def step(state, x):
        def loss(model):
            results = model(x)
            return jnp.mean(results**2), results

        gradients, results = nnx.grad(loss, has_aux=True)(model := nnx.merge(training, state, copy=True))
        return nnx.state(model), results, gradients

    def compiled(function, **options):
        return jax.jit(function, **options).lower(state, batches[0]).compile(zoo.QUICK_COMPILE)

    def collectives(program):
        return sorted(set(re.findall(r"all-\w+(?:-all)?|collective-permute", program.as_text())))

    train, found = compiled(step, out_shardings=whole if mesh.size == 1 else (whole, split, whole)), {}
    for index, x in enumerate(batches[1:]):
        state, results, gradients = train(state, x)
        found[f"codes_{index}"] = jax.jit(lambda x: x, out_shardings=whole)(results)
    found["ranges"] = np.array(jax.tree.leaves(state["ranges"]))
    found["gradients"] = np.concatenate([np.ravel(x) for x in jax.tree.leaves(gradients)])
    infer = compiled(lambda state, x: nnx.merge(inference, state)(x))
    found["inferred"] = jax.jit(lambda x: x, out_shardings=whole)(infer(state, batches[0]))
    return {**found, "training": collectives(train), "inference": collectives(infer)}


def check_graphs(mesh):
    """A table lookup, which explicit axes cannot shard by themselves, in a model and in its graph."""
    import jqops as jq
    from jqops import nn

    x = np.linspace(-2, 2, 8, dtype=np.float32)
    sharded = jax.device_put(x, NamedSharding(mesh, PartitionSpec("batch")))
    model = nn.quantize_model(nnx.Sequential(nnx.tanh), [sharded])
    results = model(sharded)
    assert results.sharding == sharded.sharding
    graph = jq.capture(model, x)
    for inputs in (x, sharded):
        np.testing.assert_array_equal(results, jq.dequantize(graph(inputs)))
    assert graph(sharded).codes.sharding == sharded.sharding


if __name__ == "__main__":
    output, devices, *cluster = sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", int(devices))
    if cluster == ["explicit"]:
        with jax.set_mesh(mesh := Mesh(jax.devices(), "batch", axis_types=AxisType.Explicit)):
            np.savez(output, **run(mesh))
            check_graphs(mesh)
        sys.exit()
    if cluster:
        address = f"127.0.0.1:{cluster[0]}"
        jax.distributed.initialize(
            address, 2, int(cluster[1]), coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
    np.savez(output, **run(Mesh(jax.devices(), "batch")))
