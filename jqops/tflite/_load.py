"""`load`: unpack a file, check what kind of model it is, and read its operators into a graph."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._arithmetic.fixed_point import Rounding
from .._arrays.qparams import QParams
from .._graph.graph import Graph, finish, parts
from .._ops.shape import Reshape
from .._targets import DEFAULT_TARGET, Target, TargetLike, get_target
from ._guards import without_guards
from ._reader import Reader, Tabulated, per_tensor
from ._runtimes import unlabelled
from ._source import Source
from .builtins import READ
from .builtins.integers import ALWAYS, ON_CONSTANTS, read_integers
from .builtins.tables import as_lookup
from .model import FileOperator, FileTensor, Model
from .unpack import BadFile, reading, unpack

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_TAKE_FLOATS = {"QUANTIZE", "DEQUANTIZE", "SHAPE", "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE"}


def load(path: str | os.PathLike[str], *, target: TargetLike | None = None, signature: str | None = None) -> Graph:
    """Reads an int8, 16x8 or legacy uint8 .tflite file as a graph that gives the same codes as `target`.

    Nodes are named after the tensors that they compute. Float inputs and outputs become the codes behind them;
    the graph still takes floats. If all inputs have a leading 1, it runs at any batch size.

    Args:
        path: a file of at most 1 GiB, with at most 65,536 tensors of at most 2^28 elements each, 2^32 in all.
        target: by default "tflite_micro", with single rounding if the file was saved for that; or "litert" for a
            legacy uint8 model, which Micro cannot run.
        signature: in a file with several subgraphs, the key of the one to read. By default it is the first, and
            `save` then refuses to lose the others.

    Raises:
        ValueError: if the file is damaged, too large, not fully quantized, or has unsupported operators.
    """
    chosen = None if target is None else get_target(target)
    with opened(path, signature) as model:
        _check_kind(model)
        return _read(Reader(model, chosen or _default_target(model)))


@contextlib.contextmanager
def opened(path: str | os.PathLike[str], signature: str | None = None) -> Iterator[Model]:
    """What a file holds. Its faults, also those found inside the block, are raised with its path."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"tflite.load: expected a path, got {type(path).__name__}. Pass the name of a .tflite file.")
    with reading(path) as content:
        yield without_guards(unpack(content, signature))


def _default_target(model: Model) -> Target:
    saved_for = unlabelled(model.extras.description)[1]
    if saved_for and saved_for.rounding is not Rounding.DOUBLE:
        return saved_for
    return get_target("litert" if _is_legacy(model) else DEFAULT_TARGET)


def _operands(model: Model, operator: FileOperator) -> list[FileTensor]:
    return [model.tensors[index] for index in operator.inputs if index >= 0]


def _is_legacy(model: Model) -> bool:
    return any(
        operator.code not in _TAKE_FLOATS - {"TRANSPOSE"}
        and any(x.dtype == "uint8" for x in _operands(model, operator))
        for operator in model.operators
    )


def _check_kind(model: Model) -> None:
    """Raises with everything that stands in the way, before any work is done."""
    if any(operator.code == "CUSTOM 'ethos-u'" for operator in model.operators):
        raise BadFile(
            "the model is already compiled by Vela: its layers are an Ethos-U command stream. Load the file that "
            "was given to Vela."
        )
    unsupported: collections.Counter[str] = collections.Counter()
    in_float: collections.Counter[str] = collections.Counter()
    known = {index for index, tensor in enumerate(model.tensors) if tensor.data is not None}
    hybrid = quantizes = False
    for operator in model.operators:
        code, operands = operator.code, _operands(model, operator)
        constant = code == "SHAPE" or known.issuperset(index for index in operator.inputs if index >= 0)
        known.update(operator.outputs if constant else ())
        if not (code in READ or code in ALWAYS or (constant and code in ON_CONSTANTS)):
            unsupported[code] += 1
        weights = any(x.data is not None and x.dtype in ("int4", "int8", "uint8") for x in operands)
        hybrid |= weights and code == "DEQUANTIZE"
        quantizes |= code == "QUANTIZE" or (code == "DEQUANTIZE" and not constant)
        if code not in _TAKE_FLOATS and any(x.dtype in _FLOATS for x in operands):
            in_float[code] += 1
            hybrid |= weights
    faults = []
    if in_float:
        kind = "a partly float" if quantizes else "a float"
        faults.append(
            f"this is {'a hybrid (integer weights, float activations)' if hybrid else kind} model: "
            f"{_listed(in_float)} would run in float. Convert it with full-integer quantization."
        )
    if unsupported:
        faults.append(f"the model has unsupported operators: {_listed(unsupported)}. Export it without them.")
    if faults:
        raise BadFile(" Also, ".join(faults))


def _listed(counts: collections.Counter[str]) -> str:
    return ", ".join(code if count == 1 else f"{code} ({count} times)" for code, count in sorted(counts.items()))


def _read(reader: Reader) -> Graph:
    model, builder = reader.model, reader.builder
    if not model.outputs or len(set(model.inputs)) < len(model.inputs):
        raise BadFile("the file is corrupt: the model has no outputs, or lists an input twice.")
    names: dict[int, str] = {}
    with _blaming("an input"):
        inputs = [_input(reader, index) for index in model.inputs]
    for at, operator in enumerate(model.operators):
        results = " ".join(repr(model.tensors[index].name) for index in operator.outputs[:1])
        with _blaming(f"operator {at}, {operator.code} {results}"):
            names |= _operator(reader, operator)
    with _blaming("an output"):
        outputs = _outputs(reader, inputs)
    # An operator that changes nothing leaves no node, but an output keeps its name.
    names |= {y: model.tensors[index].name for y, index in zip(outputs, model.outputs)}
    builder.nodes = [dataclasses.replace(node, name=names.get(node.output, node.name)) for node in builder.nodes]
    structure, constants = parts(finish(builder, inputs, outputs, reader.target))
    return Graph(dataclasses.replace(structure, source=Source.of(model)), constants)


@contextlib.contextmanager
def _blaming(part: str) -> Iterator[None]:
    """What the operators' own checks reject is a fault of that part of the file."""
    try:
        yield
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise BadFile(f"{part}: {error}") from None


def _operator(reader: Reader, operator: FileOperator) -> dict[int, str]:
    """Reads one operator, and gives the file's names for the tensors that are its results."""
    if not operator.outputs:
        raise ValueError("it has no result. The file is corrupt.")
    reader.operator, first_new = operator, len(reader.builder.tensors)
    reader.name = reader.result.name
    results: Any = read_integers(reader)
    if results is None:
        if operator.code not in READ:
            raise ValueError("it is supported only on plain integers.")
        results = READ[operator.code](reader)
    results = results if isinstance(results, list) else [results]
    if len(results) != len(operator.outputs) or any(index in reader.values for index in operator.outputs):
        raise ValueError("its results do not fit it, or are computed twice. The file is corrupt.")
    names = {}
    for index, result in zip(operator.outputs, results):
        reader.values[index] = y = _as_declared(reader, result, reader.model.tensors[index])
        if not isinstance(y, Tabulated) and y >= first_new:
            names[y] = reader.model.tensors[index].name
    return names


def _outputs(reader: Reader, inputs: list[int]) -> list[int]:
    model, outputs, seen = reader.model, [], set(inputs)
    reader.operator = FileOperator("", model.outputs, ())
    for position, index in enumerate(model.outputs):
        y, reader.name = reader.operand(position), model.tensors[index].name
        if y in seen and index not in model.inputs:  # a copy, so that each keeps its name
            y = reader.add(Reshape.to(reader.shape(y)), [y])
        seen.add(y)
        outputs.append(y)
    return outputs


def _input(reader: Reader, index: int) -> int:
    tensor = reader.model.tensors[index]
    dtype = "int32" if tensor.dtype == "int64" else tensor.dtype
    if dtype not in ("int8", "uint8", "int16", "int32", "float32") or min(tensor.shape, default=1) < 1:
        raise ValueError(
            f"{tensor.name!r} is {tensor.dtype} of shape {tensor.shape}. Expected integers or float32, and a fixed, "
            "positive size for each axis."
        )
    qparams = per_tensor(tensor)
    if qparams is None and np.dtype(dtype).itemsize <= 2:
        qparams = QParams(1.0, 0, dtype)
    reader.values[index] = x = reader.builder.tensor(tensor.name, tensor.shape, dtype, qparams)
    return x


def _as_declared(reader: Reader, y: int | Tabulated, declared: FileTensor) -> int | Tabulated:
    """Checks a result against the file, whose shape holds where only the rank differs."""
    if isinstance(y, Tabulated):
        if (out := per_tensor(declared)) is None:
            return y
        y = as_lookup(reader, y, out)

    tensor, shape = reader.builder.tensors[y], declared.shape
    if tensor.qparams is not None and tensor.dtype.name != declared.dtype:
        raise ValueError(f"it gives {tensor.dtype}, but the file declares {declared.dtype}. The file is corrupt.")
    if math.prod(shape) == math.prod(tensor.shape) and min(shape, default=0) >= 0:
        return reader.reshaped(y, shape)
    if shape and min(shape) > 0:  # an absent or open shape is left to the runtime
        raise ValueError(f"it gives shape {tensor.shape}, but the file declares {shape}. The file is corrupt.")
    return y
