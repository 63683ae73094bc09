"""Each model of the zoo converts, trains and ships: judged by the float model, TFLite Micro and Vela."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jqops import nn
from tests import vela, zoo
from tests.support import slow

pytestmark = pytest.mark.usefixtures("quick_compiles")


QUICK = ("mobilenet_v3", "unet-linen", "mlp-linen")


@pytest.mark.parametrize("name", [pytest.param(name, marks=() if name in QUICK else slow) for name in zoo.MODELS])
def test_converts_trains_and_ships(name, tmp_path):
    make, data = zoo.MODELS[name]
    inputs = data(np.random.default_rng(0), 16)
    float_model = zoo.build(make, *inputs)
    expected = zoo.float_results(float_model, *inputs)
    graphdef, params, rest = nnx.split(nn.quantize_model(float_model, [inputs]), nnx.Param, ...)

    @jax.jit(compiler_options=zoo.QUICK_COMPILE)
    @lambda loss: jax.value_and_grad(loss, has_aux=True)
    def step(params, rest, inputs, labels):
        results = nnx.merge(graphdef, params, rest)(*inputs)
        return jnp.mean((results - labels) ** 2), results

    labels, history = np.asarray(expected)[..., ::-1], []
    for _ in range(8):
        (loss, results), gradients = jax.device_get(step(params, rest, inputs, labels))
        history.append((loss, results, params))
        params = jax.device_put(jax.tree.map(lambda x, dx: np.asarray(x) - 0.05 * dx, params, gradients))
    (first_loss, calibrated, _), (last_loss, trained, params) = history[0], history[-1]

    assert zoo.signal_to_noise(calibrated, expected) > 25
    assert last_loss < 0.95 * first_loss
    zoo.assert_ships(nnx.merge(graphdef, params, rest), inputs, trained, path := tmp_path / "model.tflite")
    if not name.startswith("transformer"):
        assert vela.cpu_operators(path) == []
