"""Giving a graph another target, or another back end."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from .._core.apply import checked_context
from .._core.backend import takes
from .._ir.interpreter import Loop
from .._ir.ir import Builder, Node, naming
from .._ir.rewriter import rewrite
from .._ir.structure import Structure
from .._targets import Target


def retargeted(structure: Structure, target: Target, constants: Mapping[int, Any]) -> Structure:
    """With `target` for every node. Raises if it cannot run one of them."""

    def checked(builder: Builder, node: Node) -> Node:
        op, operands = node.op, [builder.tensors[index].holding(constants.get(index)) for index in node.inputs]
        with naming(node.name):
            if isinstance(op, Loop):
                op = dataclasses.replace(op, body=retargeted(op.body, target, {}))
            else:
                checked_context(op, operands, builder.tensors[node.output].qparams, target, node.implementation)
        return dataclasses.replace(node, op=op, target=target)

    return dataclasses.replace(rewrite(structure, checked), target=target, input_target=None)


def with_implementation(structure: Structure, implementation: Any) -> Structure:
    """With that back end for each node on codes that it has kernels for, and the default for the others."""

    def marked(builder: Builder, node: Node) -> Node:
        if isinstance(node.op, Loop):
            body = with_implementation(node.op.body, implementation)
            return dataclasses.replace(node, op=dataclasses.replace(node.op, body=body))
        on_codes = builder.tensors[node.output].qparams is not None and takes(implementation, node.op)
        return dataclasses.replace(node, implementation=implementation if on_codes else None)

    return rewrite(structure, marked)
