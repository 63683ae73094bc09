"""Runs a large batch on one CPU in slices that stay in the cache."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..._arithmetic.staging import materialize
from ..._core.operator import Operand
from ..._ir.interpreter import as_operand_of, data_of, run_nodes
from ..._ir.ir import Node
from ..._ir.structure import Structure
from ..._ops.conv import Conv
from ..._ops.linear import Linear
from ..._passes import batch
from ..._util.deferred import Platform, deferred

# A slice's largest temporaries should stay in the last-level cache. Smaller slices leave a core idle.
_SLICE_BYTES = 12 << 20


class Stage(NamedTuple):
    """Consecutive nodes that run over equal slices of the batch, and the batched tensors at their edges."""

    nodes: Sequence[Node]
    slices: int = 1
    reads: Sequence[int] = ()
    writes: Sequence[int] = ()


def stages(structure: Structure, size: int) -> list[Stage]:
    """How to run a batch of `size` on a CPU. Tensors shrink along a network, so later slices can be larger."""
    declared, varying, whole = batch.declared_size(structure), batch.varying(structure), [Stage(structure.nodes)]
    nodes = [node for node in structure.nodes if varying.intersection(node.outputs)]
    if declared is None or not nodes or any(len(node.outputs) != 1 for node in structure.nodes):
        return whole
    # For each node, the number of slices that it and all after it can do with.
    largest = itertools.accumulate((_working_bytes(structure, node) for node in reversed(nodes)), max)
    counts = [-(-size // max(_SLICE_BYTES * declared // max(n, 1), 1)) for n in largest][::-1]
    if counts[0] <= 1 or batch.obstacle(structure) is not None:
        return whole
    starts = [0]
    for at, node in enumerate(nodes):
        # A product's input is stored in any case, so a cut before one loses no fusion.
        if 2 * counts[at] <= counts[starts[-1]] and _is_product(structure, node):
            starts.append(at)
    last_read = {index: at for at, node in enumerate(nodes) for index in node.inputs}
    last_read.update(dict.fromkeys(structure.outputs, len(nodes)))
    found = [Stage([node for node in structure.nodes if node.output not in varying])]
    for start, end in itertools.pairwise([*starts, len(nodes)]):
        made = {node.output for node in nodes[start:end]}
        reads = {index for node in nodes[start:end] for index in node.inputs if index in varying} - made
        writes = {index for index in made if last_read[index] >= end}
        by_example = all(structure.tensors[index].shape[0] == declared for index in reads | writes)
        found.append(Stage(nodes[start:end], counts[start] if by_example else 1, sorted(reads), sorted(writes)))
    return found


def run_stage(
    structure: Structure, stage: Stage, known: dict[int, Operand], platform: Platform | None
) -> dict[int, Operand]:
    """The `known` tensors, and those that the stage writes. Any other platform takes the batch whole."""
    if stage.slices <= 1:
        return run_nodes(structure, stage.nodes, known, platform)

    def operands(data: Mapping[int, Any]) -> dict[int, Operand]:
        return {index: as_operand_of(structure.tensors[index], part) for index, part in data.items()}

    def run(platform: Platform | None, data: Any) -> dict[int, Any]:
        def one_slice(sliced: Mapping[int, Any]) -> dict[int, Any]:
            values = run_nodes(structure, stage.nodes, operands(data) | operands(sliced), platform)
            return {index: data_of(values[index]) for index in stage.writes}

        batched = {index: data[index] for index in stage.reads}
        return _in_slices(one_slice, batched, stage.slices) if platform and platform.is_one_cpu else one_slice(batched)

    data = {index: data_of(known[index]) for node in stage.nodes for index in node.inputs if index in known}
    if platform:
        return known | operands(run(platform, data))
    return known | operands(deferred(run, data, jax.eval_shape(lambda: run(None, data)), has_operators=True))


def _in_slices(run: Callable[[Any], Any], data: Any, count: int) -> Any:
    """`run(data)` as a loop over `count` equal slices of the leading axis, the last filled up with zeros."""
    size = jax.tree.leaves(data)[0].shape[0]
    each = -(-size // count)

    def split(x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, count * each - size)] + [(0, 0)] * (x.ndim - 1)).reshape(count, each, *x.shape[1:])

    # Fused into the update of the whole result, a slice's last loop would run on one thread.
    results = jax.lax.map(lambda part: materialize(run(part)), jax.tree.map(split, data))
    return jax.tree.map(lambda y: y.reshape(count * each, *y.shape[2:])[:size], results)


def _is_product(structure: Structure, node: Node) -> bool:
    depthwise = isinstance(node.op, Conv) and structure.tensors[node.inputs[1]].shape[2] == 1 < node.op.groups
    return isinstance(node.op, Linear) and not depthwise


def _working_bytes(structure: Structure, node: Node) -> int:
    """The result of a node, or its int32 sums and its patches."""
    result = structure.tensors[node.output]
    if not _is_product(structure, node):
        return math.prod(result.shape) * result.dtype.itemsize
    gathers = isinstance(node.op, Conv) and node.op.window.area > 1
    patch = math.prod(structure.tensors[node.inputs[1]].shape[:3]) if gathers else 0
    return math.prod(result.shape[:-1]) * (4 * math.prod(result.shape[-1:]) + patch)
