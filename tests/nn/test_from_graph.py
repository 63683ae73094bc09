"""Loaded graphs as modules that train."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jqops as jq
from examples import finetune_tflite
from jqops import nn, tflite
from tests import micro, support, zoo

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.mark.parametrize(("dtype", "largest"), [(np.int8, 2**30), (np.int16, 2**38)])
def test_biases_beyond_float32_stay_exact_and_train(dtype, largest, tmp_path):
    rng = np.random.default_rng(0)
    kernel, bias = support.random_kernel(rng, (5, 4)), rng.integers(-largest, largest, 4) | 1
    given, out = jq.QParams(0.01, 0, dtype), jq.QParams(2e-4 * largest / np.iinfo(dtype).max, 0, dtype)
    x = rng.normal(size=(3, 5)).astype(np.float32)
    graph = jq.capture(lambda x: jq.dense(jq.quantize(x, given), kernel, bias, out=out), x[:1])
    tflite.save(graph, original := tmp_path / "original.tflite")
    model = nn.from_graph(tflite.load(original))
    tflite.save(jq.capture(model, x[:1]), again := tmp_path / "again.tflite")
    np.testing.assert_equal(*(jax.tree.leaves(tflite.load(path)) for path in (again, original)))

    gradient = nnx.grad(lambda model: ((y := model(x)).sum(), y), has_aux=True)
    gradients, results = nnx.jit(gradient)(model)
    zoo.assert_ships(model, [x], results, again)
    (layer,) = gradients["weights"].values()
    np.testing.assert_array_equal(layer["bias"][...], 3)
    np.testing.assert_allclose(
        layer["kernel"][...].reshape(5, 4),  # an int16 file holds it as a convolution
        np.tile(np.round(x, 2).clip(*np.array([given.qmin, given.qmax]) / 100).sum(0)[:, None], 4),
        atol=1e-5,
    )


def test_a_real_file_starts_with_the_codes_of_tflite_micro():
    (path,) = support.data_folder("tflite").glob("kws*.tflite")
    graph = tflite.load(path)
    x = support.random_qarray(np.random.default_rng(0), (4, *graph.inputs[0].shape[1:]), graph.inputs[0].qparams)
    captured = jq.capture(nn.from_graph(graph), jnp.zeros(graph.inputs[0].shape))
    expected = np.concatenate([micro.run_micro(path.read_bytes(), row[None])[0] for row in x.codes])
    np.testing.assert_array_equal(captured(x).codes, expected)
    # A saturated softmax would hide a wrong weight.
    assert sorted(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(captured)) == sorted(
        np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(graph)
    )


def test_the_example_gains_accuracy_and_ships_what_it_trained(tmp_path):
    before, after, differing = finetune_tflite.main(tmp_path)
    assert after > max(before, 0.9) and differing == 0


def test_a_path_is_explained():
    with pytest.raises(TypeError, match=r"tflite\.load"):
        nn.from_graph("model.tflite")
