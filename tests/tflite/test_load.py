"""Files of other converters load, and give what TFLite Micro gives; or LiteRT, where Micro lacks a kernel."""

import jax
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import jqops as jq
from tests import micro
from tests.tflite_cases import File, assert_same, codes, loaded, run, saved

IN, OUT = ("int8", 0.05, -3), ("int8", 0.4, 7)
WINDOW = {"strideH": 1, "strideW": 1}


def check(file, folder, runtime="tflite_micro", **options):
    """The graph, and the file saved from it, equal the runtime."""
    count = len(file.graph.outputs)
    expected, graph = run(file.content, file.fed, count, runtime), loaded(file.content, folder, **options)
    assert_same(codes(graph(*file.fed)), expected)
    assert_same(run(saved(graph, folder), file.fed, count, runtime), expected)
    return graph


def test_movement(tmp_path):
    file = File()
    x, known = file.input((1, 4, 6, 4), *IN), file.constant

    def like(*shape):
        return file.tensor(shape, *IN)

    masks = {"beginMask": 0b0101, "endMask": 0b0110, "shrinkAxisMask": 0b1000}
    bounds = [known([9, -3, 0, -2]), known([1, 0, 0, 0]), known([1, 2, -2, 1])]
    file.apply("STRIDED_SLICE", [x, *bounds], like(1, 2, 3), "StridedSlice", **masks)
    file.apply("SLICE", [x, known([0, 1, 2, 0]), known([1, 2, -1, 3])], like(1, 2, 4, 3))
    halves = file.apply("SPLIT", [known(-2), x], [like(1, 4, 3, 4), like(1, 4, 3, 4)], "Split", numSplits=2)
    file.apply("SPLIT_V", [x, known([1, -1]), known(1)], [like(1, 1, 6, 4), like(1, 3, 6, 4)], "SplitV", numSplits=2)
    file.apply("PACK", halves[::-1], like(1, 4, 2, 3, 4), "Pack", valuesCount=2, axis=2)
    file.apply("UNPACK", [x], [like(1, 4, 6) for _ in range(4)], "Unpack", num=4, axis=-1)
    file.apply("EXPAND_DIMS", [x, known(2)], like(1, 4, 1, 6, 4))
    file.apply("SQUEEZE", [x], like(4, 6, 4), "Squeeze")
    file.apply("PADV2", [x, known([[0, 0], [1, 0], [0, 2], [0, 0]]), known(-100, *IN)], like(1, 5, 8, 4))
    for mode in (0, 1):
        file.apply("MIRROR_PAD", [x, known([[0, 0], [2, 1], [0, 3], [0, 0]])], like(1, 7, 9, 4), "MirrorPad", mode=mode)
    file.apply("REVERSE_V2", [x, known([2])], like(1, 4, 6, 4))
    file.apply("SPACE_TO_DEPTH", [x], like(1, 2, 3, 16), "SpaceToDepth", blockSize=2)
    blocks = file.apply("SPACE_TO_BATCH_ND", [x, known([2, 3]), known([[0, 0], [0, 0]])], like(6, 2, 2, 4))
    file.apply("BATCH_TO_SPACE_ND", [blocks, known([3, 2]), known([[1, 0], [0, 1]])], like(1, 5, 3, 4))
    rows = file.input((1, 3), "int32", data=[[4, 0, 4]])
    file.apply("GATHER", [known((5, 2), *IN), rows], like(1, 3, 2), "Gather")
    graph = check(file, tmp_path)

    # Though it moves the leading axis about, it runs at any batch size.
    batch = [file.random((2, 4, 6, 4), "int8"), np.array([[1, 2, 3], [0, 0, 4]], np.int32)]
    second = run(file.content, [each[1:] for each in batch], len(file.graph.outputs))
    for actual, expected in zip(codes(graph(*batch)), second):
        np.testing.assert_array_equal(actual[1].reshape(expected.shape), expected)


@pytest.mark.parametrize(("dtype", "runtime"), [("int8", "tflite_micro"), ("int8", "litert"), ("uint8", "litert")])
def test_signs_tiles_and_lengths(dtype, runtime, tmp_path):
    file, shape, middle = File(), (1, 50, 20, 3), 128 * (dtype == "uint8")
    own, out = (dtype, 0.05, middle - 3), (dtype, 0.07, middle + 9)
    # LiteRT's NEG wraps around at the lowest code.
    x = file.input(shape, *own, data=file.random(shape, dtype).clip(middle - 127))
    file.apply("PRELU", [x, file.constant((1, 1, 3), dtype, 0.01, middle + 5)], file.tensor(shape, *out))
    file.apply("L2_NORMALIZATION", [x], file.tensor(shape, dtype, 2**-7, middle), "L2Norm")
    if runtime == "litert":
        file.apply("TILE", [x, file.constant([1, 1, 2, 3])], file.tensor((1, 50, 40, 9), *own))
    for code in ("ABS", "NEG")[: 1 + (runtime == "litert")] if dtype == "int8" else ():
        file.apply(code, [x], file.tensor(shape, *out))
    check(file, tmp_path, runtime, target=runtime)


def test_quirks_and_sloppy_metadata(tmp_path):
    file = File()
    x, known = file.input((1, 4, 4, 2), *IN), file.constant
    shape = (1, 4, 4, 2)
    # A kernel zero point that Micro ignores, a dead channel, and a bias with nonsense for parameters.
    kernel = known((3, 3, 3, 2), "int8", [0.01, 0.0, 0.02], 5)
    bias = known([100, -2000, 7], "int32", [1.0, 0.0, 3.0], 0, 3)
    file.apply("CONV_2D", [x, kernel, bias], file.tensor((1, 4, 4, 3), *OUT), "Conv2D", **WINDOW)
    file.apply("CONV_2D", [x, kernel, -1], file.tensor((1, 4, 4, 3), *OUT), "Conv2D", **WINDOW)
    file.apply("FULLY_CONNECTED", [x, known((3, 16), "int8", 0.01, 4), -1], file.tensor((2, 3), *OUT))
    nibbles = known((3, 16), "int8", 0.1)
    file.graph.tensors[nibbles].shape, file.graph.tensors[nibbles].type = [3, 32], schema.TensorType.INT4
    file.apply("FULLY_CONNECTED", [x, nibbles], file.tensor((1, 3), *OUT), "FullyConnected")
    # Kernels that copy codes whatever the scales say.
    pool = {"filterHeight": 99, "filterWidth": 2, "fusedActivationFunction": 3, **WINDOW}
    file.apply("AVERAGE_POOL_2D", [x], file.tensor(shape, "int8", 0.0500004, -3), "Pool2D", **pool)
    file.apply("MAXIMUM", [x, known((2,), *OUT)], file.tensor(shape, "int8", 0.1, 0))
    file.apply("PAD", [x, known([[0, 0], [1, 0], [0, 0], [0, 0]])], file.tensor((1, 5, 4, 2), *OUT))
    file.apply("RELU6", [x], file.tensor(shape, *OUT))
    file.apply("TANH", [x], file.tensor(shape, "int8", 0.0078, 1))
    file.apply("RESHAPE", [x], file.tensor((1, 32)))
    file.apply("MEAN", [x, known([1, -3, 2])], file.tensor((1, 2), *IN), "Reducer", keepDims=False)
    file.apply("SQUARED_DIFFERENCE", [x, file.input(shape, "int8", 0.013, 20)], file.tensor(shape, "int8", 0.2, -128))
    for code in file.model.operatorCodes:
        code.builtinCode = 0  # as before the field existed
    check(file, tmp_path)


def test_shape_arithmetic_and_float_edges(tmp_path):
    file = File()
    x, known = file.input((1, 4, 3), "float32"), file.constant

    def step(code, inputs, shape, *options, kind=("int32",), **fields):
        return file.apply(code, inputs, file.tensor(shape, *kind), *options, output=False, **fields)

    q = step("QUANTIZE", [step("TRANSPOSE", [x, known([0, 2, 1])], (1, 3, 4), kind=("float32",))], (1, 3, 4), kind=IN)
    sizes = step("SHAPE", [q], (3,), "Shape", outType=schema.TensorType.INT32)
    batch, rows, columns = (
        step("STRIDED_SLICE", [sizes, known([at]), known([at + 1]), known([1])], (), "StridedSlice", shrinkAxisMask=1)
        for at in range(3)
    )
    wanted = step("PACK", [batch, step("MUL", [rows, columns], (), "Mul")], (2,), "Pack", valuesCount=2)
    flat = step("RESHAPE", [q, wanted], (1, 12), kind=IN)
    total = step("ADD", [flat, known((12,), *IN)], (1, 12), "Add", kind=OUT)
    file.apply("DEQUANTIZE", [total], file.tensor((1, 12), "float32"))
    expected = micro.run_micro(file.content, *file.fed)[0]
    for declared in ([1, 12], []):  # without a declared shape, the operand has to be worked out
        file.graph.tensors[flat].shape = declared
        graph = loaded(file.content, tmp_path)
        assert [node.op.name for node in graph.nodes] == ["transpose", "reshape", "add"]
    y = jax.jit(lambda x: jq.dequantize(graph(x)))(np.repeat(file.fed[0], 3, 0))
    np.testing.assert_array_equal(y, np.repeat(expected, 3, 0))


def test_arithmetic_on_constants(tmp_path):
    file = File()
    table, known = file.input((16, 2), *IN), file.constant
    a, b = known([7, -7, 7, -7]), known([2, 2, -3, -3])

    def integers(code, inputs, shape=(4,), *options, **fields):
        return file.apply(code, inputs, file.tensor(shape, "int32"), *options, output=False, **fields)

    results = [integers(code, [a, b]) for code in ("DIV", "FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM")]
    results += [
        integers("SUB", [b, known([-1, 3, 0, 2])], (4,), "Sub"),
        integers("NEG", [a]),
        integers("FILL", [known([4]), known(5)]),
        integers("RANGE", [known(6), known(-5), known(-3)]),
        integers("REDUCE_PROD", [known([[1, 2], [-2, 3], [0, 4], [-1, -5]]), known([-1])], (4,), "Reducer"),
    ]
    # Each result picks rows of the input, which shows its values in the output.
    for result in results:
        rows = integers("ADD", [result, known(8)], (4,), "Add")
        file.apply("GATHER", [table, rows], file.tensor((4, 2), *IN), "Gather")
    graph = check(file, tmp_path, "litert", target="litert")
    assert {node.op.name for node in graph.nodes} == {"gather"}


def test_embedding_lookup(tmp_path):
    file = File()
    ids = file.input((4,), "int32", data=[4, 0, 4, 2])
    file.apply("EMBEDDING_LOOKUP", [ids, file.constant((5, 3, 2), *IN)], file.tensor((4, 3, 2), *IN))
    check(file, tmp_path)


def test_transposed_convolution_with_a_shape_input(tmp_path):
    file = File()
    sizes = file.input((4,), "int32", data=[1, 7, 9, 2])
    x = file.input((1, 3, 4, 3), "int16", 1e-4)
    kernel = file.constant((2, 3, 3, 3), "int8", [0.01, 0.02])
    # Results of the size that the input calls for, and of sizes that only Micro accepts.
    for padding, height, width, bias in [(1, 7, 9, "int64"), (0, 6, 7, "int16"), (1, 4, 12, None), (0, 3, 10, None)]:
        operands = [sizes, kernel, x, *([file.constant([900, -30000], bias, 1e-6)] if bias else [])]
        y = file.tensor((1, height, width, 2), "int16", 1e-3)
        file.apply("TRANSPOSE_CONV", operands, y, "TransposeConv", padding=padding, strideH=2, strideW=2)
    assert [tensor.shape for tensor in check(file, tmp_path).inputs] == [(4,), (1, 3, 4, 3)]


def test_legacy_uint8(tmp_path):
    file = File()
    own, out, shape = ("uint8", 0.047, 131), ("uint8", 0.31, 117), (1, 12, 12, 4)
    x, known = file.input(shape, *own), file.constant
    bias = known([100, -2000, 7, 0], "int32", np.float32(0.047) * np.float32(0.0043))

    def weights(*shape):
        return known(shape, "uint8", 0.0043, 141)

    y = file.apply("CONV_2D", [x, weights(4, 3, 3, 4), bias], file.tensor(shape, *out), "Conv2D", **WINDOW)
    depthwise = {"depthMultiplier": 1, "fusedActivationFunction": 3, **WINDOW}
    file.apply(
        "DEPTHWISE_CONV_2D", [x, weights(1, 3, 3, 4), bias], file.tensor(shape, *own), "DepthwiseConv2D", **depthwise
    )
    file.apply("FULLY_CONNECTED", [x, weights(4, 4), bias], file.tensor((144, 4), *own), "FullyConnected")
    pool = {"filterHeight": 2, "filterWidth": 2, **WINDOW}
    file.apply("AVERAGE_POOL_2D", [x], file.tensor(shape, *own), "Pool2D", **pool)
    file.apply("ADD", [x, y], file.tensor(shape, *out), "Add")
    file.apply("CONCATENATION", [x, y], file.tensor((1, 12, 12, 8), *out), "Concatenation", axis=-1)
    file.apply("SOFTMAX", [x], file.tensor(shape, "uint8", 2**-8), "Softmax", beta=1.0)
    file.apply("LOGISTIC", [x], file.tensor(shape, "uint8", 2**-8))
    file.apply("MEAN", [x, known([1, 2])], file.tensor((1, 1, 1, 4), "uint8", 0.01, 131), "Reducer", keepDims=True)
    assert check(file, tmp_path, "litert").target.name == "litert"


def test_what_only_litert_has(tmp_path):
    file = File()
    shape = (1, 4, 64)
    x, known = file.input(shape, *IN, data=np.arange(-128, 128).reshape(shape)), file.constant
    for code in ("EXP", "RELU_N1_TO_1", "RELU_0_TO_1"):
        file.apply(code, [x], file.tensor(shape, "int8", 0.033, -90))
    for approximate in (False, True):
        file.apply("GELU", [x], file.tensor(shape, "int8", 0.021, -110), "Gelu", approximate=approximate)
    masks = {"newAxisMask": 0b001, "ellipsisMask": 0b010}
    bounds = [known([0, 0, 3]), known([0, 0, 9]), known([1, 1, 2])]
    file.apply("STRIDED_SLICE", [x, *bounds], file.tensor((1, 1, 4, 3), *IN), "StridedSlice", **masks)
    check(file, tmp_path, "litert", target="litert")


def test_buffers_after_the_flatbuffer(tmp_path):
    file = File()
    offsets = np.array([5, -9], np.int8)
    file.apply("ADD", [file.input((1, 2), *IN), file.constant(offsets, *IN)], file.tensor((1, 2), *IN), "Add")
    expected = micro.run_micro(file.content, *file.fed)
    file.model.buffers[1] = schema.BufferT(offset=4096, size=2)
    assert_same(codes(loaded(file.content.ljust(4096, b"\0") + offsets.tobytes(), tmp_path)(*file.fed)), expected)
