"""Random small graphs of odd sizes, which between them reach every kernel, and the programs that they become."""

import contextlib
import dataclasses
from unittest import mock

import jax
import numpy as np

import jqops as jq
from jqops._backends.native import call, machine
from jqops._backends.native.code import literal
from tests.support import random_kernel, random_qarray, random_qparams


def _size(rng, most):
    return int(rng.integers(1, most + 1))


def _channels(rng):
    return int(rng.choice([1, 2, 3, 5, 8, 13, 16, 24, 33, 70]))


def _kernel(rng, shape):
    if rng.random() < 0.8:
        return random_kernel(rng, shape, rng.random() < 0.7)
    return random_qarray(rng, shape, random_qparams(rng, rng.choice(["int8", "uint8"]), 0.01, 2.0))


def _out(rng, x, gain=1.0):
    """Parameters under which a fair share of the results does not saturate."""
    span = gain * float(x.qparams.scale) * 256 ** (x.dtype.itemsize - 1)
    return random_qparams(rng, x.dtype, span, 2.0)


def _linear(rng, function, x, shape, **options):
    kernel, bias = _kernel(rng, shape), np.float32(rng.normal(size=shape[-1]))
    out, activation = _out(rng, x, np.prod(shape[:-1]) ** 0.5), rng.choice([None, "relu"])
    return function(x, kernel, bias, out=out, activation=activation, **options)


def _window(rng):
    strides, dilation = [(_size(rng, 2), _size(rng, 3)) if rng.random() < share else 1 for share in (0.5, 0.25)]
    return {"strides": strides, "dilation": dilation}


def convolution(rng, x):
    return _linear(rng, jq.conv2d, x, (_size(rng, 4), _size(rng, 3), x.shape[3], _channels(rng)), **_window(rng))


def three_by_three(rng, x):
    x = _linear(rng, jq.conv2d, x, (1, 1, x.shape[3], 7 + _channels(rng)))
    return jq.add(x, _linear(rng, jq.conv2d, x, (3, 3, x.shape[3], x.shape[3])), out=_out(rng, x, 2))


def depthwise(rng, x):
    shape = (_size(rng, 5), _size(rng, 5), 1, x.shape[3] * int(rng.choice([1, 1, 2])))
    return _linear(rng, jq.conv2d, x, shape, groups=x.shape[3], **_window(rng))


def grouped(rng, x):
    x = jq.concatenate([x, x, x], 3)
    return _linear(rng, jq.conv2d, x, (2, _size(rng, 3), x.shape[3] // 3, 3 * _size(rng, 11)), groups=3)


def transposed(rng, x):
    return _linear(
        rng, jq.conv_transpose2d, x, (_size(rng, 3), 3, x.shape[3], _channels(rng)), strides=(2, _size(rng, 3))
    )


def dense(rng, x):
    x = jq.reshape(jq.transpose(x, (0, 3, 1, 2)), (x.shape[0], -1))
    return _linear(rng, jq.dense, x, (x.shape[1], _channels(rng)))


def attention(rng, x):
    scores = jq.softmax(jq.batch_matmul(x, x, transpose_b=True, out=_out(rng, x, 3 * x.shape[3] ** 0.5)))
    return jq.batch_matmul(scores, x, out=_out(rng, x))


def pools(rng, x):
    window = _size(rng, 3), _size(rng, 4)
    pooled = [pool(x, window, strides=1, padding="SAME") for pool in (jq.max_pool2d, jq.avg_pool2d)]
    return jq.maximum(*pooled), jq.global_avg_pool2d(x, out=_out(rng, x))


def reductions(rng, x):
    axes = [(3,), (1, 2), (1, 3), (2,), (1, 2, 3)][rng.integers(5)]
    return jq.reduce_sum(x, axes, out=_out(rng, x, 9)), jq.reduce_max(x, axes), jq.reduce_min(x, 3), jq.mean(x, 3)


def gates(rng, x):
    gate = jq.sigmoid(jq.mean(x, (1, 2), keepdims=True))
    y = jq.multiply(jq.hard_swish(x), gate, out=_out(rng, x))
    return jq.subtract(jq.leaky_relu(y), jq.tanh(x), out=_out(rng, x)), jq.gelu(y, out=_out(rng, x))


def norm(rng, x):
    return jq.layer_norm(x, out=random_qparams(rng, x.dtype))


def moves(rng, x):
    part = jq.strided_slice(x, (0, 0, -1), (None, None, None), (1, 2, -1))
    part = jq.abs(jq.tile(part, (1, 2, 1, 3)), out=x.qparams)
    return jq.requantize(jq.pad(jq.transpose(part, (0, 3, 2, 1)), ((0, 0), (1, 0), (0, 2), (3, 1))), _out(rng, x))


LAYERS = (convolution, three_by_three, depthwise, grouped, transposed, dense)
LAYERS += (attention, pools, reductions, gates, moves, norm)


def random_graph(layer, seed, dtype=None):
    """A graph, and codes for it."""
    rng = np.random.default_rng([seed, LAYERS.index(layer)])
    shape = (_size(rng, 3), 1 + _size(rng, 8), 1 + _size(rng, 12), _channels(rng))
    x = random_qarray(rng, shape, random_qparams(rng, dtype or rng.choice(["int8", "int8", "uint8", "int16"])))
    return jq.capture(lambda x: layer(rng, x), x), np.asarray(x.codes)


def codes(results):
    return [np.asarray(x) for x in jax.tree.leaves(jax.tree.map(lambda y: y.codes, results, is_leaf=_is_qarray))]


def _is_qarray(x):
    return isinstance(x, jq.QArray)


def assert_same_codes(actual, expected):
    for a, b in zip(codes(actual), codes(expected), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


@dataclasses.dataclass(frozen=True)
class Imitated(machine.InstructionSet):
    """Another CPU's tiles and layouts, with plain LLVM for the instructions that this one may lack."""

    def dot(self, code, total, x, weights):
        unsigned = x.element == "i8" and self.byte_type == "uint8"
        products = code.binary(
            "mul", code.cast("zext" if unsigned else "sext", x, "i32"), code.cast("sext", weights, "i32")
        )
        group = x.lanes // total.lanes
        for first in range(group):
            total = code.binary("add", total, code.shuffle(products, range(first, x.lanes, group)))
        return total

    def free_registers(self, code):
        pass

    def saturated(self, code, x):
        return machine.INSTRUCTION_SETS["portable"].saturated(code, x)

    def byte_sums(self, code, x):
        return Imitated("", byte_type="uint8").dot(code, literal(0, "i32", x.lanes // 4), x, literal(1, "i8", x.lanes))


@contextlib.contextmanager
def using(name):
    """Has new programs use that instruction set, or imitate it if this CPU lacks it."""
    instructions, host = machine.INSTRUCTION_SETS[name], machine.target_machine(machine.chosen())
    with contextlib.ExitStack() as patches:
        if name not in machine.supported():
            instructions = Imitated(*dataclasses.astuple(instructions))
            patches.enter_context(mock.patch.object(machine, "target_machine", lambda _: host))
        patches.enter_context(mock.patch.object(machine, "chosen", lambda: instructions))
        yield


def program_of(graph, x, instructions):
    """The one program that computes the graph for a whole batch, and the types of its results. Nothing is compiled."""
    calls = []

    def record(*operands, call):
        calls.append(call)
        return [jax.numpy.zeros(each.shape, each.dtype) for each in call.results]

    with (
        mock.patch.object(machine, "chosen", lambda: instructions),
        mock.patch.object(machine, "cores", lambda: 1),
        mock.patch.object(call.native_p, "bind", record),
    ):
        jax.jit(graph.with_implementation("native")).lower(x)
    (only,) = calls
    assert only.examples == only.in_slice
    return only.program, only.results
