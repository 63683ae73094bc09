"""What each command does, as data for JSON and as text."""

from __future__ import annotations

import dataclasses
import io
import math
import os
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import ethos_u, tflite
from .._arrays.qarray import QArray
from .._graph import compare as _compare
from .._graph.graph import Graph, parts
from .._ir.ir import Node, Tensor
from .._ops.conv import ConvTranspose
from .._ops.linear import Linear
from .._ops.quantization import dequantize
from .._passes import batch
from .._util.files import write_atomically
from .._util.text import printable, table
from ..tflite.hazards import Hazard, hazards_in
from ..tflite.model import NOT_FOR_VELA, PLAN
from ..tflite.unpack import reading, unpack


class Report(NamedTuple):
    data: dict[str, Any]
    text: str


Command = Callable[[Namespace], Report]


def inspect(options: Namespace) -> Report:
    graph = _loaded(options)
    placement = ethos_u.placement(graph, accelerator=options.accelerator)
    constants, layers, rows = parts(graph)[1], [], []
    for at, (node, placed) in enumerate(zip(graph.nodes, placement.nodes)):
        result, macs = graph.tensors[node.output], _multiply_accumulates(graph, node)
        operands = [_described(graph.tensors[index]) | {"constant": index in constants} for index in node.inputs]
        layers.append(
            _described(result)
            | {"operator": node.op.name, "operands": operands, "macs": macs}
            | {"placement": placed.device, "reason": placed.reason}
        )
        rows.append(
            (
                str(at),
                printable(node.name, 36),
                node.op.name,
                *_cells(result),
                f"{macs:,}",
                placed.device,
                placed.reason,
            )
        )
    hazards = hazards_in(options.model, options.signature)
    _check_destinations([options.plot] if options.plot else [], options)
    needs = tflite.footprint(options.model, accelerator=options.vela)
    if options.plot:
        needs.plot(options.plot)
    data = {
        "target": graph.target.name,
        "accelerator": options.accelerator,
        "inputs": [*map(_described, graph.inputs)],
        "outputs": [*map(_described, graph.outputs)],
        "layers": layers,
        "macs": sum(_multiply_accumulates(graph, node) for node in graph.nodes),
        "constant_bytes": sum(constant.nbytes for constant in constants.values()),
        "hazards": [hazard._asdict() for hazard in hazards],
        "footprint": dataclasses.asdict(needs) | {"peak": dataclasses.asdict(needs.peak)},
    }
    edges = [
        (side, printable(tensor.name, 60), *_cells(tensor))
        for side, tensors in (("input", graph.inputs), ("output", graph.outputs))
        for tensor in tensors
    ]
    on_npu = sum(placed.device == "npu" for placed in placement.nodes)
    sections = (
        table(("", "name", "type", "scale", "zero"), edges, "<<<>>"),
        table(("#", "layer", "operator", "result", "scale", "zero", "MACs", "runs on", "why"), rows, "><<<>>><<"),
        f"{len(layers)} layers, {on_npu} on the {options.accelerator} NPU; {data['macs']:,} multiply-accumulates; "
        f"{data['constant_bytes']:,} bytes of constants.",
        *_before_vela(options.model),
        str(needs),
        hazard_warning(hazards),
    )
    return Report(data, "\n\n".join(sections))


def run(options: Namespace) -> Report:
    graph = _loaded(options)
    paths, names = options.output, [tensor.name for tensor in graph.outputs]
    if paths and not len(paths) == len({*map(os.path.realpath, paths)}) == len(names):
        raise ValueError(f"the model has {len(names)} outputs, {names}. Give -o once for each, with different paths.")
    _check_destinations(paths, options)
    results = graph(*read_inputs(graph, options.inputs))
    outputs, lines = [], []
    for at, (tensor, y) in enumerate(zip(graph.outputs, results if isinstance(results, tuple) else [results])):
        array = np.asarray((dequantize(y) if options.dequantize else y.codes) if isinstance(y, QArray) else y)
        outputs.append(_described(tensor) | {"shape": array.shape, "dtype": array.dtype.name})
        heading = f"{printable(tensor.name, 60)}: {array.dtype}{list(array.shape)}"
        if paths:
            content = io.BytesIO()
            np.save(content, array)
            write_atomically(paths[at], content.getvalue())
            outputs[-1]["path"] = paths[at]
            lines.append(f"{heading}, written to {paths[at]}")
        else:
            outputs[-1]["values"] = array.tolist() if options.json else None
            lines.append(f"{heading}\n{array}")
    return Report({"target": graph.target.name, "outputs": outputs}, "\n".join(lines))


def compare(options: Namespace) -> Report:
    graph = _loaded(options)
    _check_destinations([options.plot] if options.plot else [], options)
    inputs = read_inputs(graph, options.inputs) if options.inputs else random_inputs(graph)
    found = _compare.compare(
        graph, *inputs, against=options.against, isolated=options.isolated, min_snr=options.min_snr
    )
    if options.plot:
        found.plot(options.plot)
    layers = [
        dataclasses.asdict(layer) | {"snr": layer.snr if math.isfinite(layer.snr) else None} for layer in found.layers
    ]
    first = found.first_departure and found.first_departure.name
    note = (
        "" if options.inputs else "\nThe inputs were random codes; pass real ones for figures that reflect your data."
    )
    return Report(
        {"target": found.target, "against": found.against, "layers": layers, "first_departure": first}, f"{found}{note}"
    )


def _before_vela(path: str) -> list[str]:
    with reading(path) as content:
        model = unpack(content)
    plan = "Vela 5.2 would keep this file's memory plan, and spoil it: save it for Vela with plan_memory=False."
    return [NOT_FOR_VELA] * model.has_int4 + [plan] * (PLAN in dict(model.extras.metadata))


def _loaded(options: Namespace) -> Graph:
    return tflite.load(options.model, target=options.target, signature=options.signature)


def hazard_warning(hazards: Sequence[Hazard]) -> str:
    if not hazards:
        return "No operator has a form that is known to be unsafe."
    rows = [(printable(each.tensor, 36), each.builtin, each.form, each.builds, each.effect) for each in hazards]
    return (
        "Some builds of TFLite Micro get these operators wrong. Loading the file and saving it with "
        "jqops.tflite gives them safe forms.\n\n"
        + table(("layer", "builtin", "unsafe form", "on", "it"), rows, "<<<<<")
    )


def _multiply_accumulates(graph: Graph, node: Node) -> int:
    if not isinstance(node.op, Linear):
        return 0
    x, kernel = (graph.tensors[index] for index in node.inputs[:2])
    if isinstance(node.op, ConvTranspose):  # the zeros between its inputs cost nothing
        return math.prod(x.shape[:3]) * math.prod(kernel.shape)
    return math.prod(graph.tensors[node.output].shape) * node.op.depth(x, kernel)


def _described(tensor: Tensor) -> dict[str, Any]:
    scale, zero_point = (np.asarray(getattr(tensor.qparams, field, None)).tolist() for field in ("scale", "zero_point"))
    return {
        "name": tensor.name,
        "shape": tensor.shape,
        "dtype": tensor.dtype.name,
        "scale": scale,
        "zero_point": zero_point,
    }


def _cells(tensor: Tensor) -> tuple[str, str, str]:
    kind, qparams = f"{tensor.dtype}[{','.join(map(str, tensor.shape))}]", tensor.qparams
    if qparams is None or qparams.axis is not None:
        return kind, "" if qparams is None else "per channel", ""
    return kind, f"{float(qparams.scale):.6g}", str(qparams.zero_point)


def _check_destinations(paths: Sequence[str], options: Namespace) -> None:
    sources = {*map(os.path.realpath, (options.model, *vars(options).get("inputs", ())))}
    for path in paths:
        if os.path.realpath(path) in sources:
            raise ValueError(f"{path} is also read by this command, and would be overwritten. Choose another path.")


def read_inputs(graph: Graph, paths: Sequence[str]) -> list[np.ndarray]:
    if len(paths) != len(graph.inputs):
        wanted = ", ".join(f"{tensor.name} ({_cells(tensor)[0]})" for tensor in graph.inputs)
        raise ValueError(f"got {len(paths)} input files. Expected one for each of: {wanted}.")
    return [_read_array(path, tensor) for path, tensor in zip(paths, graph.inputs)]


def _read_array(path: str, tensor: Tensor) -> np.ndarray:
    try:
        # Mapping checks the header's shape against the file's size before anything is allocated.
        stored = np.lib.format.open_memmap(path, "r")
    except Exception as error:  # NumPy raises many kinds for a bad header
        if isinstance(error, OSError):
            raise
        raise ValueError(f"{path}: not a whole .npy file of numbers ({error}). Write it with numpy.save.") from None
    if stored.dtype.kind not in "iuf" or not stored.size:
        raise ValueError(
            f"{path}: holds {stored.dtype} of shape {stored.shape}. Expected some floats or integer codes."
        )
    array = np.array(stored, np.float32 if stored.dtype.kind == "f" else stored.dtype.newbyteorder("="))
    if array.dtype.kind == "f" and np.isnan(array).any():
        raise ValueError(f"{path}: holds NaN, which has no code. Replace it first.")
    return array[None] if (1, *array.shape) == tensor.shape else array


def random_inputs(graph: Graph, size: int = 8) -> list[np.ndarray]:
    rng, structure = np.random.default_rng(0), parts(graph)[0]
    count = size if batch.declared_size(structure) == 1 else None
    arrays = []
    for index, tensor in zip(structure.inputs, graph.inputs):
        shape = (count, *tensor.shape[1:]) if count and index in batch.batched_inputs(structure) else tensor.shape
        low, high = (0, 0) if tensor.qparams is None else (tensor.qparams.qmin, tensor.qparams.qmax)
        values = rng.normal(size=shape) if tensor.dtype.kind == "f" else rng.integers(low, high + 1, shape)
        arrays.append(values.astype(tensor.dtype))
    return arrays
