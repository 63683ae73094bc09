"""Compares a graph, layer by layer, with its float meaning or with itself on another target."""

from __future__ import annotations

import dataclasses
import io
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays.qarray import QArray, real_values
from .._arrays.qparams import aligned
from .._core.apply import apply
from .._core.operator import Operand
from .._ir.interpreter import as_operand_of
from .._ir.ir import Node
from .._ops.quantization import quantize
from .._targets import TARGETS, Target, TargetLike, get_target
from .._util.files import write_atomically
from .._util.text import printable, table
from . import run
from .graph import Graph, parts

_NAME_WIDTH = 44


@dataclasses.dataclass(frozen=True)
class LayerComparison:
    name: str
    operator: str
    size: int
    differing: int
    largest: int
    snr: float
    saturated: float


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What `compare` found. Printing it gives a table.

    Attributes:
        target: the graph's target.
        against: "float", or the other target.
        layers: one record for each node that gives integers, in running order, with the fields `name`;
            `operator`; `size`, the number of codes; `differing`, how many of them differ; `largest`, the
            largest difference in codes; `snr`, the reference's power over that of the error, in decibels;
            and `saturated`, the share of results that lie outside the layer's range.
        first_departure: the first of `layers` that departs, or None.
    """

    target: str
    against: str
    layers: tuple[LayerComparison, ...]
    first_departure: LayerComparison | None

    def __str__(self) -> str:
        rows = [
            (
                ">" * (layer is self.first_departure),
                str(at),
                printable(layer.name, _NAME_WIDTH),
                layer.operator,
                f"{layer.differing}/{layer.size}",
                str(layer.largest),
                f"{layer.snr:.1f}",
                f"{layer.saturated:.2%}",
            )
            for at, layer in enumerate(self.layers)
        ]
        header = ("", "#", "layer", "operator", "differing", "largest", "SNR dB", "saturated")
        return f"{table(header, rows, '<><<>>>>')}\n{self._verdict()}"

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A Matplotlib figure of the four measures by layer, also saved to `path` if given. Needs the `plot` extra."""
        try:
            from matplotlib.figure import Figure
            from matplotlib.ticker import MaxNLocator
        except ImportError as error:
            raise ImportError("Plots need Matplotlib. Install the `plot` extra, or pip install matplotlib.") from error
        panels: dict[str, list[float]] = {
            "differing codes (%)": [100 * layer.differing / max(layer.size, 1) for layer in self.layers],
            "largest difference\n(codes)": [layer.largest for layer in self.layers],
            "SNR (dB; no bar\nwhere exact)": [layer.snr if math.isfinite(layer.snr) else 0 for layer in self.layers],
            "saturated (%)": [100 * layer.saturated for layer in self.layers],
        }
        figure = Figure(figsize=(10, 8), layout="constrained")
        for axes, (label, values) in zip(figure.subplots(len(panels), sharex=True), panels.items()):
            axes.bar(range(len(values)), values)
            axes.set(ylabel=label, ylim=(min([0, *values]), None))
            if self.first_departure is not None:
                axes.axvline(self.layers.index(self.first_departure), color="tab:red", linestyle="--")
        if len(self.layers) <= 40:
            labels = [f"{at} {layer.operator}" for at, layer in enumerate(self.layers)]
            axes.set_xticks(range(len(labels)), labels, rotation=90)
        else:
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.set_xlabel("layer")
        figure.suptitle(self._verdict(), parse_math=False, fontsize="medium")
        if path is not None:
            image = io.BytesIO()
            figure.savefig(image, format=Path(path).suffix[1:] or "png")
            write_atomically(path, image.getvalue())
        return figure

    def _verdict(self) -> str:
        subject = f"{self.target} against {self.against}"
        if (layer := self.first_departure) is None:
            return f"{subject}: no layer departs."
        name = printable(layer.name, _NAME_WIDTH)
        return f"{subject}: layer {self.layers.index(layer)}, {name}, is the first to depart."


def compare(
    graph: Graph, *inputs: Any, against: TargetLike = "float", isolated: bool = False, min_snr: float = 20.0
) -> Comparison:
    """Runs `graph` beside a reference, and measures how far each layer is from it.

    Against a target, a layer departs if any code differs. Against "float", rounding makes codes differ
    everywhere, so a layer departs if its signal-to-noise ratio is below `min_snr`.

    Args:
        graph: from `capture` or `tflite.load`.
        inputs: as for calling the graph, at any batch size.
        against: another target; or "float", for the operators' float meanings on the dequantized inputs and
            weights, with nothing rounded or saturated.
        isolated: feed each reference layer the graph's own operands, so that errors do not carry forward.
        min_snr: in decibels.

    >>> import jax.numpy as jnp, jqops as jq
    >>> def square(x):
    ...     q = jq.quantize(x, jq.QParams(0.1))
    ...     return jq.multiply(q, q, out=jq.QParams(0.1))
    >>> x = jnp.array([[1.0, 2.0, 3.0, 9.0]])
    >>> layer = jq.compare(jq.capture(square, x), x).first_departure
    >>> layer.operator, layer.saturated
    ('multiply', 0.25)
    """
    if not isinstance(graph, Graph):
        raise TypeError(f"compare: expected a jq.Graph, got a {type(graph).__name__}. Freeze it with jq.capture first.")
    if not isinstance(against, Target) and not (isinstance(against, str) and against in ("float", *TARGETS)):
        raise ValueError(
            f"compare: got against={against!r}. Choose 'float' or a target: {', '.join(map(repr, TARGETS))}."
        )
    structure, constants = parts(graph)
    other = None if against == "float" else parts(graph.with_target(against))[0]
    nodes = [node for node in structure.nodes if structure.tensors[node.output].dtype.kind in "iu"]
    everything = (*structure.inputs, *(node.output for node in structure.nodes))

    def measure(*inputs: Operand) -> list[jax.Array]:
        results = run.evaluate(structure, constants, inputs, run.Request(everything, False))
        own = {index: structure.tensors[index].holding(data) for index, data in constants.items()}
        own |= {index: as_operand_of(structure.tensors[index], data) for index, data in zip(everything, results)}
        reference = dict(own)
        for node in structure.nodes:
            operands = [(own if isolated else reference)[index] for index in node.inputs]
            if other is None:
                reference[node.output] = _meaning(node, operands)
            else:
                out = structure.tensors[node.output].qparams
                reference[node.output] = apply(node.op, *operands, out=out, target=other.target)
        return [
            total
            for node in nodes
            for total in _totals(
                own[node.output], reference[node.output], _meaning(node, [own[at] for at in node.inputs])
            )
        ]

    operands = run.checked_inputs(structure, inputs)
    totals = iter(jax.device_get(jax.jit(lambda xs: run.at_any_batch_size(structure, measure, xs))(operands)))
    layers = tuple(_layer(node, *(np.asarray(next(totals), np.float64) for _ in range(6))) for node in nodes)
    departing = (layer for layer in layers if (not layer.snr >= min_snr if other is None else layer.differing))
    names = [_spelled(each) for each in (structure.target, "float" if other is None else other.target)]
    return Comparison(names[0], names[1], layers, next(departing, None))


def _spelled(target: Any) -> str:
    if isinstance(target, str):
        return target
    return target.name if target == get_target(target.name) else f"{target.name} ({target.rounding.value} rounding)"


def _real(x: Operand) -> jax.Array:
    return real_values(x) if isinstance(x, QArray) else jnp.asarray(x)


def _meaning(node: Node, operands: Sequence[Operand]) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        return node.op.meaning(*map(_real, operands))


def _totals(own: Operand, reference: Operand, unrounded: jax.Array) -> list[jax.Array]:
    """The size, the differing codes, the largest difference, both powers, and the saturated results."""
    signal = _real(reference).astype(jnp.float32)
    noise = _real(own).astype(jnp.float32) - signal
    outside = jnp.zeros((), bool)
    if isinstance(own, QArray):
        qparams = own.qparams
        scale, zero_point = aligned(qparams, own.ndim)
        position = unrounded / scale + zero_point.astype(np.float32)
        outside = (position < qparams.qmin - 0.5) | (position > qparams.qmax + 0.5)
        own, reference = own.codes, (reference if isinstance(reference, QArray) else quantize(reference, qparams)).codes
    # The difference of int32 codes may need 32 bits.
    high, low = (pick(own, reference).astype(jnp.int32).astype(jnp.uint32) for pick in (jnp.maximum, jnp.minimum))
    return [
        jnp.uint32(own.size),
        jnp.count_nonzero(high - low),
        jnp.max(high - low, initial=0),
        jnp.sum(signal**2),
        jnp.sum(noise**2),
        jnp.count_nonzero(outside),
    ]


def _layer(node: Node, *totals: np.ndarray) -> LayerComparison:
    """Each total is a scalar, or has a value for each example."""
    size, differing, _, signal, noise, saturated = (total.sum() for total in totals)
    with np.errstate(divide="ignore", invalid="ignore"):
        snr = math.inf if noise == 0 else float(10 * np.log10(signal / noise))
    largest = int(totals[2].max(initial=0))
    return LayerComparison(
        node.name, node.op.name, int(size), int(differing), largest, snr, float(saturated / max(size, 1))
    )
