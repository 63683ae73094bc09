"""Turns a function written with the operators into a Graph."""

from __future__ import annotations

import dataclasses
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .._arrays.packed import Packed, unpacked
from .._arrays.qarray import QArray, assemble
from .._arrays.qparams import QParams
from .._core.operator import Operand, as_operand
from .._ir.ir import Builder, Tensor
from .._ops.quantization import Dequantize, Quantize
from .._ops.shape import Reshape, Transpose
from .._targets import DEFAULT_TARGET, TargetLike, get_target
from .finite import diverged
from .graph import Graph, finish, parts
from .reader import Applied, Reader, Varying
from .run import codes_are_values, takes_as_codes


def capture(function: Callable[..., Any], *example_inputs: Any, target: TargetLike | None = None) -> Graph:
    """Freezes a model, or any function written with the operators, into an integer `Graph`.

    Whatever does not depend on the inputs (quantizing weights, folding BatchNorm) is computed now. The
    quantizing of the inputs and the dequantizing of the outputs are left outside the graph. Put a Flax model
    in eval mode first. The graph's inputs have the names of the function's parameters.

    Args:
        function: takes the inputs, and returns QArrays or dequantized floats, in any container.
        example_inputs: floats, QArrays, integers, masks or `ShapeDtypeStruct`s; only their shapes and types matter.
        target: replaces the target of every operator.

    Raises:
        ValueError: if an input reaches a result through anything but the operators, or a weight is not finite.
    """
    examples = [_example(x) for x in example_inputs]
    if not examples:
        raise TypeError("capture: got no example inputs. Pass one for each argument, as in jq.capture(model, x).")
    closed, result_shapes, output_tree = _trace(function, examples)
    reader = Reader(len(examples))
    arguments, results = _read(reader, closed, result_shapes)

    builder = Builder()
    for name, x, aval in zip(input_names(parameter_names(function), len(examples)), examples, closed.in_avals):
        builder.tensor(name, aval.shape, aval.dtype, _concrete(getattr(x, "qparams", None)))
    # The tensor of each input, and then of each step.
    indices = [*range(len(examples))]
    default = get_target(DEFAULT_TARGET)
    common = next((step.target for step in reader.steps if step.target not in (None, default)), default)
    for step, (operands, out) in zip(reader.steps, arguments):
        inputs = [_tensor(builder, indices, x, f"{step.name}/operand_{at}") for at, x in enumerate(operands)]
        # Operators that take no target have the default one; in a graph they follow the others.
        own = common if step.target is None or not step.op.rounds else step.target
        indices.append(_add(builder, step, inputs, _concrete(out), own))
    outputs = [_tensor(builder, indices, result, f"output_{at}") for at, result in enumerate(results)]
    # Only now is it known which inputs are codes.
    for step, (operands, _) in zip(reader.steps, arguments):
        _check_plain_operands(step, [builder.tensors[indices[x.index]] for x in operands if isinstance(x, Varying)])
    graph = finish(builder, indices[: len(examples)], outputs, common, output_tree)
    for given, tensor in zip(builder.tensors, graph.inputs):
        _check_integer_input(given, tensor)
    if (source := getattr(function, "file_source", None)) is not None:  # a loaded file that was fine-tuned
        structure, constants = parts(graph)
        graph = Graph(dataclasses.replace(structure, source=source), constants)
    return graph if target is None else graph.with_target(target)


def parameter_names(function: Any) -> list[str]:
    """Those that positional arguments get. A module that takes `*inputs` can name them in `input_names`."""
    if isinstance(names := getattr(function, "input_names", None), tuple):
        return list(names)
    positional = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    return [name for name, parameter in inspect.signature(function).parameters.items() if parameter.kind in positional]


def input_names(parameters: Sequence[str], count: int) -> list[str]:
    """An input that has no name, or is the only one and is called `x`, is "input"."""
    names = [] if [*parameters[:count]] == ["x"] and count == 1 else [*parameters[:count]]
    return names + [f"input_{at}" if at else "input" for at in range(len(names), count)]


def _check_plain_operands(step: Applied, tensors: Sequence[Tensor]) -> None:
    """Refuses bare codes as operands: the function saw plain integers, and the graph would see a QArray."""
    for tensor in tensors:
        if tensor.qparams is not None:
            raise ValueError(
                f"capture: {step.name!r} reads the bare codes of {tensor.name!r}, and a graph cannot separate codes "
                "from their parameters. Pass the QArray itself, not its `.codes`."
            )


def _check_integer_input(given: Tensor, entering: Tensor) -> None:
    """Refuses integers that the function quantizes, if the graph would take them for codes of other values."""
    qparams = entering.qparams
    if given.qparams is not None or qparams is None or given.dtype.kind not in "iu":
        return
    if takes_as_codes(entering, given.dtype) and not codes_are_values(qparams):
        raise TypeError(
            f"capture: the function quantizes {given.name!r}, an array of {given.dtype}, but a graph reads integers as "
            "codes. Cast it to float32, here and in every call of the graph."
        )


def _example(x: Any) -> Operand:
    holds_arrays = isinstance(x, tuple | list) and any(np.ndim(leaf) for leaf in jax.tree.leaves(x))
    if x is None or isinstance(x, Mapping) or holds_arrays:
        raise TypeError(
            f"capture: got a {type(x).__name__} as an example, and each input of a graph is one array. Capture a "
            "function of the arrays, as in jq.capture(lambda a, b: model({'a': a, 'b': b}, None), a, b)."
        )
    is_mask = getattr(x, "dtype", None) == np.bool_
    return x if is_mask or isinstance(x, jax.ShapeDtypeStruct) else as_operand("capture", x)


def _trace(function: Callable[..., Any], examples: Sequence[Operand]) -> tuple[Any, Any, Any]:
    """The jaxpr over the examples' data, its results as abstract operands, and their container."""
    trees = []

    def flat(*data: jax.Array) -> list[Operand]:
        inputs = (assemble(part, x.qparams) if isinstance(x, QArray) else part for x, part in zip(examples, data))
        leaves, tree = jax.tree.flatten(function(*inputs), is_leaf=lambda x: isinstance(x, QArray | Packed))
        trees.append(tree)
        return [y.frozen() if isinstance(y, QArray) else y for y in map(unpacked, leaves)]

    closed, shapes = jax.make_jaxpr(flat, return_shape=True)(*(getattr(x, "codes", x) for x in examples))
    return closed, shapes, trees[0]


def _read(reader: Reader, closed: Any, result_shapes: Any) -> tuple[list[Any], list[Operand]]:
    """Each step's arguments, and the results, with every constant computed."""
    found: list[Any] = []

    # One program computes them all, so that each layer does not compile its own.
    @jax.jit
    def constants(consts: Sequence[jax.Array]) -> tuple[list[Any], list[Any]]:
        body = types.SimpleNamespace(jaxpr=closed.jaxpr, consts=consts)
        values = reader.read(body, [Varying(index) for index in range(reader.input_count)])
        results = jax.tree.unflatten(jax.tree.structure(result_shapes), values)
        for result in results:
            reader.require(result, "the result")
        found.extend(jax.tree.flatten(([step.arguments for step in reader.steps], results)))
        return [None if isinstance(leaf, Varying) else leaf for leaf in found[0]], [ok for _, ok in reader.finite]

    values, finite = jax.device_get(constants(closed.consts))
    for (what, _), ok in zip(reader.finite, finite):
        if not ok:
            raise diverged(f"capture: {what}")
    return found[1].unflatten([leaf if value is None else value for leaf, value in zip(found[0], values)])


def _tensor(builder: Builder, indices: Sequence[int], operand: Operand, name: str) -> int:
    """The graph's tensor for an operand; a new one for a constant."""
    data, qparams = (operand.codes, _concrete(operand.qparams)) if isinstance(operand, QArray) else (operand, None)
    if not isinstance(data, Varying):
        return builder.constant(name, data if qparams is None else assemble(data, qparams))
    index = indices[data.index]
    known = builder.tensors[index]
    if qparams is not None and known.qparams is None and index not in builder.producers:
        builder.tensors[index] = dataclasses.replace(known, qparams=qparams)  # an input of bare codes
    elif qparams is not None and qparams != known.qparams:
        raise ValueError(
            f"capture: the codes of {known.name!r} have {known.qparams}, but {name!r} reads them with {qparams}. "
            "Use jq.requantize to change parameters."
        )
    return index


def _add(builder: Builder, step: Applied, inputs: list[int], out: QParams | None, target: Any) -> int:
    """Adds a node, moving reshapes and transposes of floats to the integer side of a (de)quantize."""
    source = builder.producers.get(inputs[0])
    if source is not None and isinstance(step.op, Quantize) and isinstance(source.op, Reshape | Transpose):
        if out is not None and out.axis is None:
            codes = _add(builder, step, list(source.inputs), out, target)
            return builder.node(source.name, source.op, [codes], None, target)
    elif source is not None and isinstance(source.op, Dequantize) and isinstance(step.op, Reshape | Transpose):
        qparams = builder.tensors[source.inputs[0]].qparams
        if qparams is not None and qparams.axis is None:
            codes = builder.node(step.name, step.op, source.inputs, None, target)
            return builder.node(source.name, source.op, [codes], None, target)
    return builder.node(step.name, step.op, inputs, out, target, step.implementation)


def _concrete(qparams: QParams | None) -> QParams | None:
    """Checked now that the values are known."""
    return None if qparams is None else qparams.replace()
