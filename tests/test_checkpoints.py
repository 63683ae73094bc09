"""A run resumes from Orbax with the same codes, and every release opens what an earlier one stored."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jqops as jq
from jqops import nn

from . import zoo

pytestmark = pytest.mark.usefixtures("quick_compiles")

FIXTURES = Path(__file__).resolve().parent / "fixtures"
X = np.random.default_rng(0).normal(size=(16, 8)).astype(np.float32)


def converted_mlp(batch):
    model = nn.quantize_model(zoo.build(zoo.Mlp), [batch], ranges="moving")
    model.train()
    return model


def test_a_resumed_run_continues_with_identical_codes(tmp_path):
    model, optimizer = converted_mlp(X), optax.sgd(0.1, momentum=0.9)
    graphdef, params, rest = nnx.split(model, nnx.Param, ...)

    @jax.jit(compiler_options=zoo.QUICK_COMPILE)
    def step(params, rest, moments):
        def loss(params):
            model = nnx.merge(graphdef, params, rest, copy=True)
            results = model(2 * X)
            return jnp.mean(results**2), (results, nnx.state(model, nnx.Not(nnx.Param)))

        gradients, (results, rest) = jax.grad(loss, has_aux=True)(params)
        updates, moments = optimizer.update(gradients, moments)
        return (optax.apply_updates(params, updates), rest, moments), results

    state = step(params, rest, optimizer.init(params))[0]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step_1", state)
        checkpointer.wait_until_finished()
        _, params, rest = nnx.split(converted_mlp(X / 9), nnx.Param, ...)
        resumed = checkpointer.restore(tmp_path / "step_1", (params, rest, optimizer.init(params)))
    resumed = jax.tree.map(
        lambda x, like: x if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else np.asarray(x), resumed, state
    )
    for _ in range(3):
        (state, expected), (resumed, actual) = step(*state), step(*resumed)
        np.testing.assert_array_equal(actual, expected)


class ConvAttention(nnx.Module):
    def __init__(self, rngs):
        self.conv = zoo.ConvBn(4, 4, (3, 3), rngs)
        self.attention = nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs)
        self.norm = nnx.LayerNorm(4, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(x + self.conv(x)).reshape(len(x), -1, 4)
        return self.norm(self.attention(x))


def converted_conv_attention(batch):
    return nn.quantize_model(
        zoo.build(ConvAttention), [batch], rules=[nn.Rule("conv", weight_bits=4)], ranges="learned"
    )


def layers(_):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nn.Quantize(ranges="fixed"),
        nn.Conv(4, 4, (3, 3), batch_norm=True, activation="relu", rngs=rngs),
        nn.GlobalAvgPool(),
        nn.Dense(4, 3, ranges="learned", rngs=rngs),
        jq.dequantize,
    )


def fine_tuned(batch):
    def layer(x):
        return jq.dense(jq.quantize(x, jq.QParams(0.02)), jq.quantize_kernel(X[:8, :3]), X[8, :3], out=jq.QParams(0.1))

    return nn.from_graph(jq.capture(layer, batch))


@pytest.mark.parametrize("make", [converted_mlp, converted_conv_attention, layers, fine_tuned])
def test_a_checkpoint_of_format_1_opens(make):
    """Never regenerate these files: add others beside them when the format changes."""
    stored = np.load(FIXTURES / f"{make.__name__}_1.npz")
    model = make(stored["inputs"] / 9)
    with ocp.StandardCheckpointer() as checkpointer:
        nnx.update(model, checkpointer.restore(FIXTURES / f"{make.__name__}_1", nnx.state(model)))
    model.eval()
    results = nnx.jit(lambda model: model(stored["inputs"]))(model)
    np.testing.assert_array_equal(results, stored["results"])
