"""Small models with a fault of a known kind, and data that is correlated as real data is."""

import numpy as np
from flax import nnx

from jqops import nn
from tests import zoo
from tests.convert.support import error, normal, with_layers


def features(count, seed=0):
    return normal(count, 4, seed=seed) @ normal(4, 16, seed=9) / 2 + normal(count, 16, seed=seed + 99) / 10


def images(count, seed=0):
    return np.cumsum(np.cumsum(normal(count, 6, 6, 4, seed=seed), 1), 2) / 4


def mlp(activation=nnx.relu):
    return with_layers(lambda m, x: m.c(activation(m.b(activation(m.a(x))))), a=(16, 16), b=(16, 16), c=(16, 16))


def with_outlier_channel(model, before, after, gain=300):
    """Under a ReLU, it computes what it did."""
    before, after = getattr(model, before), getattr(model, after)
    channel = int(np.argmax(before.bias[...]))
    for variable in (before.kernel, before.bias):
        variable[...] = variable[...].at[..., channel].multiply(gain)
    after.kernel[...] = after.kernel[...].at[channel].divide(gain)
    return model


def both(float_model, batches, **options):
    return (nn.quantize_model(float_model, batches, refine=x, check_accuracy=False, **options) for x in (False, True))


def held_out_error(model, float_model, x):
    return error(model(x), zoo.float_results(float_model, x))
