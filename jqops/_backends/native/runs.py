"""A graph's consecutive nodes as one native call."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import jax

from ..._arithmetic.staging import is_traced
from ..._arrays.qarray import QArray, carrier_of, new_carrier
from ..._core.apply import checked_context
from ..._core.gradient import frozen
from ..._core.operator import Operand, Shape, Wrapper
from ..._ir.interpreter import Loop, as_operand_of, data_of, run_nodes
from ..._ir.ir import Node, naming
from ..._ir.structure import Structure
from ..._passes import batch
from ..._util.deferred import Platform, deferred
from . import call, machine
from .operators import NATIVE, integer, slice_size, with_data
from .tracing import Data, Operation, Unsupported, traced


def run_structure(structure: Structure, known: Mapping[int, Operand], size: int | None) -> list[Operand]:
    """The outputs, for inputs of the declared shapes or, if the nodes take any batch whole, of that `size`."""
    tensors, declared = structure.tensors, batch.declared_size(structure)
    varying = batch.varying(structure)
    moving = {index: data_of(x) for index, x in known.items() if index in varying or is_traced(x)}
    fixed = {index: x for index, x in known.items() if index not in moving}
    named = any(node.implementation == NATIVE.name for node in structure.nodes)
    has_gradient = any(x.dtype.kind == "f" for x in jax.tree.leaves(moving))

    def shape_at(index: int, examples: int | None) -> Shape:
        shape = tensors[index].shape
        scales = index in varying and declared and examples and examples != declared
        return (shape[0] // declared * examples, *shape[1:]) if scales else shape  # type: ignore[operator]

    def result(index: int, y: Operand) -> Any:
        if not isinstance(y, QArray):
            return y
        carrier = carrier_of(y) if carrier_of(y) is not None else new_carrier(y.codes)
        return y.codes, carrier if has_gradient else None

    def run(platform: Platform, data: Mapping[int, Any]) -> list[Any]:
        values = fixed | {index: as_operand_of(tensors[index], part) for index, part in data.items()}
        if NATIVE.suits(platform) or (named and platform.cpu):  # type: ignore[misc]
            values = _Runs(structure, values, size, shape_at, platform).values
        else:
            values = run_nodes(structure, structure.nodes, values, None if platform == Platform() else platform)
        return [result(index, values[index]) for index in structure.outputs]

    def type_of(index: int) -> Any:
        data = jax.ShapeDtypeStruct(shape_at(index, size), tensors[index].dtype)
        return data if tensors[index].qparams is None else (data, data.update(dtype="float32") if has_gradient else None)

    results = deferred(run, moving, [*map(type_of, structure.outputs)], has_operators=True)
    return [as_operand_of(tensors[index], data) for index, data in zip(structure.outputs, results)]


class _Runs:
    """Runs the nodes in order, gathering those that have kernels until one comes that has none."""

    def __init__(
        self, structure: Structure, known: Mapping[int, Operand], size: int | None, shape_at: Any, platform: Platform
    ) -> None:
        self.structure, self.values, self.shape_at, self.platform = structure, dict(known), shape_at, platform
        self.instructions, self.varying = machine.chosen(), batch.varying(structure)
        self.examples = self.in_slice = size
        if size and size > 1 and batch.obstacle(structure) is None:
            sizes = (math.prod(shape_at(index, size)) * structure.tensors[index].dtype.itemsize for index in self.varying)
            self.in_slice = slice_size(size, max(sizes) // size)
        self.last_read = {index: at for at, node in enumerate(structure.nodes) for index in node.inputs}
        self.last_read.update(dict.fromkeys(structure.outputs, len(structure.nodes)))
        self.nodes: list[Node] = []
        self.operations: list[Operation] = []
        self.data: dict[int, Data] = {}
        for at, node in enumerate(structure.nodes):
            if size == 0 or not self._gather(node):
                if not self.data.keys().isdisjoint(node.inputs):
                    self._flush(at)
                self.values = run_nodes(structure, [node], self.values, platform)
        self._flush(len(structure.nodes))

    def _gather(self, node: Node) -> bool:
        tensors = self.structure.tensors
        if node.implementation not in (None, NATIVE.name) or isinstance(node.op, Loop | Wrapper):
            return False
        if node.output not in self.varying or tensors[node.output].qparams is None or 0 in tensors[node.output].shape:
            return False
        inputs = {
            at: self.data.get(index) or Data(self.shape_at(index, self.in_slice), tensors[index].dtype)
            for at, index in enumerate(node.inputs)
            if index in self.varying
        }
        if any(0 in tensors[index].shape for index in node.inputs):
            return False
        inputs = {at: inputs[node.inputs.index(node.inputs[at])] for at in inputs}
        operands = [tensors[i].holding(None) if at in inputs else frozen(self.values[i]) for at, i in enumerate(node.inputs)]

        def compute(*given: jax.Array) -> jax.Array:
            own = with_data(operands, dict(zip(inputs, given)))
            context = checked_context(node.op, own, tensors[node.output].qparams, node.target, None)
            return integer(self.instructions, node.op, context, *own).codes

        try:
            with naming(node.name):
                operations, result = traced(compute, [*inputs.values()])
        except Unsupported:
            return False
        if not isinstance(result, Data):
            return False
        self.data.update({node.inputs[at]: x for at, x in inputs.items()} | {node.output: result})
        self.nodes.append(node)
        self.operations += operations
        return True

    def _flush(self, position: int) -> None:
        """Computes what the gathered nodes give to those from `position` on."""
        made = {node.output for node in self.nodes}
        if any(node.op.rounds for node in self.nodes):
            wanted = sorted(index for index in made if self.last_read.get(index, -1) >= position)
            inputs = {x: getattr(self.values[i], "codes", self.values[i]) for i, x in self.data.items() if i not in made}
            counts = (self.examples or 1, self.in_slice or 1)
            results = [self.data[index] for index in wanted]
            arrays = call.run(self.instructions, self.operations, inputs, results, *counts, lingers=True)
            self.values.update({index: self.structure.tensors[index].holding(y) for index, y in zip(wanted, arrays)})
        else:  # XLA moves data for nothing, inside its next loop
            self.values = run_nodes(self.structure, self.nodes, self.values, self.platform)
        self.nodes, self.operations, self.data = [], [], {}
