"""Packed data: TVM's index maps, JAX's transformations, and operators that take it."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jqops as jq
from jqops import layouts
from tests.support import data_folder, random_kernel, random_qarray

pytestmark = pytest.mark.usefixtures("quick_compiles")

X, OUT = jq.QParams(0.03, -7), jq.QParams(0.021, 11)


def reals(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def with_garbage(x, layout, garbage):
    """`x` packed as a device might leave it."""
    p = layouts.pack(x, layout)
    inside = layouts.pack(np.ones(x.shape, np.int8), layout).data == 1
    return layouts.from_data(jnp.where(inside, p.data, garbage), layout, x.shape, p.qparams)


def test_the_hexagon_layouts_are_tvms():
    folder = data_folder("hexagon")
    cases, arrays = json.loads((folder / "layouts.json").read_text()), np.load(folder / "layouts.npz")
    logical = [np.arange(np.prod(c["logical_shape"]), dtype=np.int32).reshape(c["logical_shape"]) for c in cases]
    packed = jax.jit(lambda xs: [layouts.pack(x, c["layout"]) for x, c in zip(xs, cases)])(logical)
    restored = jax.jit(lambda ps: [*map(layouts.unpack, ps)])(packed)
    assert len(cases) == 23
    for case, x, p, back in zip(cases, logical, packed, restored):
        np.testing.assert_array_equal(p.data, arrays[case["layout"]], case["layout"], strict=True)
        assert (list(p.axis_separators), p.shape) == (case["axis_separators"], x.shape)
        np.testing.assert_array_equal(back, x, strict=True)


@pytest.mark.parametrize(
    ("layout", "place"),
    [
        ("nhwc8h8w32c", lambda n, h, w, c: (n, h // 8, w // 8, c // 32, h % 8, w % 8, c % 32)),
        ("NCHW4c", lambda n, c, h, w: (n, c // 4, h, w, c % 4)),
        ("NHWC", lambda *index: index),
        ("NHCWB16", lambda n, h, w, c: (n, h, c // 16, w, c % 16)),
        (layouts.Layout("abcd", "d%6/2 c a b d/6 | d%2"), lambda a, b, c, d: (d % 6 // 2, c, a, b, d // 6, d % 2)),
    ],
)
def test_partial_blocks_are_padded_with_zeros(layout, place):
    x = reals((2, 9, 11, 35))
    p, back = jax.jit(lambda x: (p := layouts.pack(x, layout), layouts.unpack(p)))(x)
    expected = np.zeros(p.data.shape, np.float32)
    expected[place(*np.indices(x.shape))] = x
    np.testing.assert_array_equal(p.data, expected)
    np.testing.assert_array_equal(back, x, strict=True)


def test_brick_strides_address_the_flat_buffer():
    x = reals((1, 3, 5, 20))
    p = layouts.pack(x, "NHCWB16")
    _, y, brick, column, lane = p.strides
    assert (y, brick, column, lane) == (16 * 5 * 2, 16 * 5, 16, 1)
    assert np.ravel(p.data)[2 * y + brick + 4 * column + 3] == x[0, 2, 4, 19]


def test_per_channel_parameters_keep_their_logical_axis():
    kernel = random_kernel(np.random.default_rng(0), (3, 3, 5, 7))

    @jax.jit
    def both(kernel):
        p = layouts.pack(kernel, "ohwi32o-1d")
        return [(jq.dequantize(k), jq.requantize(k, X).codes) for k in (kernel, p)]

    np.testing.assert_equal(*jax.device_get(both(kernel)))


def test_vmap_over_stacks_and_over_the_batch():
    stack = random_qarray(np.random.default_rng(0), (3, 2, 5, 70), X)

    def pool(x):
        return jq.adaptive_avg_pool1d(jq.add(x, x, out=OUT), 1).codes

    @jax.jit
    def run(codes):
        packed = jax.vmap(lambda codes: layouts.pack(jq.QArray(codes, X), "ncw-32c64w-2d"))(codes)
        assert (packed.shape, packed.axis_separators) == (stack.shape, (4,))
        first = layouts.pack(jq.QArray(codes[0], X), "ncw-32c64w-2d")
        return (
            (packed.codes, codes),
            (jax.vmap(pool)(packed), jax.vmap(lambda codes: pool(jq.QArray(codes, X)))(codes)),
            (jax.vmap(lambda p: p.codes, (first.vmap_axes(),))(first), codes[0]),
        )

    for actual, expected in run(stack.codes):
        np.testing.assert_array_equal(actual, expected, strict=True)


def bias_and_relu(x, bias, out, target):
    return jq.add(x, jq.reshape(bias, (-1, 1, 1)), out=out, activation="relu", target=target)


# name: (layout, shape, the second operand's shape, function)
DIRECT = {
    "adaptive": (
        "ncw-32c64w-2d",
        (2, 37, 70),
        (),
        lambda x, _, out, target: jq.adaptive_avg_pool1d(x, 1, out=out, target=target),
    ),
    "global": (
        "nchw-32c8h4w-2d",
        (2, 33, 9, 5),
        (),
        lambda x, _, out, target: jq.global_avg_pool2d(x, out=out, channels_first=True, keepdims=False),
    ),
    "max_pool": (
        "nhwc8h8w32c",
        (2, 19, 13, 35),
        (),
        lambda x, _, out, target: jq.max_pool2d(x, (3, 4), strides=(2, 1), dilation=(1, 2), padding="SAME"),
    ),
    "multiply": (
        "nhwc-8h2w32c2w-2d",
        (2, 9, 5, 35),
        (5, 1),
        lambda x, y, out, target: jq.multiply(jq.subtract(y, x, out=out), x, out=out, target=target),
    ),
    "bias": ("NCHW8c", (2, 11, 4, 5), (11,), bias_and_relu),
}


@pytest.mark.parametrize("quantized", [True, False], ids=["codes", "floats"])
@pytest.mark.parametrize("name", ["adaptive", "max_pool", "multiply", "bias"])
def test_results_and_gradients_equal_the_logical_ones(name, quantized):
    layout, shape, other, function = DIRECT[name]

    def loss(x, y, scale, pack):
        x, y = pack(x), y
        if quantized:
            x, y = jq.quantize(x, X), jq.quantize(y, X)
        result = jq.dequantize(function(x, y, OUT.replace(scale=scale) if quantized else None, "hexagon"))
        return (result * reals(result.shape, 2)).sum(), result

    @jax.jit
    def both(*arguments):
        packs = (lambda x: x, lambda x: with_garbage(x, layout, np.nan))
        return [jax.grad(loss, (0, 1, 2), has_aux=True)(*arguments, pack) for pack in packs]

    (expected_gradients, expected), (gradients, actual) = both(reals(shape), reals(other, 1), OUT.scale)
    assert np.any(expected_gradients[0])
    # Only sums of floats, which come in another order, may differ.
    np.testing.assert_allclose(actual, expected, rtol=0, atol=0 if quantized else 1e-6)
    for gradient, wanted in zip(gradients, expected_gradients):
        np.testing.assert_allclose(gradient, wanted, rtol=1e-4, atol=1e-6)


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


@pytest.mark.parametrize("name", DIRECT)
def test_direct_operators_neither_unpack_nor_read_the_padding(name):
    layout, shape, other, function = DIRECT[name]
    rng = np.random.default_rng(0)
    x, y = random_qarray(rng, shape, X), random_qarray(rng, other, X)

    def run(x):
        return function(x, y, OUT, "tflite_micro")

    @jax.jit
    def both(x):
        p = with_garbage(x, layout, 127)
        transposed = [e for e in equations(jax.make_jaxpr(run)(p).jaxpr) if e.primitive.name == "transpose"]
        assert all(e.invars[0].aval.size < x.size / 4 for e in transposed)
        actual, expected = run(p), run(x)
        if name in ("adaptive", "global"):
            return actual.codes, expected.codes
        return actual.data, layouts.pack(expected, layout).data

    np.testing.assert_array_equal(*both(x), strict=True)


def test_other_operators_unpack():
    rng = np.random.default_rng(0)
    x, kernel = random_qarray(rng, (1, 5, 6, 7), X), random_kernel(rng, (3, 3, 7, 4))

    def run(x, kernel):
        results = [
            jq.conv2d(x, kernel, out=OUT),
            jq.avg_pool2d(x, 2),
            jq.mean(x, 1),
            jq.concatenate([x, x], 3),
            jq.add(x, x, out=OUT, target="acl"),
        ]
        return [y.codes for y in results]

    @jax.jit
    def both(x, kernel):
        return run(x, kernel), run(layouts.pack(x, "NHCWB16"), layouts.pack(kernel, "iohw-16i32o2i-1d"))

    np.testing.assert_equal(*jax.device_get(both(x, kernel)))


def test_capture_gives_a_logical_graph():
    x, offset = reals((2, 9, 9, 5)), reals((1, 4, 4, 5), 1)

    def model(x, pack=lambda x: layouts.pack(x, "nhwc8h8w32c")):
        y = jq.max_pool2d(jq.quantize(pack(x), X), 3, strides=2)
        y = jax.jit(lambda y: jq.add(y, pack(jq.quantize(offset, X)), out=OUT))(y)
        return y, jq.global_avg_pool2d(y), jq.mean(y, 3)

    graph = jq.capture(model, layouts.pack(x[:1], "NHCWB16"))
    assert [node.op.name for node in graph.nodes] == ["max_pool2d", "add", "global_avg_pool2d", "mean"]
    expected = jax.jit(lambda x: model(x, lambda x: x))(x)
    for actual, wanted in zip(graph(layouts.pack(x, "NHCWB16")), expected):
        np.testing.assert_array_equal(actual.codes, wanted.codes, strict=True)
    with pytest.raises(ValueError, match="not a jqops operator"):
        jq.capture(lambda x: jq.quantize(layouts.pack(x, "NHCWB16").data, X), x)


def test_unpack_passes_logical_arrays_through():
    q, x = jq.QArray([1], X), reals(3)
    assert layouts.unpack(q) is q
    assert layouts.unpack(x) is x


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: layouts.pack(reals((2, 3)), "NCHWc"), "Unknown layout 'NCHWc'.*NCHW8c"),
        (lambda: layouts.pack(reals((2, 3)), "NHCWB16"), r"4 axes NHWC; got shape \(2, 3\)"),
        (lambda: layouts.pack(reals((1, 2, 1, 3)), "n11c-1024c-2d"), "at most 1 along axis H"),
        (lambda: layouts.from_data(reals(512), "nc-512c-2d", (1, 9)), r"as \(1, 1, 512\)"),
        (lambda: layouts.Layout("nc", "n c/8"), "terms of 'c'"),
        (lambda: layouts.Layout("nc", "n c/8 c%4"), "terms of 'c'"),
        (lambda: layouts.Layout("nc", "c"), "terms of 'n'"),
        (lambda: layouts.Layout("nc", "n x"), "cannot read 'x'"),
        (lambda: layouts.Layout("nn", "n"), "letter of its own"),
        (lambda: jax.vmap(layouts.unpack)(layouts.pack(reals((1, 1, 1, 3)), "ohwi32o-1d")), "blocked axis"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
