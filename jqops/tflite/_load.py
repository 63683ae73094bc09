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

from .._graph.graph import Graph, finish, parts
from .._ops.shape import Reshape
from .._qparams import QParams
from .._targets import DEFAULT_TARGET, TargetLike, get_target
from . import _read_activations, _read_arithmetic, _read_integers, _read_movement
from ._model import FileOperator, FileTensor, Model
from ._reading import Reading, Tabulated, per_tensor
from ._unpack import MAX_FILE_BYTES, BadFile, unpack

READERS = _read_activations.READERS | _read_arithmetic.READERS | _read_movement.READERS
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_TAKE_FLOATS = {"QUANTIZE", "DEQUANTIZE", "SHAPE", "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE"}


def load(path: str | os.PathLike[str], *, target: TargetLike | None = None) -> Graph:
    """Reads an int8, 16x8 or legacy uint8 .tflite file as a graph that gives the same codes as `target`.

    Nodes are named after the tensors that they compute. Float inputs and outputs become the codes behind them;
    the graph still takes floats. If all inputs have a leading 1, it runs at any batch size.

    Args:
        path: a file of at most 1 GiB, with at most 65,536 tensors of at most 2^28 elements each, 2^32 in all.
        target: by default "tflite_micro"; or "litert" for a legacy uint8 model, which Micro cannot run.

    Raises:
        ValueError: if the file is damaged, too large, not fully quantized, or has unsupported operators.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"tflite.load: expected a path, got {type(path).__name__}. Pass the name of a .tflite file.")
    chosen = None if target is None else get_target(target)
    with open(os.fspath(path), "rb") as file:
        size = os.fstat(file.fileno()).st_size
        content = file.read(size or 2**26) if size <= MAX_FILE_BYTES else None  # a pipe has no size
    try:
        if content is None:
            raise BadFile(f"the file is too large: {size} bytes, past the size limit of 1 GiB.")
        model = unpack(content)
        _check_kind(model)
        return _read(Reading(model, chosen or get_target("litert" if _is_legacy(model) else DEFAULT_TARGET)))
    except BadFile as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None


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
        if not (code in READERS or code in _read_integers.ALWAYS or (constant and code in _read_integers.ON_CONSTANTS)):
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


def _read(reading: Reading) -> Graph:
    model, builder = reading.model, reading.builder
    if not model.outputs or len(set(model.inputs)) < len(model.inputs):
        raise BadFile("the file is corrupt: the model has no outputs, or lists an input twice.")
    names: dict[int, str] = {}
    with _blaming("an input"):
        inputs = [_input(reading, index) for index in model.inputs]
    for at, operator in enumerate(model.operators):
        results = " ".join(repr(model.tensors[index].name) for index in operator.outputs[:1])
        with _blaming(f"operator {at}, {operator.code} {results}"):
            names |= _operator(reading, operator)
    with _blaming("an output"):
        outputs = _outputs(reading, inputs)
    # An operator that changes nothing leaves no node, but an output keeps its name.
    names |= {y: model.tensors[index].name for y, index in zip(outputs, model.outputs)}
    builder.nodes = [dataclasses.replace(node, name=names.get(node.output, node.name)) for node in builder.nodes]
    structure, constants = parts(finish(builder, inputs, outputs, reading.target))
    return Graph(dataclasses.replace(structure, signature=model.signature), constants)


@contextlib.contextmanager
def _blaming(part: str) -> Iterator[None]:
    """What the operators' own checks reject is a fault of that part of the file."""
    try:
        yield
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise BadFile(f"{part}: {error}") from None


def _operator(reading: Reading, operator: FileOperator) -> dict[int, str]:
    """Reads one operator, and gives the file's names for the tensors that are its results."""
    if not operator.outputs:
        raise ValueError("it has no result. The file is corrupt.")
    reading.operator, first_new = operator, len(reading.builder.tensors)
    reading.name = reading.result.name
    results: Any = _read_integers.read_integers(reading)
    if results is None:
        if operator.code not in READERS:
            raise ValueError("it is supported only on plain integers.")
        results = READERS[operator.code](reading)
    results = results if isinstance(results, list) else [results]
    if len(results) != len(operator.outputs) or any(index in reading.values for index in operator.outputs):
        raise ValueError("its results do not fit it, or are computed twice. The file is corrupt.")
    names = {}
    for index, result in zip(operator.outputs, results):
        reading.values[index] = y = _as_declared(reading, result, reading.model.tensors[index])
        if not isinstance(y, Tabulated) and y >= first_new:
            names[y] = reading.model.tensors[index].name
    return names


def _outputs(reading: Reading, inputs: list[int]) -> list[int]:
    model, outputs, seen = reading.model, [], set(inputs)
    reading.operator = FileOperator("", model.outputs, ())
    for position, index in enumerate(model.outputs):
        y, reading.name = reading.operand(position), model.tensors[index].name
        if y in seen and index not in model.inputs:  # a copy, so that each keeps its name
            y = reading.add(Reshape.to(reading.shape(y)), [y])
        seen.add(y)
        outputs.append(y)
    return outputs


def _input(reading: Reading, index: int) -> int:
    tensor = reading.model.tensors[index]
    dtype = "int32" if tensor.dtype == "int64" else tensor.dtype
    if dtype not in ("int8", "uint8", "int16", "int32", "float32") or min(tensor.shape, default=1) < 1:
        raise ValueError(
            f"{tensor.name!r} is {tensor.dtype} of shape {tensor.shape}. Expected integers or float32, and a fixed, "
            "positive size for each axis."
        )
    qparams = per_tensor(tensor)
    if qparams is None and np.dtype(dtype).itemsize <= 2:
        qparams = QParams(1.0, 0, dtype)
    reading.values[index] = x = reading.builder.tensor(tensor.name, tensor.shape, dtype, qparams)
    return x


def _as_declared(reading: Reading, y: int | Tabulated, declared: FileTensor) -> int | Tabulated:
    """Checks a result against the file, whose shape holds where only the rank differs."""
    if isinstance(y, Tabulated):
        if (out := per_tensor(declared)) is None:
            return y
        y = _read_activations.as_lookup(reading, y, out)

    tensor, shape = reading.builder.tensors[y], declared.shape
    if tensor.qparams is not None and tensor.dtype.name != declared.dtype:
        raise ValueError(f"it gives {tensor.dtype}, but the file declares {declared.dtype}. The file is corrupt.")
    if math.prod(shape) == math.prod(tensor.shape) and min(shape, default=0) >= 0:
        return reading.reshaped(y, shape)
    if shape and min(shape) > 0:  # an absent or open shape is left to the runtime
        raise ValueError(f"it gives shape {tensor.shape}, but the file declares {shape}. The file is corrupt.")
    return y
