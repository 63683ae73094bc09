"""The self-test's data: inputs, and what the graph makes of them, as the bytes of the file's own tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays.qarray import QArray
from .._graph.graph import Graph
from .._ir.ir import Tensor
from .._ops.quantization import quantize
from ..tflite.model import FileTensor, Model


class Cases(NamedTuple):
    size: int
    # For each input and each output of the file: its bytes in each case, one after another.
    inputs: list[bytes]
    outputs: list[bytes]


def cases_of(graph: Graph, model: Model, arrays: Sequence[np.ndarray]) -> Cases:
    """`arrays` hold floats or codes for each input, with the cases one after another along the leading axis."""
    for tensor, array in zip(graph.inputs, arrays):
        if array.shape[1:] != tensor.shape[1:] or array.ndim != len(tensor.shape) or array.size % np.prod(tensor.shape):
            raise ValueError(
                f"the data for input {tensor.name!r} has shape {array.shape}. Expected {tensor.shape}, or several "
                "such along the leading axis."
            )
    rows = [array.reshape(-1, *tensor.shape) for tensor, array in zip(graph.inputs, arrays)]
    if len(counts := {len(each) for each in rows}) > 1:
        raise ValueError(f"the inputs hold {sorted(counts)} cases. Give as many for each.")
    results = [y if isinstance(y := graph(*case), tuple) else (y,) for case in zip(*rows)]
    outputs = [np.stack([y.codes if isinstance(y, QArray) else y for y in each]) for each in zip(*results)]
    return Cases(
        len(results),
        [_stored(*each) for each in zip(rows, graph.inputs, (model.tensors[index] for index in model.inputs))],
        [_stored(*each) for each in zip(outputs, graph.outputs, (model.tensors[index] for index in model.outputs))],
    )


def _stored(data: Any, tensor: Tensor, declared: FileTensor) -> bytes:
    """A file may have floats where the graph has the codes behind them."""
    dtype, qparams = np.dtype(declared.dtype).newbyteorder("<"), tensor.qparams
    if qparams is not None and data.dtype.kind == "f" and dtype.kind != "f":
        data = quantize(data, qparams).codes
    elif qparams is not None and data.dtype.kind != "f" and dtype.kind == "f":
        data = (data.astype(np.int64) - int(qparams.zero_point)) * float(qparams.scale)  # in double, as Micro does
    return np.asarray(data).astype(dtype).tobytes()
