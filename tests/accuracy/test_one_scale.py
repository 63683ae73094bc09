"""Kernels with one scale, and the target that needs them."""

import json

import jax
import numpy as np
import pytest
from flax import nnx

import jqops as jq
from jqops import acl, nn
from tests import zoo
from tests.convert.support import assert_near, error, with_layers
from tests.support import slow

from .models import both, features, held_out_error, images, mlp, with_outlier_channel

pytestmark = pytest.mark.usefixtures("quick_compiles")


def cnn():
    def call(m, x):
        x = nnx.max_pool(nnx.relu(m.stem(x)), (2, 2), (1, 1))
        return m.head(nnx.relu(m.hidden(nnx.relu6(m.depthwise(x)).mean((1, 2)))))

    convolutions = {
        "stem": lambda rngs: zoo.ConvBn(4, 8, (3, 3), rngs),
        "depthwise": lambda rngs: nnx.Conv(8, 8, (3, 3), feature_group_count=8, rngs=rngs),
    }
    return with_layers(call, **convolutions, hidden=(8, 8), head=(8, 4))


def kernels_on_acl(model, x):
    return [json.loads(module.json)["nodes"][-1]["name"] for module in acl.lower(jq.capture(model, x[:1]))]


@slow
def test_a_cnn_converted_for_acl_lowers():
    model = assert_near(cnn(), images(8), target="acl", below=0.1)
    expected = "qnn.conv2d nn.max_pool2d qnn.depthwise_conv2d nn.avg_pool2d reshape qnn.dense qnn.dense"
    assert kernels_on_acl(model, images(1)) == expected.split()


@slow
def test_a_rule_gives_one_scale_ships_and_is_in_the_checkpoint(tmp_path):
    x = images(8)
    model = assert_near(
        cnn(), x, rules=[nn.Rule("*", per_channel=False), nn.Rule("head", per_channel=True)], path=tmp_path
    )
    graph = jq.capture(model, x[:1])
    scales = [graph.tensors[node.inputs[1]].qparams.scale for node in graph.nodes if len(node.inputs) > 1]
    assert [*map(np.size, scales)] == [1, 1, 1, 4]
    with pytest.raises(ValueError, match="other rules"):
        nn.restore(nn.quantize_model(cnn(), [x], check_accuracy=False), nnx.state(model))


@slow
def test_refining_evens_out_a_kernel_with_one_scale():
    float_model, rules = with_outlier_channel(mlp(), "a", "b"), [nn.Rule("*", per_channel=False, activation_bits=16)]
    plain, refined = both(float_model, [features(256)], rules=rules)
    x = features(64, seed=1)
    assert held_out_error(refined, float_model, x) < 0.03 < 0.2 < held_out_error(plain, float_model, x)


@slow
def test_our_own_layers_follow_the_target():
    rngs, x = nnx.Rngs(0), images(16)
    conv = nn.Conv(4, 8, 3, batch_norm=True, activation="relu", rngs=rngs)
    model = nnx.Sequential(nn.Quantize(), conv, nn.GlobalAvgPool(), nn.Dense(8, 4, rngs=rngs), jq.dequantize)
    conv.batch_norm.scale[...] = jax.numpy.linspace(0.2, 2, 8)
    nn.set_target(model, "acl")
    live = nnx.jit(lambda model: model(x))(model)
    model.eval()
    assert error(nnx.jit(lambda model: model(x))(model), live) < 0.05
    assert kernels_on_acl(model, x) == ["qnn.conv2d", "nn.global_avg_pool2d", "reshape", "qnn.dense"]


def test_our_own_layers_take_the_option():
    x = jq.quantize(features(2), jq.QParams(0.1))
    layer = nn.Dense(16, 4, per_channel=False, ranges=nn.Range("fixed", initial=(-4, 4)), rngs=nnx.Rngs(0))
    graph = jq.capture(layer, x)
    assert graph.tensors[graph.nodes[0].inputs[1]].qparams.axis is None
    with pytest.raises(ValueError, match="per_channel='no'"):
        nn.Rule("*", per_channel="no")
