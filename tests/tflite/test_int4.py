"""4-bit weights, two to a byte."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import jqops as jq
from jqops import nn, tflite
from jqops.tflite.hazards import hazards_in
from tests import vela
from tests.support import random_qarray, slow
from tests.tflite_cases import assert_same, codes, loaded, parsed, run, saved

pytestmark = pytest.mark.usefixtures("quick_compiles")

Q = jq.QParams(0.05, 3)
X = random_qarray(np.random.default_rng(0), (1, 5, 5, 3), Q)


def kernel(*shape, bits=4, per_channel=True):
    scale = np.linspace(0.02, 0.03, shape[-1], dtype=np.float32) if per_channel else 0.02
    return random_qarray(np.random.default_rng(shape), shape, jq.QParams(scale, axis=-1, bits=bits))


def model(x):
    """Four layers that pack, then one of 8 bits, one with int16 activations, and one that CMSIS-NN gets wrong."""
    x = jq.conv2d(x, kernel(3, 3, 3, 5), out=Q)
    x = jq.conv2d(x, kernel(3, 3, 1, 5), out=Q, groups=5)
    y = jq.dense(jq.reshape(x, (1, -1)), kernel(125, 64), out=jq.QParams(0.2))
    y = jq.dense(y, kernel(64, 7, per_channel=False), out=jq.QParams(0.5))
    wide = jq.dense(y, kernel(7, 2), out=jq.QParams(0.01, 0, np.int16))
    return jq.dense(y, kernel(7, 3, bits=8), out=Q), wide, jq.conv2d(x, kernel(1, 1, 1, 10), out=Q, groups=5)


def packed_sizes(content):
    tensors = parsed(content).subgraphs[0].tensors
    return sorted(int(np.prod(each.shape)) for each in tensors if each.type == schema.TensorType.INT4)


@pytest.mark.parametrize("target", ["tflite_micro", "litert"])
def test_packed_files_are_smaller_exact_and_stay_packed(target, tmp_path):
    graph = jq.capture(model, X, target=target)
    plain, packed = saved(graph, tmp_path), saved(graph, tmp_path, pack_int4=True)
    assert hazards_in(tmp_path / "saved.tflite") == []
    assert (packed_sizes(plain), packed_sizes(packed)) == ([], [45, 135, 448, 8000])
    assert len(packed) < len(plain) - 3800
    assert_same(run(packed, [X.codes], 3, target), codes(graph(X)))
    again = loaded(packed, tmp_path, target=target)
    assert packed_sizes(saved(again, tmp_path, pack_int4=False)) == []
    for graph in (again, jq.capture(nn.from_graph(again), X)):
        content = saved(graph, tmp_path)
        assert packed_sizes(content) == packed_sizes(packed)
        assert_same(run(content, [X.codes], 3, target), run(packed, [X.codes], 3, target))


@slow
def test_the_reference_kernels_unpack_a_layer_into_the_arena():
    assert tflite.footprint(jq.capture(model, X), pack_int4=True).peak.memory == 8000 + 128 + 64 + 128


@slow
def test_vela_never_gets_a_packed_file(tmp_path):
    graph = loaded(saved(jq.capture(model, X), tmp_path, pack_int4=True), tmp_path)
    with pytest.raises(ValueError, match=r"Vela 5\.2 crashes.*pack_int4=False"):
        tflite.footprint(graph, accelerator="ethos-u55-128")
    content = saved(graph.with_target("ethos_u"), tmp_path)
    assert packed_sizes(content) == [] and vela.cpu_operators(content) == []
    with pytest.warns(UserWarning, match="no effect for target 'ethos_u'"):
        assert saved(graph.with_target("ethos_u"), tmp_path, pack_int4=True) == content
