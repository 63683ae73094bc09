"""Loading and saving loses nothing of a file, and stores nothing twice."""

import copy
import io
import pickle
import zipfile

import numpy as np
import pytest
from ai_edge_litert import interpreter as litert
from ai_edge_litert import schema_py_generated as schema

import jqops as jq
from jqops import ethos_u
from tests import micro, vela
from tests.tflite_cases import File, assert_same, codes, loaded, packed, parsed, saved

pytestmark = pytest.mark.usefixtures("quick_compiles")

METADATA = {b"min_runtime_version": b"1.5.0\0", b"TFLITE_METADATA": bytes(range(40)), "größe".encode(): b""}


def signature(key, file, subgraph=0):
    inputs, outputs = (
        [schema.TensorMapT(name=f"{key}_{index}", tensorIndex=index) for index in side]
        for side in (file.graph.inputs, file.graph.outputs)
    )
    return schema.SignatureDefT(inputs=inputs, outputs=outputs, signatureKey=key, subgraphIndex=subgraph)


@pytest.fixture
def file():
    file = File()
    x, rows = file.input((1, 2, 3), "int8", 0.5), file.tensor((1, 6), "int8", 0.5)
    file.apply("RESHAPE", [x, file.constant([-1, 6])], rows, output=False)
    bounds = [file.constant(each) for each in ([0, 1], [0, 5], [1, 1])]
    file.apply("STRIDED_SLICE", [rows, *bounds], file.tensor((1, 4), "int8", 0.5), "StridedSlice", endMask=1)
    for tensor in file.graph.tensors:
        tensor.shapeSignature = None if tensor.buffer else [-1, *tensor.shape[1:]]
    count = len(file.graph.tensors)
    plan = np.array([1, 1, count, *[-1] * count], np.int32).tobytes()
    file.model.metadata, file.model.description = [], "By another converter."
    for name, data in (METADATA | {b"OfflineMemoryAllocation": plan}).items():
        file.model.metadata.append(schema.MetadataT(name=name, buffer=len(file.model.buffers)))
        file.model.buffers.append(schema.BufferT(data=np.frombuffer(data, np.uint8)))
    file.model.signatureDefs = [signature("first", file), signature("alias", file)]
    return file


def with_labels(content, labels=b"cat\ndog\n", compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(whole := io.BytesIO(content), "a", compression) as archive:
        archive.writestr("labels.txt", labels)
    return whole.getvalue()


@pytest.mark.parametrize(
    "change",
    [
        lambda graph: graph.with_target("litert").with_batch_size(2),
        lambda graph: pickle.loads(pickle.dumps(graph)),
        lambda graph: ethos_u.legalize(graph)[0],
    ],
)
def test_all_that_a_file_holds_is_kept(change, file, tmp_path):
    content = saved(change(loaded(with_labels(file.content), tmp_path)), tmp_path)
    content = saved(loaded(content, tmp_path), tmp_path)
    model = parsed(content)
    buffers = [b"" if buffer.data is None else bytes(buffer.data) for buffer in model.buffers]
    assert {entry.name: buffers[entry.buffer] for entry in model.metadata} == METADATA
    assert model.description == b"By another converter. jqops, for target tflite_micro"
    assert zipfile.ZipFile(io.BytesIO(content)).read("labels.txt") == b"cat\ndog\n"
    shapes = [tensor.shapeSignature.tolist() for tensor in model.subgraphs[0].tensors if not tensor.buffer]
    assert shapes == [[-1, 2, 3], [-1, 6], [-1, 4]]

    x = file.random((5, 2, 3), "int8")
    interpreter = litert.Interpreter(model_content=content)
    for key in ("first", "alias"):
        (name, y), *_ = interpreter.get_signature_runner(key)(**{f"{key}_0": x}).items()
        assert name == f"{key}_{file.graph.outputs[0]}"
        np.testing.assert_array_equal(y, x.reshape(5, 6)[:, 1:5])


def test_a_second_subgraph_is_not_lost_silently(file, tmp_path):
    other = copy.deepcopy(file.graph)
    other.operators, other.outputs = other.operators[:1], other.operators[0].outputs
    file.model.subgraphs.append(other)
    file.graph = other
    file.model.signatureDefs.append(signature("second", file, 1))
    with pytest.raises(ValueError, match=r"further signatures, \['second'\].*signature='first'"):
        saved(loaded(file.content, tmp_path), tmp_path)
    with pytest.raises(ValueError, match=r"no signature 'third'.*'second'"):
        loaded(file.content, tmp_path, signature="third")
    content = saved(loaded(file.content, tmp_path, signature="second"), tmp_path)
    assert [each.signatureKey for each in parsed(content).signatureDefs] == [b"second"]
    assert_same(micro.run_micro(content, *file.fed), [file.fed[0].reshape(1, 6)])


def test_bad_zipped_files_are_refused(file, tmp_path):
    with pytest.raises(ValueError, match="zipped onto it cannot be read"):
        loaded(with_labels(file.content).replace(b"cat", b"rat"), tmp_path)
    with pytest.raises(ValueError, match="zipped onto it are too large"):
        loaded(with_labels(file.content, bytes(2**26 + 2**20), zipfile.ZIP_DEFLATED), tmp_path)


def test_each_constant_is_stored_once(tmp_path):
    weights, bias = np.random.default_rng(0).normal(size=(96, 96)), np.ones(96)

    def model(x):
        for scale in (0.5, 4.0, 40.0):
            x = jq.dense(x, jq.quantize_kernel(weights), bias, out=jq.QParams(scale))
        return jq.dense(x, jq.quantize_kernel(weights * 2), out=jq.QParams(800.0))  # the same codes, at other scales

    x = jq.QArray([np.arange(96) - 48], jq.QParams(0.05))
    graph = jq.capture(model, x)
    content = saved(graph, tmp_path)
    buffers = [bytes(buffer.data) for buffer in parsed(content).buffers[1:]]
    assert len(set(buffers)) == len(buffers) and len(content) < 2.2 * weights.size
    assert_same(micro.run_micro(content, x.codes), codes(graph(x)))

    # Vela makes the same program of it as of a file in which each operand has its own tensor and buffer.
    apart = parsed(content)
    tensors = apart.subgraphs[0].tensors
    for operator in apart.subgraphs[0].operators:
        operator.inputs = operator.inputs.copy()
        for position in (1, 2):
            tensors.append(copy.copy(tensors[operator.inputs[position]]))
            apart.buffers.append(apart.buffers[tensors[-1].buffer])
            tensors[-1].buffer, operator.inputs[position] = len(apart.buffers) - 1, len(tensors) - 1
    assert records(content) == records(packed(apart))


def records(content):
    """The weights, and the biases with their multipliers, that each NPU operation reads."""
    operations, constants = vela.npu_program(content)
    parts = [
        (each[f"{kind}_BASE"][0], each[f"{kind}_LENGTH"][0]) for each in operations for kind in ("WEIGHT", "SCALE")
    ]
    return [constants[start : start + length] for start, length in parts]
