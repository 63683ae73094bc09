"""The forms of convolutions, products and pools that TFLite's own options cannot express."""

import itertools

import jax
import numpy as np
import pytest
from flax import nnx

import jqops as jq
from tests import micro
from tests.ops.test_micro_core import bias_of, linear_case
from tests.ort import assert_within_one_code, nchw, nhwc, reals, run_onnx
from tests.support import assert_codes, random_kernel, random_qarray, random_qparams


def zero_points(*arrays):
    return [np.asarray(x.qparams.zero_point, x.dtype) for x in arrays]


def test_raw_accumulators_keep_their_per_channel_scales():
    rng, scales = np.random.default_rng(0), np.float32([0.5, 0.25, 2.0])
    x = random_qarray(rng, (2, 1, 2, 4), jq.QParams(2.0, 5, "uint8"))
    kernel = random_qarray(rng, (3, 1, 2, 2), jq.QParams(scales, 3, "uint8", axis=0))
    y = jax.jit(lambda x, w: jq.conv2d(x, w, out="accumulator", padding="VALID", channels_first=True))(x, kernel)
    expected = run_onnx("ConvInteger", x.codes, kernel.codes, *zero_points(x, kernel))
    np.testing.assert_array_equal(y.codes, expected, strict=True)
    assert y.qparams == jq.QParams(2 * scales, 0, "int32", axis=1)
    np.testing.assert_array_equal(jq.dequantize(y), run_onnx("Conv", reals(x), reals(kernel)))


@pytest.mark.parametrize(
    ("function", "shape", "kernel_shape", "groups", "padding", "strides", "dilation", "dtype"),
    [
        (jq.conv2d, (2, 20, 9, 11), (18, 20, 3, 2), 1, ((2, 0), (1, 3)), (2, 1), (1, 2), "uint8"),
        (jq.conv2d, (2, 6, 9, 11), (12, 1, 3, 3), 6, ((0, 1), (4, 0)), (1, 3), (2, 1), "int8"),
        (jq.conv1d, (3, 6, 40), (4, 3, 5), 2, ((4, 1),), (2,), (3,), "uint8"),
    ],
)
def test_channels_first_with_explicit_padding_and_zero_points(
    function, shape, kernel_shape, groups, padding, strides, dilation, dtype
):
    rng = np.random.default_rng(groups)
    x, kernel = (random_qarray(rng, size, random_qparams(rng, dtype)) for size in (shape, kernel_shape))
    attributes = {
        "group": groups,
        "pads": np.ravel(padding, "F").tolist(),
        "strides": strides,
        "dilations": dilation,
    }

    def conv(x, kernel, out=None):
        geometry = {"padding": padding, "strides": strides, "dilation": dilation, "groups": groups}
        return function(x, kernel, out=out, channels_first=True, **geometry)

    # As uint8, which every build of ONNX Runtime multiplies exactly.
    unsigned = [
        np.asarray(v.astype(int) - np.iinfo(dtype).min, np.uint8)
        for v in (x.codes, kernel.codes, *zero_points(x, kernel))
    ]
    assert_codes(
        lambda x, w, _: conv(x, w, "accumulator"),
        [x, kernel],
        None,
        run_onnx("ConvInteger", *unsigned, **attributes),
    )
    values = run_onnx("Conv", reals(x), reals(kernel), **attributes)
    out = jq.QParams.from_range(values.min(), values.max(), dtype=dtype)
    meaning, y = jax.jit(lambda x, w: (conv(jq.dequantize(x), jq.dequantize(w)), conv(x, w, out)))(x, kernel)
    np.testing.assert_allclose(meaning, values, atol=1e-5 * np.abs(values).max())
    assert_within_one_code(y, values)


def test_raw_products():
    rng = np.random.default_rng(1)
    a, b, kernel = (
        random_qarray(rng, shape, random_qparams(rng, "uint8")) for shape in [(2, 1, 9, 70), (3, 70, 5), (70, 8)]
    )

    def products(a, b, kernel):
        stored = [(x, jq.transpose(x, (*range(x.ndim - 2), -1, -2))) for x in (a, b)]
        return jq.dense(a, kernel, out="accumulator"), [
            jq.batch_matmul(stored[0][i], stored[1][j], out="accumulator", transpose_a=i, transpose_b=j)
            for i, j in itertools.product((False, True), repeat=2)
        ]

    dense, batched = jax.jit(products)(a, b, kernel)
    for y, right in [(dense, kernel), *zip(batched, [b] * 4)]:
        expected = run_onnx("MatMulInteger", a.codes, right.codes, *zero_points(a, right))
        np.testing.assert_array_equal(y.codes, expected, strict=True)


@pytest.mark.parametrize(
    ("dtype", "channels", "size", "strides", "padding"),
    [
        ("int8", (3, 64), (3, 4), (2, 3), "SAME"),
        ("int8", (4, 4), (2, 5), (3, 2), "VALID"),
        ("int16", (4, 4), (5, 1), (2, 2), "SAME"),
    ],
)
def test_conv_transpose_has_a_scale_for_each_output_channel(dtype, channels, size, strides, padding):
    x, kernel, bias, out = linear_case(
        np.random.default_rng(2), np.dtype(dtype), (2, 6, 7, channels[0]), (*size, *channels)
    )
    bias = bias.astype(np.int64 if dtype == "int16" else np.int32)

    def conv(x, kernel, out):
        return jq.conv_transpose2d(x, kernel, bias, out=out, strides=strides, padding=padding)

    shape = jax.eval_shape(conv, x, kernel, out).shape
    weights = micro.constant(kernel.codes[::-1, ::-1].transpose(3, 0, 1, 2), kernel.qparams.scale)
    operands = [micro.constant(np.int32(shape)), weights, micro.fed(x), bias_of(bias, x, kernel)]
    options = micro.options("TransposeConv", padding=micro.PADDINGS[padding], strideH=strides[0], strideW=strides[1])
    assert_codes(
        conv,
        [x, kernel],
        out,
        micro.run_operator("TRANSPOSE_CONV", operands, micro.result(shape, out), options),
    )
    assert jax.eval_shape(jq.quantize_kernel, reals(kernel)).qparams.scale.shape == (channels[1],)


def test_conv_transpose_means_what_flax_does():
    rng = np.random.default_rng(3)
    x, kernel = rng.normal(size=(2, 5, 4, 3)).astype(np.float32), reals(random_kernel(rng, (3, 2, 3, 4)))

    def both(x, strides, dilation, padding):
        layer = nnx.ConvTranspose(
            3,
            4,
            (3, 2),
            strides,
            kernel_dilation=dilation,
            padding=padding,
            use_bias=False,
            kernel_init=lambda *_: kernel,
            rngs=nnx.Rngs(0),
        )
        return layer(x), jq.conv_transpose2d(x, kernel, strides=strides, dilation=dilation, padding=padding)

    cases = [((2, 3), (1, 1), "SAME"), ((4, 1), (1, 2), "VALID"), ((2, 2), (2, 1), ((1, 3), (0, 2)))]
    for expected, y in jax.jit(lambda x: [both(x, *case) for case in cases])(x):
        np.testing.assert_allclose(y, expected, atol=1e-5)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_pools_with_dilation_asymmetric_padding_and_another_scale(dtype):
    rng = np.random.default_rng(4)
    x = random_qarray(rng, (2, 13, 12, 5), jq.QParams(0.02, {"uint8": 90}.get(dtype, -9), dtype))
    # An int16 average is rounded at the input's scale first, so a much finer one cannot be within a code.
    finer = x.qparams.replace(scale=x.qparams.scale * (0.6 if dtype == "int16" else 0.3), zero_point=3)
    coarser = finer.replace(scale=x.qparams.scale * 1.7)
    geometry = {"window": (3, 4), "strides": (2, 1), "dilation": (2, 1), "padding": ((2, 0), (1, 3))}
    attributes = {"kernel_shape": (3, 4), "strides": (2, 1), "dilations": (2, 1), "pads": (2, 1, 0, 3)}

    def pools(x, out=None, max_out=None):
        averages = [jq.avg_pool2d(x, out=out, count_padding=counted, **geometry) for counted in (False, True)]
        return [*averages, jq.max_pool2d(x, out=max_out, **geometry)]

    expected = [run_onnx("AveragePool", nchw(reals(x)), count_include_pad=n, **attributes) for n in (0, 1)]
    expected.append(run_onnx("MaxPool", nchw(reals(x)), **attributes))
    results = jax.jit(lambda x: (pools(jq.dequantize(x)), pools(x), pools(x, finer, coarser)))(x)
    for values, meaning, *quantized in zip(map(nhwc, expected), *results):
        np.testing.assert_allclose(meaning, values, atol=1e-5 * np.abs(values).max())
        for y in quantized:
            assert_within_one_code(y, values)
