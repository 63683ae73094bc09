"""The parts of a graph, and the builder that checks them as they are added."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from .._arrays.qarray import QArray, assemble
from .._arrays.qparams import QParams
from .._core.apply import checked_context
from .._core.operator import Operand, Operator, Shape, result_of
from .._targets import Target


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A value in a graph. Without `qparams` it is a plain array: floats, or indices."""

    name: str
    shape: Shape
    dtype: np.dtype
    qparams: QParams | None = None

    def holding(self, data: Any) -> Operand:
        """`data` as an operand of this type; for None, a stand-in that checks can look at."""
        data = jax.ShapeDtypeStruct(self.shape, self.dtype) if data is None else data
        return data if self.qparams is None else assemble(data, self.qparams)


@dataclasses.dataclass(frozen=True)
class Node:
    """One operator. `inputs` and `outputs` are indices into the graph's tensors."""

    name: str
    op: Operator
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    target: Target
    implementation: str | None = None

    @property
    def output(self) -> int:
        """The result of a node that has just one."""
        (only,) = self.outputs
        return only

    @property
    def result_names(self) -> list[str]:
        return [self.name] if len(self.outputs) == 1 else [f"{self.name}:{at}" for at in range(len(self.outputs))]


class Builder:
    """Collects tensors, constants and nodes, in an order in which they can run."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.nodes: list[Node] = []
        self.producers: dict[int, Node] = {}
        self.constants: dict[int, np.ndarray] = {}

    def tensor(self, name: str, shape: Sequence[int], dtype: Any, qparams: QParams | None = None) -> int:
        self.tensors.append(Tensor(name, tuple(map(int, shape)), np.dtype(dtype), qparams))
        return len(self.tensors) - 1

    def constant(self, name: str, value: Operand) -> int:
        """Adds a concrete QArray or plain array."""
        data, qparams = (value.codes, value.qparams) if isinstance(value, QArray) else (value, None)
        data = np.asarray(data)
        index = self.tensor(name, data.shape, data.dtype, qparams)
        self.constants[index] = data
        return index

    def node(
        self,
        name: str,
        op: Operator,
        inputs: Sequence[int],
        out: QParams | None,
        target: Target,
        implementation: str | None = None,
    ) -> int:
        """Checks and adds a node, and gives the index of its result, which takes the node's name."""
        tensors = [self.tensors[index] for index in inputs]
        operands = [tensor.holding(self.constants.get(index)) for index, tensor in zip(inputs, tensors)]
        with naming(name):
            out = checked_context(op, operands, out, target, implementation).out
            result = result_of(op, tuple(real_type(tensor, tensor.shape) for tensor in tensors))
        output = self.tensor(name, result.shape, result.dtype if out is None else out.dtype, out)
        self.append(Node(name, op, tuple(inputs), (output,), target, implementation))
        return output

    def append(self, node: Node) -> None:
        """Adds a node that has been checked, and whose results have their tensors."""
        self.nodes.append(node)
        self.producers.update(dict.fromkeys(node.outputs, node))


def real_type(tensor: Tensor, shape: Shape) -> jax.ShapeDtypeStruct:
    """The type that stands for `tensor` in an operator's float meaning."""
    return jax.ShapeDtypeStruct(shape, tensor.dtype if tensor.qparams is None else np.float32)


@contextlib.contextmanager
def naming(layer: str) -> Iterator[None]:
    """Puts a layer's name in front of the bad-input errors raised inside."""
    try:
        yield
    except (ValueError, TypeError) as error:
        if type(error) in (ValueError, TypeError) and error.args:
            error.args = (f"{layer}: {error.args[0]}", *error.args[1:])
        raise
