"""Padding that a convolution can do itself."""

from __future__ import annotations

import dataclasses
from typing import Any

from .._ir.ir import Builder, Node
from .._ir.rewriter import rewrite
from .._ir.structure import Structure
from .._ops.conv import Conv
from .._ops.joining import Pad
from .tidy import pruned


def with_padding_folded(structure: Structure) -> Structure:
    """With each zero padding of an image moved into the convolution that reads it."""
    return pruned(rewrite(structure, _folded))


def _folded(builder: Builder, node: Node) -> Node:
    source = builder.producers.get(node.inputs[0])
    if type(node.op) is not Conv or source is None or not isinstance(source.op, Pad) or source.op.value != 0:
        return node
    examples, *spatial, channels = source.op.widths
    if any(examples + channels) or node.implementation not in (None, "xla", "native"):
        return node
    padding: Any = tuple((a + c, b + d) for (a, b), (c, d) in zip(spatial, node.op.window.padding))
    op = dataclasses.replace(node.op, window=dataclasses.replace(node.op.window, padding=padding))
    return dataclasses.replace(node, op=op, inputs=(source.inputs[0], *node.inputs[1:]))
