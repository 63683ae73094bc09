"""From a graph to a Model: rewrites it with nodes that TFLite has, then writes each as an operator."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._arrays.qparams import QParams
from .._core.operator import Operator
from .._graph.graph import Graph, finish, parts
from .._ir.ir import Node, Tensor
from .._ir.mapped import Mapped
from .._ops.joining import Concatenate
from .._ops.shape import Movement, Reshape
from .._targets import Target
from ._model import Model
from ._rewriter import Inexpressible, Rewriter, full_range
from ._runtimes import can_be_saved
from ._unmap import rewrite_mapped
from ._writer import Writer
from .builtins import SAVE


class Rewritten(NamedTuple):
    graph: Graph
    # For each node of `graph`, by name, the node that it stands for.
    origins: dict[str, str]
    # Why TFLite cannot express a node, by its name. Such a node is in `graph` unchanged.
    refusals: dict[str, str]


def rewrite(graph: Graph) -> Rewritten:
    structure, constants = parts(graph)
    rewriter, refusals = Rewriter(structure.target), {}
    builder, stands_for, names = rewriter.builder, {}, {}

    for index, data in constants.items():
        tensor = structure.tensors[index]
        stands_for[index] = rewriter.constant("", data, full_range(tensor.qparams))
        builder.tensors[-1] = dataclasses.replace(builder.tensors[-1], name=tensor.name)
    inputs = [
        builder.tensor(tensor.name, tensor.shape, tensor.dtype, full_range(tensor.qparams)) for tensor in graph.inputs
    ]
    for index, x, tensor in zip(structure.inputs, inputs, graph.inputs):
        # A device's caller quantizes to the whole type, whatever range the graph declares.
        users = structure.consumers[index]
        rewriter.name = users[0].name if users else tensor.name
        stands_for[index] = _within(rewriter, x, tensor.qparams, None)

    for node in structure.nodes:
        rewriter.name, result = node.name, structure.tensors[node.output]
        operands, first_new = [stands_for[index] for index in node.inputs], len(builder.tensors)
        try:
            _check_target(node, structure.target)
            _check_tensors(rewriter, node.op, operands, result)

            y = _rewrite_operator(rewriter, node.op, operands, result.qparams)
        except Inexpressible as refusal:
            y = builder.tensor(node.name, result.shape, result.dtype, full_range(result.qparams))
            refusals[y] = str(refusal)
            builder.nodes.append(dataclasses.replace(node, inputs=tuple(operands), outputs=(y,)))
            builder.producers[y], rewriter.origins[y] = builder.nodes[-1], node.name
        stands_for[node.output] = y
        if y >= first_new:
            names[y] = node.name

    outputs: list[int] = []
    for index in structure.outputs:
        y, rewriter.name = stands_for[index], structure.tensors[index].name
        if y in outputs or y not in builder.producers:  # each output needs a tensor of its own
            y = rewriter.add(Reshape.to(rewriter.shape(y)), [y])
        names[y] = rewriter.name
        outputs.append(y)

    builder.nodes = [dataclasses.replace(node, name=names.get(node.output, node.name)) for node in builder.nodes]
    rewritten = finish(builder, inputs, outputs, structure.target, structure.output_tree)
    origins = {node.name: rewriter.origins[node.output] for node in rewritten.nodes}
    # A refused node does no harm if the nodes after it found a way around it.
    refused = {origins[node.name]: refusals[node.output] for node in rewritten.nodes if node.output in refusals}
    return Rewritten(rewritten, origins, refused)


def describe(rewritten: Rewritten, open_batch: bool = False) -> Model:
    """What the file holds. Nodes that were refused are left out."""
    writer = Writer(rewritten.graph, open_batch)
    for node in rewritten.graph.nodes:
        if node.name not in rewritten.refusals or node.name != rewritten.origins[node.name]:
            writer.node = node
            write = SAVE[type(node.op)][1]
            assert write is not None
            write(writer, node.op)
    return writer.model()


def _rewrite_operator(rewriter: Rewriter, op: Operator, inputs: Sequence[int], out: QParams | None) -> int:
    if isinstance(op, Mapped):
        y = rewrite_mapped(rewriter, op, inputs, full_range(out), _rewrite_operator)
    elif type(op) in SAVE:
        y = SAVE[type(op)][0](rewriter, op, inputs, full_range(out))
    else:
        raise Inexpressible(f"TFLite has no {op.name} operator. Leave it outside the saved graph.")
    if out is None:
        return y
    return _within(rewriter, rewriter.converted(y, out.dtype), out, op.activation)


def _within(rewriter: Rewriter, x: int, qparams: QParams | None, activation: str | None) -> int:
    """Clamps to what a narrow range and an activation allow, unless that is done."""
    if qparams is None or qparams.axis is not None:
        return x
    return rewriter.clamped(x, *rewriter.bounds(qparams, activation))


def _check_target(node: Node, runtime: Target) -> None:
    target = node.target
    if not can_be_saved(target):
        raise Inexpressible(
            f"no .tflite runtime has the arithmetic of target {target.name!r} with {target.rounding.value} "
            "rounding. Use graph.with_target('tflite_micro'), and check the accuracy again."
        )
    if target != runtime and node.op.rounds:
        raise Inexpressible(
            f"it has target {target.name!r} with {target.rounding.value} rounding in a graph for {runtime.name!r} with "
            f"{runtime.rounding.value}, and a file runs on one runtime. Give all nodes one target with "
            "graph.with_target."
        )


def _check_tensors(rewriter: Rewriter, op: Operator, inputs: Sequence[int], result: Tensor) -> None:
    while isinstance(op, Mapped):
        op = op.op
    moves_integers = result.dtype.kind in "iu" and isinstance(op, Movement | Concatenate)
    if result.qparams is None and not moves_integers:
        raise Inexpressible(
            f"it gives unquantized {result.dtype} inside the model, and a saved file is all-integer. Keep the values "
            "quantized until the end; jq.lookup turns any function of one value into a table."
        )
    varying = [rewriter.builder.tensors[x] for x in inputs if rewriter.data(x) is None]
    for tensor in (*varying, result):
        if tensor.qparams is not None and tensor.qparams.axis is not None:
            raise Inexpressible(
                f"{tensor.name!r} has per-channel parameters{', as raw accumulators do' * (tensor.dtype == np.int32)}, "
                "and TFLite allows those only for constant weights. Use a per-tensor int8 or int16 `out`."
            )
    if 0 in result.shape:
        raise Inexpressible(f"its result of shape {result.shape} is empty. Leave it out.")
