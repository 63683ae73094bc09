"""Running a graph at another batch size than it declares."""

from __future__ import annotations

import dataclasses
import numbers

from .._core.operator import Shape, result_of
from .._ir.interpreter import Loop
from .._ir.ir import real_type
from .._ir.structure import Structure

# Multiplies the batch for a trial; a prime that no other axis is likely to equal.
_TRIAL_FACTOR = 7919


def declared_size(structure: Structure) -> int | None:
    """The leading size of the inputs, if they share one. Inputs that nothing reads do not count."""
    sizes = {structure.tensors[index].shape[:1] for index in batched_inputs(structure)}
    return (sizes.pop() or (None,))[0] or None if len(sizes) == 1 else None


def batched_inputs(structure: Structure) -> list[int]:
    return [index for index in structure.inputs if structure.consumers[index] or index in structure.outputs]


def obstacle(structure: Structure) -> str | None:
    """Why the nodes cannot simply run on more examples, or None if they can."""
    if "obstacle" not in structure.__dict__:
        structure.__dict__["obstacle"] = _find_obstacle(structure)
    return structure.__dict__["obstacle"]


def resized(structure: Structure, size: int) -> Structure:
    if not isinstance(size, numbers.Integral) or size < 1:
        raise ValueError(f"Graph: got batch size {size!r}. Expected a positive integer.")
    declared = declared_size(structure)
    if size == declared:
        return structure
    if declared is None or obstacle(structure):
        raise cannot_resize(structure, size)
    tensors = list(structure.tensors)
    for index in varying(structure):
        leading, *rest = tensors[index].shape
        tensors[index] = dataclasses.replace(tensors[index], shape=(leading // declared * size, *rest))
    return dataclasses.replace(structure, tensors=tuple(tensors))


def cannot_resize(structure: Structure, size: int) -> ValueError:
    return ValueError(
        f"Graph: cannot change the batch size from {declared_size(structure)} to {size}: {obstacle(structure)}. "
        "Capture it at the size you need; a graph captured with a batch of 1 can be called with any."
    )


def varying(structure: Structure) -> set[int]:
    """The tensors that depend on an input."""
    found = set(batched_inputs(structure))
    for node in structure.nodes:
        if found.intersection(node.inputs):
            found.update(node.outputs)
    return found


def _find_obstacle(structure: Structure) -> str | None:
    if (declared := declared_size(structure)) is None:
        return "its inputs do not share a leading size"
    tensors, batched = structure.tensors, varying(structure)

    def trial(index: int) -> Shape:
        shape = tensors[index].shape
        return (shape[0] * _TRIAL_FACTOR, *shape[1:]) if index in batched and shape else shape

    for node in structure.nodes:
        if batched.isdisjoint(node.outputs):
            continue
        if isinstance(node.op, Loop):
            return f"node {node.name!r} is a loop"
        shapes, expected = [trial(index) for index in node.inputs], trial(node.output)
        try:
            shape = result_of(node.op, tuple(real_type(tensors[at], trial(at)) for at in node.inputs)).shape
        except (ValueError, TypeError):
            shape = None
        whole = bool(expected) and tensors[node.output].shape[0] % declared == 0
        follows = node.op.regroups_examples or expected[:1] in [operand[:1] for operand in shapes]
        mixes = node.op.mixes_examples(*(trial(index) if index in batched else None for index in node.inputs))
        if shape != expected or not whole or not follows or mixes:
            return f"node {node.name!r} does not keep the examples apart along the leading axis"
    if not batched.issuperset(structure.outputs):
        return "an output does not depend on the inputs"
    return None
