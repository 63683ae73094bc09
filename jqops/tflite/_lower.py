"""Rewrites a graph into one that computes the same codes with nodes that TFLite has, one operator each."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._graph.graph import Graph, finish, parts
from .._graph.ir import Node, Tensor
from .._graph.mapped import Mapped
from .._ops import (
    activations,
    adaptive_pool,
    conv,
    elementwise,
    joining,
    lookup,
    matmul,
    pool,
    quantization,
    reduce,
    resize,
    shape,
    sigmoid,
    slicing,
    softmax,
)
from .._ops.operator import Operator
from .._ops.reinterpret import Reinterpret
from .._qparams import QParams
from .._targets import Target, get_target
from . import _lower_activations as unary
from . import _lower_elementwise as simple
from . import _lower_linear as linear
from . import _lower_pool as pools
from ._lower_mapped import lower_mapped
from ._lowering import Inexpressible, Lowering, WideMaximum, WideMinimum, full_range

RUNTIMES = ("tflite_micro", "litert", "ethos_u")


class Lowered(NamedTuple):
    graph: Graph
    # For each node of `graph`, by name, the node that it stands for.
    origins: dict[str, str]
    # Why TFLite cannot express a node, by its name. Such a node is in `graph` unchanged.
    refusals: dict[str, str]


def lower(graph: Graph) -> Lowered:
    structure, constants = parts(graph)
    lowering, refusals = Lowering(structure.target), {}
    builder, lowered, names = lowering.builder, {}, {}

    for index, data in constants.items():
        tensor = structure.tensors[index]
        lowered[index] = lowering.constant("", data, full_range(tensor.qparams))
        builder.tensors[-1] = dataclasses.replace(builder.tensors[-1], name=tensor.name)
    inputs = [
        builder.tensor(tensor.name, tensor.shape, tensor.dtype, full_range(tensor.qparams)) for tensor in graph.inputs
    ]
    for index, x, tensor in zip(structure.inputs, inputs, graph.inputs):
        # A device's caller quantizes to the whole type, whatever range the graph declares.
        users = structure.consumers[index]
        lowering.name = users[0].name if users else tensor.name
        lowered[index] = _within(lowering, x, tensor.qparams, None)

    for node in structure.nodes:
        lowering.name, result = node.name, structure.tensors[node.output]
        operands, first_new = [lowered[index] for index in node.inputs], len(builder.tensors)
        try:
            _check_target(node, structure.target)
            _check_tensors(lowering, node.op, operands, result)

            y = _lower_operator(lowering, node.op, operands, result.qparams)
        except Inexpressible as refusal:
            y = builder.tensor(node.name, result.shape, result.dtype, full_range(result.qparams))
            refusals[y] = str(refusal)
            builder.nodes.append(dataclasses.replace(node, inputs=tuple(operands), output=y))
            builder.producers[y], lowering.origins[y] = builder.nodes[-1], node.name
        lowered[node.output] = y
        if y >= first_new:
            names[y] = node.name

    outputs: list[int] = []
    for index in structure.outputs:
        y, lowering.name = lowered[index], structure.tensors[index].name
        if y in outputs or y not in builder.producers:  # each output needs a tensor of its own
            y = lowering.add(shape.Reshape.to(lowering.shape(y)), [y])
        names[y] = lowering.name
        outputs.append(y)

    builder.nodes = [dataclasses.replace(node, name=names.get(node.output, node.name)) for node in builder.nodes]
    rewritten = finish(builder, inputs, outputs, structure.target, structure.output_tree)
    origins = {node.name: lowering.origins[node.output] for node in rewritten.nodes}
    # A refused node does no harm if the nodes after it found a way around it.
    refused = {origins[node.name]: refusals[node.output] for node in rewritten.nodes if node.output in refusals}
    return Lowered(rewritten, origins, refused)


def _lower_operator(lowering: Lowering, op: Operator, inputs: Sequence[int], out: QParams | None) -> int:
    if (rule := RULES.get(type(op))) is None:
        raise Inexpressible(f"TFLite has no {op.name} operator. Leave it outside the saved graph.")
    y = rule(lowering, op, inputs, full_range(out))
    if out is None:
        return y
    return _within(lowering, lowering.converted(y, out.dtype), out, op.activation)


def _within(lowering: Lowering, x: int, qparams: QParams | None, activation: str | None) -> int:
    """Clamps to what a narrow range and an activation allow, unless that is done."""
    if qparams is None or qparams.axis is not None:
        return x
    return lowering.clamped(x, *lowering.bounds(qparams, activation))


def _check_target(node: Node, runtime: Target) -> None:
    target = node.target
    if target.name not in RUNTIMES or target != get_target(target.name):
        raise Inexpressible(
            f"no .tflite runtime has the arithmetic of target {target.name!r} with {target.rounding.value} "
            "rounding. Use graph.with_target('tflite_micro'), and check the accuracy again."
        )
    if target != runtime and node.op.rounds:
        raise Inexpressible(
            f"it has target {target.name!r} in a graph for {runtime.name!r}, and a file runs on one runtime. Give "
            "all nodes one target with graph.with_target."
        )


def _check_tensors(lowering: Lowering, op: Operator, inputs: Sequence[int], result: Tensor) -> None:
    while isinstance(op, Mapped):
        op = op.op
    moves_integers = result.dtype.kind in "iu" and isinstance(op, shape.Movement | joining.Concatenate)
    if result.qparams is None and not moves_integers:
        raise Inexpressible(
            f"it gives unquantized {result.dtype} inside the model, and a saved file is all-integer. Keep the values "
            "quantized until the end; jq.lookup turns any function of one value into a table."
        )
    varying = [lowering.builder.tensors[x] for x in inputs if lowering.data(x) is None]
    for tensor in (*varying, result):
        if tensor.qparams is not None and tensor.qparams.axis is not None:
            raise Inexpressible(
                f"{tensor.name!r} has per-channel parameters{', as raw accumulators do' * (tensor.dtype == np.int32)}, "
                "and TFLite allows those only for constant weights. Use a per-tensor int8 or int16 `out`."
            )
    if 0 in result.shape:
        raise Inexpressible(f"its result of shape {result.shape} is empty. Leave it out.")


RULES: dict[type, Callable[[Lowering, Any, Sequence[int], Any], int]] = {
    Mapped: functools.partial(lower_mapped, lower=_lower_operator),
    Reinterpret: simple.lower_reinterpret,
    WideMaximum: simple.lower_maximum,
    WideMinimum: simple.lower_maximum,
    activations.Clip: unary.lower_clamp,
    activations.HardSwish: unary.lower_rescaling,
    activations.HardSwishTable: unary.lower_table,
    activations.LeakyRelu: unary.lower_rescaling,
    activations.Relu: unary.lower_clamp,
    activations.Relu6: unary.lower_clamp,
    adaptive_pool.AdaptiveAvgPool1d: pools.lower_sum,
    adaptive_pool.AdaptiveAvgPool2d: pools.lower_sum,
    adaptive_pool.GlobalAvgPool: pools.lower_sum,
    adaptive_pool.GlobalMaxPool: pools.lower_extreme,
    conv.Conv: linear.lower_linear,
    conv.ConvTranspose: linear.lower_linear,
    elementwise.Add: simple.lower_add,
    elementwise.Maximum: simple.lower_maximum,
    elementwise.Minimum: simple.lower_maximum,
    elementwise.Multiply: simple.lower_multiply,
    elementwise.Subtract: simple.lower_add,
    joining.Concatenate: simple.lower_concatenate,
    joining.Pad: simple.lower_pad,
    lookup.Exp: unary.lower_table,
    lookup.Gelu: unary.lower_table,
    lookup.Lookup: unary.lower_table,
    lookup.Rsqrt: unary.lower_rescaling,
    matmul.BatchMatmul: linear.lower_batch_matmul,
    matmul.Dense: linear.lower_linear,
    pool.AvgPool: pools.lower_avg_pool,
    pool.MaxPool: pools.lower_max_pool,
    quantization.Quantize: simple.lower_quantize,
    quantization.Requantize: simple.lower_requantize,
    reduce.Argmax: pools.lower_argmax,
    reduce.Mean: pools.lower_sum,
    reduce.ReduceMax: pools.lower_extreme,
    reduce.ReduceMin: pools.lower_extreme,
    reduce.Sum: pools.lower_sum,
    resize.DepthToSpace: simple.lower_depth_to_space,
    resize.ResizeBilinear: simple.lower_resize_bilinear,
    resize.ResizeNearest: simple.lower_resize_nearest,
    shape.Reshape: simple.lower_reshape,
    shape.Transpose: simple.lower_transpose,
    sigmoid.Sigmoid: unary.lower_squash,
    sigmoid.Tanh: unary.lower_squash,
    slicing.Gather: simple.lower_gather,
    slicing.StridedSlice: simple.lower_slice,
    softmax.LogSoftmax: unary.lower_softmax,
    softmax.Softmax: unary.lower_softmax,
}
