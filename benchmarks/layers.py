"""Times each product of a .tflite model alone, against the floor that this machine sets.

A layer's floor is the larger of its multiply-accumulates over the rate of a deep product that stays in cache, and its
bytes over the rate of a copy. A 3×3 convolution can beat it, where Winograd's method saves multiplications.
"""

from __future__ import annotations

import argparse
import dataclasses
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jqops as jq
from jqops import tflite
from jqops._graph.graph import parts

from .harness import OURS, blocking, machine, race
from .inference import jitted, random_codes
from .operators import product_rate


def milliseconds(graph: jq.Graph, batch: int) -> float:
    return race({OURS: blocking(jitted(graph), jax.device_put(random_codes(graph, batch)))}, 1)[OURS]


def alone(graph: jq.Graph, index: int) -> jq.Graph:
    (structure, constants), node = parts(graph), graph.nodes[index]
    edges = {"inputs": node.inputs[:1], "outputs": node.outputs, "output_tree": jax.tree.structure(0)}
    return jq.Graph(
        dataclasses.replace(structure, nodes=(node,), **edges), {at: constants[at] for at in node.inputs[1:]}
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.layers", description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--batch", type=int, default=64)
    options = parser.parse_args()
    graph, block = tflite.load(options.model), jnp.ones(4 << 20, jnp.int8)
    rate, bandwidth = product_rate(3), 2 * block.size / race({OURS: blocking(jax.jit(jnp.invert), block)}, 3)[OURS]
    print(f"{machine()}\nproducts {rate / 1e6:.0f} GMAC/s, copy {bandwidth / 1e6:.0f} GB/s\n")
    print(f"{'layer':<12} {'kernel':<20} {'output':<20} {'ms':>8} {'floor':>8}")
    totals = np.zeros(2)
    for index, node in enumerate(graph.nodes):
        if node.op.name in ("conv2d", "dense"):
            source, kernel, result = (graph.tensors[at] for at in (*node.inputs[:2], node.output))
            moved = sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in (source, result))
            products = math.prod(result.shape) * math.prod(kernel.shape[:-1])
            time, floor = (
                milliseconds(alone(graph, index), options.batch),
                options.batch * max(products / rate, moved / bandwidth),
            )
            totals += time, floor
            print(f"{f'{index} {node.op.name}':<12} {kernel.shape!s:<20} {result.shape!s:<20} {time:8.3f} {floor:8.3f}")
    print(f"{'their sum':<54} {totals[0]:8.3f} {totals[1]:8.3f}")
    print(f"{'the whole graph, as one call':<54} {milliseconds(graph, options.batch):8.3f}")


if __name__ == "__main__":
    main()
