"""The placement report against real Vela, on both sides of each limit."""

import collections
import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jqops as jq
from jqops import ethos_u, tflite
from tests import support, vela

Q, OTHER = jq.QParams(0.02, 3), jq.QParams(0.05, -7)
Q16, OTHER16 = jq.QParams(2e-4, 0, np.int16), jq.QParams(5e-4, 0, np.int16)
U8, Q32 = jq.QParams(0.02, 100, np.uint8), jq.QParams(1e-4, 0, np.int32)
IMAGE = (1, 12, 12, 4)


def weights(*shape, code=1):
    return jq.QArray(np.full(shape, code, np.int8), jq.QParams(0.001))


def summing_to(total):
    """A dense kernel whose absolute values have this sum."""
    codes = np.full((65536, 1), -127, np.int8)
    codes[: total - 127 * 65536] = -128
    return jq.QArray(codes, jq.QParams(0.001))


def case(limit, function, *shapes, qparams=Q):
    """`limit` is text from the reason for staying on the CPU, or None for a graph that is all on the NPU."""
    return limit, function, shapes or [IMAGE], qparams


def conv(limit, shape=IMAGE, kernel=(3, 3, 4, 4), qparams=Q, function=jq.conv2d, **options):
    return case(limit, lambda x: function(x, weights(*kernel), out=qparams, **options), shape, qparams=qparams)


def transposed(limit, *args, **options):
    return conv(limit, *args, function=jq.conv_transpose2d, **options)


def pool(limit, function, window, shape=IMAGE, **options):
    return case(limit, lambda x: function(x, window, **options), shape)


def resize(limit, function, size, shape=(1, 4, 4, 2), **options):
    return case(limit, lambda x: function(x, size, **options), shape)


def matmul(limit, a, b, qparams=Q):
    return case(limit, lambda a, b: jq.batch_matmul(a, b, out=qparams), a, b, qparams=qparams)


CASES = {
    "conv": conv(None, activation="relu6"),
    "conv int16": conv(None, qparams=Q16),
    "conv uint8": conv(None, qparams=U8),
    "conv batch": conv(None, (2, 12, 12, 4)),
    "conv grouped": conv(None, kernel=(3, 3, 2, 4), groups=2),
    "conv dilation 3": conv(None, dilation=3),
    "conv stride 3": conv(None, (1, 13, 13, 4), strides=3),
    "conv stride 4": conv("limit is 3", (1, 13, 13, 4), strides=4),
    "conv stride 4 valid": conv(None, strides=4, padding="VALID"),
    "conv stride 4 dilated": conv("limit is 3", strides=4, padding="VALID", dilation=2),
    "conv stride 4 one column": conv(None, (1, 12, 4, 4), strides=(1, 4)),
    "conv tall kernel": conv(None, (1, 70, 2, 1), (65, 1, 1, 1)),
    "depthwise stride 3": conv(None, kernel=(3, 3, 1, 4), groups=4, strides=3),
    "depthwise stride 4": conv("is 3", kernel=(3, 3, 1, 4), groups=4, strides=4, padding="VALID"),
    "depthwise multiplier": conv(None, kernel=(3, 3, 1, 8), groups=4),
    "transposed 1": transposed(None),
    "transposed 2": transposed(None, strides=2),
    "transposed 2 valid": transposed(None, strides=2, padding="VALID"),
    "transposed 3": transposed("(2, 2)", strides=3),
    "transposed 1x2": transposed("(2, 2)", strides=(1, 2)),
    "transposed row": transposed(None, (1, 1, 12, 4), (1, 3, 4, 4), strides=(1, 2)),
    "transposed column": transposed(None, (1, 12, 1, 4), (3, 1, 4, 4), strides=(2, 1)),
    "weight sum at": case(None, lambda x: jq.dense(x, summing_to(8323072), out=Q), (1, 65536)),
    "weight sum past": case("8323072", lambda x: jq.dense(x, summing_to(8323073), out=Q), (1, 65536)),
    "bias at": case(None, lambda x: jq.dense(x, weights(4, 1), np.array([2**39 - 1]), out=Q16), qparams=Q16),
    "bias past": case(
        str(2**40 - 1),
        lambda x: jq.dense(x, weights(4, 1), np.array([2**40]), out=Q16.replace(scale=Q16.scale * 2)),
        qparams=Q16,
    ),
    "dense variable kernel": case(None, lambda x, w: jq.dense(x, w, out=Q), (2, 4), (4, 3)),
    "matmul": matmul(None, (2, 3, 4), (2, 4, 5)),
    "matmul int16": matmul("int8", (2, 3, 4), (2, 4, 5), Q16),
    "matmul wide": matmul("65536", (1, 1, 2), (1, 2, 65537)),
    "average 8 padded": pool(None, jq.avg_pool2d, 8, strides=1, padding="SAME"),
    "average 9 padded": pool("8×8", jq.avg_pool2d, (1, 9), strides=1, padding="SAME"),
    "average 9": pool(None, jq.avg_pool2d, 9),
    "average counting padding": pool(None, jq.avg_pool2d, 9, strides=1, padding="SAME", count_padding=True),
    "average rescaled": pool(None, jq.avg_pool2d, 2, out=OTHER),
    "average 256 high": pool(None, jq.avg_pool2d, (256, 1), (1, 260, 1, 1)),
    "average 257 high": pool("256", jq.avg_pool2d, (257, 1), (1, 260, 1, 1)),
    "max 257 wide": pool(None, jq.max_pool2d, (1, 257), (1, 1, 260, 1)),
    "max 257 high": pool("256", jq.max_pool2d, (257, 1), (1, 260, 1, 1)),
    "max area at": pool(None, jq.max_pool2d, 256, (1, 256, 256, 1)),
    "max area past": pool("65536", jq.max_pool2d, (256, 257), (1, 256, 257, 1)),
    "max stride 4": pool(None, jq.max_pool2d, 4),
    "max stride 5 padded": pool("limit is 3", jq.max_pool2d, 5, padding="SAME"),
    "global pools": case(None, lambda x: (jq.global_avg_pool2d(x), jq.global_max_pool2d(x))),
    "mean large": case(None, lambda x: jq.mean(x, (1, 2)), (1, 256, 400)),
    "mean channels": case(None, lambda x: jq.mean(x, 3)),
    "mean batch": case("limit is 1", lambda x: jq.mean(x, (1, 2)), (2, 4, 4, 4)),
    "mean prime at": case(None, lambda x: jq.mean(x, 1), (1, 4093)),
    "mean prime past": case("4096", lambda x: jq.mean(x, 1), (1, 4099)),
    "reductions": case(None, lambda x: (jq.reduce_sum(x, (1, 2), out=OTHER), jq.reduce_min(x, (1, 3)))),
    "argmax 127": case(None, lambda x: jq.argmax(x, -1), (1, 127)),
    "argmax 128": case("127", lambda x: jq.argmax(x, -1), (1, 128)),
    "argmax rows": case("last", lambda x: jq.argmax(x, 1)),
    "broadcast": case(None, lambda a, b: jq.subtract(a, b, out=OTHER), (1, 3, 1, 4), (1, 1, 5, 4)),
    "scalars": case("rank 0", lambda a: jq.add(a, a, out=OTHER), ()),
    "long axis": case(None, lambda a: jq.multiply(a, a, out=OTHER), (1, 70000)),
    "maximum rescaled": case(None, lambda a, b: jq.maximum(a, b, out=OTHER), IMAGE, IMAGE),
    "requantize int16": case(None, lambda x: jq.requantize(x, Q16)),
    "requantize int32": case("int32", lambda x: jq.requantize(x, Q), qparams=Q32),
    "activations": case(None, lambda x: [f(x) for f in (jq.relu, jq.relu6, jq.sigmoid, jq.tanh, jq.hard_swish)]),
    "activations int16": case(None, lambda x: (jq.tanh(x), jq.leaky_relu(x, out=OTHER16)), qparams=Q16),
    "clip, leaky, rsqrt": case(None, lambda x: (jq.clip(x, -0.3, 0.7), jq.leaky_relu(x), jq.rsqrt(x, out=OTHER))),
    "signs": case(None, lambda x: (jq.negative(x), jq.abs(x, out=Q), jq.abs(x, out=OTHER), jq.prelu(x, weights(4)))),
    "signs int16": case(None, lambda x: (jq.abs(x, out=Q16), jq.prelu(x, weights(4), out=OTHER16)), qparams=Q16),
    "tile": case(None, lambda x: jq.tile(x, (2, 1, 12))),
    "l2_normalize": case("L2_NORMALIZATION", jq.l2_normalize),
    "lookup": case("GATHER", lambda x: jq.lookup(x, jnp.sin, out=OTHER)),
    "gelu and exp": case(None, lambda x: (jq.gelu(x, out=OTHER), jq.exp(x, out=OTHER))),
    "softmax at": case(None, jq.softmax, (1, 256, 256, 2)),
    "softmax past": case("65536", jq.softmax, (1, 256, 257, 2)),
    "log_softmax": case("LOG_SOFTMAX", jq.log_softmax),
    "join and pad": case(None, lambda x: jq.pad(jq.concatenate([x, x], 3, out=OTHER), 1, value=0.5)),
    "slice rows": case(None, lambda x: jq.strided_slice(x, [0, 1, 1], [1, 9, 9], [1, 2, 3])),
    "slice channels": case("height and width", lambda x: jq.strided_slice(x, [0] * 4, [9] * 4, [1, 1, 1, 2])),
    "slice reversed": case("negative", lambda x: jq.strided_slice(x, [0, 9], [1, 0], [1, -1])),
    "gather": case("GATHER", lambda x: jq.gather(x, [2, 0], 1)),
    "depth_to_space": case("DEPTH_TO_SPACE", lambda x: jq.depth_to_space(x, 2)),
    "transpose at": case(None, jq.transpose, (2, 65536)),
    "transpose past": case("65536", jq.transpose, (2, 65537)),
    "transpose rank 4 at": case(None, lambda x: jq.transpose(x, (1, 0, 2, 3)), (2, 2, 256, 256)),
    "transpose rank 4 past": case("65536", lambda x: jq.transpose(x, (1, 0, 2, 3)), (2, 2, 256, 257)),
    "nearest 8": resize(None, jq.resize_nearest, 32),
    "nearest 16": resize("2, 4 or 8", jq.resize_nearest, 64),
    "nearest 3": resize("2, 4 or 8", jq.resize_nearest, 12),
    "nearest uneven": resize("one factor", jq.resize_nearest, (8, 16)),
    "bilinear corners": resize(None, jq.resize_bilinear, 13, align_corners=True, half_pixel_centers=False),
    "bilinear centers 2": resize(None, jq.resize_bilinear, 8, half_pixel_centers=True),
    "bilinear centers 4": resize("2 with", jq.resize_bilinear, 16, half_pixel_centers=True),
    "bilinear one pixel": resize(None, jq.resize_bilinear, (3, 5), (1, 1, 1, 2)),
}


def captured(function, shapes, qparams):
    examples = [jq.QArray(np.zeros(shape, qparams.dtype), qparams) for shape in shapes]
    return jq.capture(function, *examples).with_target("ethos_u")


def assert_agrees_with_vela(graph, folder):
    tflite.save(graph, folder / "model.tflite")
    for accelerator in vela.ACCELERATORS:
        report = ethos_u.placement(graph, accelerator)
        expected = vela.cpu_operators(folder / "model.tflite", accelerator)
        assert collections.Counter(report.cpu_operators) == collections.Counter(expected), report
    return report


@pytest.mark.parametrize("name", CASES)
def test_report_agrees_with_vela(name, tmp_path):
    limit, *definition = CASES[name]
    report = assert_agrees_with_vela(captured(*definition), tmp_path)
    reasons = [node.reason for node in report.nodes if node.device != "npu"]
    assert reasons == [] if limit is None else limit in reasons[0], report


@pytest.mark.parametrize("accelerator", ethos_u.ACCELERATORS)
def test_every_size_has_the_same_limits(accelerator, tmp_path):
    graph = captured(lambda x: [jq.avg_pool2d(x, n, strides=1, padding="SAME") for n in (8, 9)], [IMAGE], Q)
    tflite.save(graph, tmp_path / "model.tflite")
    assert [node.device for node in ethos_u.placement(graph, accelerator).nodes] == ["npu", "cpu"]
    assert vela.cpu_operators(tmp_path / "model.tflite", accelerator) == ["AVERAGE_POOL_2D"]


def test_a_file_for_micro_is_placed_too(tmp_path):
    graph = captured(lambda x: (jq.abs(x, out=OTHER), jq.prelu(x, weights(4))), [IMAGE], Q).with_target("tflite_micro")
    report = assert_agrees_with_vela(graph, tmp_path)
    assert report.operations == ("ABS", "PRELU") and all("with_target" in node.reason for node in report.nodes)


def test_real_models_agree_with_vela(tmp_path):
    paths = sorted(support.data_folder("tflite").glob("*.tflite"))
    assert paths
    for path in paths:
        assert assert_agrees_with_vela(tflite.load(path, target="ethos_u"), tmp_path).cpu_operators == ()


@pytest.mark.parametrize(
    ("limit", "function", "shapes", "qparams"),
    [
        case("65536", lambda x: jq.dense(x, weights(65537, 1), out=Q16), (1, 65537), qparams=Q16),
        case("not constant", lambda x, w: jq.conv2d(x, w, out=Q), IMAGE, (1, 1, 4, 4), qparams=jq.QParams(0.1)),
        case("65536", lambda x: jq.mean(x, 1), (1, 2, 65537)),
        case("batch of 2", lambda x: jq.argmax(x, 3), (2, 3, 3, 4)),
        resize("batch of 2", jq.resize_nearest, 8, (2, 4, 4, 2)),
        conv("legalize", kernel=(5, 5, 4, 4), strides=4, padding=2),
    ],
)
def test_what_stops_vela_is_unsupported(limit, function, shapes, qparams, tmp_path):
    graph = captured(function, shapes, qparams)
    (node,) = ethos_u.placement(graph).nodes
    assert node.device == "unsupported" and limit in node.reason
    tflite.save(graph, tmp_path / "model.tflite")
    for accelerator in vela.ACCELERATORS:
        with pytest.raises(RuntimeError, match="could not run on NPU"):
            vela.compiled(tmp_path / "model.tflite", accelerator)


def test_a_bias_that_vela_would_cut_is_unsupported():
    graph = captured(lambda x: jq.dense(x, weights(4, 1), np.array([-(2**39) - 1]), out=Q16), [IMAGE], Q16)
    (node,) = ethos_u.placement(graph).nodes
    assert node.device == "unsupported" and "40 bits" in node.reason


def test_a_node_that_no_file_can_hold_is_reported_beside_the_others():
    graph = jq.capture(lambda x: jq.relu(ethos_u.identity(x, out=OTHER, rounding="TRUNCATE")), jq.QArray([[1, 2]], Q))
    report = ethos_u.placement(graph)
    assert report.nodes[0].device == "unsupported" and "truncate" in report.nodes[0].reason
    assert json.loads(json.dumps(dataclasses.asdict(report)))["nodes"][0]["operator"] == "requantize"
    assert report.nodes[0].reason in str(report)


def test_another_targets_rounding_is_pointed_out():
    def model(x):
        y = jq.relu(jq.dense(x, jq.quantize_kernel(np.ones((2, 2))), out=OTHER))
        return jq.sigmoid(jq.dense(jq.relu(y, out=Q), weights(2, 2), out=Q))

    graph = jq.capture(model, jq.QArray([[1, 2]], Q))
    legal, report = ethos_u.legalize(graph)
    assert legal.target.name == "tflite_micro"
    assert ["with_target" in node.reason for node in report.nodes] == [False, False, True, True, True]


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"expected a jq\.Graph"):
        ethos_u.placement(jax.nn.relu)
    with pytest.raises(ValueError, match=r"ethos-u85-256.*ethos-u55-128"):
        ethos_u.legalize(captured(jq.relu, [IMAGE], Q), "ethos-u85-256")
