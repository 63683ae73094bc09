"""In train mode a converted model does what the float model does in training, or says that it cannot."""

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from sklearn.datasets import load_digits

import jqops as jq
from jqops import nn
from tests import zoo
from tests.support import slow

from .support import converted, error, normal, with_layers

pytestmark = pytest.mark.usefixtures("quick_compiles")

X = normal(256, 4)
ONES = np.ones((256, 4), np.float32)


def dropping(call):
    return zoo.Applies(call, dropout=nnx.Dropout(0.5, rngs=nnx.Rngs(0)))


class Flagged(nnx.Module):
    def __init__(self):
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def __call__(self, x, fitting=False):
        return self.dropout(x, deterministic=not fitting)


class LinenNever(linen.Module):
    @linen.compact
    def __call__(self, x, train=False):
        return linen.Dropout(0.5)(x, deterministic=True)


class LinenOnlyInTraining(linen.Module):
    train: bool = False

    @linen.compact
    def __call__(self, x):
        return linen.Dropout(0.5, deterministic=False)(x) if self.train else x


@pytest.mark.parametrize(
    ("float_model", "dropped"),
    [
        (dropping(lambda self, x: self.dropout(x, deterministic=True)), 0),
        (LinenNever().bind({}), 0),
        (Flagged(), 0.5),
        (LinenOnlyInTraining().bind({}), 0.5),
    ],
)
def test_a_dropout_drops_where_the_float_model_would_in_training(float_model, dropped):
    model = converted(float_model, ONES)
    model.train()
    assert np.mean(np.asarray(model(ONES)) == 0) == pytest.approx(dropped, abs=0.05)


class StochasticDepth(nnx.Module):
    def __init__(self):
        self.deterministic, self.rngs = False, nnx.Rngs(0)

    def __call__(self, x):
        return x if self.deterministic else x * jax.random.bernoulli(self.rngs(), 0.5, (len(x), 1))


class Tracks(nnx.Module):
    def __init__(self):
        self.level = nnx.Variable(jnp.ones(4))

    def __call__(self, x, training=False):
        if training:
            self.level[...] = 0.9 * self.level[...] + 0.1 * x.mean(0)
        return x * self.level[...]


@pytest.mark.parametrize(("layer", "message"), [(StochasticDepth(), "draws random"), (Tracks(), "changes .*'level'")])
def test_what_else_a_model_does_in_training_is_an_error_there(layer, message):
    model = converted(layer, X)
    model.train()
    with pytest.raises(ValueError, match=f"{message}.*deterministic=True"):
        model(X)
    model.set_attributes(deterministic=True)
    assert error(model(X), X) < 0.02


class LinenSpectralNorm(linen.Module):
    @linen.compact
    def __call__(self, x, train=False):
        return linen.SpectralNorm(linen.Dense(4))(x, update_stats=train)


def test_a_variable_that_only_training_changes_is_no_state_in_inference():
    model = converted(float_model := zoo.build(LinenSpectralNorm, X), X)
    assert error(model(X), float_model(X)) < 0.05


def batch_norm(features=4, **options):
    return lambda rngs: nnx.BatchNorm(features, momentum=0.5, rngs=rngs, **options)


def stacked(rngs):
    def make(key):
        return nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(key)), batch_norm()(nnx.Rngs(key)), nnx.relu)

    scan = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)
    return zoo.Applies(lambda self, x: scan(x, self.layers), layers=nnx.vmap(make)(jax.random.split(rngs(), 2)))


@pytest.mark.parametrize(
    "float_model",
    [
        with_layers(lambda self, x: nnx.relu(self.norm(self.a(x))), a=(4, 4), norm=batch_norm()),
        with_layers(lambda self, x: self.norm(self.norm(nnx.relu(self.a(x))) ** 2), a=(4, 4), norm=batch_norm()),
        with_layers(lambda self, x: self.norm(self.a(x).reshape(-1, 3, 2)), a=(4, 6), norm=batch_norm(3, axis=1)),
        zoo.build(stacked),
    ],
    ids=["folded", "shared, after a relu", "along another axis", "stacked"],
)
def test_batch_norm_is_live_until_it_is_frozen(float_model):
    float_model, x = nnx.clone(float_model), 2 * X + 1
    model = converted(float_model, x)

    @nnx.jit
    def step(model):
        return nnx.grad(lambda model: (jnp.sum((y := model(x)) * normal(*y.shape, seed=1)), y), has_aux=True)(model)

    for each in (model, float_model):
        each.train()
        for _ in range(15):  # the ranges settle
            gradients, y = step(each)
        if each is model:
            actual = y, gradients["weights"]
    assert error(actual[0], y) < 0.07
    flat = [np.concatenate([x.ravel() for x in jax.tree.leaves(tree)]) for tree in (actual[1], gradients)]
    assert error(*flat) < 0.2
    statistics = [jax.tree.leaves(nnx.state(each, nnx.BatchStat)) for each in (model.weights, float_model)]
    for ours, theirs in zip(*statistics, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0.1, atol=0.03)

    nn.freeze_batch_norm(model)
    nn.freeze_ranges(model)
    frozen = model(x)
    np.testing.assert_equal(
        *(jax.device_get(s) for s in (jax.tree.leaves(nnx.state(model.weights, nnx.BatchStat)), statistics[0]))
    )
    model.eval()
    np.testing.assert_array_equal(jq.dequantize(jq.capture(model, x)(x)), frozen)


def test_a_linen_loop_has_live_batch_norm_if_its_statistics_are_mutable():
    x = 2 * X.reshape(4, 8, 8, 4)[:, :4, :4] + 1
    float_model = zoo.build(zoo.LinenMobileNetV2, x)
    module, variables = converted(float_model, x).as_linen()
    ours = module.apply(variables, x, train=True, mutable=["batch_stats", "ranges"])[1]
    theirs = zoo.LinenMobileNetV2().apply(float_model.variables, x, train=True, mutable=["batch_stats"])[1]
    first = [jax.tree.leaves(each["batch_stats"]["LinenConvBn_0"]) for each in (ours, theirs)]
    np.testing.assert_allclose(*first, atol=0.002)
    with pytest.warns(UserWarning, match="Add 'ranges' to `mutable`"):
        np.testing.assert_array_equal(module.apply(variables, x, train=True), module.apply(variables, x))


def test_an_elastic_range_widens_at_once_and_narrows_by_degrees():
    tracked = nn.Range("elastic", initial=(-1, 4))
    history = []
    for batch in ([-0.6, 3], [-2, 3], [0, 0], [-2, np.nan], [-2, 1], *[[-2, 1]] * 5):
        tracked.observe(jnp.array(batch))
        history.append((float(tracked.low[...]), float(tracked.high[...])))
    np.testing.assert_allclose([*history[:5], history[-1]], [(-1, 4), (-2, 4), (-2, 4), (-2, 4), (-2, 3.2), (-2, 2)])


def trained(model, x, labels, steps):
    """The loss in eval mode, after training."""
    optimizer = nnx.Optimizer(model, optax.adam(optax.cosine_decay_schedule(1e-2, steps)), wrt=nnx.Param)

    def loss(model, x, labels):
        return optax.softmax_cross_entropy_with_integer_labels(model(x), labels).mean()

    step = nnx.jit(lambda model, optimizer, *batch: optimizer.update(model, nnx.grad(loss)(model, *batch)))
    model.train()
    for rows in np.random.default_rng(0).integers(len(x), size=(steps, 64)):
        step(model, optimizer, x[rows], labels[rows])
    model.eval()
    return float(nnx.jit(loss)(model, x, labels))


def cnn(rngs):
    layers = [nnx.Conv(1, 8, (3, 3), rngs=rngs), nnx.BatchNorm(8, momentum=0.9, rngs=rngs), nnx.relu]
    layers += [nnx.Conv(8, 16, (3, 3), 2, rngs=rngs), nnx.BatchNorm(16, momentum=0.9, rngs=rngs), nnx.relu]
    return nnx.Sequential(*layers, lambda x: x.mean((1, 2)), nnx.Linear(16, 10, rngs=rngs))


def fresh_head(rngs):
    return nnx.Sequential(
        lambda x: x.reshape(-1, 64), nnx.Linear(64, 10, kernel_init=nnx.initializers.zeros, rngs=rngs)
    )


@pytest.mark.parametrize(
    ("make", "unit"), [(fresh_head, 1 / 16), *(pytest.param(cnn, u, marks=slow) for u in (1 / 16, 16))]
)
def test_training_from_scratch_reaches_the_float_models_loss(make, unit):
    digits = load_digits()
    x, labels, float_model = np.float32(digits.images[..., None] * unit), digits.target, make(nnx.Rngs(0))
    model = converted(float_model, x[:64])
    assert trained(model, x, labels, 300) < trained(float_model, x, labels, 300) + 0.05
