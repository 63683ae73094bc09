"""The Flax layers: ranges, BatchNorm, and one set of codes from training to the device."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jqops as jq
from examples import quickstart
from jqops import nn, tflite
from tests.micro import run_micro
from tests.support import slow

call = nnx.jit(lambda model, x: model(x))


def test_a_moving_range_forgets_its_start_and_skips_nan():
    layer = nn.Quantize()
    call(layer, jnp.array([np.nan, 0.5]))
    for batch in [[0.0, 1.0]] * 10 + [[np.inf, 0.0]]:
        call(layer, jnp.array(batch))
    assert layer.range.qparams == jq.QParams(1 / 255, -128)


def test_ranges_follow_train_eval_and_freezing():
    layer = nn.Quantize()
    layer.eval()
    with pytest.raises(ValueError, match=r"Quantize: .*train mode"):
        layer(jnp.ones(2))
    scales = []
    for switch, high in ((layer.train, 1.0), (layer.eval, 9.0), (layer.train, 3.0), (layer.train, 2.0)):
        switch()
        scales.append(call(layer, jnp.array([0.0, high])).qparams.scale * 255)
    nn.freeze_ranges(layer)
    scales.append(call(layer, jnp.array([0.0, 50.0])).qparams.scale * 255)
    np.testing.assert_allclose(scales, [1, 1, 2, 2, 2], rtol=1e-6)


def test_a_learned_range_moves_to_a_smaller_error():
    x = np.float32(np.random.default_rng(0).laplace(size=4096))
    layer = nn.Quantize(ranges=nn.Range("learned", bits=4))
    optimizer = nnx.Optimizer(layer, optax.adam(0.02), wrt=nnx.Param)

    @nnx.jit
    def step(layer, optimizer):
        error, gradient = nnx.value_and_grad(lambda layer: jnp.mean((jq.dequantize(layer(x)) - x) ** 2))(layer)
        optimizer.update(layer, gradient)
        return error

    errors = [step(layer, optimizer) for _ in range(40)]
    assert errors[-1] < 0.7 * errors[0]


def test_live_batch_norm_is_close_to_flax_and_a_dead_channel_gives_its_bias(tmp_path):
    x = np.float32(np.random.default_rng(0).normal(size=(16, 6, 6, 3)))
    conv = nn.Conv(3, 4, 3, batch_norm=True, rngs=nnx.Rngs(0))
    conv.batch_norm.scale[...], conv.batch_norm.bias[...] = jnp.array([1, -2, 0.5, 0]), jnp.array([0, 1, 0, 0.5])
    model = nnx.Sequential(nn.Quantize(), conv)
    norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    norm.scale[...], norm.bias[...] = conv.batch_norm.scale[...], conv.batch_norm.bias[...]
    expected = norm(jq.conv2d(x, conv.kernel[...]))
    live = call(model, x)
    model.eval()
    folded = call(model, x)
    tflite.save(jq.capture(model, x), tmp_path / "model.tflite")
    [shipped] = run_micro((tmp_path / "model.tflite").read_bytes(), jq.quantize(x, model.layers[0].range.qparams).codes)
    for y in (live, folded):
        np.testing.assert_allclose(jq.dequantize(y), expected, atol=2 * y.qparams.scale)
        assert (y.codes[..., 3] == jq.quantize(0.5, y.qparams).codes).all()
    np.testing.assert_array_equal(shipped, folded.codes)


def test_live_batch_norm_has_the_gradients_of_flax():
    x, weights = np.float32(np.random.default_rng(0).normal(1, 2, (2, 16, 5, 3)))
    ours, theirs = nn.Dense(3, 3, batch_norm=True, rngs=nnx.Rngs(0)).batch_norm, nnx.BatchNorm(3, rngs=nnx.Rngs(0))
    gradients = []
    for norm, apply in ((ours, lambda norm, x: norm(x, "relu")), (theirs, lambda norm, x: nnx.relu(norm(x)))):
        norm.scale[...], norm.bias[...] = jnp.array([1, -2, 0.5]), jnp.array([0, 1, -0.3])
        loss = nnx.grad(lambda norm, x, apply=apply: jnp.sum(apply(norm, x) * weights), argnums=(0, 1))
        gradients.append(jax.tree.leaves(nnx.jit(loss)(norm, x)))
    for actual, expected in zip(*gradients, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_training_with_still_ranges_gives_the_codes_of_eval_mode(dtype, quick_compiles):
    """The same batch again leaves each average where it is, so the observing path must agree exactly."""
    rngs, x = nnx.Rngs(0), np.float32(np.random.default_rng(0).normal(size=(4, 8, 8, 3)))
    model = nnx.Sequential(
        nn.Quantize(dtype=dtype),
        nn.Conv(3, 8, 3, activation="relu6", weight_bits=4, dtype=dtype, rngs=rngs),
        nn.MaxPool(2),
        nn.AvgPool(2),
        nn.Dense(8, 5, ranges="learned", dtype=dtype, rngs=rngs),
    )
    training = call(model, x)
    model.eval()
    np.testing.assert_array_equal(jq.capture(model, x)(x).codes, training.codes, strict=True)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: jq.capture(nn.Quantize(), np.ones(3)), r"Quantize: .*train mode.*model.eval\(\)"),
        (lambda: nn.Dense(4, 2.5, rngs=nnx.Rngs(0)), r"Dense: .*\(4, 2.5\).*integers"),
        (lambda: nn.Dense(4, 2, rngs=0), r"Dense: got rngs=0.*nnx.Rngs"),
        (lambda: nn.set_target(nnx.Sequential(nnx.relu), "litert"), r"set_target: Sequential.*quantize_model"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()


def test_a_layer_refuses_floats():
    with pytest.raises(TypeError, match=r"Dense: expected a QArray.*nn.Quantize"):
        nn.Dense(2, 2, rngs=nnx.Rngs(0))(jnp.ones((1, 2)))


@slow
def test_the_quick_start_model_ships_what_it_trains(tmp_path):
    train_images, images, train_labels, labels = quickstart.digits()
    model = quickstart.train(quickstart.QuantizedNet(nnx.Rngs(0)), train_images, train_labels, "int8")
    graph = jq.capture(model, images[:1])
    result = jax.jit(graph)(images)
    assert np.mean(result.codes.argmax(-1) == labels) >= 0.97
    tflite.save(graph, tmp_path / "digits.tflite")
    for name, codes in quickstart.other_codes(model, graph, images, tmp_path / "digits.tflite").items():
        if codes is not None:
            np.testing.assert_array_equal(codes, result.codes, name)
