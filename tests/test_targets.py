"""Choosing a target, and training for each."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jqops as jq

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.mark.parametrize(
    ("target", "spelling", "rule"),
    [
        ("tflite_micro", "single", "half_up"),
        ("ethos_u", "TFL", "double"),
        ("ethos_u", "natural", "half_up"),
        ("ethos_u", "TRUNCATE", "truncate"),
        ("hexagon", "UPWARD", "half_up"),
        ("hexagon", "TONEAREST", "half_away"),
    ],
)
def test_vendors_names_for_rounding(target, spelling, rule):
    chosen = jq.get_target(target, rounding=spelling)
    assert (chosen.name, chosen.rounding) == (target, rule)
    assert chosen == jq.get_target(target, rounding=rule)


@pytest.mark.parametrize(
    ("target", "rounding"), [("ethos_u", "TONEAREST"), ("hexagon", "double"), ("litert", "truncate"), ("acl", 1)]
)
def test_a_rounding_that_the_target_lacks(target, rounding):
    with pytest.raises(ValueError, match=f"'{target}' has no rounding .* Choose one of"):
        jq.get_target(target, rounding=rounding)


def test_a_target_is_not_made_from_a_name_alone():
    with pytest.raises(TypeError, match=r"jq.get_target\('litert'\)"):
        jq.Target("litert")


def test_an_operator_that_the_target_lacks():
    x = jq.QArray([1], jq.QParams(1.0))
    with pytest.raises(ValueError, match="multiply: target 'acl' lacks this operator"):
        jq.multiply(x, x, out=x.qparams, target="acl")
    with pytest.raises(ValueError, match="target 'acl' lacks this operator"):
        jq.capture(lambda x: jq.multiply(x, x, out=x.qparams), x, target="acl")


@pytest.mark.halved
@pytest.mark.parametrize("target", ["litert", "ethos_u", "hexagon", "acl"])
def test_a_residual_network_trains_and_its_graph_gives_the_same_codes(target):
    rng, hidden, logits = np.random.default_rng(0), jq.QParams(0.03, -128), jq.QParams(0.1)
    labels = np.arange(32) % 2
    images = (rng.normal(size=(32, 4, 4, 1)) + 2 * labels[:, None, None, None] - 1).astype(np.float32)
    weights = [rng.normal(0, 0.3, shape).astype(np.float32) for shape in ((1, 1, 1, 4), (2, 1, 1, 4), (4, 2))]

    def model(weights, images):
        stem, depthwise, classify = (jq.quantize(w, jq.QParams(0.03)) for w in weights)
        x = jq.quantize(images, jq.QParams(0.03), target=target)
        x = jq.conv2d(x, stem, out=hidden, activation="relu", target=target)
        x = jq.add(x, jq.conv2d(x, depthwise, groups=4, out=hidden, target=target), out=hidden, target=target)
        x = jq.mean(jq.avg_pool2d(x, 2, target=target), (1, 2), target=target)
        return jq.dense(x, classify, out=logits, target=target)

    @jax.jit
    def step(weights, images):
        def loss(weights):
            y = model(weights, images)
            return -jax.nn.log_softmax(jq.dequantize(y))[jnp.arange(32), labels].mean(), y.codes

        gradients, codes = jax.grad(loss, has_aux=True)(weights)
        return [w - 0.5 * g for w, g in zip(weights, gradients)], codes

    for _ in range(40):
        weights, _ = step(weights, images)
    codes = step(weights, images)[1]
    assert np.mean(np.argmax(codes, 1) == labels) == 1
    graph = jq.capture(lambda images: model(weights, images), images[:1])
    assert graph.target.name == target
    np.testing.assert_array_equal(graph(images).codes, codes, strict=True)
