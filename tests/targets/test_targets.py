"""Choosing a target, and training for each."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jqops as jq
from jqops._core.apply import apply
from jqops._core.operator import Operator
from jqops._ops.quantization import Requantize
from jqops._targets import TARGETS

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


@pytest.mark.parametrize("depth", [0, 1, 2])
@pytest.mark.parametrize(
    ("function", "target", "message"),
    [
        (lambda x: jq.subtract(x, x, out=x.qparams), "acl", "subtract: target 'acl' lacks this operator"),
        (lambda x: jq.rsqrt(x, out=x.qparams), "litert", "coarse table"),
    ],
    ids=["an operator", "a type"],
)
def test_vmap_hides_nothing_that_a_target_lacks(function, target, message, depth):
    x = jq.QArray(np.ones((2, 3, 4), int), jq.QParams(1.0, dtype=np.int16))
    for _ in range(depth):
        function = jax.vmap(function, (x.vmap_axes(),), x.vmap_axes())
    graph = jq.capture(function, x)
    with pytest.raises(ValueError, match=message):
        graph.with_target(target)


def test_a_mapped_operator_that_rounds_nothing_follows_the_graphs_target():
    def function(x):
        return jax.vmap(jq.transpose, (x.vmap_axes(),), x.vmap_axes())(jq.add(x, x, out=x.qparams, target="litert"))

    graph = jq.capture(function, jq.QArray(np.ones((2, 3, 4), int), jq.QParams(1.0)))
    assert [node.target.name for node in graph.nodes] == ["litert", "litert"]


@pytest.mark.parametrize("target", TARGETS)
def test_a_new_operator_is_unsupported_until_the_target_lists_it(target):
    class Unlisted(Requantize):
        name = "unlisted"

    x = jq.QArray([1], jq.QParams(1.0))
    with pytest.raises(ValueError, match=f"unlisted: target '{target}' lacks this operator"):
        apply(Unlisted(), x, out=x.qparams, target=target)


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_a_target_names_only_operators_that_exist(target):
    def names(kind):
        return {getattr(kind, "name", None)}.union(*map(names, kind.__subclasses__()))

    importlib.import_module("jqops.ethos_u")
    assert target._operators <= names(Operator)
    assert {name.partition("/")[0] for name, _ in (*target._formulas, *target._own_roundings)} <= target._operators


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
