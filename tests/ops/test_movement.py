"""Slicing, joining, resizing and reductions against TFLite Micro, LiteRT, ONNX Runtime and NumPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings

import jqops as jq
from tests import micro
from tests.ort import nchw, nhwc, reals, run_onnx
from tests.support import assert_codes, random_kernel, random_qarray, random_qparams, seeds

each_type = pytest.mark.parametrize("dtype", ["int8", "int16", "uint8"])
few = settings(max_examples=max(settings().max_examples // 2, 2))
CORNERS = [(False, False), (False, True), (True, False)]
INT8_ONLY_ON_MICRO = {"GATHER", "ARG_MAX", "DEPTH_TO_SPACE", "RESIZE_BILINEAR", "REDUCE_MAX", "REDUCE_MIN"}


def tflite(code, operands, output, options=(0, None)):
    """What LiteRT gives, and TFLite Micro too where it has the kernel."""
    expected = micro.run_operator(code, operands, output, options, micro.run_litert)
    dtype = operands[0].dtype
    if dtype == np.int8 or (dtype == np.int16 and code not in INT8_ONLY_ON_MICRO):
        np.testing.assert_array_equal(micro.run_operator(code, operands, output, options), expected)
    return expected


def integers(values):
    return micro.constant(np.int32(values))


def data(seed, shape, dtype):
    rng = np.random.default_rng(seed)
    return rng, random_qarray(rng, shape, random_qparams(rng, dtype))


def assert_all(x, cases):
    """Each (function, expected codes) holds for `x`, in one compiled program."""
    results = jax.jit(lambda x: [function(x) for function, _ in cases])(x)
    for y, (function, expected) in zip(results, cases):
        assert y.qparams == x.qparams
        np.testing.assert_array_equal(y.codes, expected, str(function), strict=True)


@each_type
def test_concatenate_alike(dtype):
    rng, a = data(0, (2, 5, 3), dtype)
    b = random_qarray(rng, (2, 4, 3), a.qparams)
    options = micro.options("Concatenation", axis=1)
    expected = tflite("CONCATENATION", [*map(micro.fed, (a, b, a))], micro.result((2, 14, 3), a.qparams), options)
    assert_codes(lambda a, b, out: jq.concatenate([a, b, a], -2, out=out), [a, b], a.qparams, expected)


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@few
@given(seed=seeds)
def test_concatenate_rescales_as_micro_requantizes(dtype, seed):
    rng, a = data(seed, (1024, 3), dtype)
    b, out = random_qarray(rng, (1024, 2), random_qparams(rng, "int8")), random_qparams(rng, dtype)
    parts = [micro.run_operator("QUANTIZE", [micro.fed(x)], micro.result(x.shape, out)) for x in (a, b)]
    assert_codes(lambda a, b, out: jq.concatenate([a, b], 1, out=out), [a, b], out, np.hstack(parts))


def test_concatenate_rescales_uint8_as_litert():
    rng, codes = np.random.default_rng(0), np.arange(256)
    # Round ratios give ties, on which the float32 kernel and an integer multiplier disagree.
    arrays = [jq.QArray(codes, jq.QParams(s, rng.integers(256), "uint8")) for s in (0.01, 0.03, 0.05, 0.0123, 0.1)]
    out = jq.QParams(0.1, 99, "uint8")
    options = micro.options("Concatenation", axis=0)
    expected = tflite("CONCATENATION", [*map(micro.fed, arrays)], micro.result((1280,), out), options)
    assert_codes(lambda *x: jq.concatenate(x[:-1], out=x[-1], target="litert"), arrays, out, expected)


def test_concatenation_of_unlike_scales():
    a, b = jq.QArray([127], jq.QParams(0.003921, -128)), jq.QArray([3], jq.QParams(0.046825, -1))
    assert jq.concatenate([a, b], 0, out=b.qparams).codes.tolist() == [20, 3]


def test_concatenate_stops_the_gradient_only_where_it_saturates():
    def total(x):
        parts = [jq.quantize(x, jq.QParams(scale)) for scale in (1.0, 0.1)]
        return jq.dequantize(jq.concatenate(parts, out=jq.QParams(0.1))) @ jnp.array([1.0, 2, 10, 20])

    assert jax.jit(jax.grad(total))(np.float32([5, 50])).tolist() == [11, 0]


@each_type
def test_pad(dtype):
    _, x = data(1, (2, 9, 7, 3), dtype)
    widths, result = [(0, 1), (2, 0), (1, 3), (0, 2)], micro.result((3, 11, 11, 5), x.qparams)
    operands = [micro.fed(x), integers(widths)]
    assert_codes(lambda x, _: jq.pad(x, widths), [x], None, tflite("PAD", operands, result))
    for value in (0.37, -np.inf):
        fill = jq.quantize(np.float32([value]), x.qparams)
        expected = tflite("PADV2", [*operands, micro.constant(fill)], result)
        assert_codes(lambda x, _, value=value: jq.pad(x, widths, value=value), [x], None, expected)


@each_type
def test_strided_slice(dtype):
    rng, x = data(2, (3, 9, 8, 5), dtype)
    cases = []
    while len(cases) < 12:
        starts, stops = rng.integers(-10, 11, (2, 4)).tolist()
        strides = rng.choice([-3, -2, -1, 1, 1, 2, 3], 4).tolist()
        if (kept := x.codes[tuple(map(slice, starts, stops, strides))]).size:
            operands = [micro.fed(x), *map(integers, (starts, stops, strides))]
            result = micro.result(kept.shape, x.qparams)
            expected = tflite("STRIDED_SLICE", operands, result, micro.options("StridedSlice"))
            cases.append((lambda x, bounds=(starts, stops, strides): jq.strided_slice(x, *bounds), expected))
    assert_all(x, cases)


def test_slices_and_splits_of_plain_arrays_follow_numpy():
    x = np.arange(12, dtype=np.int32).reshape(6, 2)
    bounds = list(itertools.product([None, -9, -2, 3, 9], [None, -9, 0, 4], [None, 2, -1, -4]))
    cuts = [1, 3, [], [2, 2, 9], [4, -5]]

    def pick(x):
        return [jq.strided_slice(x, *zip(part)) for part in bounds], [jq.split(x, at) for at in cuts]

    expected = [x[slice(*part)] for part in bounds], [np.split(x, at) for at in cuts]
    jax.tree.map(lambda *pair: np.testing.assert_array_equal(*pair, strict=True), jax.jit(pick)(x), expected)


@each_type
def test_gather(dtype):
    rng, table = data(3, (7, 11, 4), dtype)
    indices = rng.integers(0, 7, (2, 5)).astype(np.int32)
    for axis in (0, 1):
        result = micro.result(np.take(table.codes, indices, axis).shape, table.qparams)
        expected = tflite("GATHER", [micro.fed(table), micro.fed(indices)], result, micro.options("Gather", axis=axis))
        np.testing.assert_array_equal(jax.jit(jq.gather, static_argnums=2)(table, indices, axis).codes, expected)


@pytest.mark.parametrize(
    ("indices", "rows"),
    [(np.int8([-1, -128, 127]), [199, 72, 127]), (np.int32([-201, 200, 2**31 - 1]), [0, 199, 199])],
)
def test_traced_indices_count_from_the_end_and_are_clamped(indices, rows):
    assert jax.jit(jq.gather)(np.arange(200, dtype=np.int32), indices).tolist() == rows


def test_per_channel_parameters_follow_their_channels():
    rng = np.random.default_rng(4)
    x = jq.QArray(random_kernel(rng, (5, 6)).codes, jq.QParams(2.0 ** rng.integers(-3, 3, 6), np.arange(6), axis=-1))

    def move(x, indices):
        return [
            jq.strided_slice(x, [1, None], [4, None], [1, -2]),
            *jq.split(x, 2, axis=1),
            jq.gather(x, indices),
            jq.gather(x, indices[0], axis=1),
            jq.gather(x, 3, axis=1),
            jq.pad(x, [(1, 2), (0, 0)], value=4.0),
        ]

    indices = np.int32([[4, 0, -1], [1, 1, 2]])
    for q, values in zip(jax.jit(move)(x, indices), jax.jit(move)(reals(x), indices)):
        np.testing.assert_array_equal(reals(q), values)


@each_type
def test_depth_to_space_and_resize_nearest(dtype):
    rng, x = data(5, (2, 7, 10, 36), dtype)
    cases = []
    for block in (2, 3) if dtype != "int16" else ():  # neither runtime has it in int16
        result = micro.result((2, 7 * block, 10 * block, 36 // block**2), x.qparams)
        expected = tflite("DEPTH_TO_SPACE", [micro.fed(x)], result, micro.options("DepthToSpace", blockSize=block))
        cases.append((lambda x, block=block: jq.depth_to_space(x, block), expected))
    for (corners, half), size in itertools.product([*CORNERS, (True, True)], [(14, 1), rng.integers(2, 42, 2)]):
        options = micro.options("ResizeNearestNeighbor", alignCorners=corners, halfPixelCenters=half)
        result = micro.result((2, *size, 36), x.qparams)
        expected = tflite("RESIZE_NEAREST_NEIGHBOR", [micro.fed(x), integers(size)], result, options)
        given = {"size": size, "align_corners": corners, "half_pixel_centers": half}
        cases.append((lambda x, given=given: jq.resize_nearest(x, **given), expected))
    assert_all(x, cases)


@each_type
def test_resize_bilinear(dtype):
    rng, x = data(6, (2, 9, 12, 16), dtype)
    cases = []
    for corners, half in CORNERS:
        for size in [(18, 24), rng.integers(1, 60, 2)]:
            options = micro.options("ResizeBilinear", alignCorners=corners, halfPixelCenters=half)
            result = micro.result((2, *size, 16), x.qparams)
            expected = tflite("RESIZE_BILINEAR", [micro.fed(x), integers(size)], result, options)
            target = "tflite_micro" if dtype == "int8" else "litert"
            given = {"size": size, "align_corners": corners, "half_pixel_centers": half, "target": target}
            cases.append((lambda x, given=given: jq.resize_bilinear(x, **given), expected))
    assert_all(x, cases)


def test_bilinear_drift_stops_at_the_last_pixel():
    y = jq.resize_bilinear(jq.QArray([[[[10], [20]]]], jq.QParams(1.0)), (1, 800))
    assert np.all(np.diff(np.asarray(y.codes).ravel()) >= 0) and y.codes[0, 0, -1, 0] == 20


def test_float_meanings_of_resizes():
    x, size = np.random.default_rng(7).normal(size=(2, 6, 9, 8)).astype(np.float32), (13, 4)

    def resize(x):
        options = [{"align_corners": corners, "half_pixel_centers": half} for corners, half in CORNERS]
        defaults = jq.resize_bilinear(x, size), jq.resize_nearest(x, size)
        return [jq.resize_bilinear(x, size, **given) for given in options], defaults, jq.depth_to_space(x, 2)

    bilinear, defaults, spread = jax.jit(resize)(x)
    for y, mode in zip(bilinear, ["asymmetric", "half_pixel", "align_corners"]):
        inputs = nchw(x), None, None, np.int64([2, 8, *size])
        expected = run_onnx("Resize", *inputs, mode="linear", coordinate_transformation_mode=mode)
        np.testing.assert_allclose(y, nhwc(expected), atol=1e-5)
    for y, method in zip(defaults, ["bilinear", "nearest"]):
        np.testing.assert_allclose(y, jax.image.resize(x, y.shape, method, antialias=False), atol=1e-5)
    np.testing.assert_array_equal(spread, nhwc(run_onnx("DepthToSpace", nchw(x), blocksize=2)))


@each_type
@few
@given(seed=seeds)
def test_reduce_sum(dtype, seed):
    rng, x = data(seed, (16, 13, 9, 32), dtype)
    axes, keepdims = [(1, 2), (3,), (0, 2)][rng.integers(3)], bool(rng.integers(2))
    out = random_qparams(rng, dtype, 0.5)
    result = micro.result(x.codes.sum(axes, keepdims=keepdims).shape, out)
    expected = tflite("SUM", [micro.fed(x), integers(axes)], result, micro.options("Reducer", keepDims=keepdims))
    assert_codes(lambda x, out: jq.reduce_sum(x, axes, out=out, keepdims=keepdims), [x], out, expected)


def test_a_sum_past_32_bits_does_not_wrap():
    x = jq.QArray(np.full((1, 60000), 32767), jq.QParams(1.0, -32768, "int16"))
    out = jq.QParams(120000.0, -100, "int16")
    assert_codes(lambda x, out: jq.reduce_sum(x, 1, out=out), [x], out, np.int16([32768 - 100]))


@each_type
def test_extrema(dtype):
    _, x = data(8, (3, 10, 7, 40), dtype)
    cases = []
    for function, code, axes in [(jq.reduce_max, "REDUCE_MAX", (1, 2)), (jq.reduce_min, "REDUCE_MIN", (-1,))]:
        result = micro.result(x.codes.max(axes).shape, x.qparams)
        expected = tflite(code, [micro.fed(x), integers(axes)], result, micro.options("Reducer"))
        cases.append((lambda x, function=function, axes=axes: function(x, axes), expected))
    assert_all(x, cases)
    expected = x.codes.argmax(-1).astype(np.int32)  # neither runtime has it in int16
    if dtype != "int16":
        options = micro.options("ArgMax", outputType=micro.schema.TensorType.INT32)
        expected = tflite("ARG_MAX", [micro.fed(x), integers([3])], micro.result((3, 10, 7), np.int32), options)
    np.testing.assert_array_equal(jax.jit(jq.argmax)(x), expected, strict=True)


def test_a_captured_lookup_and_slice_take_another_batch_size():
    _, table = data(9, (20, 6), "int8")

    def model(tokens):
        first, second = jq.split(jq.gather(table, tokens), 2, axis=2)
        return jq.concatenate([jq.pad(second, [(0, 0), (1, 0), (0, 0)]), first], 1)

    tokens = np.random.default_rng(0).integers(0, 20, (5, 4)).astype(np.int32)
    np.testing.assert_array_equal(jq.capture(model, tokens[:2])(tokens).codes, jax.jit(model)(tokens).codes)


X = jq.QArray(np.zeros((1, 4, 4, 6), np.int8), jq.QParams(1.0))
ROWS = jq.QArray(np.zeros((3, 2), np.int8), jq.QParams([1.0, 2.0, 3.0], axis=0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jq.concatenate([]), "concatenate: got .*one array or more"),
        (lambda: jq.concatenate(X), "concatenate: got a QArray"),
        (lambda: jq.concatenate([X, X], 4), "concatenate: got axis=4"),
        (lambda: jq.concatenate([X, np.zeros((1, 4, 4))], 3), "cannot join shapes"),
        (lambda: jq.concatenate([X, np.zeros(X.shape)]), "operand 2 is a plain"),
        (lambda: jq.concatenate([X, jq.QArray(X.codes, jq.QParams(2.0))]), "Pass out="),
        (lambda: jq.pad(X, [(1, 1)] * 3), "pad: got widths"),
        (lambda: jq.pad(X, -1), "none negative"),
        (lambda: jq.pad(X, 1.5), "pad: got widths"),
        (lambda: jq.pad(X, 1, value=np.nan), "pad: got value=nan"),
        (lambda: jq.pad(X.codes, 1, value=0.5), "does not fit a plain int8"),
        (lambda: jq.pad(ROWS, 1), "axis 0 has per-channel"),
        (lambda: jq.strided_slice(X, [0], [1], [0]), "no stride of zero"),
        (lambda: jq.strided_slice(X, [0, 0], [1]), "of one length"),
        (lambda: jq.strided_slice(X, [0] * 5, [1] * 5), "at most 4"),
        (lambda: jax.jit(lambda at: jq.strided_slice(X, [at], [1]))(0), "use jq.gather"),
        (lambda: jq.split(X, 3, axis=1), "divides 4"),
        (lambda: jq.split(X, [1.5]), "split: cannot cut"),
        (lambda: jq.gather(X, [0, 4], axis=1), r"index 4 is outside .*\[-4, 4\)"),
        (lambda: jq.gather(X.codes, [2**32], axis=1), "index 4294967296 is outside"),
        (lambda: jq.gather(X, [0.0]), "plain integer array, got float"),
        (lambda: jq.gather(ROWS, [[0], [1]]), "Flatten the indices"),
        (lambda: jq.depth_to_space(X, 2), "square divides the 6"),
        (lambda: jq.resize_nearest(ROWS, 2), "Expected NHWC"),
        (lambda: jq.resize_nearest(X, (0, 2)), r"got size=\(0, 2\)"),
        (lambda: jq.resize_bilinear(np.zeros((1, 0, 2, 1)), 2), "has no pixels"),
        (lambda: jq.resize_bilinear(X, 2, align_corners=True, half_pixel_centers=True), "at most one"),
        (lambda: jq.reduce_sum(X), "reduce_sum: .*Pass out="),
        (lambda: jq.mean(jq.QArray(np.zeros(65536, int), jq.QParams(1.0, 0, "int16"))), "the most is 65535"),
        (lambda: jq.reduce_max(np.zeros((2, 0)), 1), "reduce_max: .*hold no elements"),
        (lambda: jq.argmax(X, (1, 2)), "Expected one integer"),
        (lambda: jq.argmax(ROWS), "per-tensor"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
