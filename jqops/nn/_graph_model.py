"""`from_graph`: a frozen graph as a module that trains."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from .._arithmetic.floats import divide, round_half_away, to_int32, unfused
from .._arithmetic.wide import saturating_add
from .._arrays.qarray import QArray, assemble
from .._arrays.qparams import QParams, aligned
from .._arrays.sharding import automatically_sharded
from .._core.operator import Operand
from .._graph import run
from .._graph.finite import finite
from .._graph.graph import Graph, parts
from .._ir.interpreter import run_nodes
from .._ir.structure import Structure
from .._ops.elementwise import Add, Multiply
from .._ops.linear import Linear
from .._ops.quantization import dequantize, quantize
from .._ops.slicing import Gather


def from_graph(graph: Graph) -> GraphModel:
    """A trainable NNX module that starts out giving exactly the codes of `graph`: floats in, floats out.

    Kernels, biases, embedding tables and the constant arrays of sums and products become float parameters.
    Every scale and zero point stays as it is, so a weight saturates at the largest value that its scale holds.

    >>> import numpy as np, jqops as jq
    >>> from jqops import nn
    >>> def layer(x):
    ...     return jq.dense(jq.quantize(x, jq.QParams(0.1)), jq.quantize_kernel([[2.0]]), out=jq.QParams(0.5))
    >>> nn.from_graph(jq.capture(layer, np.ones((1, 1))))(np.array([[1.0], [-3.0]]))
    Array([[ 2.],
           [-6.]], dtype=float32)
    """
    if not isinstance(graph, Graph):
        raise TypeError(f"from_graph: expected a jq.Graph, got {type(graph).__name__}. Open a file with tflite.load.")
    return GraphModel(graph)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Frozen:
    """What does not train."""

    structure: Structure
    constants: Mapping[int, np.ndarray]
    # For each constant that trains, its node's name and its role there.
    places: Mapping[int, tuple[str, str]]

    def __deepcopy__(self, _: Any) -> _Frozen:
        return self

    def qparams(self, index: int) -> QParams:
        qparams: Any = self.structure.tensors[index].qparams
        # TFLite's int8 weights stay within ±127, unless the file's own did not.
        symmetric = qparams.dtype == np.int8 and not np.any(qparams.zero_point)
        narrow = self.places[index][1] == "kernel" and symmetric and np.all(self.constants[index] > qparams.qmin)
        return qparams.replace(narrow=True) if narrow else qparams

    def initial(self, index: int) -> np.ndarray:
        codes = self.constants[index]
        scale, zero_point = aligned(self.qparams(index), codes.ndim)
        return (codes.astype(np.int64) - zero_point).astype(np.float32) * scale

    def quantized(self, index: int, weight: jax.Array) -> QArray:
        qparams, (name, role) = self.qparams(index), self.places[index]
        weight = finite(weight, f"the {role} of {name!r}")
        if qparams.dtype != np.int32:
            return quantize(weight, qparams)
        # float32 cannot hold every int32, so only the change since the start is rounded.
        change = unfused(jax.lax.stop_gradient(weight) - self.initial(index))
        steps = to_int32(round_half_away(divide(change, aligned(qparams, weight.ndim)[0])))
        return assemble(saturating_add(steps, self.constants[index]), qparams, weight)


class GraphModel(nnx.Module):
    """What `from_graph` returns.

    Attributes:
        weights: for each node's name, its "kernel", "bias", "table" or "constant", as real values.
    """

    def __init__(self, graph: Graph) -> None:
        structure, constants = parts(graph)
        constants = {index: np.asarray(data) for index, data in constants.items()}
        self._frozen = _Frozen(structure, constants, _trainable(structure, constants))
        weights: dict[str, dict[str, nnx.Param]] = {}
        for index, (name, role) in self._frozen.places.items():
            weights.setdefault(name, {})[role] = nnx.Param(jax.device_put(self._frozen.initial(index)))
        self.weights = nnx.data(weights)
        self.input_names = tuple(tensor.name for tensor in graph.inputs)

    @property
    def file_source(self) -> Hashable:
        """What the graph's file held besides, which `capture` passes on to the next one."""
        return self._frozen.structure.source

    def __call__(self, *inputs: Any) -> Any:
        """The graph's results, dequantized, for whatever inputs the graph takes."""
        frozen = self._frozen
        weights = {index: self.weights[name][role].get_value() for index, (name, role) in frozen.places.items()}
        results = _forward(frozen, weights, run.checked_inputs(frozen.structure, inputs))
        return frozen.structure.output_tree.unflatten(results)


def _trainable(structure: Structure, constants: Mapping[int, np.ndarray]) -> dict[int, tuple[str, str]]:
    places: dict[int, tuple[str, str]] = {}
    for node in structure.nodes:
        roles: Sequence[str] = ()
        if isinstance(node.op, Linear):
            roles = "constant", "kernel", "bias"  # the high half of a 64-bit bias stays as it is
        elif isinstance(node.op, Gather | Add | Multiply):
            roles = ("table",) if isinstance(node.op, Gather) else ("constant", "constant")
        for index, role in zip(node.inputs, roles):
            is_weight = index in constants and structure.tensors[index].qparams is not None
            if (
                is_weight
                and (role != "constant" or constants[index].size > 1)
                and (node.name, role) not in places.values()
            ):
                places.setdefault(index, (node.name, role))
    return places


@functools.partial(jax.jit, static_argnums=0)
def _forward(frozen: _Frozen, weights: Mapping[int, jax.Array], inputs: Sequence[Operand]) -> list[jax.Array]:
    return automatically_sharded(lambda inputs, weights: (_results(frozen, weights, inputs), ()), inputs, weights)[0]


def _results(frozen: _Frozen, weights: Mapping[int, jax.Array], inputs: Sequence[Operand]) -> list[jax.Array]:
    structure = frozen.structure
    constants = {index: structure.tensors[index].holding(data) for index, data in frozen.constants.items()}
    constants |= {index: frozen.quantized(index, weight) for index, weight in weights.items()}

    def nodes(*inputs: Operand) -> list[Operand]:
        entered = {
            index: run.entering(structure, structure.tensors[index], x, differentiable=True)
            for index, x in zip(structure.inputs, inputs)
        }
        values = run_nodes(structure, structure.nodes, constants | entered)
        return [dequantize(y) if isinstance(y := values[index], QArray) else y for index in structure.outputs]

    return run.at_any_batch_size(structure, nodes, inputs)
