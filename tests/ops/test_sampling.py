"""dilation2d, grid_sample and roi_align, which TFLite Micro lacks, against SciPy and ONNX Runtime."""

import jax
import numpy as np
import pytest
from scipy import ndimage

import jqops as jq
from jqops import testing
from tests.ort import assert_within_one_code, nchw, nhwc, reals, run_onnx
from tests.support import random_kernel, random_qarray, random_qparams

pytestmark = pytest.mark.usefixtures("quick_compiles")

DTYPES = ["int8", "uint8", "int16"]


def case(seed, shape, dtype):
    """Data, and other parameters of about its range for the result."""
    rng = np.random.default_rng(seed)
    x = random_qarray(rng, shape, random_qparams(rng, dtype))
    return rng, x, x.qparams.replace(scale=x.qparams.scale * rng.uniform(0.7, 1.4))


def check(function, x, other, out, expected, trace_scales=False):
    """The float meaning is `expected`, and the codes are within one of it, with traced scales too."""

    def run(traced, values, other, traced_out):
        plain = jq.dequantize(other) if isinstance(other, jq.QArray) else other
        concrete = function(jq.QArray(traced.codes, x.qparams), other, out=out)
        return function(values, plain), concrete, function(traced, other, out=traced_out) if trace_scales else concrete

    meaning, concrete, traced = jax.jit(run)(x, reals(x), other, out)
    np.testing.assert_allclose(meaning, expected, atol=2e-5 * np.abs(reals(x)).max())
    assert_within_one_code(concrete, meaning)
    np.testing.assert_array_equal(traced.codes, concrete.codes)


@pytest.mark.parametrize(
    ("dtype", "strides", "dilation", "padding", "widths"),
    [
        ("int8", (1, 1), (1, 1), "SAME", ((1, 1), (0, 1))),
        ("uint8", (2, 1), (1, 3), "VALID", ((0, 0), (0, 0))),
        ("int16", (1, 3), (2, 1), ((3, 0), (1, 1)), ((3, 0), (1, 1))),
    ],
)
def test_dilation2d(dtype, strides, dilation, padding, widths):
    rng, x, _ = case(0, (2, 17, 20, 5), dtype)
    kernel, out = random_kernel(rng, (3, 2, 5), dtype != "uint8"), random_qparams(rng, dtype, 0.08, 1.2)
    out, first = out.replace(zero_point=(out.qmin + out.qmax + 1) // 2), dtype == "uint8"
    structure = np.full((2 * dilation[0] + 1, dilation[1] + 1, 5), -np.inf)
    structure[:: dilation[0], :: dilation[1]] = reals(kernel)
    padded = np.pad(reals(x), [(0, 0), *widths, (0, 0)], constant_values=-np.inf)
    planes = [ndimage.grey_dilation(padded[..., c], structure=structure[None, ::-1, ::-1, c]) for c in range(5)]
    inner = [slice((n - 1) // 2, -(n // 2), step) for n, step in zip(structure.shape, strides)]
    expected = np.stack(planes, -1)[:, *inner]

    def dilate(x, kernel, out=None):
        if first:
            x, kernel = jq.transpose(x, (0, 3, 1, 2)), jq.transpose(kernel, (2, 0, 1))
        y = jq.dilation2d(x, kernel, out=out, strides=strides, padding=padding, dilation=dilation, channels_first=first)
        return jq.transpose(y, (0, 2, 3, 1)) if first else y

    check(dilate, x, kernel, out, expected, trace_scales=dtype == "int8")


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("method", ["bilinear", "nearest"])
def test_grid_sample(method, padding, corners):
    seed = len(padding) + corners + len(method)
    rng, x, out = case(seed, (2, 11, 14, 3), DTYPES[seed % 3])
    grid = rng.normal(0, 1.5, (2, 24, 20, 2)).astype(np.float32)
    expected = run_onnx("GridSample", nchw(reals(x)), grid, mode=method, padding_mode=padding, align_corners=corners)

    def sample(x, grid, out=None):
        return jq.grid_sample(x, grid, out=out, method=method, padding=padding, align_corners=corners)

    check(sample, x, grid, out, nhwc(expected), trace_scales=corners and padding == "zeros")


def test_grid_sample_channels_first_with_a_quantized_grid():
    rng, x, out = case(1, (2, 3, 40, 57), "int16")
    grid = random_qarray(rng, (2, 2, 30, 30), jq.QParams(0.009, 3))
    expected = run_onnx("GridSample", reals(x), nhwc(reals(grid)), align_corners=True)
    check(
        lambda x, grid, out=None: jq.grid_sample(x, grid, out=out, channels_first=True),
        x,
        grid,
        out,
        expected,
    )


def test_grid_sample_at_ties_and_far_away():
    x = jq.QArray([[[[10], [20], [30]]]], jq.QParams(1.0, 5))
    grid = np.float32([[[[g, 0] for g in (-0.5, 0.5, 1e30, -np.inf, np.nan)]]])

    def sample(grid):
        options = [{"method": "nearest"}, {}, {"padding": "border"}]
        return [jq.grid_sample(x, grid, **given).codes.ravel() for given in options]

    assert np.array(jax.jit(sample)(grid)).tolist() == [
        [10, 30, 5, 5, 5],
        [15, 25, 5, 5, 5],
        [15, 25, 30, 10, 5],
    ]


def random_boxes(rng):
    """In twice the coordinates of a 12×15 image: inside it, across its edges, beyond it and malformed."""
    corners = rng.uniform(-6, 26, (12, 2))
    boxes = np.hstack([rng.integers(0, 2, (12, 1)), corners, corners + rng.uniform(0.2, 24, (12, 2))])
    odd = [
        [0, 9.3, 8.1, 4.2, 3.3],
        [1, 5.2, 5.4, 5.2, 5.4],
        [1, -90.3, -70.1, 151.7, 99.2],
        [0, 70, 70, 99, 99],
    ]
    return np.float32([*boxes, *odd])


def onnx_roi_align(x, boxes, size, ratio, aligned):
    return run_onnx(
        "RoiAlign",
        nchw(reals(x)),
        boxes[:, 1:],
        boxes[:, 0].astype(np.int64),
        output_height=size[0],
        output_width=size[1],
        sampling_ratio=ratio,
        spatial_scale=0.5,
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
    )


@pytest.mark.parametrize(
    ("mode", "ratio", "aligned", "dtype"),
    [
        ("average", 0, False, "int16"),
        ("average", 0, True, "int8"),
        ("average", 3, True, "uint8"),
        ("max", 0, False, "int16"),
        ("max", 2, True, "int8"),
    ],
)
def test_roi_align(mode, ratio, aligned, dtype):
    rng, x, out = case(ratio, (2, 12, 15, 4), dtype)
    boxes, size = random_boxes(rng), np.array([3, 2])
    expected = onnx_roi_align(x, boxes, size.tolist(), ratio, aligned)
    for index, box in enumerate(boxes if mode == "max" else []):
        # ONNX's own max is another function, but its average over bins of one sample gives the samples.
        extent = np.maximum((box[[4, 3]] - box[[2, 1]]) / 2, 1)
        counts = np.array([ratio] * 2) if ratio else np.ceil(extent / size).astype(int)
        samples = onnx_roi_align(x, box[None], (size * counts).tolist(), 1, aligned)
        expected[index] = samples.reshape(4, 3, counts[0], 2, counts[1]).max((2, 4))

    def pool(x, boxes, out=None):
        return jq.roi_align(
            x, boxes, size, out=out, spatial_scale=0.5, sampling_ratio=ratio, mode=mode, aligned=aligned
        )

    check(pool, x, boxes, out, nhwc(expected))


def test_roi_align_of_traced_boxes_that_are_unused_or_enormous():
    x = jq.QArray(np.full((1, 2, 300, 300), 32767), jq.QParams(1.0, -7, "int16"))
    rows = [
        [0, 0, 0, 299, 299],
        [-1, 0, 0, 2, 2],
        [1, 0, 0, 2, 2],
        [0, np.nan, 0, 2, 2],
        [0, -1e30, 0, 1e30, 2],
    ]
    y = jax.jit(lambda x, boxes: jq.roi_align(x, boxes, 1, channels_first=True))(x, np.float32(rows))
    assert y.shape == (5, 2, 1, 1)
    assert np.asarray(y.codes)[:, 0].ravel().tolist() == [32767, -7, -7, -7, -7]


@pytest.mark.parametrize("options", [{"mode": "max"}, {"sampling_ratio": 2, "aligned": True}])
def test_roi_align_gradients(options):
    x = np.random.default_rng(0).normal(size=(2, 5, 6, 2)).astype(np.float32)
    boxes = np.float32([[0, 0.3, 0.2, 4.6, 3.9], [1, -2.4, 1.1, 9.2, 3]])
    testing.check_grad(jax.jit(lambda x, boxes: jq.roi_align(x, boxes, 2, **options)), x, boxes, argnums=0)


def test_grid_sample_gradients_reach_quantized_data_and_grids():
    rng, x, _ = case(0, (2, 4, 5, 2), "int8")
    grid = random_qarray(rng, (2, 3, 3, 2), jq.QParams(0.0213))
    sample = jax.jit(lambda x, grid: jq.grid_sample(x, grid, padding="reflection", align_corners=False))
    testing.check_grad(sample, x, grid, reference=sample)


X = jq.QArray(np.zeros((1, 4, 4, 3), np.int8), jq.QParams(1.0))
GRID, BOXES, KERNEL = np.zeros((1, 5, 5, 2)), np.zeros((1, 5)), np.zeros((2, 2, 3), np.int8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jq.dilation2d(X, KERNEL[0]), "ranks 4 and 3"),
        (lambda: jq.dilation2d(X, KERNEL[..., :2]), "3 channels and the kernel 2"),
        (lambda: jq.dilation2d(X.codes, KERNEL, padding=2), "Use less padding"),
        (
            lambda: jq.dilation2d(X, jq.QArray(KERNEL, jq.QParams([1, 2], axis=0)), out=X.qparams),
            "spatial axis",
        ),
        (lambda: jq.grid_sample(X, GRID, method="bicubic"), "method='bicubic'"),
        (lambda: jq.grid_sample(X, GRID, padding="wrap"), "padding='wrap'"),
        (lambda: jq.grid_sample(X, nchw(GRID)), r"Expected \(1, height, width, 2\)"),
        (lambda: jq.grid_sample(X, GRID, channels_first=True), r"Expected \(1, 2, height, width\)"),
        (lambda: jq.roi_align(X, BOXES[:, 1:], 2), r"\(K, 5\)"),
        (lambda: jq.roi_align(X, BOXES + 1, 2), r"box 0 is .*index in \[0, 1\)"),
        (lambda: jq.roi_align(X, [[0, 0, 0, np.inf, 1]], 2), "finite corners"),
        (lambda: jq.roi_align(X, jq.QArray(np.int8(BOXES), X.qparams), 2), "must be a plain array"),
        (lambda: jq.roi_align(X, BOXES, 0), "output_size=0"),
        (lambda: jq.roi_align(X, BOXES, 2, mode="mean"), "mode='mean'"),
        (lambda: jq.roi_align(X, BOXES, 2, spatial_scale=0), "spatial_scale=0"),
        (lambda: jq.roi_align(X, BOXES, 2, sampling_ratio=1.5), "sampling_ratio=1.5"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
