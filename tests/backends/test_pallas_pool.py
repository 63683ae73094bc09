"""The Pallas pool: interpreted against the XLA path, NumPy and TVM, and lowered for each accelerator."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given

import jqops as jq
from jqops import layouts, testing
from tests.pallas_support import abstract, assert_kernels_equal_xla, assert_lowers, few_examples, with_codes
from tests.support import data_folder, random_qparams, seeds

pytestmark = pytest.mark.usefixtures("quick_compiles")

CHUNKS = "ncw-32c64w-2d"
TILES = ["pallas", jq.Tiles(m=64, k=128)]
IN, OUT = jq.QParams(0.02, 120, np.uint8), jq.QParams(0.01, -7)


def ragged_shape(rng):
    channels, width = rng.integers(1, 70), rng.choice([1, 63, 64, 65, *rng.integers(1, 1200, 4)])
    return int(rng.integers(1, 3)), int(channels), int(width)


def uneven_rows(rng, shape, qparams):
    """Codes whose rows differ in mean; the first is all lowest, and the last all highest."""
    codes = sum(rng.integers(qparams.qmin, qparams.qmax, size) for size in (shape, (*shape[:2], 1))) // 2
    codes[0, 0], codes[-1, -1] = qparams.qmin, qparams.qmax
    return jq.QArray(codes, qparams)


def chunks_with_noise(rng, codes):
    """Physical data whose padding holds random codes."""
    batch, channels, width = codes.shape
    limits, whole = np.iinfo(codes.dtype), (batch, channels + -channels % 32, width + -width % 64)
    padded = rng.integers(limits.min, limits.max, whole, codes.dtype)
    padded[:, :channels, :width] = codes
    return padded.reshape(batch, -1, 32, whole[2] // 64, 64).swapaxes(2, 3)


def average(implementation, data, *, shape, qparams=IN, out=OUT, target="hexagon"):
    packed = layouts.from_data(data, CHUNKS, shape, qparams)
    return jq.adaptive_avg_pool1d(packed, 1, out=out, target=target, implementation=implementation).codes


def maximum(implementation, codes):
    x = jq.QArray(codes[:, :, None], jq.QParams(1.0, dtype=codes.dtype))
    return jq.global_max_pool2d(x, channels_first=True, keepdims=False, implementation=implementation).codes


@few_examples
@given(seeds)
def test_average_of_partial_chunks_equals_xla(seed):
    rng = np.random.default_rng(seed)
    dtype = rng.choice([np.int8, np.uint8, np.int16])
    x, out = uneven_rows(rng, ragged_shape(rng), random_qparams(rng, dtype)), random_qparams(rng, dtype)
    target = str(rng.choice(["hexagon", "tflite_micro"]))
    pool = functools.partial(average, shape=x.shape, qparams=x.qparams, out=out, target=target)
    assert_kernels_equal_xla(pool, [chunks_with_noise(rng, np.asarray(x.codes))], rng.choice(TILES))


@few_examples
@given(seeds)
def test_row_maximum_equals_xla_and_numpy(seed):
    rng = np.random.default_rng(seed)
    limits, shape = np.iinfo(rng.choice([np.int8, np.uint8, np.int16])), ragged_shape(rng)
    # Each row has its own ceiling, many of them below the zeros that pad it.
    ceilings = rng.integers(limits.min, limits.max, (*shape[:2], 1), endpoint=True)
    codes = rng.integers(limits.min, ceilings, shape, endpoint=True).astype(limits.dtype)
    np.testing.assert_array_equal(assert_kernels_equal_xla(maximum, [codes], rng.choice(TILES)), codes.max(2))


def test_equals_tvm():
    folder = data_folder("hexagon")
    arrays = np.load(folder / "adaptive_avg_pool1d.npz")
    for case in json.loads((folder / "adaptive_avg_pool1d.json").read_text())[::5]:
        codes, expected = arrays[case["input"]], arrays[case["output"]]
        qparams, out = (
            jq.QParams(case[f"{side}_scale"], case[f"{side}_zero_point"], codes.dtype) for side in ("input", "output")
        )
        pool = functools.partial(average, shape=codes.shape, qparams=qparams, out=out)
        result = assert_kernels_equal_xla(pool, [chunks_with_noise(np.random.default_rng(0), codes)])
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(("target", "out_scale"), [("hexagon", 0.011), ("acl", 0.02)])
def test_training_with_traced_parameters_equals_xla(target, out_scale):
    rng = np.random.default_rng(0)
    x = np.float32(rng.uniform(-2, 2, (1, 40, 1)) + rng.uniform(-0.5, 0.5, (1, 40, 70)))

    def forward(implementation, x, scales, zero_point):
        codes = layouts.pack(jq.quantize(x, jq.QParams(scales[0], zero_point, np.uint8)), CHUNKS)
        options = {"target": target, "implementation": implementation}
        y = jq.adaptive_avg_pool1d(codes, 1, out=jq.QParams(scales[1], zero_point, np.uint8), **options)
        return jq.dequantize(y)

    def step(implementation, x, scales, zero_point):
        y, pull_back = jax.vjp(lambda x: forward(implementation, x, scales, zero_point), x)
        return y, pull_back(jnp.ones_like(y))

    arguments = x, np.float32([0.02, out_scale]), np.int32(128)
    _, (gradient,) = assert_kernels_equal_xla(step, arguments)
    assert gradient.any() and gradient.all() == (target == "acl")
    assert_lowers(functools.partial(step, "pallas"), *arguments)


@pytest.mark.parametrize("name", ["global_avg_pool2d", "global_max_pool2d"])
def test_check_grad(name):
    pool = getattr(jq, name)
    x = np.float32(np.random.default_rng(1).permutation(12).reshape(1, 2, 3, 2) * 5 * IN.scale)
    testing.check_grad(lambda x: pool(jq.quantize(x, IN), implementation="pallas"), x, reference=pool)


def test_vmap_x64_and_strict_promotion():
    x = uneven_rows(np.random.default_rng(2), (2, 3, 700), IN)

    def mapped(implementation, codes):
        def pool(codes):
            return jq.adaptive_avg_pool1d(with_codes(codes[None], x), 1, implementation=implementation).codes

        return jax.vmap(pool)(codes)

    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert assert_kernels_equal_xla(mapped, [x.codes]).shape == (2, 1, 3, 1)
        assert_lowers(functools.partial(mapped, "pallas"), x.codes)


@pytest.mark.parametrize(
    ("shape", "dtype", "tiles"),
    [
        ((64, 1024, 4096), np.uint8, "pallas"),
        ((1, 1, 1), np.int8, "pallas"),
        ((3, 70, 1001), np.int8, jq.Tiles(m=128, k=384)),
        ((3, 70, 1001), np.int16, "pallas"),
    ],
    ids=str,
)
def test_lowers_for_tpu_and_cuda(shape, dtype, tiles):
    chunks = abstract((shape[0], -(-shape[1] // 32), -(-shape[2] // 64), 32, 64), dtype)
    qparams = jq.QParams(0.02, dtype=dtype)
    assert_lowers(functools.partial(average, tiles, shape=shape, qparams=qparams, out=qparams), chunks)
    assert_lowers(functools.partial(maximum, tiles), abstract(shape, dtype))


def test_an_empty_batch_and_a_tile_with_columns():
    assert maximum("pallas", np.zeros((0, 3, 5), np.int8)).shape == (0, 3)
    with pytest.raises(ValueError, match=r"global_max_pool2d: .* Leave out n"):
        maximum(jq.Tiles(n=128), np.zeros((1, 3, 5), np.int8))
