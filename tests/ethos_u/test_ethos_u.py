"""The NPU's blocks, against the registers, tables and records that Vela emits, and against TFLite Micro."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from numpy.lib.stride_tricks import sliding_window_view

import jqops as jq
from jqops import ethos_u, layouts, testing, tflite
from jqops._arithmetic.double import Double
from jqops._arithmetic.fixed_point import Multiplier
from jqops.ethos_u._average import pooling_multiplier
from tests import micro, vela
from tests.support import assert_codes, random_kernel, random_qarray, random_qparams

pytestmark = pytest.mark.usefixtures("quick_compiles")

ROUNDINGS = ("TFL", "TRUNCATE", "NATURAL")
Q, OTHER, Q32 = jq.QParams(2**-5, 3), jq.QParams(2**-3, -7), jq.QParams(0.5, dtype=np.int32)
EVERY_CODE = np.arange(-128, 128, dtype=np.int8)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def npu_scaled(values, multiplier, shift, rounding, out):
    """The NPU's output stage in Python's integers, as Vela's constant folder describes it."""
    product, half = np.asarray(values).astype(object) * multiplier, (1 << shift) >> 1
    nudge = {
        "NATURAL": half,
        "TRUNCATE": (product < 0).astype(object) * ((1 << shift) - 1),
        "TFL": half + np.where(product < 0, -1, 1).astype(object) * (shift > 31) * 2**30,
    }[rounding]
    return np.clip(((product + nudge) >> shift) + int(out.zero_point), out.qmin, out.qmax).astype(out.dtype)


def program(code, operands, shape, out, options=(0, None)):
    return vela.npu_program(micro.one_operator_file(code, operands, micro.result(shape, out), options))


def pool_options(window, padding="VALID"):
    height, width = window
    sizes = {"filterHeight": height, "filterWidth": width, "strideH": 1, "strideW": 1}
    return micro.options("Pool2D", padding=micro.PADDINGS[padding], **sizes)


def vela_pool_scale(window, qparams, out):
    x = jq.QArray(np.zeros((1, *window, 1), qparams.dtype), qparams)
    return program("AVERAGE_POOL_2D", [micro.fed(x)], (1, 1, 1, 1), out, pool_options(window))[0][0]["OFM_SCALE"]


def windows(values, size):
    return sliding_window_view(values, size, (1, 2))


def test_pooling_multipliers_are_velas(rng):
    scaling = pytest.importorskip("ethosu.vela.scaling")
    shapes = [(1, 1), (1, 2), (1, 3), (2, 2), (3, 3), (7, 7), (5, 13), (16, 16), (255, 255)]
    areas = np.prod(shapes, 1).astype(np.int32)
    scales = np.float32([1, 0.5, 2, 3, 1 / 3, 7.0001, 0.9999, 1.0001, *2 ** rng.uniform(-9, 9, 40)])
    ratios = Multiplier.of(Double.of(np.float32(1)).over(scales))
    found = np.stack(jax.jit(jax.vmap(functools.partial(pooling_multiplier, areas)))(ratios), -1).tolist()
    assert found[0] == [list(scaling.quantise_pooling_scale(area)) for area in areas.tolist()]
    wrapped = 0
    for scale, row in zip(scales, found):
        for window, (multiplier, shift) in zip(shapes, row):
            expected = vela_pool_scale(window, jq.QParams(1.0), jq.QParams(scale))
            assert multiplier / 2**shift == pytest.approx(1 / float(scale) / np.prod(window), rel=1e-5)
            if expected[1] == shift + 1:  # Vela's multiplier has lost its 33rd bit
                wrapped += 1
                assert -(-(expected[0] + 2**32) // 2) == multiplier
            else:
                assert (multiplier, shift) == expected
    assert wrapped < len(scales)


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_rescaled_average(rng, rounding):
    x = random_qarray(rng, (2, 24, 24, 16), Q)
    sums = windows(x.codes - Q.zero_point, (2, 3)).sum((-2, -1))
    expected = npu_scaled(sums, *vela_pool_scale((2, 3), Q, OTHER), rounding, OTHER)
    pool = functools.partial(ethos_u.pooling, kind="AVG", window=(2, 3), strides=1, rounding=rounding)
    assert_codes(lambda x, out: pool(x, out=out), [x], OTHER, expected)


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_average_in_the_same_parameters_is_micros_or_truncates(rng, dtype):
    x = random_qarray(rng, (1, 9, 9, 8), random_qparams(rng, dtype))
    result = micro.result((1, 8, 7, 8), x.qparams)
    nearest = micro.run_operator("AVERAGE_POOL_2D", [micro.fed(x)], result, pool_options((2, 3)))

    @jax.jit
    def pools(x, out):  # that `out` equals the input's parameters is known only at run time
        return [ethos_u.pooling(x, "AVG", (2, 3), strides=1, out=out, rounding=r).codes for r in ROUNDINGS]

    truncated = np.trunc(windows(x.codes, (2, 3)).mean((-2, -1)))
    np.testing.assert_array_equal(pools(x, x.qparams), [nearest, truncated, nearest])


@pytest.mark.parametrize(
    ("kind", "upscale", "rounding"),
    [("MAX", "NONE", "NATURAL"), ("MAX", "ZEROS", "TFL"), ("AVG", "NEAREST", "TRUNCATE"), ("AVG", "ZEROS", None)],
)
def test_upscaled_and_padded_pools_between_layouts(rng, kind, upscale, rounding):
    x = random_qarray(rng, (2, 5, 6, 20), Q)
    codes = x.codes.astype(float)
    if upscale != "NONE":
        codes = codes.repeat(2, 1).repeat(2, 2)
    if upscale == "ZEROS":
        codes[:, 1::2] = codes[:, :, 1::2] = Q.zero_point
    taps = windows(np.pad(codes, [(0, 0), (1, 0), (2, 1), (0, 0)], constant_values=np.nan), (2, 3))[:, ::1, ::2]
    pooled = (np.nanmax if kind == "MAX" else np.nanmean)(taps, (-2, -1))
    pooled = np.trunc(pooled + (rounding != "TRUNCATE") * np.sign(pooled) / 2).astype(int)
    scale = program("QUANTIZE", [micro.fed(x)], x.shape, OTHER)[0][0]["OFM_SCALE"]

    options = {"strides": (1, 2), "padding": (1, 2, 0, 1), "upscale": upscale, "rounding": rounding}
    pool = jax.jit(lambda x: ethos_u.pooling(x, kind, (2, 3), out=OTHER, layout="NHCWB16", **options))
    y = pool(layouts.pack(x, "NHCWB16"))
    assert y.data.shape == (2, pooled.shape[1], 2, pooled.shape[2], 16)
    expected = npu_scaled(pooled - Q.zero_point, *scale, rounding or "TFL", OTHER)
    np.testing.assert_array_equal(layouts.unpack(y).codes, expected, strict=True)


def test_identity_equals_velas_constant_folder(rng):
    """The one place where Vela computes codes itself. It wraps code − zero_point, so that is left at 0."""
    x, copy = jq.QArray(EVERY_CODE, Q.replace(zero_point=0)), jax.jit(lambda x, out: ethos_u.identity(x, out=out).codes)
    for out in [OTHER, *(random_qparams(rng, around=0.1) for _ in range(20))]:
        assert np.asarray(copy(x, out)).tobytes() in program("QUANTIZE", [micro.constant(x)], x.shape, out)[1]


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_multiply_has_velas_multiplier(rng, rounding):
    a, b = jq.QArray(EVERY_CODE[:, None], jq.QParams(0.1, 3)), jq.QArray(EVERY_CODE[None], jq.QParams(0.3, -2))
    out = jq.QParams(0.06, 5, np.int16)  # a ratio near 1/2: every odd product is nearly a tie
    operands = [micro.fed(a), micro.fed(b)]
    scale = program("MUL", operands, (256, 256), out, micro.options("Mul"))[0][-1]["OFM_SCALE"]
    expected = npu_scaled((a.codes - np.int32(3)) * (b.codes + np.int32(2)), *scale, rounding, out)
    multiply = functools.partial(ethos_u.binary_elementwise, kind="MUL", rounding=rounding)
    assert_codes(lambda a, b, out: multiply(a, b, out=out), [a, b], out, expected)


def test_relu_and_leaky_relu_have_velas_float32_multipliers():
    x = jq.QArray(np.arange(-(2**15), 2**15).reshape(2, -1), jq.QParams(0.1234567, dtype=np.int16))
    out = x.qparams.replace(scale=0.1414213)

    def scaled(code, codes, position, *options):
        return npu_scaled(
            codes, *program(code, [micro.fed(x)], x.shape, out, *options)[0][position]["OFM_SCALE"], "TFL", out
        )

    expected = scaled("RELU", np.maximum(x.codes, 0), 0)
    assert_codes(lambda x, out: jq.relu(x, out=out, target="ethos_u"), [x], out, expected)
    options = micro.options("LeakyRelu", alpha=0.7654321)
    expected = np.maximum(*(scaled("LEAKY_RELU", x.codes, position, options) for position in (0, 1)))
    assert_codes(lambda x, out: jq.leaky_relu(x, 0.7654321, out=out, target="ethos_u"), [x], out, expected)


def test_sum_rounds_as_vela_sets_it(rng):
    x = random_qarray(rng, (1, 8, 8, 3), jq.QParams(2**-5))
    operands = [micro.fed(x), micro.constant(np.int32([3]))]
    (operation,), _ = program("SUM", operands, (1, 8, 8), OTHER, micro.options("Reducer"))
    rounding = ROUNDINGS[operation["OFM_PRECISION"] >> 14]
    expected = npu_scaled(x.codes.sum(3), *operation["OFM_SCALE"], rounding, OTHER)
    assert_codes(lambda x, out: jq.reduce_sum(x, 3, out=out, target="ethos_u"), [x], OTHER, expected)


@pytest.mark.parametrize("kind", ["ADD", "SUB", "MIN", "MAX"])
def test_reversed_operands_broadcast_as_on_micro(rng, kind):
    scales = kind in ("ADD", "SUB")
    a, b = random_qarray(rng, (1, 4, 5, 6), Q), random_qarray(rng, (1, 1, 5, 1), OTHER if scales else Q)
    code, options = (kind, micro.options(kind.title())) if scales else (f"{kind}IMUM", (0, None))
    expected = micro.run_operator(code, [micro.fed(b), micro.fed(a)], micro.result(a.shape, b.qparams), options)
    block = functools.partial(ethos_u.binary_elementwise, kind=kind, reversed_operands=True)
    np.testing.assert_array_equal(jax.jit(lambda a, b: block(a, b, out=b.qparams).codes)(a, b), expected)


def test_int32_arithmetic_and_shifts_saturate(rng):
    a, b = (random_qarray(rng, (32, 64), Q32).codes >> rng.integers(0, 32, (32, 64), np.int32) for _ in range(2))
    bits, narrow = np.arange(32, dtype=np.int32)[:, None], jq.QParams(0.5, -3)

    @jax.jit
    def everything(a, b, bits):
        results = [ethos_u.binary_elementwise(a, b, kind) for kind in ("ADD", "SUB", "MUL")]
        results.append(ethos_u.binary_elementwise(jq.QArray(bits, Q32), a, "SHL", reversed_operands=True))
        results += [ethos_u.binary_elementwise(a, bits, "SHR", rounding=rounding) for rounding in ROUNDINGS]
        return [*results, ethos_u.binary_elementwise(a, bits, "SHR", out=narrow)]

    results, wide = everything(jq.QArray(a, Q32), jq.QArray(b, Q32), bits), a.astype(np.int64)
    expected = [np.clip(y, Q32.qmin, Q32.qmax) for y in (wide + b, wide - b, wide * b, wide << bits)]
    for rounding, out in [*((rounding, Q32) for rounding in ROUNDINGS), ("TFL", narrow)]:
        expected.append([npu_scaled(row, 1, shift, rounding, out) for shift, row in enumerate(a)])
    np.testing.assert_array_equal([y.codes for y in results], expected)
    assert [float(y.qparams.scale) for y in results[:4]] == [0.5, 0.5, 0.25, 0.5]


@pytest.mark.parametrize(
    ("code", "function", "options"),
    [
        ("LOGISTIC", lambda x, out: ethos_u.identity(x, activation="SIGMOID"), (0, None)),
        ("TANH", lambda x, out: ethos_u.identity(x, activation="TANH"), (0, None)),
        ("TANH", lambda x, out: ethos_u.identity(x, activation="TANH", out=out), (0, None)),
        ("EXP", lambda x, out: ethos_u.identity(x, activation="LUT", lut=jnp.exp, out=out), (0, None)),
        ("HARD_SWISH", lambda x, out: jq.hard_swish(x, out=out, target="ethos_u"), (0, None)),
        ("RSQRT", lambda x, out: jq.rsqrt(x, out=out, target="ethos_u"), (0, None)),
        (
            "LEAKY_RELU",
            lambda x, out: jq.leaky_relu(x, 0.3, out=out, target="ethos_u"),
            micro.options("LeakyRelu", alpha=0.3),
        ),
    ],
)
def test_tables_are_velas(rng, code, function, options):
    function = jax.jit(function)
    for _ in range(30):
        x = jq.QArray(EVERY_CODE, random_qparams(rng, around=0.01 if code == "EXP" else 0.04))  # Vela's e^20 wraps
        y = function(x, random_qparams(rng))
        table = program(code, [micro.fed(x)], x.shape, y.qparams, options)[1]
        np.testing.assert_array_equal(y.codes, np.frombuffer(table, np.int8))


def test_a_table_of_codes_is_indexed_and_has_its_slope(rng):
    table = rng.integers(-128, 128, 256, np.int8)

    def total(x, qparams):
        y = ethos_u.identity(jq.quantize(x, qparams), activation="LUT", lut=table, out=OTHER)
        return jq.dequantize(y).sum(), y.codes

    both = jax.jit(lambda x, traced: [jax.grad(total, has_aux=True)(x, qparams) for qparams in (Q, traced)])
    for slopes, codes in both((EVERY_CODE - np.float32(3)) * Q.scale, Q):
        np.testing.assert_array_equal(codes, table)
        np.testing.assert_allclose(slopes[:-1], np.diff(table.astype(int)) * 4, rtol=1e-5)


@pytest.mark.parametrize(
    ("block", "dtype", "rounding"),
    [
        (ethos_u.conv2d, np.int8, "TRUNCATE"),
        (ethos_u.conv2d, np.uint8, "TFL"),
        (ethos_u.conv2d, np.int16, "TFL"),
        (ethos_u.depthwise_conv2d, np.int8, "NATURAL"),
        (ethos_u.depthwise_conv2d, np.int16, "NATURAL"),
    ],
)
def test_convolutions_follow_their_records(rng, block, dtype, rounding):
    depthwise = block is ethos_u.depthwise_conv2d
    x = random_qarray(rng, (1, 6, 6, 4), random_qparams(rng, dtype))
    kernel, bias = random_kernel(rng, (2, 2, 1 if depthwise else 4, 4)), rng.integers(-999, 999, 4)
    out = random_qparams(rng, dtype, around=0.06, spread=1.5)
    graph = jq.capture(lambda x: block(x, kernel, bias, out=out, padding="VALID", rounding=rounding), x)
    (records,) = ethos_u.scale_bias_records(graph).values()
    taps = windows(x.codes.astype(int) - x.qparams.zero_point, (2, 2))
    sums = np.einsum("nyxohw,hwio->nyxo" if depthwise else "nyxihw,hwio->nyxo", taps, kernel.codes)
    fields = zip(*(field.tolist() for field in ethos_u.decode_scale_bias(records)))
    expected = [npu_scaled(sums[..., at] + offset, *scale, rounding, out) for at, (offset, *scale) in enumerate(fields)]
    np.testing.assert_array_equal(graph(x).codes, np.stack(expected, -1), strict=True)


@pytest.mark.parametrize(("dtype", "bias_bits"), [(np.int8, 32), (np.uint8, 32), (np.int16, 32), (np.int16, 64)])
def test_records_are_the_bytes_that_vela_stores(rng, dtype, bias_bits, tmp_path):
    x = random_qarray(rng, (1, 3, 3, 8), random_qparams(rng, dtype))
    bias = rng.integers(-(2 ** (bias_bits // 2 + 3)), 2 ** (bias_bits // 2 + 3), 8)
    kernels = [random_kernel(rng, shape) for shape in [(2, 2, 8, 8), (2, 2, 1, 8)]]
    dense, out = random_kernel(rng, (8, 8), per_channel=False), random_qparams(rng, dtype, around=3.0)
    options = {"out": out, "bias_bits": bias_bits, "target": "ethos_u"}

    def model(x):
        convolved = [jq.conv2d(x, kernel, bias, groups=8 // kernel.shape[2], **options) for kernel in kernels]
        return *convolved, jq.dense(x, dense, bias, **options)

    graph = jq.capture(model, x)
    tflite.save(graph, tmp_path / "model.tflite")
    records, constants = ethos_u.scale_bias_records(graph), vela.npu_program(tmp_path / "model.tflite")[1]
    assert [record.tobytes() in constants for record in records.values()] == [True] * 3


def test_encoding_is_velas(rng):
    api = pytest.importorskip("ethosu.vela.api")
    fields = [
        np.array([low, high - 1, *rng.integers(low, high, 200)])
        for low, high in [(-(2**39), 2**39), (0, 2**32), (0, 64)]
    ]
    expected = b"".join(api.npu_encode_bias(bias, int(m), int(shift)) for bias, m, shift in zip(*fields))
    assert ethos_u.encode_scale_bias(*fields).tobytes() == expected
    np.testing.assert_array_equal(ethos_u.decode_scale_bias(expected), fields)


def test_a_model_of_blocks_captures_and_has_the_float_gradient(rng):
    kernel, out = np.float32(rng.normal(0, 0.2, (2, 2, 3, 3))), jq.QParams(2**-12, dtype=np.int16)

    def model(x, kernel=kernel, out=None):
        y = ethos_u.conv2d(x, kernel, upscale="ZEROS", activation="SIGMOID", table_input=out, layout="NHCWB16")
        y = ethos_u.pooling(y, "AVG", 3, upscale="NEAREST", out=out, rounding="TRUNCATE")
        return ethos_u.binary_elementwise(y, y, "MUL", out=out, activation="CLIP", clip=(None, 2.0))

    def quantized(x):
        return model(jq.quantize(x, out), jq.quantize_kernel(kernel), out)

    x = np.float32(rng.normal(0, 1, (1, 3, 3, 3)))
    testing.assert_codes_equal(jq.capture(quantized, x)(x), jax.jit(quantized)(x))
    found, expected = (jax.jit(jax.grad(lambda x, f=f: jq.dequantize(f(x)).sum()))(x) for f in (quantized, model))
    np.testing.assert_allclose(found, expected, atol=0.02 * np.abs(expected).max())
    sigmoid = ethos_u.identity(x, activation="SIGMOID")
    np.testing.assert_allclose(sigmoid, scipy.special.expit(x), rtol=1e-6)


def test_int32_gradients():
    def total(x):
        q = jq.quantize(x, Q32)
        y = ethos_u.binary_elementwise(ethos_u.binary_elementwise(q, np.int32([3, 3, 31]), "SHL"), 1, "SHR")
        return jq.dequantize(ethos_u.binary_elementwise(y, q, "SUB")).sum()

    np.testing.assert_array_equal(jax.jit(jax.grad(total))(np.float32([1, -2, 5])), [3, 3, -1])


IMAGE, WIDE = jq.QArray(np.zeros((1, 2, 2, 1), np.int8), Q), jq.QArray([1], Q32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ethos_u.pooling(IMAGE, "MIN", 2), "kind='MIN'.*'AVG', 'MAX'"),
        (lambda: ethos_u.pooling(IMAGE, "AVG", 2, upscale="BILINEAR"), "upscale='BILINEAR'"),
        (lambda: ethos_u.pooling(WIDE, "AVG", 2), r"shape \(1,\).*NHWC"),
        (lambda: ethos_u.identity(IMAGE, layout="NCHW"), "layout='NCHW'"),
        (lambda: ethos_u.identity(IMAGE, rounding="UPWARD"), "rounding='UPWARD'"),
        (lambda: ethos_u.identity(IMAGE, activation="CLIP"), "clip is missing"),
        (lambda: ethos_u.identity(IMAGE, lut=jnp.sin), "lut is given"),
        (lambda: ethos_u.identity(IMAGE, activation="LUT", lut=[1, 2]), "256 codes"),
        (lambda: ethos_u.conv2d(IMAGE, IMAGE, out=Q, activation="TANH"), "table_input"),
        (lambda: ethos_u.binary_elementwise(IMAGE, 1, "SHL"), "int8 codes. Expected int32"),
        (lambda: ethos_u.binary_elementwise(WIDE, 32, "SHL"), "32 bits"),
        (lambda: ethos_u.binary_elementwise(WIDE, 1, "SHR", out=Q), "does not rescale"),
        (lambda: ethos_u.binary_elementwise(WIDE, WIDE, "MAX"), "int32 codes"),
        (lambda: ethos_u.encode_scale_bias(2**39, 1, 0), "bias 549755813888 is outside"),
        (lambda: ethos_u.decode_scale_bias(bytes(11)), "10 bytes"),
    ],
)
def test_errors(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
