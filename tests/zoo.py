"""Small float models, written once for NNX and once for Linen as their users would, and how to ship them."""

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jqops as jq
from jqops import tflite
from tests import micro

# These programs run a few times on a few examples, so compiling is all that they cost.
QUICK_COMPILE = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    QUICK_COMPILE["xla_cpu_use_fusion_emitters"] = False


class Applies(nnx.Module):
    """A model of one function, which gets the module and the inputs."""

    def __init__(self, function, **layers):
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def __call__(self, *inputs):
        return self.function(self, *inputs)


class ConvBn(nnx.Module):
    def __init__(self, inputs, outputs, size, rngs, **options):
        self.conv = nnx.Conv(inputs, outputs, size, use_bias=False, rngs=rngs, **options)
        self.bn = nnx.BatchNorm(outputs, rngs=rngs)

    def __call__(self, x):
        return self.bn(self.conv(x))


class LinenConvBn(linen.Module):
    features: int
    size: tuple
    strides: int = 1
    groups: int = 1

    @linen.compact
    def __call__(self, x, train):
        x = linen.Conv(self.features, self.size, self.strides, feature_group_count=self.groups, use_bias=False)(x)
        return linen.BatchNorm(use_running_average=not train)(x)


class MobileNetV2(nnx.Module):
    def __init__(self, rngs):
        self.expand = ConvBn(4, 8, (1, 1), rngs)
        self.depthwise = ConvBn(8, 8, (3, 3), rngs, feature_group_count=8)
        self.project = ConvBn(8, 4, (1, 1), rngs)

    def __call__(self, x):
        return x + self.project(nnx.relu6(self.depthwise(nnx.relu6(self.expand(x)))))


class LinenMobileNetV2(linen.Module):
    @linen.compact
    def __call__(self, x, train=False):
        y = linen.relu6(LinenConvBn(8, (1, 1))(x, train))
        y = linen.relu6(LinenConvBn(8, (3, 3), groups=8)(y, train))
        return x + LinenConvBn(4, (1, 1))(y, train)


class MobileNetV3(nnx.Module):
    def __init__(self, rngs):
        self.depthwise = ConvBn(4, 8, (3, 3), rngs, strides=2, feature_group_count=4)
        self.squeeze, self.excite = nnx.Linear(8, 4, rngs=rngs), nnx.Linear(4, 8, rngs=rngs)
        self.project = ConvBn(8, 4, (1, 1), rngs)

    def __call__(self, x):
        x = nnx.hard_swish(self.depthwise(x))
        gate = nnx.hard_sigmoid(self.excite(nnx.relu(self.squeeze(x.mean((1, 2))))))
        return self.project(x * gate[:, None, None, :])


class LinenMobileNetV3(linen.Module):
    @linen.compact
    def __call__(self, x, train=False):
        x = linen.hard_swish(LinenConvBn(8, (3, 3), strides=2, groups=4)(x, train))
        gate = linen.relu(linen.Conv(4, (1, 1))(x.mean((1, 2), keepdims=True)))
        return LinenConvBn(4, (1, 1))(x * linen.sigmoid(linen.Conv(8, (1, 1))(gate)), train)


class UNet(nnx.Module):
    def __init__(self, rngs):
        self.down = nnx.Conv(4, 4, (3, 3), rngs=rngs)
        self.up = nnx.ConvTranspose(4, 4, (2, 2), (2, 2), rngs=rngs)
        self.head = nnx.Conv(8, 2, (1, 1), rngs=rngs)

    def __call__(self, x):
        skip = nnx.relu(self.down(x))
        x = nnx.relu(self.up(nnx.max_pool(skip, (2, 2), (2, 2))))
        return self.head(jnp.concatenate([x, skip], -1))


class LinenUNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        skip = linen.relu(linen.Conv(4, (3, 3))(x))
        x = linen.relu(linen.ConvTranspose(4, (3, 3), (2, 2))(linen.avg_pool(skip, (4, 4), (4, 4))))
        x = jax.image.resize(x, skip.shape, "nearest")
        return linen.Conv(2, (1, 1))(jnp.concatenate([x, skip], -1))


class KeywordSpotter(nnx.Module):
    def __init__(self, rngs):
        self.first = ConvBn(4, 8, (3,), rngs, strides=2)
        self.second = nnx.Conv(8, 8, (3,), padding="CAUSAL", kernel_dilation=2, rngs=rngs)
        self.head = nnx.Linear(8, 3, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.second(nnx.relu(self.first(x))))
        return self.head(x.mean(1))


class LinenKeywordSpotter(linen.Module):
    @linen.compact
    def __call__(self, x, train=False):
        x = linen.max_pool(linen.relu(LinenConvBn(8, (3,))(x, train)), (2,), (2,))
        return linen.softmax(linen.Dense(3)(x.reshape(len(x), -1)))


class Mlp(nnx.Module):
    def __init__(self, rngs):
        self.hidden, self.head = nnx.Linear(8, 16, rngs=rngs), nnx.Linear(16, 3, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(nnx.relu(self.hidden(x))))


class LinenMlp(linen.Module):
    @linen.compact
    def __call__(self, x, train=False):
        x = linen.relu(linen.Dense(16)(x))
        return linen.Dense(3)(linen.Dropout(0.25, deterministic=not train)(x))


class Transformer(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(11, 8, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, dropout_rate=0.1, decode=False, rngs=rngs)
        self.norm = nnx.LayerNorm(8, rngs=rngs)
        self.up, self.down = nnx.Linear(8, 16, rngs=rngs), nnx.Linear(16, 8, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens)
        x = self.norm(x + self.attention(x, mask=(tokens != 0)[:, None, None, :]))
        return x + self.down(nnx.relu(self.up(x)))


class LinenTransformer(linen.Module):
    @linen.compact
    def __call__(self, x, mask, train=False):
        mask = linen.combine_masks(linen.make_attention_mask(mask, mask), linen.make_causal_mask(mask))
        attention = linen.MultiHeadDotProductAttention(2, dropout_rate=0.1, deterministic=not train)
        x = x + attention(linen.LayerNorm()(x), mask=mask)
        return x + linen.Dense(8)(linen.relu(linen.Dense(16)(x)))


def floats(*shape):
    return lambda rng, size: (rng.normal(size=(size, *shape)).astype(np.float32),)


def padding_mask(rng, size):
    return (np.arange(6) < rng.integers(2, 7, (size, 1))).astype(np.int32)


def tokens(rng, size):
    return (rng.integers(1, 11, (size, 6), np.int32) * padding_mask(rng, size),)


# For each model: its class, and a function that makes its inputs.
MODELS = {
    "mobilenet_v2": (MobileNetV2, floats(8, 8, 4)),
    "mobilenet_v2-linen": (LinenMobileNetV2, floats(8, 8, 4)),
    "mobilenet_v3": (MobileNetV3, floats(8, 8, 4)),
    "mobilenet_v3-linen": (LinenMobileNetV3, floats(8, 8, 4)),
    "unet": (UNet, floats(8, 8, 4)),
    "unet-linen": (LinenUNet, floats(8, 8, 4)),
    "keywords": (KeywordSpotter, floats(12, 4)),
    "keywords-linen": (LinenKeywordSpotter, floats(12, 4)),
    "mlp": (Mlp, floats(8)),
    "mlp-linen": (LinenMlp, floats(8)),
    "transformer": (Transformer, tokens),
    "transformer-linen": (LinenTransformer, lambda rng, size: (*floats(6, 8)(rng, size), padding_mask(rng, size))),
}


def _random_weights(shapes, rng):
    """NumPy values for a tree of shapes: initializers would compile, and leave every bias at zero."""

    def value(path, x):
        name = jax.tree_util.keystr(path)
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return jax.random.key(0)
        if "'var'" in name or "'scale'" in name:
            return rng.uniform(0.5, 1.5, x.shape).astype(x.dtype)
        spread = (x.size / x.shape[-1]) ** -0.5 if x.ndim > 1 else 0.3
        return (rng.normal(size=x.shape) * spread * jnp.issubdtype(x.dtype, jnp.floating)).astype(x.dtype)

    return jax.device_put(jax.tree.map_with_path(value, shapes))


def build(make, *inputs, seed=0):
    """An NNX module from `make(rngs)`, or a bound module from a Linen class, with random weights."""
    rng = np.random.default_rng(seed)
    if isinstance(make, type) and issubclass(make, linen.Module):
        return make().bind(_random_weights(jax.eval_shape(make().init, jax.random.key(0), *inputs), rng))
    graphdef, shapes = nnx.split(nnx.eval_shape(lambda: make(nnx.Rngs(0))))
    return nnx.merge(graphdef, _random_weights(shapes, rng))


def float_results(model, *inputs):
    if isinstance(model, nnx.Module):
        model = nnx.clone(model)
        model.eval()
        return nnx.jit(lambda model, *inputs: model(*inputs))(model, *inputs)
    module, variables = model.unbind()
    return jax.jit(module.apply)(variables, *inputs)


def signal_to_noise(actual, expected):
    """In decibels."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    return 10 * np.log10(np.sum(expected**2) / (np.sum((actual - expected) ** 2) + 1e-30))


def codes_of(x, qparams):
    """What a device's caller makes of an input."""
    if qparams is None:
        return np.asarray(x)
    steps = np.asarray(x, np.float32) / qparams.scale
    steps = np.trunc(steps.astype(float) + np.copysign(0.5, steps))
    return np.clip(steps + qparams.zero_point, qparams.qmin, qparams.qmax).astype(qparams.dtype)


def assert_ships(model, inputs, results, path):
    """The saved file, on TFLite Micro one example at a time, gives the codes behind the floats `results`."""
    graph = jq.capture(model, *(x[:1] for x in inputs))
    tflite.save(graph, path)
    fed = [codes_of(x, tensor.qparams) for x, tensor in zip(inputs, graph.inputs)]
    runs = [
        micro.run_micro(path.read_bytes(), *row, outputs=len(graph.outputs)) for row in zip(*(x[:, None] for x in fed))
    ]
    for tensor, rows, floats in zip(graph.outputs, zip(*runs), jax.tree.leaves(results), strict=True):
        shipped = np.concatenate(rows)
        if tensor.qparams is not None:
            shipped = (shipped.astype(np.int32) - tensor.qparams.zero_point).astype(np.float32) * tensor.qparams.scale
        np.testing.assert_array_equal(floats, shipped, strict=True)
    return graph
