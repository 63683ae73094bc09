"""The Pallas matmul: interpreted against the XLA path and NumPy, and lowered for each accelerator."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given

import jqops as jq
from jqops import testing
from tests.pallas_support import (
    HAS_GPU_INTERPRETER,
    KERNEL_CALLS,
    abstract,
    assert_kernels_equal_xla,
    assert_lowers,
    few_examples,
    lowered,
    raises_when_lowered,
    with_codes,
)
from tests.support import random_kernel, random_qarray, random_qparams, random_scale, seeds

pytestmark = pytest.mark.usefixtures("quick_compiles")

SMALL_TILES = jq.Tiles(m=64, n=128, k=128)
TARGETS = [
    *map(jq.get_target, ("tflite_micro", "litert", "hexagon")),
    jq.get_target("hexagon", rounding="TONEAREST"),
    jq.get_target("ethos_u", rounding="TRUNCATE"),
]
IN, OUT = jq.QParams(0.02, 5), jq.QParams(0.3, -7)


def any_8_bit(rng, shape):
    return random_qarray(rng, shape, random_qparams(rng, rng.choice([np.int8, np.uint8])))


def ragged_sizes(rng):
    """M, N and K: beside a tile's edge, or anywhere."""
    return (int(rng.choice([1, 63, 65, 127, 129, rng.integers(1, 300), rng.integers(1, 300)])) for _ in "mnk")


def fitting_out(rng, a, b, depth, dtype=np.int8):
    """Parameters at which most sums of random products fit, and some saturate."""
    around = float(a.qparams.scale * np.mean(b.qparams.scale)) * 100 * np.sqrt(depth)
    return random_qparams(rng, dtype, around, 2.0)


def centered(x):
    return np.asarray(x.codes, np.int64) - x.qparams.zero_point


@few_examples
@given(seeds)
def test_dense_equals_xla(seed):
    rng = np.random.default_rng(seed)
    m, n, k = ragged_sizes(rng)
    x, kernel = any_8_bit(rng, (m, k)), random_kernel(rng, (k, n), per_channel=rng.random() < 0.7)
    bias = rng.integers(-20_000, 20_000, n, np.int32)
    out = fitting_out(rng, x, kernel, k, rng.choice([np.int8, np.uint8, np.int16]))
    activation = rng.choice([None, "relu", "relu6", "relu_n1_to_1"])

    def dense(implementation, codes):
        options = {"out": out, "activation": activation, "implementation": implementation}
        return jq.dense(with_codes(codes, x), kernel, bias, **options).codes

    assert_kernels_equal_xla(dense, [x.codes], rng.choice([SMALL_TILES, "pallas"]))


@few_examples
@given(seeds)
def test_batch_matmul_equals_xla(seed):
    rng = np.random.default_rng(seed)
    (m, n, k), (flip_a, flip_b) = ragged_sizes(rng), rng.random(2) < 0.5
    batch_a, batch_b = [((2,), (2,)), ((2, 1), (2,)), ((), (2,)), ((3,), ())][rng.integers(4)]
    a = any_8_bit(rng, (*batch_a, k, m) if flip_a else (*batch_a, m, k))
    b = any_8_bit(rng, (*batch_b, n, k) if flip_b else (*batch_b, k, n))
    options = {"out": fitting_out(rng, a, b, k * k), "transpose_a": flip_a, "transpose_b": flip_b}

    def product(implementation, left, right):
        operands = with_codes(left, a), with_codes(right, b)
        return jq.batch_matmul(*operands, implementation=implementation, **options).codes

    assert_kernels_equal_xla(product, [a.codes, b.codes], rng.choice([SMALL_TILES, "pallas"]))


def test_broadcast_transposed_sums_equal_numpy():
    rng = np.random.default_rng(0)
    a = random_qarray(rng, (2, 1, 130, 9), jq.QParams(1.0, 3, np.uint8))
    b = random_qarray(rng, (3, 7, 130), jq.QParams(1.0, -128))

    def product(implementation, a, b):
        options = {"transpose_a": True, "transpose_b": True, "implementation": implementation}
        return jq.batch_matmul(a, b, out="accumulator", **options).codes

    sums = assert_kernels_equal_xla(product, [a, b], SMALL_TILES)
    np.testing.assert_array_equal(sums, centered(a).swapaxes(-1, -2) @ centered(b).swapaxes(-1, -2))


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: f"{target.name}-{target.rounding}")
def test_every_rounding_on_ties_and_limits(target):
    # Each bias is an accumulator to round, and the ratios run from far below one to above it.
    rng = np.random.default_rng(1)
    powers = 2 ** np.arange(31)
    bias = np.concatenate([powers, -powers, 3 * powers[:30], -3 * powers[:30], [2**31 - 1, -(2**31)]])
    scales = np.float32(rng.choice([0.25, 0.5, 0.3, 100.0], len(bias)) / np.abs(bias) * 2)
    x = jq.QArray(np.arange(-128, 128, 8)[:, None], jq.QParams(1.0))
    kernel = jq.QArray(rng.choice([-128, -1, 0, 1, 127], (1, len(bias))), jq.QParams(scales, axis=1))

    def dense(implementation, codes):
        options = {"out": jq.QParams(1.0, 1), "target": target, "implementation": implementation}
        return jq.dense(with_codes(codes, x), kernel, bias.astype(np.int32), **options).codes

    assert len(np.unique(assert_kernels_equal_xla(dense, [x.codes]))) > 50
    assert_lowers(functools.partial(dense, "pallas"), x.codes)


@pytest.mark.parametrize("tiles", [jq.Tiles(m=128, n=128, k=128), jq.Tiles(m=128, n=256, k=128)], ids=str)
def test_extreme_codes_through_a_full_pipeline(tiles):
    # More steps than stages, with one warpgroup and with two; the sums pass 2^24.
    rng = np.random.default_rng(2)
    x = jq.QArray(np.where(rng.random((130, 700)) < 0.9, 255, 0), jq.QParams(1.0, 0, np.uint8))
    zero_points = rng.choice([-128, 0, 127], 260)
    kernel = jq.QArray(np.where(rng.random((700, 260)) < 0.9, -128, 127), jq.QParams(1.0, zero_points, axis=1))

    def dense(implementation, codes):
        return jq.dense(with_codes(codes, x), kernel, out="accumulator", implementation=implementation).codes

    sums = assert_kernels_equal_xla(dense, [x.codes], tiles)
    np.testing.assert_array_equal(sums, centered(x).astype(float) @ centered(kernel).astype(float))
    assert np.abs(sums).max() > 2**24


def test_strided_padded_pointwise_convolution():
    rng = np.random.default_rng(3)
    x, kernel = random_qarray(rng, (2, 7, 5, 19), IN), random_kernel(rng, (1, 1, 19, 6))

    def convolve(implementation, codes):
        options = {"strides": (2, 1), "padding": ((1, 0), (0, 2)), "implementation": implementation}
        return jq.conv2d(with_codes(codes, x), kernel, np.linspace(-9, 9, 6), out=OUT, **options).codes

    assert assert_kernels_equal_xla(convolve, [x.codes]).shape == (2, 4, 7, 6)
    assert_lowers(functools.partial(convolve, "pallas"), x.codes)


def test_training_with_traced_parameters_equals_xla():
    rng = np.random.default_rng(4)
    x, weights, bias = (rng.normal(size=shape).astype(np.float32) for shape in [(33, 20), (20, 9), (9,)])
    scales = random_scale(rng, 0.03, 1.5), random_scale(rng, 0.02, 1.5, 9), np.float32(0.03)

    def forward(implementation, x, weights, bias, scales, zero_point):
        x = jq.quantize(x, jq.QParams(scales[0], zero_point))
        kernel = jq.quantize(weights, jq.QParams(scales[1], axis=1))
        options = {"activation": "relu6", "implementation": implementation}
        return jq.dequantize(jq.dense(x, kernel, bias, out=jq.QParams(scales[2], -3 * zero_point), **options))

    def step(implementation, *arguments):
        y, pull_back = jax.vjp(lambda *a: forward(implementation, *a, *arguments[3:]), *arguments[:3])
        return y, pull_back(jnp.ones_like(y))

    arguments = x, weights, bias, scales, np.int32(9)
    _, (_, _, passed) = assert_kernels_equal_xla(step, arguments)
    assert 0 < passed.min() <= passed.max() < len(x)
    assert_lowers(lambda *a: jax.vjp(lambda x: forward("pallas", x, *a[1:]), a[0]), *arguments)


def test_litert_lowers_with_traced_scales():
    def dense(x, kernel, out):
        return jq.dense(x, kernel, out=out, target="litert", implementation="pallas").codes

    rng = np.random.default_rng(8)
    assert_lowers(dense, random_qarray(rng, (3, 4), IN), random_kernel(rng, (4, 2)), OUT)


def test_check_grad():
    rng = np.random.default_rng(5)
    x, kernel = random_qarray(rng, (3, 4), IN), random_kernel(rng, (4, 2))

    def dense(x, weights):
        operands = jq.quantize(x, IN), jq.quantize(weights, kernel.qparams)
        return jq.dense(*operands, out=OUT, implementation="pallas")

    reals = [np.float32(centered(a) * a.qparams.scale) for a in (x, kernel)]
    testing.check_grad(dense, *reals, reference=jnp.matmul)


def test_vmap_x64_and_strict_promotion():
    rng = np.random.default_rng(6)
    x, kernel = random_qarray(rng, (2, 5), IN), random_qarray(rng, (5, 3), jq.QParams(0.02, 1))

    def mapped(implementation, codes, zero_points):
        def dense(codes, zero_point):
            out = jq.QParams(0.1, zero_point)
            return jq.dense(with_codes(codes, x), kernel, out=out, implementation=implementation).codes

        return jax.vmap(dense)(codes, zero_points)

    arguments = x.codes, np.int32([3, -50])
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert assert_kernels_equal_xla(mapped, arguments).shape == (2, 3)
        assert_lowers(functools.partial(mapped, "pallas"), *arguments)


@pytest.mark.parametrize("shapes", [((0, 4), (4, 3)), ((2, 0), (0, 3)), ((2, 4), (4, 0))], ids=str)
def test_empty_axes(shapes):
    x, kernel = (jq.QArray(np.ones(shape, np.int8), IN) for shape in shapes)

    def dense(implementation, codes):
        return jq.dense(with_codes(codes, x), kernel, out=OUT, implementation=implementation).codes

    assert_kernels_equal_xla(dense, [x.codes])


def product(a, b, *, out=OUT, implementation="pallas"):
    return jq.batch_matmul(jq.QArray(a, IN), jq.QArray(b, IN), out=out, implementation=implementation).codes


@pytest.mark.parametrize(
    ("a", "b", "out"),
    [
        ((128, 768), (768, 3072), OUT),
        ((2048, 2048), (2048, 2048), jq.QParams(1.0, 3, np.uint8)),
        ((8192, 8192), (8192, 8192), OUT),
        ((1, 1), (1, 1), jq.QParams(1.0, dtype=np.int16)),
        ((3, 1, 197, 1001), (2, 1001, 12), "accumulator"),
    ],
    ids=str,
)
def test_lowers_for_tpu_and_cuda(a, b, out):
    assert_lowers(functools.partial(product, out=out), abstract(a), abstract(b))


def test_export_for_each_back_end():
    codes = np.arange(6, dtype=np.int8).reshape(2, 3) * 20
    export = functools.partial(jax.export.export, jax.jit(product))
    for platform, call in KERNEL_CALLS.items():
        assert call in export(platforms=[platform])(codes, codes.T).mlir_module()
    # jax 0.10 cannot put Pallas kernels for several platforms in one export.
    exported = export(platforms=["cpu", *KERNEL_CALLS] if HAS_GPU_INTERPRETER else ["cpu"])(codes, codes.T)
    expected = jax.jit(functools.partial(product, implementation="xla"))(codes, codes.T)
    np.testing.assert_array_equal(exported.call(codes, codes.T), expected)
    with pytest.raises(ValueError, match=r"batch_matmul: .* symbolic size"):
        export()(abstract(jax.export.symbolic_shape("rows, 3")), codes.T)


@pytest.mark.parametrize(
    ("tiles", "match"),
    [(jq.Tiles(m=512, n=512), "do not fit a GPU"), (jq.Tiles(k=2048), "do not fit"), (jq.Tiles(m=192), "m=192")],
)
def test_tiles_that_only_a_tpu_can_hold(tiles, match):
    function, arguments = functools.partial(product, implementation=tiles), [abstract((512, 512))] * 2
    assert "tpu_custom_call" in lowered(function, arguments, "tpu")
    raises_when_lowered(function, arguments, "cuda", f"batch_matmul: .*{match}")


def pretend_gpu(monkeypatch, kind, capability):
    device = types.SimpleNamespace(device_kind=kind, compute_capability=capability)
    monkeypatch.setattr(jax, "devices", lambda: [device])


def test_blackwell(monkeypatch):
    pretend_gpu(monkeypatch, "NVIDIA B200", "10.0")
    rng = np.random.default_rng(7)
    a, b = any_8_bit(rng, (130, 600)), any_8_bit(rng, (600, 70))
    out = fitting_out(rng, a, b, 600**2)

    def multiply(implementation, left, right):
        operands = with_codes(left, a), with_codes(right, b)
        return jq.batch_matmul(*operands, out=out, implementation=implementation).codes

    assert len(np.unique(assert_kernels_equal_xla(multiply, [a.codes, b.codes]))) > 10
    assert_lowers(functools.partial(multiply, "pallas"), a.codes, b.codes)
    wide = functools.partial(product, out="accumulator", implementation=jq.Tiles(n=256))
    assert_lowers(wide, *[abstract((2048, 2048))] * 2)
    short = functools.partial(multiply, SMALL_TILES)
    raises_when_lowered(short, [a.codes, b.codes], "cuda", "m=64, but on Blackwell")


def test_an_older_gpu_is_refused(monkeypatch):
    pretend_gpu(monkeypatch, "NVIDIA A100", "8.0")
    raises_when_lowered(lambda a: product(a, a), [abstract((8, 8))], "cuda", "batch_matmul: .* has NVIDIA A100")


def test_what_the_kernel_cannot_run_is_an_error():
    def ones(*shape, dtype=np.int8):
        return jq.QArray(np.ones(shape, dtype), jq.QParams(1.0, dtype=dtype))

    image, options = ones(1, 4, 4, 2), {"out": OUT, "implementation": "pallas"}
    for match, call in {
        "dense: .* got int16": lambda: jq.dense(ones(1, 2, dtype=np.int16), ones(2, 2), **options),
        r"conv2d: .* \(3, 3\) window": lambda: jq.conv2d(image, ones(3, 3, 2, 2), **options),
        "conv2d: .* groups=2": lambda: jq.conv2d(image, ones(1, 1, 1, 2), groups=2, **options),
        "conv_transpose2d: .* only": lambda: jq.conv_transpose2d(image, ones(1, 1, 2, 2), **options),
        "Tiles: got m=12": lambda: jq.Tiles(m=12),
        "Tiles: got k=0": lambda: jq.Tiles(k=0),
    }.items():
        with pytest.raises(ValueError, match=match):
            call()
