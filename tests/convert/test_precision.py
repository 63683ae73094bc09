"""Ranges hold what matters and no more, composite operators have the bits that they need, and poor results are told."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jqops as jq
from jqops import nn
from tests import zoo

from .support import assert_near, converted, error, normal, plain, with_layers

pytestmark = pytest.mark.usefixtures("quick_compiles")

X = normal(256, 4)
ROWS = normal(256, 32) * np.exp(normal(256, 1, seed=1))


@pytest.mark.parametrize("join", [lambda *parts: jnp.concatenate(parts, 1), jnp.minimum, jnp.maximum])
def test_a_range_does_not_reach_other_readers_through_a_join(join, tmp_path):
    def call(self, x, large):
        small = self.a(x)
        return self.b(small), self.b(x), join(small, large).sum(1), join(x, large).sum(1)

    assert_near(with_layers(call, a=(4, 4), b=(4, 4)), X, 1000 * X[::-1], path=tmp_path)


@pytest.mark.parametrize("between", [lambda x: nnx.max_pool(x, (1,)), lambda x: jnp.concatenate([x, x[:, :1]], 1), abs])
def test_nor_does_it_through_what_lies_before_the_join(between):
    def call(self, x, large):
        return self.a(x), jnp.concatenate([between(x), large], 1).sum(1)

    assert_near(with_layers(call, a=(4, 4)), X.reshape(64, 4, 4), 1000 * X.reshape(64, 4, 4))


def test_a_minimum_has_the_range_of_its_result():
    assert_near(with_layers(lambda self, x: jnp.minimum(self.a(x), 1000 * abs(self.b(x)) + 9), a=(4, 4), b=(4, 4)), X)


def test_scores_beside_boxes_stay_scores(tmp_path):
    def call(self, x):
        return jnp.concatenate([320 * nnx.sigmoid(self.a(x)), nnx.sigmoid(self.b(x))], 1)

    model = assert_near(float_model := with_layers(call, a=(4, 4), b=(4, 2)), X, path=tmp_path)
    assert np.abs(model(X) - float_model(X))[:, 4:].max() < 0.05


def test_a_small_part_of_a_result_is_judged_by_itself():
    float_model = with_layers(lambda self, x: jnp.concatenate([1000 * self.a(x), self.b(x)], 1), a=(4, 4), b=(4, 2))
    with pytest.raises(ValueError, match="'b' within the result"):
        nn.quantize_model(float_model, [X])


def norm(x):
    return jnp.linalg.norm(x, axis=-1, keepdims=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / jnp.maximum(norm(x), 1e-12),
        lambda x: x / (norm(x) + 1e-3),
        lambda x: 1.4 * x * (1 / (abs(x).sum(1, keepdims=True) + 1e-9)),
    ],
)
def test_a_blank_sample_does_not_spoil_a_division(function, tmp_path):
    x = np.float32([[3, 4], [0, 0]])
    model = assert_near(plain(function), x, path=tmp_path)
    np.testing.assert_allclose(model(x), [[0.6, 0.8], [0, 0]], atol=0.01)


@pytest.mark.parametrize("target", ["tflite_micro", "litert"])
def test_a_divisor_may_be_small_and_have_either_sign(target, tmp_path):
    divisor = np.float32(np.geomspace(0.05, 10, X.size).reshape(X.shape) * np.sign(X[::-1]))
    assert_near(plain(jnp.divide), X, divisor, target=target, path=tmp_path if target == "tflite_micro" else None)


@pytest.mark.parametrize(
    "make",
    [
        lambda rngs: nnx.RMSNorm(32, rngs=rngs),
        lambda rngs: nnx.GroupNorm(32, num_groups=4, rngs=rngs),
        lambda rngs: plain(lambda x: (x - x.mean(1, keepdims=True)) / (x.std(1, ddof=1, keepdims=True) + 1e-6)),
    ],
)
def test_norms_are_as_good_as_their_input(make, tmp_path):
    float_model = zoo.build(make)
    model = assert_near(float_model, ROWS, below=0.25, path=tmp_path)
    rounded = jq.fake_quantize(ROWS, model.ranges["input/quantize"].qparams)
    assert error(model(ROWS), float_model(rounded)) < 0.04


def test_a_long_softmax_sums_to_one_and_keeps_its_small_weights(tmp_path):
    logits = 0.3 * normal(8, 1024)
    model = assert_near(plain(nnx.softmax), logits, path=tmp_path)
    np.testing.assert_allclose(model(logits).sum(1), 1, atol=0.02)
    attend = plain(lambda logits, values: jnp.einsum("bn,bnd->bd", nnx.softmax(logits), values))
    model = assert_near(attend, logits, normal(8, 1024, 4), path=tmp_path)
    assert model(logits[:, :8], normal(8, 8, 4)).shape == (8, 4)
    assert_near(plain(lambda x: (jnp.log(nnx.softmax(x)), jnp.log(nnx.softmax(x[:, :30]) + 1e-7))), logits)


@pytest.mark.parametrize(
    "rest",
    [
        lambda y: nnx.relu(nnx.max_pool(y, (2,), (2,))),
        lambda y: nnx.relu6(jnp.concatenate([y, y[:, :1]], 1)),
        nnx.hard_swish,
        nnx.sigmoid,
        nnx.softmax,
        lambda y: y.max(2),
        lambda y: y[..., 1:],
    ],
)
def test_a_range_leaves_out_what_no_reader_needs(rest, tmp_path):
    float_model = with_layers(lambda self, x: rest(self.a(x)), a=(4, 4))
    float_model.a.bias[...] = jnp.array([-500.0, 0, 0, 0])
    assert_near(float_model, X.reshape(64, 4, 4), path=tmp_path)


def test_a_large_average_has_a_range_of_its_own(tmp_path):
    pool = plain(lambda x: nnx.avg_pool(x, x.shape[1:3]))
    model = assert_near(pool, normal(16, 32, 32, 2), below=0.02, path=tmp_path)
    assert_near(plain(lambda x: nnx.avg_pool(nnx.avg_pool(x, (16,), (16,)), (16,), (16,))), normal(16, 256, 2))
    assert model(normal(16, 2, 2, 2)).shape == (16, 1, 1, 2)


@pytest.mark.parametrize("value", [-np.inf, np.finfo(np.float32).min, -1e9])
def test_padding_that_a_max_pool_drops(value, tmp_path):
    def pool(x):
        return nnx.max_pool(jnp.pad(x, [(0, 0), (1, 1), (0, 0)], constant_values=value), (3,))

    assert_near(plain(pool), X.reshape(64, 4, 4), path=tmp_path)


def drowned(size):
    """Its hidden layer has one channel `size` times the others, which the head does not read."""
    float_model = with_layers(lambda self, x: self.head(self.hidden(x)), hidden=(4, 8), head=(8, 4))
    float_model.hidden.kernel[:, 0] *= size
    float_model.head.kernel[0] = 0
    return float_model


def test_a_ruined_result_is_an_error_whose_remedy_works():
    with pytest.raises(ValueError, match=r"is [01]\.\d\d,.*layer 'hidden'.*activation_bits=16.*check_accuracy=False"):
        nn.quantize_model(drowned(1000), [X])
    converted(drowned(1000), X, check_accuracy=False)
    assert_near(drowned(1000), X, rules=[nn.Rule("*", activation_bits=16)])


@pytest.mark.parametrize(("size", "rules"), [(160, []), (1000, [nn.Rule("head", weight_bits=6)])])
def test_a_degraded_result_or_a_chosen_width_is_a_warning(size, rules):
    with pytest.warns(nn.AccuracyWarning, match="layer 'hidden'"):
        nn.quantize_model(drowned(size), [X], rules=rules)


def test_the_check_sees_late_batches_of_a_loader_that_reuses_its_array():
    def batches():
        array = np.zeros((4, 4), np.float32)
        for rows in X.reshape(-1, 4, 4):
            array[:] = rows
            yield array

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        nn.quantize_model(drowned(1), batches())


def test_steps_that_depart_before_any_rounding_are_refused_by_layer():
    # A floor this low under a length is taken for an epsilon, which it is not for rows this short.
    unit = plain(lambda x: x / jnp.maximum(norm(x), 1e-5))
    float_model = zoo.Applies(lambda self, x: jnp.tanh(self.unit(x)), unit=unit)
    with pytest.raises(ValueError, match=r"layer 'unit'.*off the float model before any rounding"):
        nn.quantize_model(float_model, [5e-6 * X], check_accuracy=False)


@pytest.mark.parametrize("function", [lambda y: y.std(-1), lambda y: jnp.sqrt(nnx.relu(y)), norm])
def test_gradients_are_finite_where_a_root_is_of_the_zero_code(function):
    model = converted(with_layers(lambda self, x: function(self.a(x)), a=(4, 3)), X)
    gradients = nnx.jit(nnx.grad(lambda model: model(X).sum()))(model)
    assert all(np.isfinite(x).all() and np.any(x) for x in jax.tree.leaves(gradients))


@pytest.mark.parametrize(
    ("float_model", "slopes"), [(plain(abs), (-1, 1)), (nnx.PReLU(negative_slope_init=0.25), (0.25, 1))]
)
def test_a_corner_at_the_zero_code_has_one_of_its_slopes(float_model, slopes):
    model = converted(float_model, X)
    slope = jax.jit(jax.grad(lambda x: model(x).sum()))(np.zeros((1, 4), np.float32))[0, 0]
    assert np.abs(slope - np.array(slopes)).min() < 0.01


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a: nnx.relu(x) - a * nnx.relu(-x),
        lambda x, a: -a * nnx.relu(-x) + nnx.relu(x),
        lambda x, a: nnx.relu(x) + -(nnx.relu(-x) * a),
        lambda x, a: jnp.maximum(x, 0) + a * jnp.minimum(x, 0),
        lambda x, a: jnp.where(x < 0, a * x, x),
    ],
)
def test_a_prelu_in_any_spelling_trains_its_slopes_and_has_one_at_the_zero_code(function):
    slopes = nnx.Param(jnp.array([0.25, -0.5, 0, 2]))
    float_model = zoo.Applies(lambda self, x: function(x, self.slopes[...]), slopes=slopes)
    model, x = assert_near(float_model, X), np.float32([[0] * 4, [-1] * 4])
    of_model, of_x = nnx.jit(nnx.grad(lambda model, x: model(x).sum(), argnums=(0, 1)))(model, x)
    np.testing.assert_allclose(of_x, [[1] * 4, slopes[...]], atol=0.01)
    np.testing.assert_allclose(of_model["weights"]["slopes"][...], -1, atol=0.02)
