"""A graph as the runtime's modules, each of which holds one kernel."""

from __future__ import annotations

import dataclasses
import io
import json
import os
import zipfile
from typing import Any

import numpy as np

from .._graph.graph import Graph, parts
from .._ir.ir import Tensor, naming
from .._util.files import write_atomically
from ._kernels import ACL, Argument, Kernel, Source, kernel_for, reshape_kernel


@dataclasses.dataclass(frozen=True, eq=False)
class Module:
    """The arguments of TVM's `runtime.arm_compute_lib_runtime_create`, and how to wire the result up.

    Attributes:
        symbol: the name of the module's function.
        json: the text of its graph.
        constants: the values of its `const` nodes by name, in order.
        inputs: the names of the tensors that it takes, which are inputs of the graph or earlier outputs.
        output: the name of the tensor that it gives.
    """

    symbol: str
    json: str = dataclasses.field(repr=False)
    constants: dict[str, np.ndarray] = dataclasses.field(repr=False)
    inputs: tuple[str, ...]
    output: str


def lower(graph: Graph) -> tuple[Module, ...]:
    """A graph's nodes as modules, in running order. TVM's runtime takes one kernel in each.

    It writes add, conv2d, dense, the 2-D pools and reshape, in float32, or in 8 bits for target "acl".

    Raises:
        ValueError: naming the first node that the runtime lacks, or would compute otherwise.

    >>> import json, jax.numpy as jnp, jqops as jq
    >>> from jqops import acl
    >>> (module,) = acl.lower(jq.capture(jq.add, jnp.ones(4), jnp.ones(4)))
    >>> [(node["op"], node["name"]) for node in json.loads(module.json)["nodes"]][-1]
    ('kernel', 'add')
    """
    if not isinstance(graph, Graph):
        raise TypeError(f"acl: expected a jq.Graph, got {type(graph).__name__}. Make one with jq.capture.")
    structure, constants = parts(graph)
    if any(index in constants for index in structure.outputs):
        raise ValueError("acl: an output of the graph is a constant, which no kernel gives. Leave it out.")
    modules: list[Module] = []
    for node in structure.nodes:
        out = structure.tensors[node.output]
        sources = [
            Source(structure.tensors[at], np.asarray(constants[at]) if at in constants else None) for at in node.inputs
        ]
        with naming(f"acl: node {node.name!r}"):
            kernel = kernel_for(node.op, sources, out)
            if out.qparams is not None and node.op.rounds and node.target != ACL:
                raise ValueError(
                    f"it rounds as {node.target.name!r} does, and would give other codes. Use "
                    "graph.with_target('acl'), or better, train for that target."
                )
        if kernel.shape not in (None, out.shape):
            pooled = dataclasses.replace(out, name=f"{out.name}:pooled", shape=kernel.shape or ())
            modules.append(_module(len(modules), kernel, pooled))
            kernel = reshape_kernel(pooled, out.shape)
        modules.append(_module(len(modules), kernel, out))
    return tuple(modules)


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Writes the modules of `lower` as a zip archive, which `numpy.load` can open.

    It holds `<symbol>.json` for each module, `<name>.npy` for each constant, and `index.json`, which lists the
    graph's inputs and outputs and each module's symbol, constants, inputs and output.
    """
    modules, content = lower(graph), io.BytesIO()
    index = {
        "inputs": [tensor.name for tensor in graph.inputs],
        "outputs": [tensor.name for tensor in graph.outputs],
        "modules": [
            {"symbol": m.symbol, "constants": list(m.constants), "inputs": m.inputs, "output": m.output}
            for m in modules
        ],
    }
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(zipfile.ZipInfo("index.json"), json.dumps(index, indent=2))
        for module in modules:
            archive.writestr(zipfile.ZipInfo(f"{module.symbol}.json"), module.json)
            for name, value in module.constants.items():
                with archive.open(f"{name}.npy", "w") as file:
                    np.save(file, value)
    write_atomically(path, content.getvalue())


def _module(number: int, kernel: Kernel, out: Tensor) -> Module:
    symbol, count = f"arm_compute_lib_{number}", len(kernel.arguments)
    nodes: list[dict[str, Any]] = []
    constants: dict[str, np.ndarray] = {}
    inputs: list[str] = []
    for x in kernel.arguments:
        if isinstance(x, Tensor):
            kind, name = "input", f"{symbol}_i{len(inputs)}"
            inputs.append(x.name)
        else:
            kind, name = "const", f"{symbol}_const_{len(constants)}"
            constants[name] = np.array(x, order="C")
        nodes.append({"op": kind, "name": name, "attrs": _type(x)})
    attributes = {key: [[str(item) for item in np.atleast_1d(value)]] for key, value in kernel.attributes.items()}
    nodes.append(
        {
            "op": "kernel",
            "name": kernel.name,
            "inputs": [[at, 0, 0] for at in range(count)],
            "attrs": {"num_inputs": str(count), "num_outputs": "1"} | _type(out) | attributes,
        }
    )
    description = {
        "nodes": nodes,
        "arg_nodes": list(range(count)),
        "heads": [[count, 0, 0]],
        "node_row_ptr": list(range(count + 2)),
    }
    return Module(symbol, json.dumps(description), constants, tuple(inputs), out.name)


def _type(x: Argument) -> dict[str, Any]:
    return {"shape": [[list(x.shape)]], "dtype": [[str(x.dtype)]]}
