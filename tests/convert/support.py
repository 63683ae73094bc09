"""Small models and measures for the tests of the converter."""

import warnings

import jax
import numpy as np
from flax import nnx

from jqops import nn
from tests import zoo


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def plain(function):
    """A model without weights."""
    return zoo.Applies(lambda _, *inputs: function(*inputs))


def with_layers(function, **layers):
    """A model of `function(self, *inputs)`. A layer is (inputs, outputs) for a dense one, or a function of rngs."""

    def make(rngs):
        made = {name: x(rngs) if callable(x) else nnx.Linear(*x, rngs=rngs) for name, x in layers.items()}
        return zoo.Applies(function, **made)

    return zoo.build(make)


def error(actual, expected):
    """The root mean square difference over that of `expected`. One healthy 8-bit layer has 0.01."""
    return 10 ** (-zoo.signal_to_noise(actual, expected) / 20)


def converted(float_model, *inputs, **options):
    """Converts on one batch, which must draw no warning."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", nn.AccuracyWarning)
        return nn.quantize_model(float_model, [inputs], **options)


def assert_near(float_model, *inputs, below=0.05, path=None, **options):
    """Every result is near the float model's, and with a `path`, is what the file gives on TFLite Micro."""
    model = converted(float_model, *inputs, **options)
    results = model(*inputs)
    for actual, expected in zip(*map(jax.tree.leaves, (results, zoo.float_results(float_model, *inputs)))):
        assert error(actual, expected) < below
    if path is not None:
        few = jax.tree.map(lambda x: x[:4], (inputs, results))
        zoo.assert_ships(model, *few, path / "model.tflite")
    return model
