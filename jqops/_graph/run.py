"""Runs a graph's nodes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._arithmetic.staging import always, is_traced, known_zero
from .._ops.apply import apply
from .._ops.operator import Operand, as_operand
from .._ops.quantization import quantize, requantize
from .._qarray import QArray, assemble, carrier_of
from .._qparams import QParams
from .._sharding import automatically_sharded
from . import batch, tuning
from .ir import Node, Tensor, naming
from .structure import Structure


class Request(NamedTuple):
    """What one compiled program of a graph computes."""

    wanted: tuple[int, ...]
    differentiable: bool
    may_slice: bool


def checked_inputs(structure: Structure, inputs: Sequence[Any]) -> list[Operand]:
    """The caller's inputs as floats, as QArrays, or as codes in the parameters that the graph declares."""
    tensors = [structure.tensors[index] for index in structure.inputs]
    if len(inputs) != len(tensors):
        raise TypeError(f"Graph: expected {len(tensors)} inputs, {[t.name for t in tensors]}; got {len(inputs)}.")
    operands, sizes = [], set()
    for index, tensor, x in zip(structure.inputs, tensors, inputs):
        with naming(f"Graph input {tensor.name!r}"):
            if getattr(x, "dtype", None) == np.bool_:  # the values 0 and 1, not those codes
                x = x.astype(np.int8 if tensor.qparams is None else np.float32)
            operands.append(_checked_input(tensor, as_operand("graph", x)))
        if index in batch.batched_inputs(structure):
            sizes.add(operands[-1].shape[:1])
    if len(sizes) > 1 and any(x.shape != tensor.shape for x, tensor in zip(operands, tensors)):
        raise ValueError(
            f"Graph: got inputs of shapes {[x.shape for x in operands]}. Expected {[t.shape for t in tensors]}, or "
            "one batch size for all."
        )
    return operands


def needs_no_check(tensor: Tensor, x: Any) -> bool:
    """Whether any array of the shape and type of `x`, once that has passed, is fine as it is."""
    if not isinstance(x, np.ndarray | jax.Array):
        return False
    qparams = tensor.qparams
    if qparams is None:
        return x.dtype == tensor.dtype
    every_code = qparams.qmax - qparams.qmin + 1 == 256**tensor.dtype.itemsize
    return x.dtype == np.float32 or (x.dtype == tensor.dtype and every_code)


def evaluate(
    structure: Structure, constants: Mapping[int, Any], inputs: Sequence[Operand], request: Request
) -> list[Any]:
    """The wanted tensors at the batch size of `inputs`: each a plain array, or (codes, carrier)."""

    def results(inputs: Sequence[Operand], traced: Mapping[int, Any]) -> tuple[list[Any], None]:
        return _evaluate(structure, {**constants, **traced}, inputs, request), None

    return automatically_sharded(results, inputs, constants if is_traced(constants) else {})[0]


def _evaluate(
    structure: Structure, constants: Mapping[int, Any], inputs: Sequence[Operand], request: Request
) -> list[Any]:
    folded = tuning.fold_padding(structure, request.wanted)

    def run(*inputs: Operand) -> list[Operand]:
        values = {index: structure.tensors[index].holding(data) for index, data in constants.items()}
        for index, x in zip(structure.inputs, inputs):
            values[index] = entering(structure, structure.tensors[index], x, request.differentiable)
        size = next((values[index].shape[0] for index in batch.batched_inputs(folded) if values[index].ndim), None)
        stages = tuning.stages(folded, size) if request.may_slice and isinstance(size, int) else None
        for stage in stages or [tuning.Stage(folded.nodes)]:
            values = run_nodes(folded, stage.nodes, values) if stage.slices <= 1 else _run_sliced(folded, stage, values)
        return [values[index] for index in request.wanted]

    return [*map(_data, at_any_batch_size(structure, run, inputs))]


def run_nodes(structure: Structure, nodes: Sequence[Node], known: Mapping[int, Operand]) -> dict[int, Operand]:
    """The `known` tensors, and the results of `nodes` on them."""
    values = dict(known)
    for node in nodes:
        out, operands = structure.tensors[node.output].qparams, (values[index] for index in node.inputs)
        with naming(node.name), jax.named_scope(node.name):
            values[node.output] = apply(
                node.op, *operands, out=out, target=node.target, implementation=node.implementation
            )
    return values


def _run_sliced(structure: Structure, stage: tuning.Stage, known: dict[int, Operand]) -> dict[int, Operand]:
    def operands(indices: Sequence[int], data: Sequence[Any]) -> dict[int, Operand]:
        return {index: as_result(structure.tensors[index], part) for index, part in zip(indices, data)}

    def one_slice(data: Sequence[Any]) -> list[Any]:
        values = run_nodes(structure, stage.nodes, known | operands(stage.reads, data))
        return [_data(values[index]) for index in stage.writes]

    results = tuning.in_slices(one_slice, [_data(known[index]) for index in stage.reads], stage.slices)
    return known | operands(stage.writes, results)


def at_any_batch_size(structure: Structure, run: Any, inputs: Sequence[Operand]) -> list[Operand]:
    """`run(*inputs)`, one example at a time under `vmap` if the nodes cannot take the batch whole."""
    batched = [index in batch.batched_inputs(structure) for index in structure.inputs]
    given = [x.shape for x, counts in zip(inputs, batched) if counts]
    declared = [structure.tensors[index].shape for index in batch.batched_inputs(structure)]
    # The kernels are chosen by shape, so a size that `jax.export` leaves open has to stay out of their sight.
    symbolic = batch.declared_size(structure) == 1 and any(jax.export.is_symbolic_dim(n) for s in given for n in s)
    if given == declared or (batch.obstacle(structure) is None and not symbolic):
        return run(*inputs)
    if batch.declared_size(structure) != 1:
        raise batch.cannot_resize(structure, given[0][0])

    def one(data: Sequence[Any]) -> list[Any]:
        examples = [
            _with_data(x, jax.tree.map(lambda leaf: leaf[None], part)) if counts else x
            for x, part, counts in zip(inputs, data, batched)
        ]
        results.extend(run(*examples))
        # A result without the leading 1 gains the batch axis in front.
        return [jax.tree.map(lambda leaf: leaf[0] if leaf.shape[:1] == (1,) else leaf, _data(y)) for y in results]

    results: list[Operand] = []
    stacked = jax.vmap(one)([_data(x) if counts else None for x, counts in zip(inputs, batched)])
    return [_with_data(y, data) for y, data in zip(results, stacked)]


def as_result(tensor: Tensor, data: Any) -> Operand:
    """One of `evaluate`'s results as an operand, with parameters that stay concrete for whatever comes next."""
    return data if tensor.qparams is None else assemble(data[0], tensor.qparams, data[1])


def _data(x: Operand) -> Any:
    return (x.codes, carrier_of(x)) if isinstance(x, QArray) else x


def _with_data(like: Operand, data: Any) -> Operand:
    return assemble(data[0], like.qparams, data[1]) if isinstance(like, QArray) else data


def takes_as_codes(tensor: Tensor, dtype: np.dtype) -> bool:
    """Whether a quantized input reads integers of `dtype` as its codes. Bytes of another type are likely pixels."""
    return dtype.itemsize > 1 or dtype == tensor.dtype


def codes_are_values(qparams: QParams) -> bool:
    return always(qparams.scale == 1) and known_zero(qparams.zero_point)


def _checked_input(tensor: Tensor, x: Operand) -> Operand:
    if x is None or x.ndim != len(tensor.shape) or x.shape[1:] != tensor.shape[1:]:
        raise ValueError(
            f"expected shape {tensor.shape}, with any leading batch size; got {getattr(x, 'shape', None)}. "
            "Reshape it, keeping a batch axis."
        )
    is_float = not isinstance(x, QArray) and jnp.issubdtype(x.dtype, jnp.floating)
    if tensor.qparams is None:
        if isinstance(x, QArray) or (is_float and not jnp.issubdtype(tensor.dtype, jnp.floating)):
            raise TypeError(f"expected a plain {tensor.dtype} array, got {type(x).__name__} of {x.dtype}.")
        return x.astype(tensor.dtype)
    if isinstance(x, QArray):
        return x.codes if x.qparams == tensor.qparams and carrier_of(x) is None else x
    if is_float:
        return x
    if codes_are_values(tensor.qparams):  # such as a mask, of any integer type
        if is_traced(x) and x.dtype != tensor.dtype:
            return x.astype(np.float32)  # values that cannot be checked saturate, as floats do
    elif not takes_as_codes(tensor, x.dtype):
        raise TypeError(
            f"expected {tensor.dtype} codes, got {x.dtype}. Cast raw pixels to float to have them quantized."
        )
    return QArray(x, tensor.qparams).codes


def entering(structure: Structure, tensor: Tensor, x: Operand, differentiable: bool) -> Operand:
    if tensor.qparams is None:
        return x
    if isinstance(x, QArray):
        x = requantize(x, tensor.qparams, target=structure.target)
    elif jnp.issubdtype(x.dtype, jnp.floating):
        x = quantize(x, tensor.qparams, target=structure.input_target or structure.target)
    else:
        x = tensor.holding(x)
    return x if differentiable and is_traced(x) else x.frozen()
