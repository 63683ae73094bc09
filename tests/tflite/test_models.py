"""Published models give TFLite Micro's and LiteRT's codes at every tensor, and survive load then save.

Set JQOPS_FULL=1 for 100 inputs a model (10 for MobileNetV2); the default is a tenth of that.
"""

import numpy as np
import pytest
from ai_edge_litert import interpreter as litert

from jqops import tflite
from tests import micro, vela
from tests.support import FULL, data_folder
from tests.tflite_cases import parsed, saved

MODELS = {
    "ad01_int8": 100,
    "kws_ref_model": 100,
    "pretrainedResnet_quant": 100,
    "vww_96_int8": 100,
    "mobilenet_v2_quantized_1x3x224x224": 10,
}


def micro_tensors(content):
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime", reason="no wheel for this platform")
    keep = runtime.InterpreterConfig.kPreserveAllTensors
    interpreter = runtime.Interpreter.from_bytes(content, arena_size=2**25, intrepreter_config=keep)

    def run(x, indices):
        interpreter.set_input(x, 0)
        interpreter.invoke()
        return [interpreter.GetTensor(index, 0)["tensor_data"].copy() for index in indices]

    return run


def litert_tensors(content):
    interpreter = litert.Interpreter(
        model_content=content,
        experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=True,
    )
    interpreter.allocate_tensors()

    def run(x, indices):
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in indices]

    return run


def inputs(tensor, count):
    """Noise of many strengths about the zero point, so that not every layer saturates."""
    rng = np.random.default_rng(0)
    strength = np.geomspace(200, 3, count).reshape(-1, *[1] * (len(tensor.shape) - 1))
    centre = np.clip(tensor.qparams.zero_point, -64, 64)
    return (centre + strength * rng.normal(size=(count, *tensor.shape[1:]))).clip(-128, 127).astype(np.int8)


@pytest.mark.filterwarnings("ignore:.*preserve_all_tensors")
@pytest.mark.parametrize("target", ["tflite_micro", "litert"])
@pytest.mark.parametrize("name", MODELS)
def test_every_tensor_equals_the_runtime(name, target):
    path = data_folder("tflite") / f"{name}.tflite"
    if not FULL and target == "litert" and name not in ("ad01_int8", "kws_ref_model"):
        pytest.skip("set JQOPS_FULL=1")
    graph, content = tflite.load(path, target=target), path.read_bytes()
    subgraph = parsed(content).subgraphs[0]
    computed = {subgraph.tensors[op.outputs[0]].name.decode(): int(op.outputs[0]) for op in subgraph.operators}
    x = inputs(graph.inputs[0], MODELS[name] if FULL else MODELS[name] // 10)
    results = {layer: np.asarray(y.codes) for layer, y in graph.intermediates(x).items() if layer in computed}
    assert results.keys() == computed.keys()
    run = (litert_tensors if target == "litert" else micro_tensors)(content)
    for at in range(len(x)):
        for layer, expected in zip(computed, run(x[at : at + 1], computed.values())):
            np.testing.assert_array_equal(results[layer][at : at + 1], expected, layer, strict=True)


@pytest.mark.parametrize("name", MODELS)
def test_load_then_save_changes_nothing_that_runs(name, tmp_path):
    path = data_folder("tflite") / f"{name}.tflite"
    graph, original = tflite.load(path), path.read_bytes()
    copy = saved(graph, tmp_path)
    for x in inputs(graph.inputs[0], 1 if MODELS[name] == 10 else 3)[:, None]:
        for run in (micro.run_micro, micro.run_litert):
            np.testing.assert_array_equal(run(copy, x)[0], run(original, x)[0], strict=True)
    assert len(vela.cpu_operators(copy)) <= len(vela.cpu_operators(original))
    before, after = (parsed(content).subgraphs[0] for content in (original, copy))
    assert len(after.operators) <= len(before.operators)
    for side in ("inputs", "outputs"):
        old, new = ([each.tensors[index].name for index in getattr(each, side)] for each in (before, after))
        assert new == old
