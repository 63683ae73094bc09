"""What the converter recognizes, however it was written, and what it refuses."""

import inspect

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jqops as jq
from jqops import nn
from tests import zoo
from tests.support import slow
from tests.zoo import Applies

from .support import assert_near, normal, with_layers

pytestmark = pytest.mark.usefixtures("quick_compiles")

IMAGE, SEQUENCE = (4, 4, 3), (5, 4)
CAUSAL = np.tril(np.ones((5, 4), bool))


def plain(function):
    return lambda rngs: Applies(lambda _, *inputs: function(*inputs))


def stacked(rngs):
    layers = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))(jax.random.split(rngs(), 2))
    scan = nnx.scan(lambda x, layer: nnx.relu(layer(x)), out_axes=nnx.Carry)
    return Applies(lambda self, x: scan(x, self.layers), layers=layers)


def with_class_token(rngs):
    def call(self, x):
        return jnp.concatenate([jnp.tile(self.token[...], (len(x), 1, 1)), x], 1) + self.positions[...]

    return Applies(call, token=nnx.Param(jnp.zeros((1, 1, 4))), positions=nnx.Param(jnp.zeros((6, 4))))


def normalized_by_hand(x):
    return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)


def channels_first(self, x):
    return jax.lax.conv(x, self.kernel[...], (1, 1), "SAME") + self.bias[...][None, :, None, None]


class LeftInTraining(linen.Module):
    @linen.compact
    def __call__(self, x, train=True):
        x = linen.BatchNorm(not train)(linen.Einsum((4, 2, 3), "bsd,dhe->bshe")(x).reshape(*x.shape[:2], 6))
        return linen.Dropout(0.5)(x, deterministic=True)


# For each: the model, one example's shape, and the operators besides reshapes and transpositions.
CASES = {
    "relu by where": (plain(lambda x: jnp.where(x > 0, x, 0)), SEQUENCE, "relu"),
    "relu6 by clip": (plain(lambda x: jnp.clip(x, 0, 6)), SEQUENCE, "relu6"),
    "wide clip": (plain(lambda x: jnp.clip(x, 0, 1000)), SEQUENCE, "clip"),
    "hard swish by hand": (plain(lambda x: x * nnx.relu6(x + 3) * (1 / 6)), SEQUENCE, "hard_swish"),
    "leaky relu by maximum": (plain(lambda x: jnp.maximum(x, 0.2 * x)), SEQUENCE, "leaky_relu"),
    "silu": (plain(nnx.silu), SEQUENCE, "sigmoid multiply"),
    "scaled tanh": (plain(lambda x: 2 * jnp.tanh(x / 3)), SEQUENCE, "multiply tanh multiply"),
    "both gelus": (plain(lambda x: (nnx.gelu(x), nnx.gelu(x, approximate=False))), SEQUENCE, "gelu gelu"),
    "mish and elu": (plain(lambda x: (jax.nn.mish(x), nnx.elu(x))), SEQUENCE, "lookup lookup"),
    "prelu": (lambda rngs: nnx.PReLU(), SEQUENCE, "prelu"),
    "negation and abs": (plain(lambda x: (-x, abs(x))), SEQUENCE, "negative abs"),
    "fused negations": (
        lambda rngs: Applies(lambda self, x: (-self.a(x), nnx.relu(-x)), a=nnx.Linear(4, 2, rngs=rngs)),
        SEQUENCE,
        "dense multiply",
    ),
    "fused clip": (lambda rngs: nnx.Sequential(nnx.Linear(4, 2, rngs=rngs), nnx.hard_tanh), SEQUENCE, "dense"),
    "tile": (plain(lambda x: jnp.tile(x, (2, 3))), SEQUENCE, "tile"),
    "unit vectors": (plain(lambda x: x / jnp.linalg.norm(x, axis=-1, keepdims=True)), SEQUENCE, "l2_normalize"),
    "long unit vectors": (plain(lambda x: x / jnp.linalg.norm(x, axis=-1, keepdims=True)), (129,), "layer_norm"),
    "unit vectors with an epsilon": (
        plain(lambda x: x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 0.1)),
        SEQUENCE,
        "layer_norm",
    ),
    "softmaxes": (plain(lambda x: (nnx.softmax(x, 1), nnx.log_softmax(x))), SEQUENCE, "softmax log_softmax"),
    "causal mask": (plain(lambda x: nnx.softmax(x + jnp.where(CAUSAL, 0, -1e9))), SEQUENCE, "mask softmax"),
    "mask first": (plain(lambda x: nnx.softmax(np.float32(~CAUSAL) * -1e4 + x)), SEQUENCE, "mask softmax"),
    "Swin's mask": (plain(lambda x: nnx.softmax(x + np.float32(~CAUSAL) * -100)), SEQUENCE, "mask softmax"),
    "wrapped angles": (plain(lambda x: jnp.where(x < 0, x + 2 * np.pi, x)), SEQUENCE, "lookup"),
    "softmax where": (plain(lambda x: nnx.softmax(x, where=CAUSAL)), SEQUENCE, "mask softmax multiply"),
    "layer norm by hand": (plain(normalized_by_hand), SEQUENCE, "layer_norm"),
    "two-pass layer norm": (lambda rngs: nnx.LayerNorm(4, use_fast_variance=False, rngs=rngs), SEQUENCE, "layer_norm"),
    "batch norm after relu": (
        lambda rngs: nnx.Sequential(nnx.Conv(3, 2, (1, 1), rngs=rngs), nnx.relu, nnx.BatchNorm(2, rngs=rngs)),
        IMAGE,
        "conv2d conv2d",
    ),
    "batch norm left in training": (
        lambda rngs: Applies(lambda self, x: self.norm(x, False), norm=nnx.BatchNorm(4, rngs=rngs)),
        SEQUENCE,
        "conv2d",
    ),
    "einsum left in training": (LeftInTraining, SEQUENCE, "dense"),
    "channels first": (
        lambda rngs: Applies(channels_first, kernel=nnx.Param(jnp.zeros((2, 4, 3, 3))), bias=nnx.Param(jnp.zeros(2))),
        IMAGE,
        "conv2d",
    ),
    "flipped transposed conv": (
        lambda rngs: nnx.ConvTranspose(4, 2, (3,), 2, transpose_kernel=True, rngs=rngs),
        SEQUENCE,
        "conv_transpose2d",
    ),
    "padded averages": (
        plain(lambda x: [nnx.avg_pool(x, (3, 3), (2, 2), "SAME", count_include_pad=flag) for flag in (True, False)]),
        IMAGE,
        "avg_pool2d avg_pool2d",
    ),
    "bilinear": (plain(lambda x: jax.image.resize(x, (len(x), 8, 12, 3), "bilinear")), IMAGE, "resize_bilinear"),
    "repeat": (plain(lambda x: x.repeat(2, 1).repeat(2, 2)), IMAGE, "resize_nearest"),
    "slices": (plain(lambda x: x[:, -1, ::2] - x[:, 0, ::-2]), SEQUENCE, "strided_slice " * 3 + "subtract"),
    "reordering": (
        plain(lambda x: (x.reshape(x.shape, order="F"), jax.lax.broadcast_in_dim(x, (len(x), 4, 4, 3), (0, 2, 1, 3)))),
        IMAGE,
        "",
    ),
    "glu": (plain(nnx.glu), SEQUENCE, "strided_slice strided_slice sigmoid multiply"),
    "pad with ones": (
        plain(lambda x: jnp.pad(x, [(0, 0), (1, 2), (0, 0)], constant_values=1)),
        SEQUENCE,
        "concatenate",
    ),
    "stack and maximum": (plain(lambda x: jnp.stack([x, 1 - x], 1).max(1)), SEQUENCE, "conv2d concatenate reduce_max"),
    "class token": (with_class_token, SEQUENCE, "concatenate add"),
    "first state of a GRU": (
        lambda rngs: Applies(
            lambda self, x: self.cell(jnp.zeros((len(x), 2)), x[:, 0])[0], cell=nnx.GRUCell(4, 2, rngs=rngs)
        ),
        SEQUENCE,
        None,
    ),
    "scan over layers": (stacked, SEQUENCE, "dense dense"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_operators_found_mean_what_the_model_computes(name):
    make, shape, expected = CASES[name]
    x = 3 * np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32)
    model = nn.quantize_model(zoo.build(make, x), [x, x[:1]], check_accuracy=False)  # compares them itself
    names = [node.op.name for node in model._converter.first_program.structure.nodes]
    plumbing = ("input", "quantize", "requantize", "dequantize", "reshape", "transpose", "measure")
    assert expected is None or [name for name in names if name not in plumbing] == expected.split()


@slow
@pytest.mark.parametrize("bits", [8, 16])
def test_signs_tiles_and_unit_vectors_ship(bits, tmp_path):
    def call(self, x):
        y = jnp.tile(self.prelu(self.a(x)), (1, 2))
        return y / jnp.linalg.norm(y, axis=-1, keepdims=True), abs(y), -y

    float_model = with_layers(call, a=(4, 16), prelu=lambda _: nnx.PReLU())
    assert_near(float_model, normal(64, 4), rules=[nn.Rule("*", activation_bits=bits)], path=tmp_path)


def test_several_inputs_and_outputs_ship(tmp_path):
    def call(self, pixels, features, mask):
        x = self.norm(nnx.leaky_relu(pixels[:, 1:] / 255 - 0.5))
        joined = jnp.concatenate([nnx.sigmoid(x), jnp.minimum(x, features)], -1)
        return {"joined": joined * mask[..., None], "largest": features.max(1)}

    rng = np.random.default_rng(0)
    inputs = (
        rng.integers(0, 256, (16, 7, 4), np.uint8),
        *zoo.floats(6, 4)(rng, 16),
        zoo.padding_mask(rng, 16) > 0,
    )
    float_model = zoo.build(lambda rngs: Applies(call, norm=nnx.BatchNorm(4, rngs=rngs)))
    model = nn.quantize_model(float_model, [inputs])
    results = model(*inputs)
    for key, expected in zoo.float_results(float_model, *inputs).items():
        assert zoo.signal_to_noise(results[key], expected) > 30
    zoo.assert_ships(model, inputs, results, tmp_path / "model.tflite")


def test_a_stored_mask_joins_an_input_mask_and_follows_the_state(tmp_path):
    def call(self, x, mask):
        selected = jnp.where(mask[:, None] & (self.allowed[:3] != 0), x, -jnp.inf)
        return nnx.softmax(selected), nnx.softmax(x + jnp.where(self.allowed[:3], 0, -jnp.inf))

    inputs = *zoo.floats(3, 6)(rng := np.random.default_rng(0), 4), zoo.padding_mask(rng, 4) > 0
    float_model = Applies(call, allowed=nnx.Variable(jnp.tri(6, dtype=bool)))
    model = nn.quantize_model(float_model, [inputs])
    float_model.allowed[...] = model.weights["allowed"][...] = jnp.tri(6, k=1, dtype=bool)
    results = model(*inputs)
    for actual, expected in zip(results, zoo.float_results(float_model, *inputs)):
        assert zoo.signal_to_noise(actual, expected) > 30
    zoo.assert_ships(model, inputs, results, tmp_path / "model.tflite")


@pytest.mark.parametrize("dtype", [np.int32, np.uint8])
def test_a_graph_takes_an_integer_mask_under_jit(dtype):
    x, mask = *zoo.floats(6)(rng := np.random.default_rng(0), 4), zoo.padding_mask(rng, 4).astype(dtype)
    model = nn.quantize_model(Applies(lambda _, x, mask: nnx.softmax(jnp.where(mask == 1, x, -1e9))), [(x, mask)])
    graph = jq.capture(model, x, mask)
    for y in graph(x, mask), jax.jit(lambda *inputs: graph(*inputs))(x, mask):
        np.testing.assert_array_equal(jq.dequantize(y), model(x, mask))


class Sorts(nnx.Module):
    def __call__(self, x):
        return jnp.sort(x)  # cannot be converted


class LinenSorts(linen.Module):
    @linen.compact
    def __call__(self, x):
        return jnp.sort(x)  # cannot be converted


class LinenOuter(linen.Module):
    @linen.compact
    def __call__(self, x):
        return LinenSorts(name="odd")(x)


@pytest.mark.parametrize(
    ("make", "layer"),
    [(lambda rngs: Applies(lambda self, x: self.odd(x), odd=Sorts()), Sorts), (LinenOuter, LinenSorts)],
)
def test_an_error_names_the_layer_and_the_line_and_its_remedy_works(make, layer):
    x = np.float32([[3, -1, 2]])
    lines, first = inspect.getsourcelines(layer)
    with pytest.raises(ValueError, match=rf"layer 'odd' \(.*test_patterns.py:{first + len(lines) - 1}\).*`sort`"):
        nn.quantize_model(model := zoo.build(make, x), [x])
    converted = nn.quantize_model(model, [x], rules=[nn.Rule("odd", keep_float=True)])
    np.testing.assert_array_equal(converted(x), [[-1, 2, 3]])


ONES = np.ones((2, 4), np.float32)


@pytest.mark.parametrize(
    ("function", "batches", "options", "message"),
    [
        (nnx.relu, [], {}, "no examples"),
        (nnx.relu, [ONES, ONES * np.nan], {}, "calibration batch 1.*NaN"),
        (nnx.relu, [ONES], {"calibration": "entropy"}, "calibration='entropy'"),
        (nnx.relu, [ONES], {"rules": [nn.Rule("rleu", weight_bits=4)]}, "'rleu' selects no layer.*relu"),
        (lambda x: x if len(x) == 2 else -x, [ONES, ONES[:1]], {}, "other operators"),
        (lambda x, m: jnp.where(m > 0, x, 0), [(ONES, ONES * 0.5)], {}, "'input_1'.*uses it as a mask"),
        (lambda x, bias: nnx.softmax(x + bias), [(ONES, ONES * -1e9)], {}, "additive mask"),
        (lambda x, bias: nnx.softmax(x + bias), [(ONES, ONES * -1e4)], {}, "additive mask"),
        (lambda x, m: (x + (1 - m) * -1e4).max(1), [(ONES, np.eye(2, 4))], {}, "additive mask"),
        (lambda x: x + jax.random.normal(jax.random.key(0), x.shape), [ONES], {}, "cannot convert"),
    ],
)
def test_bad_input_is_explained(function, batches, options, message):
    with pytest.raises(ValueError, match=message):
        nn.quantize_model(plain(function)(None), batches, **options)


def test_labels_in_a_batch_are_explained():
    with pytest.raises(TypeError, match=r"float32\[2, 4\], int32\[2\].*without labels"):
        nn.quantize_model(plain(lambda x: x)(None), [(ONES, np.int32([0, 1]))])


def test_pixels_keep_the_type_that_they_had_in_calibration():
    model = nn.quantize_model(plain(lambda x: x / 255)(None), [pixels := np.uint8([[0, 255]])])
    with pytest.raises(TypeError, match="'input' is int32, but was uint8"):
        model(pixels.astype(np.int32))


def test_a_float_layer_that_works_across_examples_is_no_batch():
    def graph_of(axis):
        float_model = Applies(lambda self, x: self.total(x), total=plain(lambda x: jax.lax.cumsum(x, axis))(None))
        return jq.capture(nn.quantize_model(float_model, [ONES], rules=[nn.Rule("total", keep_float=True)]), ONES)

    np.testing.assert_array_equal(graph_of(1)(np.ones((3, 4))), [[1, 2, 3, 4]] * 3)
    with pytest.raises(ValueError, match="does not keep the examples apart"):
        graph_of(0)(np.ones((3, 4)))


def test_an_unbound_linen_module_is_explained():
    with pytest.raises(TypeError, match=r"module\.bind\(variables\)"):
        nn.quantize_model(linen.Dense(2), [ONES])
