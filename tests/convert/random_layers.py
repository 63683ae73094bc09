"""Random layers, of every kind that converts. Each maker gets a generator and one example's shape."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from tests.zoo import Applies

MAKERS = []


def maker(weight, ranks=range(1, 6)):
    """`ranks` count the batch axis. A maker gives a function of `nnx.Rngs`, which gives the layer."""

    def register(function):
        MAKERS.append((function, weight, ranks))
        return function

    return register


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def size(rng):
    return pick(rng, 1, 2, 3, 4, 5, 7, 8, 12, 16)


def axis_of(rng, shape):
    return int(rng.integers(1, len(shape) + 1))


def plain(function):
    return lambda rngs: Applies(lambda _, x: function(x))


def layered(function, **makers):
    return lambda rngs: Applies(function, **{name: make(rngs) for name, make in makers.items()})


def linear(inputs, outputs, **options):
    return lambda rngs: nnx.Linear(inputs, outputs, rngs=rngs, **options)


def elementwise(rng):
    return pick(
        rng,
        *(nnx.relu, nnx.relu, nnx.relu6, nnx.leaky_relu, nnx.hard_swish, nnx.hard_sigmoid, nnx.sigmoid, jnp.tanh),
        *(nnx.gelu, nnx.silu, nnx.elu, nnx.softplus, jax.nn.mish, nnx.hard_tanh, jnp.abs, jnp.square, jnp.negative),
        lambda x: jnp.clip(x, -0.7, 1.9),
        lambda x: nnx.gelu(x, approximate=False),
        lambda x: jnp.exp(-abs(x)),
        lambda x: jnp.where(x > 0, x, 0.3 * x),
        lambda x: x / (1 + abs(x)),
        lambda x: 0.5 * x - 1,
        lambda x: jax.lax.rsqrt(x * x + 1),
    )


@maker(1)
def prelu(rng, shape):
    return lambda _: nnx.PReLU()


@maker(1, range(2, 6))
def tile(rng, shape):
    repeats = [pick(rng, 1, 1, 2, 3) for _ in shape]
    return plain(lambda x: jnp.tile(x, repeats))


@maker(8)
def activation(rng, shape):
    return plain(elementwise(rng))


@maker(8, range(2, 6))
def dense(rng, shape):
    return with_tail(rng, linear(shape[-1], features := size(rng), use_bias=rng.random() < 0.8), features)


def with_tail(rng, make, features):
    """Perhaps with a BatchNorm and an activation, in either order."""
    tail = [lambda rngs: nnx.BatchNorm(features, rngs=rngs)] * (rng.random() < 0.35)
    tail += [plain(pick(rng, nnx.relu, nnx.relu6, nnx.hard_tanh))] * (rng.random() < 0.5)
    tail = tail[::-1] if rng.random() < 0.2 else tail
    return lambda rngs: nnx.Sequential(make(rngs), *(layer(rngs) for layer in tail))


@maker(12, (3, 4, 5))
def convolution(rng, shape):
    extent, channels = shape[-3:-1], shape[-1]
    groups = pick(rng, 1, 1, channels, *[n for n in (2, 3) if channels % n == 0])
    features = size(rng) if groups == 1 else groups * pick(rng, 1, 1, 2)
    taps, dilation = [pick(rng, 1, 2, 3, 3, 5) for _ in extent], pick(rng, 1, 1, 1, 2)
    fits = all((n - 1) * dilation < length for n, length in zip(taps, extent))
    explicit = [(n * dilation // 2, n * dilation // 2 + 1) for n in taps]
    padding = pick(rng, "SAME", "SAME", explicit, *["VALID"] * fits, *["CAUSAL"] * (len(extent) == 1))
    options = {"strides": [pick(rng, 1, 1, 2, 3) for _ in extent], "padding": padding, "kernel_dilation": dilation}
    options |= {"feature_group_count": groups, "use_bias": rng.random() < 0.7}
    return with_tail(rng, lambda rngs: nnx.Conv(channels, features, taps, **options, rngs=rngs), features)


@maker(3, (3, 4))
def transposed_convolution(rng, shape):
    taps, strides = ([pick(rng, *choices) for _ in shape[:-1]] for choices in ((1, 2, 3, 4), (1, 2, 2, 3)))
    features, padding = size(rng), pick(rng, "SAME", "VALID")

    def make(rngs):
        return nnx.ConvTranspose(shape[-1], features, taps, strides, padding=padding, rngs=rngs)

    return with_tail(rng, make, features)


@maker(4, (3, 4))
def pool(rng, shape):
    window = shape[:-1] if rng.random() < 0.25 else tuple(min(pick(rng, 2, 3), n) for n in shape[:-1])
    options = {"strides": tuple(pick(rng, 1, 2) for _ in window), "padding": pick(rng, "SAME", "VALID")}
    if rng.random() < 0.5:
        return plain(lambda x: nnx.max_pool(x, window, **options))
    counted = rng.random() < 0.5
    return plain(lambda x: nnx.avg_pool(x, window, **options, count_include_pad=counted))


@maker(4, range(2, 6))
def reduction(rng, shape):
    axes, keep = tuple({axis_of(rng, shape) for _ in range(2)}), rng.random() < 0.4
    function = pick(rng, jnp.mean, jnp.mean, jnp.sum, jnp.max, jnp.min, *[jnp.std] * (min(shape) > 2))
    return plain(lambda x: function(x, axes, keepdims=keep))


@maker(6)
def movement(rng, shape):
    if not shape:
        return plain(lambda x: x[:, None])
    axis, order = axis_of(rng, shape), (0, *(rng.permutation(len(shape)) + 1).tolist())
    length, value = shape[axis - 1], pick(rng, 0.0, 0.0, -1.5)
    widths = [(1, 2) if at == axis else (0, 0) for at in range(len(shape) + 1)]
    indices, before = rng.integers(-length, length, size(rng)), (slice(None),) * axis
    factor = next((n for n in (2, 3) if shape[-1] % n == 0), 1)
    return plain(
        pick(
            rng,
            lambda x: x.transpose(order),
            lambda x: x.reshape(len(x), -1),
            lambda x: (
                x.reshape(len(x), *shape[:-1], factor, -1) if len(shape) < 4 else x.reshape(len(x), -1, shape[-1])
            ),
            lambda x: x[(*before, slice(length // 3, None, 2))],
            lambda x: jnp.flip(x, axis),
            lambda x: jnp.pad(x, widths, constant_values=value),
            lambda x: jnp.take(x, indices, axis),
            lambda x: jnp.repeat(x, 2, axis),
            lambda x: x.at[(*before, slice(1))].set(jnp.tanh(x[(*before, slice(1))])),
        )
    )


@maker(1, (4,))
def resize(rng, shape):
    height, width, method = size(rng) + 1, size(rng) + 1, pick(rng, "nearest", "bilinear")
    return plain(lambda x: jax.image.resize(x, (len(x), height, width, shape[-1]), method))


@maker(7, range(2, 6))
def branches(rng, shape):
    """Two readers of one tensor, joined again."""
    axis, function = axis_of(rng, shape), elementwise(rng)
    join = pick(
        rng,
        *(jnp.add, jnp.add, jnp.subtract, jnp.multiply, jnp.minimum, jnp.maximum),
        lambda a, b: nnx.relu(a + b),
        lambda a, b: jnp.concatenate([a, b], axis),
        lambda a, b: jnp.concatenate([b, a, function(b)], axis),
        lambda a, b: a * nnx.sigmoid(b.mean(axis, keepdims=True)),
        lambda a, b: a / (1 + nnx.softplus(b)),
        lambda a, b: a / (abs(b).sum(axis, keepdims=True) + 0.5),
    )
    return layered(lambda self, x: join(x, self.branch(x)), branch=linear(shape[-1], shape[-1]))


@maker(2, range(2, 6))
def shared(rng, shape):
    function = elementwise(rng)
    return layered(lambda self, x: self.twice(function(self.twice(x))), twice=linear(shape[-1], shape[-1]))


@maker(2, range(2, 6))
def learned_constants(rng, shape):
    function = pick(
        rng, jnp.add, jnp.multiply, jnp.maximum, lambda x, c: c - x, lambda x, c: jnp.where(x >= 0, x, c * x)
    )
    sizes = [n if rng.random() < 0.6 else 1 for n in shape]
    return lambda rngs: Applies(lambda self, x: function(x, self.constant[...]), constant=nnx.Param(jnp.ones(sizes)))


@maker(1.5, range(2, 6))
def norm(rng, shape):
    features = shape[-1]
    if features < 4:  # rounding alone can turn a row this short around
        return dense(rng, shape)
    return pick(
        rng,
        lambda rngs: nnx.LayerNorm(features, rngs=rngs),
        lambda rngs: nnx.RMSNorm(features, rngs=rngs),
        lambda rngs: nnx.GroupNorm(features, 2 if features % 8 == 0 else 1, rngs=rngs),
        plain(lambda x: x / jnp.maximum(jnp.sqrt(jnp.sum(x * x, -1, keepdims=True) + 1e-24), 1e-12)),
    )


@maker(2, range(2, 6))
def softmax(rng, shape):
    function, axis = pick(rng, nnx.softmax, nnx.softmax, nnx.log_softmax), axis_of(rng, shape)
    if rng.random() < 0.3 and math.prod(shape[:-1]) < 16:
        return layered(lambda self, x: function(self.head(x)), head=linear(shape[-1], pick(rng, 40, 600)))
    return plain(lambda x: function(x, axis))


@maker(1, (3,))
def attention(rng, shape):
    heads, causal = pick(rng, 1, 2), np.tri(shape[0], dtype=bool) if rng.random() < 0.5 else None

    def make(rngs):
        return nnx.MultiHeadAttention(
            heads, shape[-1], 2 * heads, dropout_rate=0.1, deterministic=True, decode=False, rngs=rngs
        )

    return layered(lambda self, x: self.attention(x, mask=causal), attention=make)


@maker(1, (3, 4, 5))
def product(rng, shape):
    return layered(lambda self, x: x @ self.keys(x).swapaxes(-1, -2), keys=linear(shape[-1], shape[-1]))


@maker(1)
def dropout(rng, shape):
    return lambda rngs: nnx.Dropout(0.2, rngs=rngs)


@maker(1, range(2, 6))
def batch_norm(rng, shape):
    axis = axis_of(rng, shape)
    return lambda rngs: nnx.BatchNorm(shape[axis - 1], axis=axis, rngs=rngs)


def random_layer(rng, shape):
    """The name of its kind, and its maker."""
    fitting = [(function, weight) for function, weight, ranks in MAKERS if len(shape) + 1 in ranks]
    weights = np.array([weight for _, weight in fitting], float)
    function = fitting[rng.choice(len(fitting), p=weights / weights.sum())][0]
    return function.__name__, function(rng, shape)
