"""Compares a graph, layer by layer, with its float meaning, with itself on another target, or with another graph."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Callable, Mapping, Sequence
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
from .._ir.structure import Structure
from .._ops.quantization import quantize
from .._targets import TARGETS, Target, TargetLike, get_target
from .._util.plots import new_figure, save_figure
from .._util.text import printable, table
from . import run
from .graph import Graph, parts

_NAME_WIDTH = 44
_SAME_WEIGHTS = "The rounding of the weights is not judged: a graph holds only their codes. nn.diagnose judges it."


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
        against: "float", the other target, or "another graph".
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
        note = f"\n{_SAME_WEIGHTS}" if self.against == "float" else ""
        return f"{table(header, rows, '<><<>>>>')}\n{self._verdict()}{note}"

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A Matplotlib figure of the four measures by layer, also saved to `path` if given. Needs the `plot` extra."""
        panels: dict[str, list[float]] = {
            "differing codes (%)": [100 * layer.differing / max(layer.size, 1) for layer in self.layers],
            "largest difference\n(codes)": [layer.largest for layer in self.layers],
            "SNR (dB; no bar\nwhere exact)": [layer.snr if math.isfinite(layer.snr) else 0 for layer in self.layers],
            "saturated (%)": [100 * layer.saturated for layer in self.layers],
        }
        figure = new_figure(10, 8)
        for axes, (label, values) in zip(figure.subplots(len(panels), sharex=True), panels.items()):
            axes.bar(range(len(values)), values)
            axes.set(ylabel=label, ylim=(min([0, *values]), None))
            if self.first_departure is not None:
                axes.axvline(self.layers.index(self.first_departure), color="tab:red", linestyle="--")
        if len(self.layers) <= 40:
            labels = [f"{at} {layer.operator}" for at, layer in enumerate(self.layers)]
            axes.set_xticks(range(len(labels)), labels, rotation=90)
        else:
            axes.locator_params("x", integer=True)
            axes.set_xlabel("layer")
        figure.suptitle(self._verdict(), parse_math=False, fontsize="medium")
        return save_figure(figure, path)

    def _verdict(self) -> str:
        subject = f"{self.target} against {self.against}{' arithmetic on the same weights' * (self.against == 'float')}"
        if (layer := self.first_departure) is None:
            return f"{subject}: no layer departs."
        name = printable(layer.name, _NAME_WIDTH)
        return f"{subject}: layer {self.layers.index(layer)}, {name}, is the first to depart."


def compare(
    graph: Graph, *inputs: Any, against: TargetLike | Graph = "float", isolated: bool = False, min_snr: float = 20.0
) -> Comparison:
    """Runs `graph` beside a reference, and measures how far each layer is from it.

    Against a target, a layer departs if any code differs. Against "float" or another graph, rounding makes codes differ
    everywhere, so a layer departs if its signal-to-noise ratio is below `min_snr`.

    A graph holds its weights only as codes, so "float" cannot show what rounding them has cost. `nn.diagnose` does, and
    so does a graph with more bits as the reference.

    Args:
        graph: from `capture` or `tflite.load`.
        inputs: as for calling the graph, at any batch size.
        against: another target; "float", for the operators' float meanings on the dequantized inputs and
            weights, with no result rounded or saturated; or another graph of the same model, of which the layers
            with the same name and shape are compared.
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
    if not isinstance(against, Target | Graph) and not (isinstance(against, str) and against in ("float", *TARGETS)):
        raise ValueError(
            f"compare: got against={against!r}. Choose 'float', a Graph or a target: {', '.join(map(repr, TARGETS))}."
        )
    structure, constants = parts(graph)
    nodes = [node for node in structure.nodes if structure.tensors[node.output].dtype.kind in "iu"]
    if isinstance(against, Graph):
        layers = _against_graph(graph, against, nodes, inputs, isolated)
        first = next((layer for layer in layers if not layer.snr >= min_snr), None)
        return Comparison(_spelled(structure.target), "another graph", layers, first)
    other = None if against == "float" else parts(graph.with_target(against))[0]

    def measure(*inputs: Operand) -> list[jax.Array]:
        own = _everything(structure, constants, inputs)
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

    layers = _measured(structure, nodes, measure, inputs)
    departing = (layer for layer in layers if (not layer.snr >= min_snr if other is None else layer.differing))
    names = [_spelled(each) for each in (structure.target, "float" if other is None else other.target)]
    return Comparison(names[0], names[1], layers, next(departing, None))


def _against_graph(
    graph: Graph, other: Graph, nodes: Sequence[Node], inputs: Sequence[Any], isolated: bool
) -> tuple[LayerComparison, ...]:
    (structure, constants), (theirs, their_constants) = parts(graph), parts(other)

    def keys(of: Structure) -> dict[Any, int]:
        results = {(node.name, of.tensors[node.output].shape[1:]): node.output for node in of.nodes}
        return results | {(at, of.tensors[index].shape[1:]): index for at, index in enumerate(of.inputs)}

    their_keys = keys(theirs)
    twins = {index: their_keys[key] for key, index in keys(structure).items() if key in their_keys}
    nodes = [node for node in nodes if node.output in twins]
    if not nodes or len(theirs.inputs) != len(structure.inputs) or not twins.keys() >= set(structure.inputs):
        raise ValueError(
            f"compare: {graph} and {other} have other inputs, or no layer with the same name and shape. Compare two "
            "graphs of one model, both captured or both loaded."
        )

    def measure(*inputs: Operand) -> list[jax.Array]:
        own = _everything(structure, constants, inputs)
        # Bare codes mean something only with this graph's parameters.
        given = [x if _is_real(x) else own[index] for index, x in zip(structure.inputs, inputs)]
        reference = _everything(theirs, their_constants, given)
        if isolated:
            ours = {twin: own[index] for index, twin in twins.items()}
            for node in theirs.nodes:
                operands = [_like(reference[at], ours[at]) if at in ours else reference[at] for at in node.inputs]
                out = theirs.tensors[node.output].qparams
                reference[node.output] = apply(node.op, *operands, out=out, target=node.target)
        unrounded = (_meaning(node, [own[at] for at in node.inputs]) for node in nodes)
        pairs = ((own[node.output], _real(reference[twins[node.output]])) for node in nodes)
        return [total for pair, exact in zip(pairs, unrounded) for total in _totals(*pair, exact)]

    return _measured(structure, nodes, measure, inputs)


def _everything(structure: Structure, constants: Mapping[int, Any], inputs: Sequence[Operand]) -> dict[int, Operand]:
    wanted = (*structure.inputs, *(node.output for node in structure.nodes))
    results = run.evaluate(structure, constants, inputs, run.Request(wanted, False))
    values = {index: structure.tensors[index].holding(data) for index, data in constants.items()}
    return values | {index: as_operand_of(structure.tensors[index], data) for index, data in zip(wanted, results)}


def _is_real(x: Operand) -> bool:
    return isinstance(x, QArray) or jnp.issubdtype(x.dtype, jnp.floating)


def _like(model: Operand, x: Operand) -> Operand:
    return quantize(_real(x), model.qparams) if isinstance(model, QArray) else _real(x)


def _measured(
    structure: Structure, nodes: Sequence[Node], measure: Callable[..., list[jax.Array]], inputs: Sequence[Any]
) -> tuple[LayerComparison, ...]:
    operands = run.checked_inputs(structure, inputs)
    totals = iter(jax.device_get(jax.jit(lambda xs: run.at_any_batch_size(structure, measure, xs))(operands)))
    return tuple(_layer(node, *(np.asarray(next(totals), np.float64) for _ in range(6))) for node in nodes)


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
