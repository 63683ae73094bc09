"""`save`: translate, pack, write."""

from __future__ import annotations

import itertools
import os

from .._graph.graph import Graph, parts
from .._ir.structure import Structure
from .._util.files import write_atomically
from ._pack import pack
from ._runtimes import labelled
from ._source import Source
from .model import Model, Signature
from .translation import translated

_MOST_LISTED = 8


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Writes `graph` as an all-integer .tflite file that gives the same codes on the graph's target.

    The file has the graph's declared batch size (see `Graph.with_batch_size`), its tensor names, and a
    signature; a loaded graph also keeps its file's metadata. Where TFLite lacks a feature, or one of its builds
    gets it wrong, several operators stand in for one node; nothing falls back to float. If writing fails, an
    older file at `path` stays whole.

    Raises:
        ValueError: naming each node that TFLite cannot compute exactly, and what to change.
    """
    if not isinstance(graph, Graph):
        raise TypeError(
            f"tflite.save: expected a jq.Graph and then a path, got a {type(graph).__name__}. Freeze a model with "
            "jq.capture(model, example_input) first."
        )
    structure = parts(graph)[0]
    if source := structure.source if isinstance(structure.source, Source) else None:
        source.check(graph)
    model, refusals = translated(graph, open_batch=source is not None and source.has_open_batch)
    if refusals:
        operators = {node.name: node.op.name for node in graph.nodes}
        lines = [f"node {name!r} ({operators[name]}): {reason}" for name, reason in refusals.items()]
        if len(lines) > _MOST_LISTED:
            lines[_MOST_LISTED:] = [f"and {len(lines) - _MOST_LISTED} more nodes."]
        raise ValueError("\n  ".join(["tflite.save: TFLite cannot compute this graph exactly.", *lines]))
    if source:
        source.restore(model)
    model.extras = model.extras._replace(
        description=labelled(model.extras.description, graph.target),
        signatures=model.extras.signatures or (_signature(structure, model),),
    )
    write_atomically(path, pack(model))


def _signature(structure: Structure, model: Model) -> Signature:
    """The tensors' names, or for outputs the keys of the dict that holds them."""
    inputs, outputs = ([model.tensors[at].name for at in side] for side in (model.inputs, model.outputs))
    result = structure.output_tree.unflatten(range(len(outputs)))
    if isinstance(result, dict):
        for key, position in result.items():
            if isinstance(position, int) and str(key) not in outputs:
                outputs[position] = str(key)
    return Signature("serving_default", *(tuple(zip(names, itertools.count())) for names in (inputs, outputs)))
