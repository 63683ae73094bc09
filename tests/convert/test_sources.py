"""Models that subclass Flax's layers, jit their parts or record values still convert as they compute."""

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jqops import nn
from tests import zoo

pytestmark = pytest.mark.usefixtures("quick_compiles")

X = np.random.default_rng(0).normal(size=(256, 4)).astype(np.float32)


class NormAdd(nnx.BatchNorm):
    def __call__(self, x, residual):
        return super().__call__(x, use_running_average=True) + residual


class DoubledDropout(nnx.Dropout):
    def __call__(self, x):
        return super().__call__(2 * x)


def subclassed(rngs):
    layers = {"norm": NormAdd(4, rngs=rngs), "dropout": DoubledDropout(0.5, rngs=rngs)}
    return zoo.Applies(lambda self, x: self.dropout(self.norm(x, x)), **layers)


class LinenNormAdd(linen.BatchNorm):
    def __call__(self, x, residual):
        return super().__call__(x, use_running_average=True) + residual


class LinenDoubledDropout(linen.Dropout):
    def __call__(self, x, train):
        return super().__call__(2 * x, deterministic=not train)


class LinenSubclassed(linen.Module):
    @linen.compact
    def __call__(self, x, train=False):
        return LinenDoubledDropout(0.5)(LinenNormAdd()(x, x), train)


class Block(linen.Module):
    deterministic: bool

    @linen.compact
    def __call__(self, x):
        return linen.Dropout(0.5, deterministic=self.deterministic)(linen.Dense(4)(x))


JittedBlock = linen.jit(Block)


class Jitted(linen.Module):
    @linen.compact
    def __call__(self, x, train=False):
        return JittedBlock(not train, name="block")(x)


@pytest.mark.parametrize("make", [subclassed, LinenSubclassed, Jitted])
def test_their_own_code_runs_and_their_dropout_stays(make):
    float_model = zoo.build(make, X)
    expected = zoo.float_results(float_model, X)  # first, so that JAX has its traces cached
    model = nn.quantize_model(float_model, [X])
    assert zoo.signal_to_noise(model(X), expected) > 30
    model.train()
    assert np.mean(np.asarray(model(X)) == 0) == pytest.approx(0.5, abs=0.06)


class Sows(linen.Module):
    def __call__(self, x):
        self.sow("losses", "total", x.sum())
        return linen.relu(x)


def test_sown_values_are_no_weights():
    called = zoo.Applies(lambda self, x: nnx.relu(x), total=nnx.Intermediate((X.sum(),)))
    for float_model in (called, Sows().bind(Sows().init(jax.random.key(0), X))):
        assert nn.quantize_model(float_model, [X]).weights == {}
    assert len(called.total.get_value()) == 1


def test_a_parameter_of_several_arrays_is_named():
    with pytest.raises(TypeError, match="'pair' holds a tuple"):
        nn.quantize_model(zoo.Applies(lambda self, x: x, pair=nnx.Param((jnp.ones(4), jnp.ones(4)))), [X])
